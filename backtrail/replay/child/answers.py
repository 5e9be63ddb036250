"""A recorded call, as the answer to a replayed one.

Returned, raised, cancelled and missing are four different things.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, repeat, takewhile
from typing import Any, Final

import orjson

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.producers.hooking.guard import raise_to_agent
from backtrail.producers.port.gateway import HttpReply, Live, Scope, Served
from backtrail.producers.port.scope import process
from backtrail.replay.child.schedule import sleep
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.shared_reads import result_of_part
from backtrail.schemas.bodies import BOUNDARY_ROLES, CANCELLED, PAUSED, RAISED, RETURNED
from backtrail.schemas.loose_json import members

_CANCEL_GRACE_S: Final = 5.0
_POLL_S, _MAX_POLLS = 0.002, 500
_FRAMING: Final = ("content-encoding", "content-length")  # bodies are stored decoded and redacted


# A client would check these against the body, which is no longer the one that they were made from.
_OF_THE_BODY: Final = re.compile(r".*(?:checksum|crc32|crc64|md5|digest|x-goog-hash|content-sha256|signature).*")


class Recorded(Served):
    def __init__(
        self, replay: ReplayState, step: Step, *, graph: Lineage | None = None, rework: Callable[[bytes], bytes] = bytes
    ) -> None:
        """In a rehearsal the step may be of another run's `graph`, and `rework` alters its result."""
        if step.end is None:
            replay.lack(
                f"the ending of step {step.number}, {step.title}: the call began, and nothing says how it ended"
            )
        self._replay, self._step, self._end = replay, step, step.end
        self._graph, self._rework = graph, rework
        self.event, self.ending = step.end.id, step.ending
        self.awaited = "awaited" in step.end.refs
        self._reply: HttpReply | None = None
        self._renamed: tuple[str, str] | None = None

    @property
    def lasted_us(self) -> int:
        return self._step.end.time_us - self._step.start.time_us if self._step.end else 0

    def answers_call(self, call_id: str) -> None:
        """A live model gives its tool calls new ids, and a framework's result carries the id of its call."""
        recorded = getattr(self._step.start.body, "call_id", "")
        self._renamed = (recorded, call_id) if recorded and call_id and recorded != call_id else None

    def wait(self) -> None:
        for _ in self._while_messages_are_unread():
            time.sleep(_POLL_S)
        self._replay.schedule.wait(self._step.number)

    def _while_messages_are_unread(self) -> Iterator[None]:
        """Another thread or task may have been reading a program's output while this call was under way."""
        return takewhile(lambda _: self._replay.is_behind(self._step), repeat(None, _MAX_POLLS))

    async def turn(self) -> None:
        if self.ending == CANCELLED:  # the agent's own timeout, or a faster rival, should cancel it again
            await sleep(self._step.latency_s + _CANCEL_GRACE_S)
        for _ in self._while_messages_are_unread():
            await sleep(_POLL_S)
        await self._replay.schedule.turn(self._step.number)

    def skip_turn(self) -> None:
        self._replay.schedule.finish(self._step.number)

    def _payload(self, name: str) -> bytes:
        return self._rework(self._replay.payload(self._end, name, graph=self._graph))

    def _value(self, name: str) -> Any:
        data = self._payload(name)
        if self._renamed and name == "result":
            data = data.replace(orjson.dumps(self._renamed[0]), orjson.dumps(self._renamed[1]))
        return self._replay.restore(self._end, name, data=data)

    def result(self) -> Any:
        if self._step.part is not None and self._graph not in (None, self._replay.graph):
            asked = self._replay.payload(self._step.start, "arguments", graph=self._graph)
            arguments = self._replay.restore(self._step.start, "arguments", data=asked)
            return result_of_part(arguments, self._value("result"), self._step.part)
        if self._step.part is not None:
            return result_of_part(*self._replay.shared_reads(self._step.start.id, self._end.id), self._step.part)
        if self.ending == RETURNED:
            result = self._value("result") if self._step.kind == "tool" else None
            if self._step.role not in BOUNDARY_ROLES:
                self._replay.on_result(self._step.name, result)
            return result
        if self.ending in (RAISED, PAUSED):
            error = self._value("error")
            if not isinstance(error, BaseException):
                self._replay.lack(f"the error of step {self._step.number}, which could not be recorded")
            raise_to_agent(error)
        return self._replay.beyond(
            self._step, f"the original call was {self.ending} here, so what would follow is unknown"
        )

    def changes(self) -> Mapping[str, Any]:
        return dict(self._value("changes")) if "changes" in self._end.refs else {}

    def items(self) -> Iterable[Any]:
        items = list(self._value("items"))
        return items if self._graph else self._replay.hand_out(self._step, items)

    def reply(self) -> HttpReply:
        if self._reply is None:
            self._reply = self._read_reply()
        return self._reply

    def _read_reply(self) -> HttpReply:
        head = members(orjson.loads(self._replay.payload(self._end, "http", graph=self._graph)))
        if not head.get("status"):
            return HttpReply(0, "", (), ())
        body = self._payload("response")
        edges = [edge for edge in accumulate(head.get("chunks", ())) if 0 < edge < len(body)]
        chunks = [body[start:end] for start, end in pairwise([0, *edges, len(body)]) if end > start]
        is_altered = self._end.refs["response"]["redacted"] or "content-encoding" in dict(head["headers"])
        headers = [(name, value) for name, value in head["headers"] if name not in _FRAMING]
        headers = [(name, value) for name, value in headers if not (is_altered and _OF_THE_BODY.fullmatch(name))]
        for name, value in head["headers"]:
            if name == "content-length":
                headers.append((name, str(len(body)) if body and self.ending == RETURNED else value))
        is_whole = self.ending == RETURNED and not process.replays_an_older_run
        encoding = dict(head["headers"]).get("content-encoding", "") if is_whole else ""
        return HttpReply(head["status"], head["reason"], headers, chunks, encoding)


class Overridden(Served):
    """The operator's value in place of an observation. For an HTTP or model call it is the response's body."""

    ending = RETURNED

    def __init__(self, value: Any) -> None:
        self._value = value

    def wait(self) -> None:
        """It has no place in the recorded schedule."""

    skip_turn = wait

    async def turn(self) -> None:
        await sleep(0)

    def result(self) -> Any:
        return self._value

    def items(self) -> Sequence[Any]:
        return self._value if isinstance(self._value, list) else [self._value]

    def reply(self) -> HttpReply:
        body = self._value.encode() if isinstance(self._value, str) else orjson.dumps(self._value)
        return HttpReply(200, "OK", [("content-type", "application/json")], [body])


class MadeUp(Overridden):
    """A response that is not the agent's concern, to a request that the original had no need to make."""

    def __init__(self, reply: HttpReply) -> None:
        super().__init__(None)
        self._reply = reply

    def reply(self) -> HttpReply:
        return self._reply


class Unanswered(Live):
    """The caller goes on by itself, and nothing is recorded."""

    def __init__(self, inner: Scope | None, *, must_stand_in: bool) -> None:
        self.inner, self.is_unanswered = inner, must_stand_in

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        """There is nothing to keep."""
