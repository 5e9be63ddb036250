"""LangSmith's runs, which are spans here: as `list_runs` gives them, or as the SDK sends them, in two halves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.producers.importers.conventions import Span
from backtrail.producers.importers.otlp import importable_trace, run_id_of_trace
from backtrail.producers.importers.scores import GivenScore, given_scores
from backtrail.producers.importers.transcript import Importable, printed_arguments, start_us_of, time_us_of
from backtrail.schemas.loose_json import members, objects, text_of

Row = dict[str, Any]
_SESSIONS: Final = (
    "session_id",
    "thread_id",
    "conversation_id",
)  # in metadata; a run's own `session_id` is its project


def is_of_this_format(item: Any) -> bool:
    row = members(item)
    return ("id" in row and "run_type" in row) or any(map(is_of_this_format, objects(row.get("runs"))))


def _rows_in(item: Any) -> Iterator[Row]:
    row = members(item)
    yield from [row] if "id" in row else ()
    for inner in objects(row.get("runs")) + objects(row.get("child_runs")):
        yield from _rows_in(inner)


def _only(value: Any, *names: str) -> Any:
    """What is no mapping is stored under one name, such as `output`."""
    return next(iter(value.values())) if len(members(value)) == 1 and next(iter(value)) in names else value


def _arguments(inputs: Any) -> Any:
    read = printed_arguments(given := _only(inputs, "input"))
    return inputs if read is given else read


def _usage(row: Row) -> Row:
    outputs = members(row.get("outputs"))
    generations = outputs["generations"] if isinstance(outputs.get("generations"), list) else []
    first = next(iter(objects(generations) or objects(next(iter(generations), None))), {})
    message = members(first.get("message"))
    holders = (outputs, members(message.get("kwargs")), message, members(members(row.get("extra")).get("metadata")))
    usage = next((members(each["usage_metadata"]) for each in holders if each.get("usage_metadata")), {})
    plain = members(outputs.get("usage")) or members(members(outputs.get("llm_output")).get("token_usage"))
    read, written = members(usage.get("input_token_details")), members(usage.get("output_token_details"))
    return {
        "input_tokens": usage.get("input_tokens") or row.get("prompt_tokens") or plain.get("prompt_tokens"),
        "output_tokens": usage.get("output_tokens") or row.get("completion_tokens") or plain.get("completion_tokens"),
        "cached_tokens": read.get("cache_read") or members(plain.get("prompt_tokens_details")).get("cached_tokens"),
        "cache_write_tokens": read.get("cache_creation"),
        "reasoning_tokens": written.get("reasoning"),
        "input_audio_tokens": read.get("audio"),
        "output_audio_tokens": written.get("audio"),
        "cost": row.get("total_cost"),
    }


def _span_of(run_id: str, row: Row) -> Span:
    extra, kind = members(row.get("extra")), text_of(row.get("run_type")).lower()
    metadata, asked = members(extra.get("metadata")), members(extra.get("invocation_params"))
    output = _only(row.get("outputs"), "output", "outputs", "documents")
    attributes = {
        "openinference.span.kind": kind or "chain",
        "input.value": _arguments(row.get("inputs")) if kind == "tool" else row.get("inputs"),
        "output.value": output,
        "tool.id": extra.get("tool_call_id") or members(output).get("tool_call_id"),
        "session.id": next(filter(None, map(metadata.get, _SESSIONS)), None),
        "user.id": metadata.get("user_id"),
        "metadata": metadata,
    }
    if kind in ("llm", "embedding"):
        attributes |= {f"gen_ai.usage.{name}": count for name, count in _usage(row).items()} | {
            "llm.model_name": metadata.get("ls_model_name") or asked.get("model") or asked.get("model_name"),
            "llm.provider": metadata.get("ls_provider"),
            "llm.invocation_parameters": asked,
            "gen_ai.tool.definitions": asked.get("tools"),
        }
    start_us = start_us_of(row.get("start_time"))
    return Span(
        trace_id=run_id,
        span_id=text_of(row["id"]),
        parent_id=text_of(row.get("parent_run_id")),
        name=text_of(row.get("name")),
        start_us=start_us,
        end_us=time_us_of(row.get("end_time")) or start_us,
        error=row.get("error"),
        attributes={name: value for name, value in attributes.items() if value is not None},
        events=[],
        resource={"service.version": metadata.get("revision_id")},
    )


def _scores_of(row: Row) -> Iterator[GivenScore]:
    """A run carries only the mean of each kind of feedback, or a count of each category."""
    author, time_us = (
        "langsmith" + (f" on {row['id']}" if row.get("parent_run_id") else ""),
        time_us_of(row.get("end_time")),
    )
    for name, given in members(row.get("feedback_stats")).items():
        mean = members(given).get("avg")
        for value in list(members(members(given).get("values"))) if mean is None else [mean]:
            yield from given_scores(name, value, author, time_us=time_us)


def read_file(items: Sequence[Any], where: str) -> list[Importable]:
    rows: defaultdict[str, Row] = defaultdict(dict)
    for count, item in enumerate(items, 1):
        if not (found := list(_rows_in(item))):
            raise InputError(f'{where}: entry {count} has no "id", as the other LangSmith runs have')
        for row in found:
            rows[text_of(row["id"])].update((name, value) for name, value in row.items() if value is not None)
    traces = defaultdict(list)
    for name, row in rows.items():
        if "id" not in row or (row.get("parent_run_id") and not row.get("trace_id")):
            raise InputError(
                f'{where}: the LangSmith run {name[:40]!r} lacks "id" or "trace_id"; export those fields too'
            )
        traces[run_id_of_trace(text_of(row.get("trace_id")) or name)].append(row)
    return [
        importable_trace(
            run_id, "langsmith", [_span_of(run_id, row) for row in own], [s for row in own for s in _scores_of(row)]
        )
        for run_id, own in traces.items()
    ]
