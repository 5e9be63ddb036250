"""What the turns of one session did after a fault: their side effects, and whatever of them could not be read."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from backtrail.evidence.effect_names import sounds_like_a_read
from backtrail.evidence.steps import Step, incidental_calls
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.calls import Call, is_kept
from backtrail.forensics.causes.exposure import Exposure, Linker
from backtrail.forensics.causes.following import Encounter, Encounters
from backtrail.forensics.causes.harm_rules import Reason, Verdict
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle
from backtrail.forensics.causes.origins import origins_of_value
from backtrail.forensics.causes.wording import quoted
from backtrail.schemas.bodies import ASSUMED, BACKGROUND_TASK, RETURNED, Gap
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import members, text_of

_TRANSACTION_ENDING: Final = re.compile(
    r"(?i)\s*(?:(?P<commit>commit|end)|rollback|abort)(?: work| transaction)?[\s;]*"
)
_CHANGE_OF_ROWS: Final = re.compile(r"(?i)\s*(?:insert|update|delete|replace)\b")


class LaterEffect(NamedTuple):
    described: dict[str, Any]  # for a report
    state: str
    link: Verdict  # whether its arguments rest on the fault


class Aftermath(NamedTuple):
    """Of one turn. It holds no events, so that many can be kept at once."""

    key: StreamKey
    met_it: bool | None  # in this very turn; None if the call that would say so cannot be read
    effects: Sequence[LaterEffect]
    gaps: Sequence[Verdict]
    through: str = ""  # how it may have met the fault, if that was by no call


def _state_of_a_transaction(history: History, write: Call) -> str:
    """Which connection ended a transaction is not recorded, so a rollback counts only if no commit follows."""
    later = [
        call
        for outer in history.calls
        for call in (outer, *history.calls_within(outer))
        if call.step.role == "database" and call.step.name == write.step.name and _follows(call.step, write.step)
    ]
    endings = ((_TRANSACTION_ENDING.fullmatch(text_of(members(c.arguments).get("statement"))), c) for c in later)
    commits = [None if call.failure else bool(ending["commit"]) for ending, call in endings if ending]
    if commits and commits[0]:
        return "committed"
    return "rolled back" if set(commits) == {False} else "uncommitted"


def state_of(history: History, call: Call) -> str:
    """Whether a side effect's change was made: committed, failed, paused, rolled back, uncommitted or unknown."""
    if call.step.end is None:
        return "unknown"
    state: str = getattr(call.step.end.body, "state", "committed" if call.step.ending == RETURNED else "unknown")
    if state == "uncommitted":
        return _state_of_a_transaction(history, call)
    if state == "committed" and call.failure:  # it returned, with a result that says that it failed
        state = "failed"
    inner_states = (state_of(history, inner) for inner in history.calls_within(call) if inner.is_effect)
    is_half_done = state == "failed" and any(each not in ("failed", "rolled back") for each in inner_states)
    may_be_half_done = state == "failed" and (call.step.role == "program" or _is_a_batch(call))
    return "unknown" if is_half_done or may_be_half_done else state


def _is_a_batch(call: Call) -> bool:
    """Several statements, or one for each of several rows. Those before a failure may have been committed."""
    arguments = members(call.arguments) if call.step.role == "database" else {}
    rows = arguments.get("parameters")
    has_several_rows = isinstance(rows, list) and sum(isinstance(row, list | dict) for row in rows) > 1
    return has_several_rows or ";" in text_of(arguments.get("statement")).strip("; \n")


def _follows(call: Step, earlier: Step) -> bool:
    """Calls of different processes have no order but that of their clocks."""
    start, other = call.start, earlier.start
    return start.seq >= other.seq if start.writer == other.writer else start.time_us >= other.time_us


def _is_later(call: Step, since: Sequence[Step] | None) -> bool:
    """`since` has the steps in which the turn met the fault. It is None if the whole turn came after."""
    return since is None or any(_follows(call, step) for step in since)


def _side_effects(history: History, call: Call) -> list[Call]:
    """The call itself or, if it is declared as a read, the changes made inside it. A POST inside a read is a read."""
    if call.is_effect:
        return [call]
    return [inner for inner in history.calls_within(call) if inner.is_effect and inner.step.effect != ASSUMED]


def _later_effect(history: History, call: Call, link: Verdict) -> LaterEffect:
    end, state = call.step.end or call.step.start, state_of(history, call)
    when = datetime.fromtimestamp(min(max(end.time_us / 1e6, 0), 9e9), UTC)
    described = {
        "event_id": end.id,
        "step": call.step.number,
        "name": call.name,
        "state": state,
        "operation_id": getattr(end.body, "operation_id", ""),
        "time": when.strftime("%Y-%m-%d %H:%M:%S.%f"),
        "arguments": call.arguments,
    }
    return LaterEffect(described, state, link)


def _why_unreadable(turn: Verification) -> Verdict | None:
    if not turn.intact:
        return Verdict(Reason.RUN_ALTERED, "the run is damaged or was altered; see `backtrail verify`")
    return None if turn.graph.events else Verdict(Reason.RUN_NOT_STORED, "the run is not in the store")


def _unfollowed_change(history: History, call: Step, since: Sequence[Step] | None) -> str:
    """A library's statements and files are no steps, but it may be storing the agent's data, as pandas does."""
    arguments = members(history.graph.value(call.start, "arguments")) if call.role in ("database", "file") else {}
    path = text_of(arguments.get("path"))
    if (call.role, call.name) == ("file", "store"):  # which stays open, so it may have been written at any time
        return f"it had the store {path} open, and what it wrote there is not recorded"
    if not _is_later(call, since):
        return ""
    if _CHANGE_OF_ROWS.match(text_of(arguments.get("statement"))):
        return f"a library wrote rows to {call.name}, which are not followed"
    is_a_step = (members(each.arguments).get("path") == path for each in history.calls if each.is_effect)
    return f"a library wrote to {path}, which is not followed" if call.name == "contents" and not any(is_a_step) else ""


def _gaps_in(turn: Verification, history: History, since: Sequence[Step] | None, link_to: Linker) -> Iterator[Verdict]:
    """Whatever could hide a side effect of the turn, or the way that a value took. `since` is as for `_is_later`."""
    graph = turn.graph
    if history.lacks_payloads:
        yield Verdict(Reason.PAYLOAD_NOT_KEPT, "some of its requests or results are not kept")
    if graph.task and graph.task.body.source != "native":
        yield Verdict(Reason.EFFECT_NOT_DECLARED, "an imported run does not say which calls changed anything")
    if not turn.assessment.sealed:
        yield Verdict(Reason.RUN_INCOMPLETE, "the run has not ended, or some of its events have not arrived")
    if graph.of(Gap):
        yield Verdict(Reason.RUN_INCOMPLETE, "part of what it did was not recorded; see `backtrail verify`")
    if any(call.name == BACKGROUND_TASK and _is_later(call, since) for call in incidental_calls(graph)):
        yield Verdict(Reason.RUN_INCOMPLETE, "it left a background task, whose work was not recorded")
    for change in filter(None, (_unfollowed_change(history, call, since) for call in incidental_calls(graph))):
        yield Verdict(Reason.EFFECT_NOT_DECLARED, change)
    for call in (call for call in history.calls if _is_later(call.step, since)):
        may_change_something = call.step.role in ("tool", "mcp") and not sounds_like_a_read(call.name)
        if may_change_something and not (call.is_effect or call.failure) and link_to(call).harmed:
            because = f"{call.name} is not declared as a side effect, but {link_to(call).because}"
            yield Verdict(Reason.EFFECT_NOT_DECLARED, because)


def _unreadable_calls(history: History, tool: str) -> list[Encounter]:
    """The steps in which the tool was called, and what it was asked or what it answered is not kept."""

    def is_unreadable(call: Call) -> bool:
        return call.step.name == tool and not is_kept(history.graph, call)

    steps = (call for call in history.calls if any(map(is_unreadable, (call, *history.calls_within(call)))))
    return [Encounter(history.run_id, call) for call in steps]


def aftermath_of(
    exposure: Exposure, turns: Iterable[Verification], candidates: Collection[StreamKey]
) -> Iterator[Aftermath]:
    """Of each turn from the first that met the fault, or may have. `candidates` are those whose rows say that they may."""
    history: History | None = None
    encounters, lacks_an_answer = Encounters(), False
    unread_turn: list[Verdict] = []
    for turn in turns:
        key = turn.evidence.key
        if gap := _why_unreadable(turn):
            if key in candidates or encounters or unread_turn:
                yield Aftermath(key, None if key in candidates else False, [], [gap])
                unread_turn = [Verdict(gap.reason, f"an earlier turn, {key.run_id[:12]}, cannot be read")]
            continue
        history, was_exposed = History(turn.graph, history), bool(encounters)
        seen, unreadable = exposure.encounters_in(history), _unreadable_calls(history, exposure.tool)
        here = [*seen, *(each for each in unreadable if all(each.call is not other.call for other in seen))]
        for encounter in sorted(here, key=lambda each: each.call.step.number):
            encounters.add(encounter)
            lacks_an_answer |= not is_kept(history.graph, encounter.call)
        encounters.is_any_seen |= bool(seen)
        task = turn.graph.task
        ran_the_release = not exposure.tool and task is not None and task.body.release == exposure.release
        if not (encounters or ran_the_release):
            if unread_turn and any(_side_effects(history, call) for call in history.calls):
                yield Aftermath(key, False, [], unread_turn)
            continue
        since = None if was_exposed or ran_the_release else [each.call.step for each in here]
        later = [call for call in history.calls if _is_later(call.step, since)]
        link_to = exposure.linker(history, encounters)
        effects = [_later_effect(history, e, link_to(e)) for call in later for e in _side_effects(history, call)]
        gaps = list(_gaps_in(turn, history, since, link_to)) + (unread_turn if effects else [])
        if unreadable and not seen:
            gaps.insert(0, Verdict(Reason.PAYLOAD_NOT_KEPT, f"what {exposure.tool} answered is not kept"))
        elif effects and lacks_an_answer:
            gaps.append(Verdict(Reason.PAYLOAD_NOT_KEPT, f"what {exposure.tool} answered earlier is not kept"))
        yield Aftermath(key, True if seen or ran_the_release else None if unreadable else False, effects, gaps)


def aftermath_without_a_call(exposure: Exposure, history: History) -> Aftermath | None:
    """Of a run that was not seen to meet the fault. A cache, or an earlier run, may still have given it the value."""
    effects = []
    for effect in (each for call in history.calls for each in _side_effects(history, call)):
        origins = (o for value in exposure.telling_values for o in origins_of_value(history, effect, Needle(value)))
        if unsourced := next((origin for origin in origins if origin.cause in ("code", "model")), None):
            because = f"it used {quoted(unsourced.value)}, which nothing in the run gave it; a cache may have"
            effects.append(_later_effect(history, effect, Verdict(Reason.VALUE_AMBIGUOUS, because)))
    return Aftermath(history.graph.key, None, effects, [], "the same value, from no known source") if effects else None
