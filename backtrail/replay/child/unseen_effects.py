"""Notices that a side effect may differ although the agent asked for the same calls, with the same arguments.

None of this is a divergence, since each can be harmless. Each is a reason why a gate cannot call the run the same.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, Final

from backtrail.evidence.steps import Step
from backtrail.producers.capture.circumstances import (
    DATABASE,
    DATABASES_FOLDER,
    EXACT_KEY,
    HELPERS,
    MCP_SERVER,
    NAMED_FILES,
    SET_UP,
    SO_FAR,
    WITHIN_REACH,
    circumstances_of,
    circumstances_within_a_tool,
    of_a_request,
)
from backtrail.producers.capture.own_variables import VARIABLE, hash_of_variable
from backtrail.producers.capture.tool_objects import HANDED_CODE
from backtrail.producers.port.gateway import FileChange, Gateway, HttpRequest, ToolCall
from backtrail.producers.port.transactions import BESIDE_ANOTHER, NEVER_COMMITTED
from backtrail.replay.child.changed_tools import ChangedTools
from backtrail.replay.child.generator_tools import GeneratorTools
from backtrail.replay.child.left_out import LeftOut
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.moved_clock_reads import MovedClockReads
from backtrail.replay.matching.moved_file_reads import MovedFileReads
from backtrail.replay.matching.moved_reads import MovedReads
from backtrail.replay.matching.request_bodies import may_be_read_otherwise
from backtrail.replay.matching.requests import normalised
from backtrail.schemas.bodies import Ambient
from backtrail.schemas.events import Event
from backtrail.schemas.keys import short_hash
from backtrail.schemas.loose_json import members, parse

_NAMED_AGAIN: Final = "what its temporary files hold when a later call is given them"


class UnseenEffects:
    def __init__(self, replay: ReplayState, gateway: Gateway, changed_tools: ChangedTools, left_out: LeftOut) -> None:
        self._replay, self._gateway = replay, gateway
        self._changed_tools, self._left_out = changed_tools, left_out
        self._moved_reads = MovedReads()
        self._moved_file_reads = MovedFileReads(replay.graph, replay.steps)
        self._moved_clock_reads = MovedClockReads(replay.observed.moved_clock_reads)
        self._generator_tools = GeneratorTools(replay.steps, self._replay.doubt)

    def compare_request(self, request: HttpRequest, step: Step) -> None:
        if step.kind != "model" and not getattr(step.start.body, "incidental", False):
            circumstances = partial(of_a_request, self._gateway, request)
            self.compare(ToolCall(step.name, {}, role="http", circumstances=circumstances), step)
            recorded = self._replay.graph.payloads.get(step.start, "request") if self._is_of_other_code else None
            if recorded and may_be_read_otherwise(
                recorded, self._replay.redacted(request.body or b""), request.headers
            ):
                self._replay.doubt(
                    f"{step.title} is sent the same JSON in other bytes, which its server may read otherwise"
                )

    def compare(self, call: ToolCall, step: Step | None) -> None:
        """`step` is the recorded call that answers this one."""
        if not self._replay.has_circumstances:
            return
        # Whether the call is a side effect goes by what the recorder knew of it when it began.
        effect = getattr(step.start.body, "effect", "") if step else ""
        describe = circumstances_within_a_tool if step and step.start.parent else circumstances_of
        now = members(parse(self._replay.encoded(describe(self._gateway, call._replace(effect=effect)))))
        then = self._replay.circumstances_of(step.start) if step else now
        if step and step.part is not None:  # a read that shares its step has no circumstances of its own
            now.pop(BESIDE_ANOTHER, None)
        self._changed_tools.note(call, then, now)
        for name in sorted((now.keys() | then.keys()) - {HELPERS, NAMED_FILES, SET_UP, WITHIN_REACH}):
            # An object that is made on first use, or at start-up, may be there on one side alone.
            absent = None if name.startswith((HANDED_CODE, MCP_SERVER, DATABASE, DATABASES_FOLDER, SO_FAR)) else ""
            old, new = then.get(name, absent), now.get(name, absent)
            if name.startswith(EXACT_KEY):
                self._replay.observed.remarks.update({f"the {name}": "another"} if old and old != new else {})
                continue
            if name.startswith(VARIABLE) and name not in now:  # the replay may have been started with it
                new = hash_of_variable(name.removeprefix(VARIABLE))
            if step and None not in (old, new) and normalised(old) != normalised(new):
                self._replay.doubt(what := f"{step.title} has the same arguments, but not the same {name}")
                if step.start.parent:
                    self._replay.observed.other_circumstances[what] = sha256(normalised(new)).hexdigest()
        if step and not self._replay.is_the_same_release:
            self._changed_tools.compare_what_its_programs_inherit(step)

    def note_order(self, step: Step) -> None:
        """`step` has just been given out as an answer."""
        if self._is_of_other_code:
            self._moved_clock_reads.note_call(step)
        if crossed := self._moved_reads.crossed_by(step):
            read, effect = (each.title for each in crossed)
            self._replay.doubt(f"{read} and {effect} have changed places, so the recorded answer may not hold")

    @property
    def _is_of_other_code(self) -> bool:
        return self._replay.has_circumstances and not self._replay.is_the_same_release

    def hand_out(self, tool: Step, items: Sequence[Any]) -> Iterable[Any]:
        """A generator's recorded items. How far one that only reads is taken makes no difference."""
        acts = tool.number > 0 and (tool.effect or self._left_out.may_have_acted(tool))
        return self._generator_tools.taking(tool, items) if acts and self._is_of_other_code else items

    def note_ambient_read(self, read: Event[Ambient]) -> None:
        if self._is_of_other_code:
            self._moved_clock_reads.note_read(read)

    def note_place_of(self, step: Step) -> None:
        """`step` has just been asked for, whether or not it is then run."""
        if self._is_of_other_code and step.number > 0:
            self._generator_tools.note_call(step)
        if self._is_of_other_code and (path := self._moved_file_reads.moved_by(step)):
            self._replay.doubt(
                f"it now looks at {path} on the other side of a change, so the recorded answer may not hold"
            )

    def note_file_change(self, lane: str, change: FileChange) -> None:
        if self._is_of_other_code:
            self._moved_file_reads.note_change(lane, members(parse(self._replay.encoded(change.arguments))))

    def note_what_only_another_replay_can_judge(self) -> None:
        memo, remarks = self._gateway.memo, self._replay.observed.remarks
        if count := memo.counts[NEVER_COMMITTED] + sum(each.writes for each in list(memo.transactions.values())):
            remarks[NEVER_COMMITTED] = str(count)
        if memo.named_again:
            remarks[_NAMED_AGAIN] = short_hash(" ".join(sorted(memo.named_again)))
