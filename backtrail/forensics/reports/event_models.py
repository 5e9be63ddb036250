"""Pydantic models of events and edges: the JSON that `--json` and the console's API give out."""

import dataclasses
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, create_model, model_validator

from backtrail.evidence.verification import Verification
from backtrail.forensics.reports.summary import RunSummary, summarise
from backtrail.schemas.bodies import BODIES, Body
from backtrail.schemas.events import EdgeKind, Event


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _model_of(body: type[Body]) -> type[BaseModel]:
    fields: Any = {field.name: (field.type, getattr(body(), field.name)) for field in dataclasses.fields(body)}
    return create_model(body.__name__, __base__=_Frozen, __doc__=body.__doc__, **fields)


BODY_MODELS = {body.KIND: _model_of(body) for body in BODIES}


class PayloadModel(_Frozen):
    name: str
    encoding: str
    tier: int
    size: int
    digest: str
    withheld: str
    redacted: bool
    lossy: bool


class EdgeModel(_Frozen):
    source: str
    kind: EdgeKind | str
    target: str
    inferred: bool


class EventModel(_Frozen):
    id: str
    kind: str
    hash: str
    time_us: int
    lane: str
    branch: str
    parent: str
    trace_id: str
    span_id: str
    body: dict[str, Any]
    payloads: list[PayloadModel]

    @model_validator(mode="after")
    def _body_fits_kind(self) -> Self:
        if self.kind not in BODY_MODELS:
            raise ValueError(f"unknown kind {self.kind}")
        BODY_MODELS[self.kind].model_validate(self.body)
        return self

    @classmethod
    def of(cls, event: Event[Body]) -> Self:
        shared = {name: getattr(event, name) for name in cls.model_fields if name not in ("hash", "body", "payloads")}
        payloads = [{**ref, "digest": ref["digest"].hex()} for ref in event.refs.values()]
        return cls.model_validate({**shared, "hash": event.hash.hex(), "body": vars(event.body), "payloads": payloads})


class RunDetail(RunSummary):
    events: list[EventModel]
    edges: list[EdgeModel]


def describe_run(verified: Verification, start: int = 0, limit: int | None = None) -> RunDetail:
    graph = verified.graph
    events = graph.events[start:][:limit]
    edges = [EdgeModel(**edge._asdict()) for event in events for edge in graph.edges.get(event.id, ())]
    return RunDetail(**dict(summarise(verified)), events=[EventModel.of(event) for event in events], edges=edges)
