"""Langfuse's traces: as its pages download them, as its API gives them, or as rows of traces, observations and scores."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.producers.importers.conventions import Span
from backtrail.producers.importers.otlp import importable_trace, run_id_of_trace
from backtrail.producers.importers.scores import GivenScore, given_scores
from backtrail.producers.importers.transcript import Importable, parsed, printed_arguments, start_us_of, time_us_of
from backtrail.providers.messages import read_turns
from backtrail.schemas.loose_json import members, number, objects, parse, text_of

Row = dict[str, Any]
_KINDS: Final = {"GENERATION": "llm", "EMBEDDING": "embedding", "TOOL": "tool", "RETRIEVER": "retriever"}
_ROOT: Final = "trace"  # the id of the span that stands for the trace itself
_CACHE_READS: Final = ("input_cache_read", "input_cached_tokens", "cache_read_input_tokens")
_CACHE_WRITES: Final = ("input_cache_creation", "input_cache_write", "cache_creation_input_tokens")


def _in_camel_case(row: Any) -> Row:
    """Its exports to a bucket spell `traceId` as `trace_id`."""
    return {re.sub("_(.)", lambda found: found[1].upper(), name): value for name, value in members(row).items()}


def _kind_of(row: Row) -> str:
    if "traceId" in row and "startTime" in row and "type" in row and "id" in row:
        return "observation"
    if "traceId" in row and "name" in row and "source" in row and ("value" in row or "stringValue" in row):
        return "score"
    is_a_trace = "id" in row and "timestamp" in row and row.keys() & {"observations", "projectId", "bookmarked"}
    return "trace" if is_a_trace else ""


def _rows_in(item: Any) -> Iterator[Row]:
    row = _in_camel_case(item)
    yield from [row] if _kind_of(row) else ()
    for inner in [
        *objects([row.get("trace")]),
        *(o for name in ("observations", "scores", "data") for o in objects(row.get(name))),
    ]:
        yield from _rows_in(inner)


def is_of_this_format(item: Any) -> bool:
    return any(_rows_in(item))


def _value(text: Any) -> Any:
    """Inputs and outputs may be JSON within text, and that twice over."""
    unquoted = parse(text.encode()) if isinstance(text, str) and text.startswith('"') else None
    return parsed(text if unquoted is None else unquoted)


def _is_a_tools_definition(message: Any) -> bool:
    """Its LangChain handler lists each tool that the model was offered as a message."""
    return members(message).get("role") == "tool" and "function" in members(message.get("content"))


def _usage(row: Row) -> Row:
    """Langfuse counts each token under one name only, so `input` leaves out the cache's and `output` the reasoning."""
    older = {"input": row.get("promptTokens"), "output": row.get("completionTokens")} | members(row.get("usage"))
    given = members(_value(row.get("usageDetails"))) or {
        name: older[name] for name in ("input", "output") if older[name]
    }
    counts = {name: count for name, count in given.items() if number(count) is not None}

    def sum_of(names: Sequence[str]) -> Any:
        return sum(counts[name] for name in names if name in counts) if counts.keys() & set(names) else None

    return {
        "input_tokens": sum_of([name for name in counts if "input" in name or name == "prompt_tokens"]),
        "output_tokens": sum_of([name for name in counts if "output" in name or name == "completion_tokens"]),
        "total_tokens": counts.get("total"),
        "cached_tokens": sum_of(_CACHE_READS),
        "cache_write_tokens": sum_of(_CACHE_WRITES),
        "reasoning_tokens": sum_of(("output_reasoning", "output_reasoning_tokens")),
        "input_audio_tokens": sum_of(("input_audio", "input_audio_tokens")),
        "output_audio_tokens": sum_of(("output_audio", "output_audio_tokens")),
        "cost": members(_value(row.get("costDetails"))).get("total") or row.get("calculatedTotalCost"),
    }


def _kinds_of(observations: Sequence[Row]) -> dict[str, str]:
    """A generation that holds others only wraps them. A plain span is a tool's if a model asked for a tool of its name."""
    by_id = {text_of(row["id"]): row for row in observations}
    kinds = {name: _KINDS.get(text_of(row["type"]).upper(), "chain") for name, row in by_id.items()}
    generations = [by_id[name] for name, kind in kinds.items() if kind == "llm"]
    turns = (turn for row in generations for turn in read_turns(_value(row.get("output")), "assistant"))
    asked = {part.name for turn in turns for part in turn.parts if part.kind == "call"}
    holders: set[str] = set()
    for row in generations:
        while (above := text_of(row.get("parentObservationId"))) in by_id and above not in holders:
            holders.add(above)
            row = by_id[above]
    for name, row in by_id.items():
        parent = by_id.get(text_of(row.get("parentObservationId")), {})
        if kinds[name] == "llm" and name in holders and not _usage(row)["input_tokens"]:
            kinds[name] = "chain"
        elif kinds[name] == "chain" and text_of(row.get("name")) in asked and parent.get("name") != row.get("name"):
            kinds[name] = "tool"
    return kinds


def _span_of(run_id: str, row: Row, kind: str, above: str) -> Span:
    given, output, metadata = _value(row.get("input")), _value(row.get("output")), members(_value(row.get("metadata")))
    given = printed_arguments(given) if kind == "tool" else given
    traced = members(metadata.get("attributes"))  # of the span that it was made from
    attributes = {
        "openinference.span.kind": "tool" if traced.get("ai.toolCall.name") else kind,
        "input.value": [each for each in given if not _is_a_tools_definition(each)] if type(given) is list else given,
        "output.value": output,
        "tool.name": traced.get("ai.toolCall.name"),
        "tool.id": members(output).get("tool_call_id") or traced.get("ai.toolCall.id"),
        "metadata": metadata,
    }
    if kind in ("llm", "embedding"):
        attributes |= {f"gen_ai.usage.{name}": count for name, count in _usage(row).items()} | {
            "llm.model_name": row.get("model") or row.get("providedModelName"),
            "llm.provider": metadata.get("ls_provider"),
            "llm.invocation_parameters": _value(row.get("modelParameters")),
        }
    start_us = start_us_of(row["startTime"])
    return Span(
        trace_id=run_id,
        span_id=text_of(row["id"]),
        parent_id=text_of(row.get("parentObservationId")) or above,
        name=text_of(row.get("name")),
        start_us=start_us,
        end_us=time_us_of(row.get("endTime")) or start_us,
        error=(row.get("statusMessage") or "error") if row.get("level") == "ERROR" else None,
        attributes={name: value for name, value in attributes.items() if value is not None},
        events=[],
        resource={},
    )


def _root_of(run_id: str, trace: Row, spans: Sequence[Span]) -> Span:
    start_us = min(filter(None, [time_us_of(trace["timestamp"]), *(span.start_us for span in spans)]), default=0)
    tags = trace["tags"] if isinstance(trace.get("tags"), list) else []
    attributes = {
        "input.value": _value(trace.get("input")),
        "output.value": _value(trace.get("output")),
        "session.id": trace.get("sessionId"),
        "user.id": trace.get("userId"),
        "deployment.environment": trace.get("environment"),
        "metadata": _value(trace.get("metadata")),
        **({"backtrail.label.tags": ",".join(map(text_of, tags))} if tags else {}),
    }
    end_us = max([start_us, *(span.end_us for span in spans)])
    error = next((span.error for span in spans if span.parent_id == _ROOT and span.end_us == end_us), None)
    resource = {"service.version": trace.get("release") or trace.get("version")}
    return Span(
        run_id, _ROOT, "", text_of(trace.get("name")) or "trace", start_us, end_us, error, attributes, [], resource
    )


def _scores_of(row: Row) -> list[GivenScore]:
    is_in_words = row.get("dataType") not in (None, "NUMERIC", "BOOLEAN") or row.get("value") is None
    author = " ".join(map(text_of, filter(None, ("langfuse", text_of(row["source"]).lower(), row.get("authorUserId")))))
    author += f" on {row['observationId']}" if row.get("observationId") else ""
    value, comment = row.get("stringValue" if is_in_words else "value"), text_of(row.get("comment"))
    return given_scores(text_of(row["name"]), value, author, comment, time_us_of(row.get("timestamp")))


def read_file(items: Sequence[Any], where: str) -> list[Importable]:
    traces: defaultdict[str, defaultdict[str, dict[object, Row]]] = defaultdict(lambda: defaultdict(dict))
    for count, item in enumerate(items, 1):
        if not (rows := list(_rows_in(item))):
            raise InputError(f"{where}: entry {count} is no Langfuse trace, observation or score, as the others are")
        for row in rows:
            own = traces[text_of(row["id" if _kind_of(row) == "trace" else "traceId"])][_kind_of(row)]
            own.setdefault(text_of(row.get("id")) or len(own), {}).update(row)
    runs = []
    for trace_id, own_rows in traces.items():
        run_id, observations = run_id_of_trace(trace_id), list(own_rows["observation"].values())
        kinds, above = _kinds_of(observations), _ROOT if own_rows["trace"] else ""
        spans = [_span_of(run_id, row, kinds[text_of(row["id"])], above) for row in observations]
        spans += [_root_of(run_id, trace, spans) for trace in own_rows["trace"].values()]
        scores = [score for row in own_rows["score"].values() for score in _scores_of(row)]
        runs += [importable_trace(run_id, "langfuse", spans, scores)] if trace_id else []
    return runs
