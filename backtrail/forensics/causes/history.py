"""Every value that a run met, in order, with who it came from. Earlier turns of its session come first."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Final, Optional

from backtrail.evidence.contents import Passage, Scalar, Source, leaves, passages
from backtrail.evidence.description import description_of
from backtrail.evidence.effect_names import sounds_like_an_effect
from backtrail.evidence.integrity import REPLAY_TIER
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.links import called_by, steps_by_link
from backtrail.evidence.steps import Step, calls_inside, step_numbers, steps_of
from backtrail.forensics.causes.calls import Call, calls_of
from backtrail.forensics.causes.knowledge import Known, Ledger
from backtrail.forensics.causes.matching import is_distinctive
from backtrail.forensics.causes.sightings import Cause, Sighting, key_of
from backtrail.providers.reading import content_text
from backtrail.schemas.bodies import ASSUMED, Ambient, Body, Gap, Observation, Piece, ToolAction
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members

_BY_SOURCE: Final[dict[Source, Cause]] = {
    "task": "input",
    "instructions": "release",
    "answer": "model",
    "result": "data",
    "error": "tool",
}
_BY_ROLE: Final[dict[str, Cause]] = {"assistant": "model", "tool": "data", "system": "release", "developer": "release"}
_MAX_TURNS_OF_A_PAUSE: Final = 4
_MAX_TURNS_REPEATED: Final = 3
_FRAMING: Final = frozenset(("role", "type", "tool_call_id", "tool_use_id", "call_id"))  # of a message


class _Family:
    """What the turns of a session and the runs that they called have in common."""

    def __init__(self) -> None:
        self.runs: dict[str, History] = {}
        self.in_question: History | None = None


class History:
    def __init__(
        self,
        graph: Lineage,
        earlier: Optional["History"] = None,
        *,
        omits_turns: bool = False,
        called: Sequence[Lineage] = (),
    ) -> None:
        """With `omits_turns`, the session has or may have earlier turns that `earlier` does not hold. `called` are the
        runs that this one called, directly or not. Each gets a history of its own, since it knew only what it was sent.

        A history can be the `earlier` of only one other, since they share what the session has met.
        """
        self.graph, self.run_id, self.earlier = graph, graph.key.run_id, earlier
        self.caller: tuple[History, Call] | None = None
        self.steps = steps_of(graph)
        self.calls = calls_of(graph, self.steps)
        self.call_at = {call.step.number: call for call in self.calls}
        self._positions = {event.id: position for position, event in enumerate(graph.events)}
        self._ledger: Ledger = earlier._ledger if earlier else Ledger()
        self._values: set[Scalar] = earlier._values if earlier else set()  # that the session's turns have met
        self.sightings = sorted(self._read(), key=self._order_of)
        self._values.update(each.value for each in self.sightings)
        self._omits_turns = omits_turns
        self._family: _Family = earlier._family if earlier else _Family()
        self.number: int = earlier.number + 1 if earlier else 0  # among the turns
        self._start = len(self._ledger.sightings)
        self._family.runs[self.run_id] = self._family.in_question = self
        self._ledger.sightings += self.sightings
        self._called: defaultdict[int, list[History]] = defaultdict(list)
        self._adopt(called)

    def _adopt(self, called: Sequence[Lineage]) -> None:
        """Each run goes beneath the nearest of its callers that is here. Those of one call are in the order of time."""
        graphs = (self.graph, *called) if called else ()
        senders = {link: (graph, step) for graph in graphs for link, step in steps_by_link(graph).items()}
        beneath: defaultdict[str, list[tuple[Lineage, int]]] = defaultdict(list)
        for graph in sorted(called, key=lambda graph: graph.task.time_us if graph.task else 0):
            for caller, step in [senders[link] for link in called_by(graph) if link in senders][:1]:
                beneath[caller.key.run_id].append((graph, step))
        for parent in (adopted := [self]):
            for graph, step in beneath.pop(parent.run_id, ()):
                if call := parent.call_at.get(step):
                    child = History(graph, omits_turns=description_of(graph).session not in ("", self.session))
                    child.caller, child._family = (parent, call), self._family
                    self._family.runs[child.run_id] = child
                    parent._called[step].append(child)
                    adopted.append(child)
            parent._look_again_at_calls_to_runs()

    def _look_again_at_calls_to_runs(self) -> None:
        """A POST is assumed to change something. Where the run that served it is known, that run shows what changed."""
        for call in [self.call_at[step] for step in self._called]:
            requests = [
                each for each in (call, *self.calls_within(call)) if each.is_effect and each.step.role == "http"
            ]
            are_all_served = len(self._called[call.step.number]) >= len(requests)
            if call.step.effect == ASSUMED and are_all_served and not sounds_like_an_effect(call.name):
                self.call_at[call.step.number] = read = call._replace(is_effect=False)
                for child in self._called[call.step.number]:
                    child.caller = (self, read)
        self.calls = list(self.call_at.values())

    @property
    def agent(self) -> str:
        return self.graph.task.body.name if self.graph.task else ""

    @property
    def release(self) -> str:
        return self.graph.task.body.release if self.graph.task else ""

    @cached_property
    def session(self) -> str:
        return (self.caller[0].session if self.caller else "") or description_of(self.graph).session

    @property
    def began_us(self) -> int:
        return self.graph.events[0].time_us if self.graph.events else 0

    @property
    def ending(self) -> Event[Body]:
        return self.graph.outcome or self.graph.events[-1]

    @property
    def top(self) -> "History":
        """The turn that this run served, or else itself."""
        return self.caller[0].top if self.caller else self

    @property
    def is_in_question(self) -> bool:
        """Whether this is the run that a report is about, which its sentences need not name."""
        return self._family.in_question is self

    @property
    def is_an_earlier_turn(self) -> bool:
        """Of the run in question."""
        asked = self._family.in_question
        return asked is not None and asked._ledger is self._ledger and self.number < asked.number

    @property
    def is_alone(self) -> bool:
        return len(self._family.runs) == 1

    def put_in_question(self, run_id: str | None) -> None:
        self._family.in_question = self._family.runs.get(run_id or "")

    def latest_turns(self) -> Iterator["History"]:
        """This one, and then each before it."""
        turn: History | None = self
        while turn:
            yield turn
            turn = turn.earlier

    def called_by(self, call: Call) -> Sequence["History"]:
        """The runs that served a step in other services."""
        return self._called.get(call.step.number, ())

    def with_called_runs(self) -> Iterator["History"]:
        yield self
        for children in self._called.values():
            yield from (run for child in children for run in child.with_called_runs())

    def every_call(self) -> Iterator[tuple["History", Call]]:
        """Each of the run's own, followed by those of the runs that it called."""
        for call in self.calls:
            yield self, call
            yield from (pair for child in self.called_by(call) for pair in child.every_call())

    def calls_so_far(self) -> list[tuple["History", Call]]:
        """Of the whole session, up to the end of this turn."""
        return [pair for turn in reversed(list(self.top.latest_turns())) for pair in turn.every_call()]

    def asker_of(self, call: Call) -> tuple["History", Step] | None:
        """The model call that asked for a call. For one that was approved after a pause, it is in an earlier turn."""
        if asker := self.call_at.get(call.step.number, call).asker:
            return self, asker
        for turn in islice(self.latest_turns(), 1, _MAX_TURNS_OF_A_PAUSE):
            for step in (step for step in reversed(turn.steps) if step.kind == "model"):
                is_asked = call.name in getattr(step.start.body, "tool_calls", ())
                is_done = any(
                    each.asker is step and each.name == call.name and not each.is_paused for each in turn.calls
                )
                return (turn, step) if is_asked and not is_done else None
        return None

    def turn_of(self, sighting: Sighting) -> "History":
        return self.turn_named(sighting.run_id)

    def turn_named(self, run_id: str) -> "History":
        return self._family.runs[run_id]

    def knows(self, run_id: str) -> bool:
        return run_id in self._family.runs

    def _place_of(self, sighting: Sighting) -> tuple[int, int, bool]:
        turn = self.turn_of(sighting)
        return turn.number, *turn._order_of(sighting)

    def is_older(self, sighting: Sighting, other: Sighting) -> bool:
        """Both are of this session's own turns."""
        return self._place_of(sighting) <= self._place_of(other)

    def is_before(self, sighting: Sighting, event: Event[Body] | None) -> bool:
        """As `before` has it."""
        return event is None or self._place_of(sighting) <= (self.number, self._positions[event.id], False)

    @cached_property
    def said(self) -> Sequence[Sighting]:
        """The user's words in this turn. Those of the task are preferred, since code may add to what a model is sent."""
        words = [each for each in self.sightings if each.cause == "input" and len(str(each.value).split(None, 2)) > 1]
        given = [each for each in words if each.source != "message"]
        if given or self.earlier is None:
            return given or words
        known = {each.value for turn in islice(self.latest_turns(), 1, _MAX_TURNS_REPEATED) for each in turn.sightings}
        return [each for each in words if each.value not in known]

    @cached_property
    def lacks_payloads(self) -> bool:
        """Whether any task, request, answer or result of this turn's own steps cannot be read."""
        events = (event for event in self.graph.events if not isinstance(event.body, Piece))
        needed = ((event, name) for event in events for name, ref in event.refs.items() if ref["tier"] <= REPLAY_TIER)
        return not self.graph.events or any(self.graph.payloads.get(*payload) is None for payload in needed)

    @property
    def holds_all_that_was_known(self) -> bool:
        """Only then does it mean anything that a value appears nowhere."""
        return not any(turn.lacks_payloads or turn._omits_turns or turn.graph.of(Gap) for turn in self.latest_turns())

    @cached_property
    def steps_inside(self) -> Mapping[str, Sequence[Step]]:
        """By the event that began a call."""
        return calls_inside(self.graph)

    @cached_property
    def _inner_calls(self) -> Mapping[int, Sequence[Call]]:
        numbers, by_step = step_numbers(self.graph), defaultdict(list)
        inner = (step for steps in self.steps_inside.values() for step in steps)
        numbered = [
            step._replace(number=numbers[step.start.id])
            for step in inner
            if step.start.id in numbers and not getattr(step.start.body, "incidental", False)
        ]
        for call in calls_of(self.graph, sorted(numbered, key=lambda step: self._positions[step.start.id])):
            by_step[call.step.number].append(call)
        return by_step

    @cached_property
    def file_contents(self) -> list[Mapping[str, Any]]:
        """The recorder's notes of what went into files, each with its `path`."""
        notes = (e for e in self.graph.of(ToolAction) if (e.body.role, e.body.name) == ("file", "contents"))
        return [members(self.graph.value(note, "arguments")) for note in notes]

    def calls_within(self, call: Call) -> Sequence[Call]:
        """The calls made inside a step, at any depth. Each has that step's number, and none within it."""
        return () if call.step.start.parent else self._inner_calls.get(call.step.number, ())

    def before(self, event: Event[Body] | None = None) -> Known:
        """All that was known when the event happened, which for a model call includes its request."""
        limit = self._positions[event.id] if event else len(self._positions)
        return Known(self._ledger, self._start + bisect_right(self.sightings, (limit, False), key=self._order_of))

    def _order_of(self, sighting: Sighting) -> tuple[int, bool]:
        return self._positions[sighting.event.id], sighting.source not in ("message", "instructions")

    def at(self, event: Event[Body] | None) -> list[Sighting]:
        if event is None or (position := self._positions.get(event.id)) is None:
            return []
        start = bisect_left(self.sightings, (position, False), key=self._order_of)
        end = bisect_right(self.sightings, (position, True), key=self._order_of)
        return [sighting for sighting in self.sightings[start:end] if sighting.event is event]

    def _read(self) -> Iterator[Sighting]:
        graph, numbers = self.graph, step_numbers(self.graph)
        # A checkpoint only repeats what earlier turns met.
        repeats = {step.end.id for step in self.steps if step.role == "checkpoint" and step.end and self.earlier}
        outermost = [each for each in passages(graph) if not (each.event.parent or each.event.id in repeats)]
        said = {content_text(p.value).strip() for p in outermost if p.role == "user"}
        instructions = {text for p in outermost if p.source == "instructions" for _, text in leaves(p.value)}
        saved_chats = {call.step.end.id for call in self.calls if call.step.end and self._reads_the_chat(call)}
        for passage in outermost:
            cause, value = self._cause_of(passage, said), passage.value
            if passage.source == "task" and getattr(passage.event.body, "source", "") == "messages":
                value = members(value).get("messages")  # the rest is the file's own notes, which the agent never saw
            names = passage.source in ("result", "task")
            for path, leaf in leaves(value, passage.path, with_keys=names):
                is_a_name = names and path[-1:] == (leaf,)
                if (is_a_name and not is_distinctive(leaf)) or (
                    passage.source == "message" and key_of(path) in _FRAMING
                ):
                    continue
                if passage.event.id in saved_chats and leaf in self._values:
                    continue
                yield Sighting(
                    run_id=self.run_id,
                    event=passage.event,
                    step=numbers.get(passage.event.id),
                    cause="release" if passage.source == "task" and leaf in instructions else cause,
                    source=passage.source,
                    path=path,
                    value=leaf,
                    is_a_name=is_a_name,
                )
        for read in (event for event in graph.of(Ambient) if not (event.body.reader or event.parent)):
            cause = "input" if read.body.name.endswith("input") else "data"
            for path, leaf in leaves(graph.value(read, "result")):
                yield Sighting(self.run_id, read, None, cause, "result", path, leaf)

    def _reads_the_chat(self, call: Call) -> bool:
        """Whether the code fetched the session's own messages. Such a read only repeats what earlier turns met."""
        said = {each.value for each in self.earlier.said} if self.earlier and not call.asker else set()
        return bool(said) and any(leaf in said for _, leaf in leaves(call.result))

    def _cause_of(self, passage: Passage, said: Collection[str]) -> Cause:
        body = passage.event.body
        if passage.source == "message":
            return _BY_ROLE.get(passage.role, "input")
        if isinstance(body, Observation) and not passage.event.links:  # an imported message, named by its role
            return _BY_ROLE.get(body.name, "input")
        if passage.source == "result" and self._is_what_the_user_said(passage, said):
            return "input"
        return _BY_SOURCE.get(passage.source, "code")

    def _is_what_the_user_said(self, passage: Passage, said: Collection[str]) -> bool:
        """A tool that fetches the user's next message is no source of data. Its result goes to the model as theirs."""
        if not isinstance(passage.value, str) or passage.value.strip() not in said:
            return False
        return not any(c.step.end is passage.event and (c.asker or c.step.role == "retriever") for c in self.calls)
