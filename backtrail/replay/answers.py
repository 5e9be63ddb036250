"""A recorded call, as the answer to a replayed one.

Returned, raised, cancelled and missing are four different things.
"""

import asyncio
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Final

import orjson

from backtrail.producers.gateway import HttpReply, Served
from backtrail.schemas.bodies import CANCELLED, RAISED, RETURNED
from backtrail.schemas.model_calls import members
from backtrail.stream_processors.steps import Step

if TYPE_CHECKING:
    from backtrail.replay.gateway import ReplayGateway

_CANCEL_GRACE_S: Final = 5.0
_FRAMING: Final = ("content-encoding", "content-length")  # bodies are stored decoded and redacted


class Recorded(Served):
    def __init__(self, gateway: "ReplayGateway", step: Step) -> None:
        if step.end is None:
            gateway.lack(
                f"the ending of step {step.number}, {step.title}: the call began, and nothing says how it ended"
            )
        self._gateway, self._step, self._end = gateway, step, step.end
        self.event, self.ending = step.end.id, step.ending
        self.awaited = "awaited" in step.end.refs
        self._reply: HttpReply | None = None

    def wait(self) -> None:
        self._gateway.schedule.wait(self._step.number)

    async def turn(self) -> None:
        if self.ending == CANCELLED:  # the agent's own timeout, or a faster rival, should cancel it again
            await asyncio.sleep(self._step.latency_s + _CANCEL_GRACE_S)
        await self._gateway.schedule.turn(self._step.number)

    def skip_turn(self) -> None:
        self._gateway.schedule.finish(self._step.number)

    def result(self) -> Any:
        if self.ending == RETURNED:
            return self._gateway.restore(self._end, "result") if self._step.kind == "tool" else None
        if self.ending == RAISED:
            error = self._gateway.restore(self._end, "error")
            if not isinstance(error, BaseException):
                self._gateway.lack(f"the error of step {self._step.number}, which could not be recorded")
            raise error
        return self._gateway.beyond(
            self._step, f"the original call was {self.ending} here, so what would follow is unknown"
        )

    def items(self) -> Sequence[Any]:
        return list(self._gateway.restore(self._end, "items"))

    def reply(self) -> HttpReply:
        if self._reply is None:
            self._reply = self._read_reply()
        return self._reply

    def _read_reply(self) -> HttpReply:
        head = members(orjson.loads(self._gateway.payload(self._end, "http")))
        if not head.get("status"):
            return HttpReply(0, "", (), ())
        body = self._gateway.payload(self._end, "response")
        edges = [edge for edge in accumulate(head.get("chunks", ())) if 0 < edge < len(body)]
        chunks = [body[start:end] for start, end in pairwise([0, *edges, len(body)]) if end > start]
        headers = [(name, value) for name, value in head["headers"] if name not in _FRAMING]
        for name, value in head["headers"]:
            if name == "content-length":
                headers.append((name, str(len(body)) if body and self.ending == RETURNED else value))
        return HttpReply(head["status"], head["reason"], headers, chunks)


class Overridden(Served):
    """The operator's value in place of an observation. For an HTTP or model call it is the response's body."""

    ending = RETURNED

    def __init__(self, value: Any) -> None:
        self._value = value

    def wait(self) -> None:
        """It has no place in the recorded schedule."""

    skip_turn = wait

    async def turn(self) -> None:
        await asyncio.sleep(0)

    def result(self) -> Any:
        return self._value

    def items(self) -> Sequence[Any]:
        return self._value if isinstance(self._value, list) else [self._value]

    def reply(self) -> HttpReply:
        body = self._value.encode() if isinstance(self._value, str) else orjson.dumps(self._value)
        return HttpReply(200, "OK", [("content-type", "application/json")], [body])
