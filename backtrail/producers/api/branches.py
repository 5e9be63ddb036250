"""Blocks that give a run its shape: the branches of a search, and the attempts at an operation."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from backtrail.producers.api.notes import as_number, note
from backtrail.producers.hooking.guard import contained, records_only
from backtrail.producers.port.gateway import Lease, Note, Scope, is_cancellation
from backtrail.producers.port.scope import current, entered
from backtrail.producers.recording.calls import worker_id
from backtrail.producers.values.identity import marked
from backtrail.schemas import bodies
from backtrail.schemas.events import EdgeKind, link
from backtrail.schemas.loose_json import integer


class Branch:
    """A search node. It can be scored, pruned or cancelled inside its block or after it."""

    def __init__(self, scope: Scope | None, opened: bodies.Branch) -> None:
        self._scope, self._opened = scope, opened
        self._ended = False

    @records_only()
    def _change(self, state: str, reason: Any = None, **fields: Any) -> None:
        kind = EdgeKind.CANCELLED if state in ("pruned", "cancelled") else EdgeKind.DERIVED_FROM
        body = dataclasses.replace(self._opened, state=state, **fields)
        note(self._scope, Note(body, {} if reason is None else {"reason": reason}, link(kind, self._opened.node)))
        self._ended |= state != "scored"

    @records_only()
    def score(self, value: float | Mapping[str, float], *, scorer: str = "", cost: float | None = None) -> None:
        """Record a score, or several by name. Each is also a partial result, with its time."""
        given = value if isinstance(value, Mapping) else {"score": value}
        scores = {name: number for name, item in given.items() if (number := as_number(item)) is not None}
        self._change("scored", scores=scores, scorer=marked(scorer), cost=as_number(cost))

    def prune(self, reason: str) -> None:
        self._change("pruned", reason)

    def cancel(self, reason: str) -> None:
        self._change("cancelled", reason)


@contextmanager
def branch(
    name: str, *, parent: Branch | None = None, state: Any = None, policy: str = "", deadline_s: float | None = None
) -> Iterator[Branch]:
    """Record a block as a branch of `parent`, or else of the enclosing branch. `state` is what it starts from."""
    scope = current()
    above = (parent._scope if parent else None) or scope
    node, ending = None, "completed"
    if scope and above:
        with contained("a branch"):
            body = bodies.Branch(name, depth=above.depth + 1, policy=marked(policy), deadline_s=as_number(deadline_s))
            values, links = {} if state is None else {"state": state}, link(EdgeKind.DERIVED_FROM, above.branch)
            opened = note(scope._replace(branch=above.branch), Note(body, values, links))
            inner = scope._replace(branch=opened.event, depth=body.depth)
            node = Branch(inner, dataclasses.replace(body, node=opened.event))
    if node is None:
        yield Branch(None, bodies.Branch())
        return
    try:
        with entered(inner):
            yield node
    except BaseException as error:
        ending = "cancelled" if is_cancellation(error) or isinstance(error, GeneratorExit) else "failed"
        raise
    finally:
        if not node._ended:
            node._change(ending)


class Attempt:
    """One try at an operation. Its result counts as accepted when its block ends, unless it is rejected."""

    def __init__(self, scope: Scope | None, started: bodies.Attempt, event: str = "") -> None:
        self._scope, self._started, self._event = scope, started, event
        self._rejected = False

    @records_only()
    def _change(self, state: str, values: Mapping[str, Any]) -> None:
        body = dataclasses.replace(self._started, state=state)
        note(self._scope, Note(body, values, link(EdgeKind.DERIVED_FROM, self._event)))

    def reject(self, reason: str = "fenced") -> None:
        """Record that the result was refused, inside the block or after it."""
        self._rejected = True
        self._change("rejected", {"reason": reason})


@contextmanager
def attempt(
    operation_id: str,
    *,
    lease_epoch: int | None = None,
    fenced: bool = False,
    worker: str | None = None,
    idempotency_key: str = "",
) -> Iterator[Attempt]:
    """Record a block as one attempt at a logical operation. Side effects in it carry these identities."""
    scope = current()
    tried = None
    if scope:
        with contained("an attempt"):
            label = scope.gateway.redactor.label
            body = bodies.Attempt(
                name=label(str(operation_id)),
                attempt_id=os.urandom(8).hex(),
                state="started",
                worker_id=label(str(worker or worker_id())),
                lease_epoch=integer(lease_epoch),
                fenced=bool(fenced),
            )
            event = note(scope, Note(body)).event
            lease = Lease(
                operation_id=body.name,
                attempt_id=body.attempt_id,
                worker_id=body.worker_id,
                epoch=body.lease_epoch,
                idempotency_key=label(str(idempotency_key)),
                event=event,
            )
            tried = Attempt(scope, body, event)
    if scope is None or tried is None:
        yield Attempt(None, bodies.Attempt())
        return
    try:
        with entered(scope._replace(lease=lease)):
            yield tried
    except BaseException as error:
        tried._change("failed", {"reason": error})
        raise
    if not tried._rejected:
        tried._change("accepted", {})
