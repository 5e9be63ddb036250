"""What the turns of one session did after a fault: their side effects, and whatever of them could not be read."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from backtrail.evidence.effect_names import sounds_like_a_read
from backtrail.evidence.steps import Step, incidental_calls
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.calls import Call, calls_of, is_kept
from backtrail.forensics.causes.encounters import Encounter, Encounters, Exposure, Linker
from backtrail.forensics.causes.harm_rules import Reason, Verdict
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle
from backtrail.forensics.causes.origins import origins_of_value
from backtrail.forensics.causes.stores import Write, is_bookkeeping, may_write, only_passes_on, write_of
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
    """Of one run. It holds no events, so that many can be kept at once."""

    key: StreamKey
    met_it: bool | None  # in this very turn; None if the call that would say so cannot be read
    effects: Sequence[LaterEffect]
    gaps: Sequence[Verdict]
    through: str = ""  # how it may have met the fault, if that was by no call
    called: Sequence["Aftermath"] = ()  # of the runs that it called, directly or not
    writes: Sequence[Write] = ()  # of values that rest on the fault, which other sessions may read


class Turn(NamedTuple):
    verified: Verification
    called: Sequence[Verification] = ()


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
        saves_the_chat = is_bookkeeping(history, calls_of(history.graph, [call])[0])
        return "" if saves_the_chat else f"a library wrote rows to {call.name}, which are not followed"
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
        # A call that was recorded as a side effect is none here only if the runs that served it show what it changed.
        is_undeclared = (call.step.role in ("tool", "mcp") or bool(history.called_by(call))) and not call.step.effect
        may_change_something = is_undeclared and not (sounds_like_a_read(call.name) or call.is_paused)
        if not may_change_something or call.is_effect or call.failure or not (link := link_to(history, call)).harmed:
            continue
        if not is_bookkeeping(history, call):
            yield Verdict(
                Reason.EFFECT_NOT_DECLARED, f"{call.name} is not declared as a side effect, but {link.because}"
            )


def _unreadable_calls(history: History, tool: str | None) -> list[Encounter]:
    """The steps in which the tool was called, and what it was asked or what it answered is not kept."""

    def is_unreadable(call: Call) -> bool:
        return call.step.name == tool and not is_kept(history.graph, call)

    steps = (call for call in history.calls if any(map(is_unreadable, (call, *history.calls_within(call)))))
    return [Encounter(history.run_id, call) for call in steps]


class _Met(NamedTuple):
    """How one run met the fault."""

    encounters: Sequence[Encounter]  # in the order of their steps
    is_seen: bool  # in one of those, or from its start; else they are only calls that cannot be read
    is_throughout: bool


def _meetings(exposure: Exposure, turn: History) -> dict[str, _Met]:
    """By run, the turn's first. A run also meets the fault in each call to a run that does."""
    met: dict[str, _Met] = {}
    runs = list(turn.with_called_runs())
    for run in reversed(runs):
        seen, is_throughout = exposure.encounters_in(run), exposure.holds_throughout(run)
        found, is_seen = {each.call.step.number: each for each in reversed(seen)}, bool(seen) or is_throughout
        for each in _unreadable_calls(run, exposure.reach.tool):
            found.setdefault(each.call.step.number, each)
        for call in run.calls:
            for inner in (met[child.run_id] for child in run.called_by(call)):
                if inner.encounters or inner.is_throughout:
                    found.setdefault(call.step.number, Encounter(run.run_id, call, is_in_the_result=False))
                    is_seen |= inner.is_seen
        met[run.run_id] = _Met([found[number] for number in sorted(found)], is_seen, is_throughout)
    return {run.run_id: met[run.run_id] for run in runs}


def _is_an_act(run: History, effect: Call, link: Verdict) -> bool:
    """Not the saving of a chat, nor that of a file in which the wrong value merely stayed where it was."""
    if link.harmed is False or run.asker_of(effect):
        return True
    if effect.step.role == "database" and _TRANSACTION_ENDING.fullmatch(
        text_of(members(effect.arguments).get("statement"))
    ):
        return False  # its statements are judged, each with the state that this gives it
    stays = bool(link.carried) and all(only_passes_on(run, effect, value, within_a_file=True) for value in link.carried)
    return not (stays or is_bookkeeping(run, effect))


def _after(
    run: History,
    since: Sequence[Step] | None,
    met: Mapping[str, _Met],
    read: Mapping[str, Verification],
    link_to: Linker,
) -> Iterator[Aftermath]:
    """Of the run, and then of each that it called from the fault on. `since` is as for `_is_later`."""
    later = [call for call in run.calls if _is_later(call.step, since)]
    made = ((effect, link_to(run, effect)) for call in later for effect in _side_effects(run, call))
    effects = [_later_effect(run, effect, link) for effect, link in made if _is_an_act(run, effect, link)]
    stored = (call for call in later if may_write(call) and state_of(run, call) not in ("failed", "rolled back"))
    writes = [write_of(run, call, value) for call in stored for value in link_to(run, call).carried]
    gaps, own = list(_gaps_in(read[run.run_id], run, since, link_to)), met[run.run_id]
    yield Aftermath(run.graph.key, own.is_seen or (None if own.encounters else False), effects, gaps, writes=writes)
    for call in later:
        is_the_first = since is not None and since[0].number == call.step.number
        for child in run.called_by(call):
            inner = met[child.run_id]
            begins_in_it = is_the_first and inner.encounters and not inner.is_throughout
            yield from _after(
                child, [e.call.step for e in inner.encounters] if begins_in_it else None, met, read, link_to
            )


def aftermath_of(exposure: Exposure, turns: Iterable[Turn], candidates: Collection[StreamKey]) -> Iterator[Aftermath]:
    """Of each turn from the first that met the fault, or may have. `candidates` are those whose rows say that they may."""
    history: History | None = None
    encounters, lacks_an_answer, tool = Encounters(), False, exposure.reach.tool
    unread_turn: list[Verdict] = []
    for turn, called in turns:
        key = turn.evidence.key
        if gap := _why_unreadable(turn):
            if key in candidates or encounters or unread_turn:
                yield Aftermath(key, None if key in candidates else False, [], [gap])
                unread_turn = [Verdict(gap.reason, f"an earlier turn, {key.run_id[:12]}, cannot be read")]
            continue
        read = {each.graph.key.run_id: each for each in (turn, *called) if not _why_unreadable(each)}
        graphs = [each.graph for each in read.values() if each is not turn]
        history, was_exposed = History(turn.graph, history, called=graphs), bool(encounters)
        met = _meetings(exposure, history)
        own, unread = met[history.run_id], list(_unread_among(called))
        for run_id, each in met.items():
            for encounter in each.encounters:
                encounters.add(encounter)
                lacks_an_answer |= not is_kept(history.turn_named(run_id).graph, encounter.call)
        encounters.is_any_seen |= own.is_seen
        if not (encounters or own.is_throughout):
            if unread and key in candidates:
                yield Aftermath(key, None, [], unread)
                unread_turn = unread
            elif unread_turn and any(_side_effects(*pair) for pair in history.every_call()):
                yield Aftermath(key, False, [], unread_turn)
            continue
        since = None if was_exposed or own.is_throughout else [each.call.step for each in own.encounters]
        first, *others = _after(history, since, met, read, exposure.linker(encounters))
        has_acted = any(each.effects for each in (first, *others))
        gaps = [*first.gaps, *unread, *(unread_turn if has_acted else ())]
        if first.met_it is None:
            gaps.insert(0, Verdict(Reason.PAYLOAD_NOT_KEPT, f"what {tool} answered is not kept"))
        elif has_acted and lacks_an_answer:
            gaps.append(Verdict(Reason.PAYLOAD_NOT_KEPT, f"what {tool or 'a call'} answered earlier is not kept"))
        yield first._replace(gaps=gaps, called=others)


def _unread_among(called: Sequence[Verification]) -> Iterator[Verdict]:
    for run in called:
        if gap := _why_unreadable(run):
            yield Verdict(gap.reason, f"a run that it called, {run.evidence.key.run_id[:12]}, cannot be read")


def aftermath_without_a_call(exposure: Exposure, history: History) -> Aftermath | None:
    """Of a run that was not seen to meet the fault. A cache, or an earlier run, may still have given it the value."""
    effects = []
    for effect in (each for call in history.calls for each in _side_effects(history, call)):
        origins = (o for value in exposure.telling_values for o in origins_of_value(history, effect, Needle(value)))
        if unsourced := next((origin for origin in origins if origin.cause in ("code", "model")), None):
            because = f"it used {quoted(unsourced.value)}, which nothing in the run gave it; a cache may have"
            effects.append(_later_effect(history, effect, Verdict(Reason.VALUE_AMBIGUOUS, because)))
    return Aftermath(history.graph.key, None, effects, [], "the same value, from no known source") if effects else None
