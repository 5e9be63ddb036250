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
from backtrail.schemas.bodies import IN_THE_RELEASE
from backtrail.schemas.loose_json import members, text_of
from backtrail.wording import counted

_MAX_VALUES: Final = 300  # of one result
_MIN_SESSIONS: Final = 3  # for what is usual of a tool's answers
_DOCUMENT_WORDS: Final = 4
_MAX_STATES: Final = 2  # of a field such as a status; with more, one that is new is no surprise
_MAX_CHOICES: Final = 30
_AGREEING: Final = 0.6
_NEARLY_ALL: Final = 0.8
_VARIES_BY_ITSELF: Final = re.compile(
    r"(?i)(?:^|_)id$|time|_at$|date$|latency|elapsed|duration|request|trace|nonce|etag"
)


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


class Answers(NamedTuple):
    """What other sessions got for one request, at one place in its result, beside what this session got."""

    same: Sequence[Profile]
    other: Sequence[Profile]  # those with the commonest other answer
    value: Scalar  # that answer
    sessions: int
    has_changed: bool  # each of `other` came before every session that got the same

    @property
    def differ(self) -> bool:
        return bool(self.other) and (len(self.other) >= _AGREEING * self.sessions or self.has_changed)


class Usual:
    def __init__(self, sessions: Sequence[Profile], *, are_good: bool = True) -> None:
        """Sessions that are not known to be good can raise a suspect, but can neither show one nor clear it."""
        self._sessions, self.are_good = sessions, are_good
        self._kind = "good run" if are_good else "earlier run"

    def texts_under(self, key: str) -> set[str]:
        """The short texts that a field of this name held in the sessions' results, if they are few enough to be choices."""
        texts = {
            text for each in self._sessions for (_, name), held in each.texts.items() if name == key for text in held
        }
        return (
            texts
            if len(texts) <= _MAX_CHOICES and all(len(text.split()) < _DOCUMENT_WORDS for text in texts)
            else set()
        )

    def _answers(self, turn: History, read: Call, path: Path, own: Needle) -> Answers | None:
        for question in _questions_of(read):
            given = [
                (each, each.answers[question][path])
                for each in self._sessions
                if path in each.answers.get(question, ())
            ]
            if len(given) > (question != read.intent):
                same = [each for each, value in given if own.span_in(value)]
                others = Counter(value for _, value in given if not own.span_in(value))
                commonest = max(others, key=others.__getitem__, default="")
                other = [each for each, value in given if others and value == commonest]
                since_us = min([turn.top.began_us, *(each.began_us for each in same)])
                has_changed = len(others) == 1 and all(each.began_us < since_us for each in other)
                return Answers(same, other, commonest, len(given), has_changed)
        return None

    def _in_words(self, answers: Answers) -> str:
        runs = f"{counted(len(answers.other), self._kind)}, such as {answers.other[0].run_id[:12]},"
        later = f" {counted(len(answers.same), self._kind)} got what this one did." if answers.same else ""
        return f"For the same request, {runs} got {quoted(answers.value)}.{later}"

    def checked(self, suspect: Suspect, source: Source, read: Call) -> Suspect:
        """Beside good sessions, a source is shown only if they got something else there."""
        found = self._answers(suspect.turn, read, source.sighting.path, Needle(source.value))
        if found and found.differ:
            is_shown = suspect.shown and not found.same
            is_clear = source.is_sure and not found.same and len(found.other) >= max(2, _NEARLY_ALL * found.sessions)
            reason, weight = f"{suspect.reason} {self._in_words(found)}", Weight.CONTRAST if is_clear else Weight.LIKELY
            return replace(suspect, reason=reason, weight=weight, shown=is_clear if self.are_good else is_shown)
        if found and len(found.same) >= _AGREEING * found.sessions:
            runs = f"{counted(len(found.same), self._kind)}, such as {found.same[0].run_id[:12]},"
            said = replace(suspect, reason=f"{suspect.reason} But {runs} got the same.")
            return said.as_a_guess(Weight.DOUBTFUL) if self.are_good or not suspect.shown else suspect
        request = f"the same request, {quoted(text_of(read.meant))}."
        why = f"Good runs got various answers to {request}" if found else f"No good run made {request}"
        return replace(suspect.as_a_guess(), reason=f"{suspect.reason} {why}") if self.are_good else suspect

    def _other_answer(self, turn: History, read: Call) -> Iterator[Suspect]:
        for sighting in (each for each in turn.at(read.step.end)[:_MAX_VALUES] if not each.is_a_name):
            found = self._answers(turn, read, sighting.path, Needle(sighting.value))
            if found and found.differ and (found.other[1:] or not _VARIES_BY_ITSELF.search(sighting.key)):
                field = f" at {spelled(sighting.path)}" if sighting.path else ""
                gave = f"{read.title} gave {quoted(sighting.value)}{field}, at {step_in_words(turn, read.step.number)}."
                weight, source = (
                    Weight.LIKELY if found.same else Weight.CONTRAST,
                    Source(sighting, sighting.value, False),
                )
                yield Suspect.at(turn, sighting, f"{gave} {self._in_words(found)}", weight, source=source)

    def _unseen_text(self, turn: History, read: Call) -> Iterator[Suspect]:
        """Only in a field whose texts recur from one good session to the next, as documents and states do."""
        texts = [each for each in turn.at(read.step.end)[:_MAX_VALUES] if isinstance(each.value, str)]
        for sighting in sorted(texts, key=lambda each: " " not in str(each.value)):
            field = (read.name, sighting.key)
            theirs = [each.texts[field] for each in self._sessions if field in each.texts]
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
            is_in_the_release = members(call.result).get("kept") == IN_THE_RELEASE  # so only its hash is here
            if is_a_read(turn, call) and not (turn.called_by(call) or is_in_the_release):
                yield from islice(self._other_answer(turn, call), 1)
                yield from islice(self._unseen_text(turn, call), 1)
