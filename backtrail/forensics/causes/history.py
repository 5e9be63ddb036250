"""Every value that a run met, in order, with who it came from. Earlier turns of its session come first."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Final, Optional

from backtrail.evidence.contents import Passage, Source, leaves, passages
from backtrail.evidence.integrity import REPLAY_TIER
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import calls_inside, step_numbers, steps_of
from backtrail.forensics.causes.calls import Call, calls_of
from backtrail.forensics.causes.knowledge import Known, Ledger
from backtrail.forensics.causes.matching import is_distinctive
from backtrail.forensics.causes.sightings import Cause, Sighting, key_of
from backtrail.providers.reading import content_text
from backtrail.schemas.bodies import Ambient, Body, Gap, Observation, Piece, ToolAction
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
_FRAMING: Final = frozenset(("role", "type", "tool_call_id", "tool_use_id", "call_id"))  # of a message


class History:
    def __init__(self, graph: Lineage, earlier: Optional["History"] = None, *, omits_turns: bool = False) -> None:
        """With `omits_turns`, the session has or may have earlier turns that `earlier` does not hold.

        A history can be the `earlier` of only one other, since they share what the session has met.
        """
        self.graph, self.run_id, self._omits_turns = graph, graph.key.run_id, omits_turns
        self.steps = steps_of(graph)
        self.calls = calls_of(graph, self.steps)
        self.call_at = {call.step.number: call for call in self.calls}
        self._positions = {event.id: position for position, event in enumerate(graph.events)}
        self._own = sorted(self._read(), key=self._order_of)
        self._ledger: Ledger = earlier._ledger if earlier else Ledger()
        self._turns: dict[str, History] = earlier._turns if earlier else {}
        self.number, self._start = len(self._turns), len(self._ledger.sightings)  # among the turns, and their sightings
        self._turns[self.run_id] = self
        self._ledger.sightings += self._own

    def turns(self) -> list["History"]:
        """The session's turns, oldest first, ending with this one."""
        return list(islice(self._turns.values(), self.number + 1))

    def turn_of(self, sighting: Sighting) -> "History":
        return self.turn_named(sighting.run_id)

    def turn_named(self, run_id: str) -> "History":
        return self._turns[run_id]

    @cached_property
    def lacks_payloads(self) -> bool:
        """Whether any task, request, answer or result of this turn's own steps cannot be read."""
        events = (event for event in self.graph.events if not isinstance(event.body, Piece))
        needed = ((event, name) for event in events for name, ref in event.refs.items() if ref["tier"] <= REPLAY_TIER)
        return not self.graph.events or any(self.graph.payloads.get(*payload) is None for payload in needed)

    @property
    def holds_all_that_was_known(self) -> bool:
        """Only then does it mean anything that a value appears nowhere."""
        return not any(turn.lacks_payloads or turn._omits_turns or turn.graph.of(Gap) for turn in self.turns())

    @cached_property
    def _inner_calls(self) -> Mapping[int, Sequence[Call]]:
        numbers, by_step = step_numbers(self.graph), defaultdict(list)
        inner = (step for steps in calls_inside(self.graph).values() for step in steps)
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
        return Known(self._ledger, self._start + bisect_right(self._own, (limit, False), key=self._order_of))

    def _order_of(self, sighting: Sighting) -> tuple[int, bool]:
        return self._positions[sighting.event.id], sighting.source not in ("message", "instructions")

    def at(self, event: Event[Body] | None) -> list[Sighting]:
        if event is None or (position := self._positions.get(event.id)) is None:
            return []
        start = bisect_left(self._own, (position, False), key=self._order_of)
        end = bisect_right(self._own, (position, True), key=self._order_of)
        return [sighting for sighting in self._own[start:end] if sighting.event is event]

    def _read(self) -> Iterator[Sighting]:
        graph, numbers = self.graph, step_numbers(self.graph)
        outermost = [passage for passage in passages(graph) if not passage.event.parent]
        said = {content_text(p.value).strip() for p in outermost if p.role == "user"}
        instructions = {text for p in outermost if p.source == "instructions" for _, text in leaves(p.value)}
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


def history_of(turns: Sequence[Lineage], *, omits_turns: bool = False) -> History:
    """The history of the last of these turns. With `omits_turns`, others may have come before the first."""
    history = History(turns[0], omits_turns=omits_turns)
    for turn in turns[1:]:
        history = History(turn, history)
    return history
