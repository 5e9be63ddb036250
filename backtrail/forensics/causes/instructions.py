"""What an agent's model was told by its release, sentence by sentence, and which sentences another release changed."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Final, NamedTuple

from backtrail.evidence.contents import Scalar
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle
from backtrail.forensics.causes.sightings import Sighting
from backtrail.forensics.causes.wording import quoted

_SENTENCE_END: Final = re.compile(r"(?<=[.!?。])\s+|\n")
_MAX_SENTENCES: Final = 2000
_MAX_QUOTED: Final = 3
_NO_WORDS: Final = ("role", "type", "name", "required", "title", "strict", "additionalProperties")


class Sentence(NamedTuple):
    tool: str  # whose description it is in; empty for the prompt
    text: str

    def opening(self) -> tuple[str, str]:
        """What sentences that were filled in from one template are likely to share: a label, or their first words."""
        label, is_labelled, _ = self.text.partition(": ")
        return self.tool, label if is_labelled else re.sub(r"\d+", "0", " ".join(self.text.split()[:3]))

    def names(self, word: str) -> bool:
        spelled = re.escape(word).replace("_", "[_ ]")
        return word == self.tool or bool(re.search(rf"(?i)(?<!\w){spelled}(?!\w)", self.text))


def _sentences_in(sightings: Sequence[Sighting]) -> Iterator[Sentence]:
    named = [each for each in reversed(sightings) if each.path[:1] == ("tools",) and each.key == "name"]
    tools = {(each.event.id, each.path[:2]): str(each.value) for each in named}
    for each in (each for each in sightings if isinstance(each.value, str) and each.key not in _NO_WORDS):
        tool = tools.get((each.event.id, each.path[:2]), "")
        yield from (Sentence(tool, text.strip()) for text in _SENTENCE_END.split(str(each.value)) if text.strip())


def sentences_of(turn: History) -> list[Sentence]:
    told = [each for each in turn.sightings if each.source == "instructions"]
    return list(dict.fromkeys(_sentences_in(told)))[:_MAX_SENTENCES]


def instructions_in(history: History) -> dict[str, tuple[History, list[Sentence]]]:
    """By agent, its latest run in the session that had any, and what that run's models were told."""
    found: dict[str, tuple[History, list[Sentence]]] = {}
    for run in (run for turn in history.top.latest_turns() for run in turn.with_called_runs()):
        if not found.get(run.agent, (run, []))[1] and ((sentences := sentences_of(run)) or run.agent not in found):
            found[run.agent] = (run, sentences)
    return found


class Change(NamedTuple):
    removed: Sequence[Sentence]
    added: Sequence[Sentence]

    @classmethod
    def between(cls, before: Sequence[Collection[Sentence]], now: Sequence[Sentence]) -> "Change":
        """`before` has several runs' sentences, so that one which is filled in for each run is no change."""
        sets = list(map(set, before))
        own = set(now)
        removed = [each for each in before[0] if each not in own and all(each in other for other in sets)]
        varying = [each for each in set[Sentence]().union(*sets) if not all(each in other for other in sets)]
        openings = set(map(Sentence.opening, varying))
        added = (each for each in now if not any(each in other for other in sets))
        return cls(removed, [each for each in added if each.opening() not in openings])

    def __bool__(self) -> bool:
        return bool(self.removed or self.added)

    def about(self, words: Collection[str]) -> "Change":
        """The sentences that name one of these words, or that describe a tool of that name."""
        return Change(*([each for each in side if any(map(each.names, words))] for side in self))

    def adds(self, value: Scalar) -> bool:
        return any(Needle(value).span_in(each.text) for each in self.added)

    def around(self, value: Scalar) -> "Change":
        """The new sentences that hold the value, and the old ones that begin as they do."""
        added = [each for each in self.added if Needle(value).span_in(each.text)]
        return Change([each for each in self.removed if each.opening() in map(Sentence.opening, added)], added)

    def in_words(self, *, is_since: bool = True) -> str:
        """`is_since` is false if what it is compared with came later."""

        def said(verb: str, sentences: Sequence[Sentence]) -> Iterator[str]:
            for tool in dict.fromkeys(each.tool for each in sentences[:_MAX_QUOTED]):
                texts = " and ".join(quoted(each.text) for each in sentences[:_MAX_QUOTED] if each.tool == tool)
                yield f"{f'the description of {tool}' if tool else 'the prompt'} {verb} {texts}"

        left_out = sum(max(len(side) - _MAX_QUOTED, 0) for side in self)
        lacks, has = ("no longer says", "now says") if is_since else ("does not say", "says")
        parts = [*said(lacks, self.removed), *said(has, self.added)]
        return "; ".join(parts) + (f"; and {left_out} more sentences differ." if left_out else "")
