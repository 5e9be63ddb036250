"""Compares what a session knew with what its model was sent, and finds the value that the model could not have used."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Final, NamedTuple

from backtrail.evidence.contents import Scalar, leaves
from backtrail.evidence.steps import Step
from backtrail.evidence.words import folded
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.kinds import others_like
from backtrail.forensics.causes.matching import Needle, number_of
from backtrail.forensics.causes.origins import Origin, sources_of
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.forensics.causes.suspects import Suspect, Weight, decision_behind
from backtrail.forensics.causes.wording import place_of, quoted, step_in_words
from backtrail.schemas.loose_json import members, parse

_MAX_TURNS: Final = 200  # before a model call
_MAX_MESSAGES: Final = 400
_MAX_LISTED: Final = 1000  # values of one list
_MIN_PROPERTY_CHARS: Final = 4
_HISTORY_ON_THE_SERVER: Final = ("previous_response_id", "conversation", "previous_interaction_id", "cachedContent")


Choices = Callable[[str], Collection[str]]  # given a field's name, the words that it is known to hold in other sessions


def no_texts(key: str) -> Collection[str]:
    return ()


def _plain(text: object) -> str:
    return " ".join(re.findall(r"\w+", folded(str(text))))


class Prompt:
    """What one model call was sent, beside what had been said and read before it."""

    def __init__(self, turn: History, step: Step) -> None:
        self.turn, self.step = turn, step
        request = members(parse(turn.graph.payloads.get(step.start, "request") or b""))
        self.is_whole = bool(request) and not any(request.get(name) for name in _HISTORY_ON_THE_SERVER)
        self._text = "\n".join(str(value) for path, value in leaves(request) if path[:1] != ("tools",))

    def holds(self, value: Scalar) -> bool:
        return Needle(value).span_in(self._text) is not None

    @cached_property
    def messages(self) -> Sequence[Sighting]:
        """What the user had said, the latest first."""
        turns = islice(self.turn.latest_turns(), _MAX_TURNS)
        said = (each for turn in turns for each in reversed(turn.said))
        earlier = (each for each in said if self.turn.is_before(each, self.step.start))
        return list(islice(earlier, _MAX_MESSAGES))

    @cached_property
    def unsent(self) -> Sequence[Sighting]:
        text = _plain(self._text)
        return [each for each in self.messages if _plain(each.value) not in text] if self.is_whole else []

    def answers(self) -> Iterator[tuple[Call, Sighting]]:
        """The values that tools gave when the model asked, the latest call's first."""
        for turn in islice(self.turn.latest_turns(), _MAX_TURNS):
            for call in (call for call in reversed(turn.calls) if call.asker and not call.failure):
                earlier = (each for each in turn.at(call.step.end) if self.turn.is_before(each, self.step.start))
                yield from ((call, each) for each in earlier if not each.is_a_name)


class Rival(NamedTuple):
    """Another value of the same kind, which the session had."""

    value: Scalar
    sighting: Sighting
    instead_of: Scalar
    was_sent: bool
    is_sure: bool  # that it was meant to take the other's place


def model_behind(turn: History, origin: Origin, call: Call | None) -> tuple[History, Step] | None:
    """The model call that chose the value, if one did."""
    if asker := call and turn.asker_of(call):
        return asker
    until = call.step.start if call else None
    needle = Needle(origin.value)
    for step in (step for step in reversed(turn.steps) if step.kind == "model"):
        answer = [each for each in turn.at(step.start) if each.source == "answer"]
        if any(turn.is_before(each, until) and needle.span_in(each.value) for each in answer):
            return turn, step
    return None


def _was_used(turn: History, value: Scalar) -> bool:
    needle = Needle(value)
    calls = (call for each in islice(turn.latest_turns(), _MAX_TURNS) for call in each.calls)
    return any(needle.is_in(call.asked_arguments) for call in calls)


def _rivals_said(prompt: Prompt, origin: Origin, source: Sighting, value: Scalar) -> Iterator[Rival]:
    """A value that the user gave has rivals only from its last mention on. Any other has them in all that was said."""
    needle, is_made_up = Needle(value), source.cause in ("model", "code")
    for message in prompt.messages:
        is_its_mention = needle.span_in(message.value) is not None
        others = others_like(value, source, key_of(origin.path), str(message.value))
        for other in (other for other in others if not (is_its_mention and number_of(other) is not None)):
            is_a_correction = source.cause == "input" and not is_its_mention
            if is_a_correction or not _was_used(prompt.turn, other):
                is_sure = is_a_correction or is_made_up or number_of(value) is None
                yield Rival(other, message, value, prompt.holds(other) or not prompt.is_whole, is_sure)
        if is_its_mention:
            return


def _rivals_read(prompt: Prompt, origin: Origin, source: Sighting, value: Scalar) -> Iterator[Rival]:
    """A newer answer to the same request or, for a value that nobody gave, a field that has the argument's name."""
    is_made_up, needle = source.cause in ("model", "code"), Needle(value)
    read = prompt.turn.turn_of(source).call_at.get(source.step or 0) if source.source == "result" else None
    for call, other in prompt.answers() if prompt.is_whole and (read or is_made_up) else ():
        if other.event is source.event:
            return
        is_newer = read is not None and call.intent == read.intent and other.path == source.path
        is_named = is_made_up and other.key == key_of(origin.path) != ""
        if (is_newer or is_named) and not needle.equals(other.value) and not prompt.holds(other.value):
            yield Rival(other.value, other, value, was_sent=False, is_sure=True)


def _other_choices(prompt: Prompt, key: str) -> Iterator[Scalar]:
    """What an argument of this name was elsewhere in the session, and what its tool's schema lets it be."""
    for turn in islice(prompt.turn.latest_turns(), _MAX_TURNS):
        given = (leaf for _, call in turn.every_call() for leaf in leaves(call.asked_arguments))
        yield from (value for path, value in given if key_of(path) == key != "")
    yield from (
        each.value
        for each in prompt.turn.sightings
        if each.source == "instructions" and {key, "enum"} <= set(each.path)
    )


def _rivals_in_words(
    choices: Choices, prompt: Prompt, origin: Origin, source: Sighting, value: Scalar
) -> Iterator[Rival]:
    """A plain word has no form to tell its rivals by. They are the argument's other values that stand in an unsent message."""
    key, needle = key_of(origin.path), Needle(value)
    unsent = [each for each in prompt.unsent if source.cause != "input" or not prompt.turn.is_older(each, source)]
    for other in (
        dict.fromkeys(chain(_other_choices(prompt, key), sorted(choices(source.key))))
        if unsent and number_of(value) is None
        else ()
    ):
        message = next((each for each in unsent if Needle(other).span_in(each.value)), None)
        if message and not (needle.equals(other) or needle.span_in(message.value) or prompt.holds(other)):
            yield Rival(
                other,
                message,
                value,
                was_sent=False,
                is_sure=source.cause != "data" or not _was_used(prompt.turn, other),
            )


def rival_in_a_list(prompt: Prompt, origin: Origin) -> Rival | None:
    """For an item that a model picked from a list: an unsent message names a property that only other items have."""
    source, unsent = origin.first, prompt.unsent
    places = [at for at, part in enumerate(source.path) if isinstance(part, int)]
    if not (unsent and places and origin.cause == "data"):
        return None
    at, sent = places[-1], [each for each in prompt.messages if each not in unsent]
    listed = [each for each in prompt.turn.turn_of(source).at(source.event) if each.path[:at] == source.path[:at]]
    own = {each.path[at + 1 :]: each.value for each in listed if each.path[: at + 1] == source.path[: at + 1]}
    for other in islice((each for each in listed if isinstance(each.value, str) and not each.is_a_name), _MAX_LISTED):
        needle, chosen = Needle(other.value), own.get(other.path[at + 1 :])
        if chosen is None or needle.span_in(chosen) or len(str(other.value)) < _MIN_PROPERTY_CHARS:
            continue
        message = next((each for each in unsent if needle.span_in(each.value)), None)
        if message and not any(needle.span_in(each.value) for each in sent):
            is_asked_for_too = any(Needle(chosen).span_in(each.value) for each in prompt.messages)
            return Rival(other.value, message, chosen, was_sent=False, is_sure=not is_asked_for_too)
    return None


def callers_models(turn: History) -> Iterator[tuple[History, Step]]:
    """The model calls that asked for a called run, the nearest first."""
    while turn.caller:
        turn, call = turn.caller
        yield from filter(None, [turn.asker_of(call)])


def rival_of(prompt: Prompt, origin: Origin, choices: Choices) -> Rival | None:
    """The weightiest: one that the model was not sent, and that was meant to replace the value."""
    rivals = [
        rival
        for source, value in sources_of(origin)
        if not isinstance(value, bool)
        for find in (_rivals_said, _rivals_read, partial(_rivals_in_words, choices))
        for rival in islice(find(prompt, origin, source, value), 10)
    ]
    rivals += filter(None, [rival_in_a_list(prompt, origin)])
    return min(rivals, key=lambda rival: (rival.was_sent, not rival.is_sure), default=None)


def rival_in_words(prompt: Prompt, rival: Rival) -> str:
    words = f": {quoted(rival.sighting.value)}" if rival.sighting.value != rival.value else "."
    return (
        f"The model used {quoted(rival.instead_of)} at {step_in_words(prompt.turn, prompt.step.number)}, where it was "
        f"not sent {quoted(rival.value)}. The session had that from {place_of(prompt.turn, rival.sighting)}{words}"
    )


def suspect_unsent(prompt: Prompt, unsent: Sequence[Sighting], weight: Weight) -> Suspect:
    count = "one of the user's messages" if len(unsent) == 1 else f"{len(unsent)} of the user's messages"
    longest = max(unsent, key=lambda message: len(str(message.value)))
    reason = (
        f"At {step_in_words(prompt.turn, prompt.step.number)} the model was not sent {count}, such as "
        f"{quoted(longest.value)} from {place_of(prompt.turn, longest)}."
    )
    return Suspect(prompt.turn, prompt.step.start.id, prompt.step.number, "context", reason, weight)


def _unsent_that_could_matter(prompt: Prompt, origin: Origin) -> Iterator[Suspect]:
    """With no rival to point at. A message can have changed a value only if it is newer than the value's own source."""
    sources = [source for source, _ in sources_of(origin)]
    newer = [
        each for each in prompt.unsent if all(not prompt.turn.is_older(each, s) for s in sources if s.cause == "input")
    ]
    if newer:
        is_from_a_tool = any(source.cause == "data" for source in sources)
        yield suspect_unsent(prompt, newer, Weight.DOUBTFUL if is_from_a_tool else Weight.LIKELY)


def suspects_in_context(turn: History, origin: Origin, call: Call | None, choices: Choices) -> Iterator[Suspect]:
    """For a wrong value that a model chose: it lacked a better one, or it had one and passed it over."""
    if origin.is_altered or (model := model_behind(turn, origin, call)) is None:
        return
    rival = rival_of(prompt := Prompt(*model), origin, choices)
    for callers in (Prompt(*each) for each in callers_models(turn)) if rival is None else ():
        if rival := rival_in_a_list(callers, origin):
            prompt = callers
            break
    if rival and not rival.was_sent:
        weight = Weight.CONTRAST if rival.is_sure else Weight.DOUBTFUL
        step, reason = prompt.step, rival_in_words(prompt, rival)
        yield Suspect(
            prompt.turn,
            step.start.id,
            step.number,
            "context",
            reason,
            weight,
            shown=rival.is_sure,
            choices=choices(origin.first.key),
        )
        return
    if rival and rival.is_sure and call and rival.sighting.cause == "input":
        reason = (
            f"The model passed {quoted(rival.instead_of)} to {call.title} at {step_in_words(turn, call.step.number)}, "
            f"although the user had also given {quoted(rival.value)}: {quoted(rival.sighting.value)}"
        )
        yield decision_behind(turn, call, reason, Weight.LIKELY)
    yield from _unsent_that_could_matter(prompt, origin)
