"""A side effect that one turn made twice, as when a call is tried again although only its answer was lost."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.encounters import Encounter, Encounters, Exposure, Linker, Reach
from backtrail.forensics.causes.harm_rules import OTHER_SOURCES, Reason, Verdict
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, number_of
from backtrail.forensics.causes.stores import is_bookkeeping
from backtrail.forensics.causes.suspects import Suspect, Weight
from backtrail.forensics.causes.wording import quoted, step_in_words
from backtrail.schemas.bodies import ASSUMED
from backtrail.schemas.loose_json import members, text_of

_IS_UNDONE = re.compile(r'(?i)"(?:rollback|abort)\b')

Made = tuple[History, Call]


class Repeat(NamedTuple):
    first: Made
    again: Made
    lost: Made | None  # the call whose failure hid that the first was made

    @property
    def is_sure(self) -> bool:
        """A service that knows a request again gives the same answer, and one that failed may have done nothing."""
        first, again = self.first[1], self.again[1]
        is_an_act = first.asker is not None or first.step.role not in ("database", "file")  # and no line in a log
        if first.failure:
            return is_an_act and _has_written(self.first) and _has_written(self.again)
        return is_an_act and _state(first) == "committed" and first.result != again.result

    @property
    def name(self) -> str:
        """Of a request, that of the tool which made it."""
        run, call = self.again
        return run.call_at.get(call.step.number, call).name

    def in_words(self) -> str:
        (one, first), (other, again) = self.first, self.again
        places = f"at {step_in_words(one, first.step.number)}, and again at {step_in_words(other, again.step.number)}"
        if self.is_sure:
            answers = f"It answered {quoted(text_of(first.result))} and then {quoted(text_of(again.result))}."
            return f"{self.name} went through twice with the same arguments: {places}. {answers}"
        return f"{self.name} may have gone through twice with the same arguments: {places}."


def _state(call: Call) -> str:
    return str(getattr(call.step.end.body, "state", "")) if call.step.end else "unknown"


def _has_written(made: Made) -> bool:
    """Whether rows or a request of its own went through, whatever it then answered."""
    inner = [each for each in made[0].calls_within(made[1]) if each.is_effect]
    wrote_nothing = any(members(each.result).get("rowcount") == 0 for each in inner)
    return (
        bool(inner)
        and not wrote_nothing
        and _state(inner[-1]) == "committed"
        and not _IS_UNDONE.search(text_of(inner[-1].arguments))
    )


def _is_in_doubt(made: Made) -> bool:
    """Whether its caller could not tell that it had worked, though it may have."""
    return _state(made[1]) == "unknown" or (made[1].failure is not None and _has_written(made))


def _effects_in(turn: History) -> Iterator[Made]:
    """Where the runs that served a call are known, they show what it changed. Else so do the requests within it."""
    for run, call in turn.every_call():
        if call.is_effect and not (run.called_by(call) or call.is_paused):
            requests = [each for each in run.calls_within(call) if each.is_effect and each.step.role == "http"]
            yield from ((run, each) for each in (call, *requests))


def _failure_behind(made: Made) -> Made | None:
    """The call itself if its outcome is unknown, or the nearest such call by which its run was reached."""
    run, call = made
    if _is_in_doubt(made):
        return made
    while run.caller:
        run, call = run.caller
        if lost := next((each for each in (*run.calls_within(call), call) if _state(each) == "unknown"), None):
            return run, lost
    return None


@lru_cache(maxsize=4)
def repeats_in(turn: History) -> Sequence[Repeat]:
    """With no failure between them, the second must follow at once, since another call may have undone the first. And two
    POSTs that nobody declared as side effects are then more likely reads."""
    earlier, found = dict[object, Made](), list[Repeat]()
    last_of = dict[bool, Made]()  # among steps, and among the requests within them
    for made in _effects_in(turn):
        run, call = made
        if (_state(call) == "failed" or call.failure) and not _is_in_doubt(made):
            continue
        is_inner = bool(call.step.start.parent)
        first = earlier.setdefault((run.agent, call.intent, is_inner), made)
        is_plain_repeat = first is last_of.get(is_inner) and call.step.effect != ASSUMED
        if first is not made and ((lost := _failure_behind(first)) or is_plain_repeat) and not is_bookkeeping(*made):
            found.append(Repeat(first, made, lost))
        last_of[is_inner] = made if first is made else first
    return found


def _spellings_of(value: str) -> list[Needle]:
    """A customer names an amount in dollars, and a tool often takes cents."""
    number = number_of(value)
    return [Needle(value), *([Needle(round(number * 100))] if number else [])]


def suspect_repeats(history: History, value: str | None = None) -> Iterator[Suspect]:
    """One that has nothing to do with the `value` that is said to be wrong is a weak guess."""
    for repeat in (each for turn in history.top.latest_turns() for each in repeats_in(turn)):
        made = (repeat.first, repeat.again)
        calls = [each for run, call in made for each in (call, run.call_at.get(call.step.number, call))]
        is_related = value is None or any(
            needle.is_in([call.arguments, call.result]) for call in calls for needle in _spellings_of(value)
        )
        run, call = repeat.lost or repeat.again
        reason, weight = repeat.in_words(), Weight.UNSUPPORTED
        if repeat.lost:
            how = f"failed with {quoted(call.failure.text)}" if call.failure else "got no answer"
            reason = f"{call.title} {how} at {step_in_words(run, call.step.number)}, and was tried again. {reason}"
            weight = (Weight.PLAIN_FAULT if repeat.is_sure else Weight.CONTRAST) if is_related else Weight.DOUBTFUL
        elif repeat.is_sure and is_related:
            weight = Weight.DOUBTFUL
        yield Suspect(
            run,
            (call.step.end or call.step.start).id,
            call.step.number,
            "tool" if repeat.lost else "model" if call.asker else "code",
            reason,
            weight,
            shown=is_related and repeat.is_sure and repeat.lost is not None,
            repeated=repeat.name,
        )


class RepeatedEffect(Exposure):
    """The harm is in each repeat. The first call was wanted."""

    def __init__(self, turn: History, name: str) -> None:
        self._name, self.title, self.reach = name, f"a repeat of {name}", Reach(agent=turn.top.agent)

    def _repeats_at(self, run: History, call: Call) -> list[Repeat]:
        own = (each for each in repeats_in(run.top) if each.again[0] is run and each.name == self._name)
        return [each for each in own if each.again[1].step.number == call.step.number]

    def encounters_in(self, history: History) -> list[Encounter]:
        calls = (call for call in history.calls if self._repeats_at(history, call))
        return [Encounter(history.run_id, call, is_in_the_result=False) for call in calls]

    def linker(self, encounters: Encounters) -> Linker:
        def link_to(turn: History, call: Call) -> Verdict:
            for repeat in self._repeats_at(turn, call):
                return Verdict(
                    Reason.RESTS_ON_FAULT if repeat.is_sure else Reason.EFFECT_OUTCOME_UNKNOWN, repeat.in_words()
                )
            if call.name == self._name or turn.called_by(call):
                return OTHER_SOURCES
            return Verdict(Reason.MAY_HAVE_DECIDED, f"it was made after {self._name} had been repeated")

        return link_to
