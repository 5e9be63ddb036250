"""What good sessions read and did, and how the results in another session stand beside theirs."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Final, NamedTuple

from backtrail.evidence.contents import Path, Scalar, leaves, spelled
from backtrail.evidence.words import folded, words_in
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.instructions import Sentence, instructions_in
from backtrail.forensics.causes.matching import Needle, number_of
from backtrail.forensics.causes.sightings import key_of
from backtrail.forensics.causes.suspects import Source, Suspect, Weight
from backtrail.forensics.causes.wording import quoted, step_in_words
from backtrail.wording import counted

_MAX_VALUES: Final = 300  # of one result
_MIN_SESSIONS: Final = 3  # for what is usual of a tool's answers
_DOCUMENT_WORDS: Final = 4
_MAX_STATES: Final = 2  # of a field such as a status; with more, one that is new is no surprise
_AGREEING: Final = 0.6
_NEARLY_ALL: Final = 0.8
_VARIES_BY_ITSELF: Final = re.compile(r"(?i)time|_at$|date$|latency|elapsed|duration|request|trace|nonce|etag")


class Made(NamedTuple):
    name: str
    is_a_change: bool  # a side effect that went through


class Release(NamedTuple):
    id: str
    instructions: Sequence[Sentence]


def is_a_read(turn: History, call: Call) -> bool:
    """Not one that only fetches what the user says, or the session's own state."""
    is_heard = any(each.cause == "input" for each in turn.at(call.step.end))
    return not (call.is_effect or call.failure or is_heard or call.step.role == "checkpoint")


def _questions_of(call: Call) -> tuple[Hashable, Hashable]:
    """The request itself, and the request without its amounts and free text."""
    words = [(path, value) for path, value in leaves(call.meant) if number_of(value) is None and " " not in str(value)]
    return call.intent, (call.name, *words) if words else call.intent


def _answer_of(call: Call) -> dict[Path, Scalar]:
    return dict(islice(leaves(call.result), _MAX_VALUES))


def made_in(history: History) -> list[tuple[History, Call]]:
    """The tools' calls and the requests of a session so far, with those of the runs that it called."""
    calls = history.calls_so_far()
    return [(turn, call) for turn, call in calls if call.step.role in ("tool", "mcp", "retriever", "memory", "http")]


def is_a_change(call: Call) -> bool:
    return call.is_effect and not call.failure and not call.is_paused


class Profile(NamedTuple):
    """What is compared of a session, up to one run. It holds no events, so that many can be kept at once."""

    run_id: str
    began_us: int
    words: frozenset[bytes]  # of what the session was asked
    answers: Mapping[Hashable, Mapping[Path, Scalar]]  # of its reads, by each of their questions
    texts: Mapping[tuple[str, str], frozenset[str]]  # in those answers, by the tool and the field
    effects: Sequence[tuple[str, Any]]  # the name and arguments of each side effect of the run itself that went through
    made: Sequence[Made]
    releases: Mapping[str, Release]  # by agent

    @classmethod
    def of(cls, history: History) -> "Profile":
        calls = history.calls_so_far()
        reads = [call for turn, call in calls if is_a_read(turn, call)]
        asked = [str(sighting.value) for sighting in history.before() if sighting.cause == "input"]
        asked += [str(value) for call in reads for _, value in leaves(call.meant)]
        answers, texts = dict[Hashable, Mapping[Path, Scalar]](), defaultdict[tuple[str, str], set[str]](set)
        for call in reversed(reads):
            answers |= dict.fromkeys(_questions_of(call), answer := _answer_of(call))
            for path, value in answer.items():
                texts[call.name, key_of(path)].add(str(value))
        return cls(
            run_id=history.run_id,
            began_us=history.began_us,
            words=frozenset(words_in(folded(" ".join(asked)))),
            answers=answers,
            texts={field: frozenset(values) for field, values in texts.items()},
            effects=[(call.name, call.meant) for call in history.calls if is_a_change(call)],
            made=[Made(call.name, is_a_change(call)) for _, call in made_in(history)],
            releases={
                agent: Release(turn.release, sentences) for agent, (turn, sentences) in instructions_in(history).items()
            },
        )


class Answer(NamedTuple):
    """The commonest among good sessions, to one request and at one place in its result."""

    value: Scalar
    sessions: int
    share: float
    example: str


class Usual:
    def __init__(self, good: Sequence[Profile]) -> None:
        self._good = good

    def _answer(self, read: Call, path: Path) -> Answer | None:
        for question in _questions_of(read):
            given = [(each.answers[question].get(path), each.run_id) for each in self._good if question in each.answers]
            if given:
                ((value, count),) = Counter(value for value, _ in given).most_common(1)
                example = next(run_id for each, run_id in given if each == value)
                is_usual = count / len(given) >= _AGREEING and (count > 1 or question == read.intent)
                return Answer(value, count, count / len(given), example) if is_usual and value is not None else None
        return None

    def checked(self, suspect: Suspect, source: Source, read: Call) -> Suspect:
        """A source is shown only if good sessions got something else there."""
        usual = self._answer(read, source.sighting.path)
        if usual is None:
            reason = f"{suspect.reason} Good runs do not say what it should have been."
            return replace(suspect.as_a_guess(), reason=reason)
        runs = f"{counted(usual.sessions, 'good run')}, such as {usual.example[:12]},"
        if Needle(source.value).span_in(usual.value):
            return replace(suspect.as_a_guess(Weight.DOUBTFUL), reason=f"{suspect.reason} But {runs} got the same.")
        reason = f"{suspect.reason} For the same request, {runs} got {quoted(usual.value)}."
        if not source.is_sure:
            return replace(suspect, reason=reason, weight=Weight.LIKELY, shown=False)
        is_shown = usual.sessions > 1 and usual.share >= _NEARLY_ALL
        return replace(suspect, reason=reason, weight=Weight.CONTRAST, shown=is_shown)

    def _other_answer(self, turn: History, read: Call) -> Iterator[Suspect]:
        for sighting in (each for each in turn.at(read.step.end)[:_MAX_VALUES] if not each.is_a_name):
            usual = self._answer(read, sighting.path)
            if usual is None or Needle(usual.value).equals(sighting.value):
                continue
            if usual.sessions > 1 or not _VARIES_BY_ITSELF.search(sighting.key):
                field = f" at {spelled(sighting.path)}" if sighting.path else ""
                reason = (
                    f"{read.title} gave {quoted(sighting.value)}{field}, at {step_in_words(turn, read.step.number)}. "
                    f"For the same request, {counted(usual.sessions, 'good run')}, such as {usual.example[:12]}, "
                    f"got {quoted(usual.value)}."
                )
                source = Source(sighting, sighting.value, is_sure=False)
                yield Suspect.at(turn, sighting, reason, Weight.CONTRAST, source=source)

    def _unseen_text(self, turn: History, read: Call) -> Iterator[Suspect]:
        """Only in a field whose texts recur from one good session to the next, as documents and states do."""
        texts = [each for each in turn.at(read.step.end)[:_MAX_VALUES] if isinstance(each.value, str)]
        for sighting in sorted(texts, key=lambda each: " " not in str(each.value)):
            field = (read.name, sighting.key)
            theirs = [each.texts[field] for each in self._good if field in each.texts]
            counts = Counter(text for each in theirs for text in each)
            do_recur = len(theirs) >= _MIN_SESSIONS and 2 * len(counts) <= counts.total()
            is_a_document = len(str(sighting.value).split()) >= _DOCUMENT_WORDS
            do_recur &= is_a_document or (len(counts) <= _MAX_STATES and not re.search(r"\d", "".join(counts)))
            is_new = sighting.value not in counts and not Needle(sighting.value).is_in(read.arguments)
            if do_recur and is_new and not sighting.is_a_name:
                reason = (
                    f"{read.title} gave {quoted(sighting.value)} at {step_in_words(turn, read.step.number)}. "
                    f"None of the {len(theirs)} good runs that called it was given that."
                )
                source = Source(sighting, sighting.value, is_sure=False)
                yield Suspect.at(turn, sighting, reason, Weight.LIKELY, source=source)

    def odd_results(self, history: History) -> Iterator[Suspect]:
        """Guesses, the latest first. A called run's own reads speak for the call that started it."""
        for turn, call in reversed(history.calls_so_far()):
            if is_a_read(turn, call) and not turn.called_by(call):
                yield from islice(self._other_answer(turn, call), 1)
                yield from islice(self._unseen_text(turn, call), 1)
