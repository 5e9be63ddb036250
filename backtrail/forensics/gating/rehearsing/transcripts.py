"""Writes what a rehearsal did in one turn as a run's events, in memory, so that it can be read as any run is."""

import dataclasses
from collections.abc import Mapping
from urllib.parse import urlsplit

import orjson

from backtrail.evidence.gathering import gather
from backtrail.evidence.verification import Verification, verify
from backtrail.producers.log.model_outputs import describe_model_call
from backtrail.producers.log.writer import Content, Place, Writer
from backtrail.producers.redaction.redactor import Redactor
from backtrail.providers.base import Api
from backtrail.providers.reading import read_answer, read_prompt, recognise
from backtrail.replay.plan import Made, Observed
from backtrail.schemas.bodies import ASSUMED, OBSERVED, RAISED, Body, Observation, Outcome, SideEffect, Task, ToolAction
from backtrail.schemas.events import EdgeKind, link
from backtrail.schemas.loose_json import integer, members, parse
from backtrail.schemas.values import ENCODING
from backtrail.schemas.wire.bundle import Bundle

_ENCODINGS = {"http": "json", "request": "bytes", "response": "bytes"}


def _contents(payloads: Mapping[str, str]) -> list[Content]:
    return [Content(name, text.encode("latin-1"), _ENCODINGS.get(name, ENCODING)) for name, text in payloads.items()]


def _write_a_model_call(writer: Writer, made: Made, place: Place) -> str:
    asked, answer = (
        {name: text.encode("latin-1") for name, text in side.items()} for side in (made.asked, made.answer)
    )
    target, head = members(parse(asked["http"])), members(parse(answer.get("http", b"")))
    api = recognise(target["method"], target["url"], asked["request"]) or Api("", "", "")
    body = describe_model_call(
        api,
        read_prompt(api.name, parse(asked["request"])),
        read_answer(api.name, answer.get("response", b"")),
        writer.salt,
        str,
        ending=made.ending,
        latency_us=made.latency_us,
        started_seq=writer.seq,
        host=urlsplit(target["url"]).hostname or "",
        status=integer(head.get("status")) or 0,
    )
    payloads = {**made.asked, **made.answer, "http": orjson.dumps(head | target).decode("latin-1")}
    return writer.emit(body, _contents(payloads), place=place)


def _write_a_call(writer: Writer, made: Made, place: Place) -> str:
    effect = (ASSUMED if made.role == "http" else OBSERVED) if made.is_effect else ""
    action = ToolAction(
        made.name, made.role, effect=effect, call_id=made.call_id, links=[made.link] if made.link else []
    )
    began = writer.emit(action, _contents(made.asked), link(EdgeKind.CAUSED, place.parent), place)
    if made.ending:
        end: Body = Observation(made.name, made.ending, made.latency_us)
        end = SideEffect(made.name, made.ending, made.latency_us, effect) if effect else end
        writer.emit(
            end, _contents(made.answer), link(EdgeKind.CAUSED if effect else EdgeKind.OBSERVED_BY, began), place
        )
    return began


def transcript_of(recorded: Verification, observed: Observed, redactor: Redactor) -> Verification:
    """It has the id, the session and the labels of the recorded run."""
    events, key, task = list[bytes](), recorded.evidence.key, recorded.graph.task
    writer = Writer(key, lambda _key, event, _sync: events.append(event), redactor)
    given = observed.task.encode() or (recorded.graph.payloads.get(task, "task") if task else None) or b"null"
    body = dataclasses.replace(task.body if task else Task(), release=observed.release, environment="", tier=3)
    writer.emit(body, [Content("task", given, ENCODING)])
    began: list[str] = []
    for made in observed.made:
        place = Place(parent="" if made.parent is None else began[made.parent])
        if made.role == "model":
            began.append(_write_a_model_call(writer, made, place) if made.ending else "")
        else:
            began.append(_write_a_call(writer, made, place))
    if observed.ending:
        outcome = Content("error" if observed.ending == RAISED else "result", orjson.dumps(observed.outcome), ENCODING)
        writer.emit(Outcome(ending=observed.ending), [outcome] if observed.has_outcome else [])
    writer.close()
    return verify(gather(key, [Bundle(key, events)]), {}, require_trust=False)
