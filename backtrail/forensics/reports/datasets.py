"""Writes many runs as JSON Lines, CSV, Parquet or chat data, piece by piece. The fields are part of the public surface."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from itertools import chain
from typing import Any, Final, NamedTuple

import orjson

from backtrail.common.spreadsheets import text_cell
from backtrail.errors import InputError, MissingExtraError
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.loose_json import members, objects, text_of
from backtrail.wording import counted

Fields = dict[str, Any]
# In a table, a column that is text holds JSON where its value is no text.
COLUMNS: Final = {
    "run_id": "string", "tenant": "string", "agent": "string", "release": "string", "session": "string",
    "started": "time", "state": "string", "ending": "string", "is_whole": "bool",
    "input_tokens": "int64", "output_tokens": "int64", "cost_usd": "float64",
    "labels": "string", "task": "string", "answer": "string", "outcome": "string", "error": "string",
    "instructions": "string", "history": "string", "conversation": "string", "calls": "string", "scores": "string",
}  # fmt: skip
_ROW_GROUP_CHARS: Final = 16 * 1024**2


class Exported(NamedTuple):
    run: RecordedRun
    totals: Mapping[str, Any]  # its start, tokens and cost


Groups = Iterable[Iterable[Exported]]  # each is one run, or a session's turns


def _fields_of(each: Exported) -> Fields:
    began_us = min(each.totals["started_us"], 9 * 10**15)
    started = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=began_us) if began_us > 0 else None
    known = {**each.totals, "started": started}
    return {name: getattr(each.run, name) if hasattr(each.run, name) else known[name] for name in COLUMNS}


def _rows(groups: Groups, counts: Counter[str]) -> Iterator[Fields]:
    for each in chain.from_iterable(groups):
        counts["runs"] += 1
        yield _fields_of(each)


def _json_lines(groups: Groups, counts: Counter[str]) -> Iterator[bytes]:
    return (orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in _rows(groups, counts))


def _csv_line(cells: Iterable[Any]) -> bytes:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().encode("utf-8", "replace")


def _csv(groups: Groups, counts: Counter[str]) -> Iterator[bytes]:
    yield "\ufeff".encode() + _csv_line(COLUMNS)  # without that mark, Excel takes UTF-8 for another encoding
    for row in _rows(groups, counts):
        yield _csv_line(text_cell(value) if COLUMNS[name] == "string" else value for name, value in row.items())


class _Outlet(io.RawIOBase):
    """A file whose bytes are taken away as they come."""

    def __init__(self) -> None:
        self._pieces, self._size = list[bytes](), 0

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        self._size += len(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def taken(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def _parquet(groups: Groups, counts: Counter[str]) -> Iterator[bytes]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    kinds = {name: pa.timestamp("us", "UTC") if kind == "time" else kind for name, kind in COLUMNS.items()}
    schema, outlet, held, size = pa.schema(kinds), _Outlet(), list[Fields](), 0
    with pq.ParquetWriter(outlet, schema, compression="zstd") as writer:
        for row in _rows(groups, counts):
            texts = {
                name: text_of(value) for name, value in row.items() if COLUMNS[name] == "string" and value is not None
            }
            held.append(row | texts)
            if (size := size + sum(map(len, texts.values()))) > _ROW_GROUP_CHARS:
                writer.write_table(pa.Table.from_pylist(held, schema))
                held, size = [], 0
                yield outlet.taken()
        writer.write_table(pa.Table.from_pylist(held, schema))
    yield outlet.taken()


def _as_chat(said: Sequence[Fields], asked_at: Mapping[int, int | None], messages: list[Fields]) -> None:
    """Adds to `messages`. The calls that one answer asked for go into that answer, and their results follow it."""
    asking: Fields | None = None
    asking_step = None
    for each in said:
        if each["role"] != "tool":
            messages.append({"role": each["role"], "content": each["text"]})
            asking, asking_step = (messages[-1], each["step"]) if each["role"] == "assistant" else (None, None)
            continue
        step = asked_at.get(each["step"], each["step"])
        if asking is None or step is None or step != asking_step:
            messages.append(asking := {"role": "assistant", "content": None})
        asking_step, call_id = step, f"call_{len(messages)}"
        function = {"name": each["name"], "arguments": text_of(each["arguments"]) or "{}"}
        asking.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": each["text"]})


def _tools_offered(run: RecordedRun) -> list[Fields]:
    """Those of its last model call, in the shape of OpenAI's chat API."""
    request = next((members(step["request"]) for step in reversed(run.steps) if step["role"] == "model"), {})
    tools = (members(tool.get("function")) or tool for tool in objects(request.get("tools")))
    described = (
        {
            "name": tool["name"],
            "description": tool.get("description"),
            "parameters": tool.get("parameters") or tool.get("input_schema"),
        }
        for tool in tools
        if "name" in tool
    )
    return [{"type": "function", "function": {n: v for n, v in each.items() if v}} for each in described]


def _chat(groups: Groups, counts: Counter[str]) -> Iterator[bytes]:
    """A conversation with parts missing, or with no answer, would teach a model the wrong thing, and is left out."""
    for group in groups:
        messages, tools, instructions, is_whole, turns = list[Fields](), list[Fields](), "", True, 0
        for run, _ in group:
            if run.instructions not in ("", instructions):
                instructions = run.instructions
                messages.append({"role": "system", "content": instructions})
            _as_chat(() if turns else run.history, {}, messages)
            _as_chat(run.conversation, {call["step"]: call["asked_at"] for call in run.calls}, messages)
            tools, is_whole, turns = _tools_offered(run) or tools, is_whole and run.is_whole, turns + 1
        is_usable = is_whole and any(message["role"] == "assistant" for message in messages)
        counts["runs" if is_usable else "left_out"] += turns
        if is_usable:
            yield orjson.dumps({"messages": messages} | ({"tools": tools} if tools else {})) + b"\n"


FORMATS: Final[dict[str, Callable[[Groups, Counter[str]], Iterator[bytes]]]] = {
    "jsonl": _json_lines,
    "csv": _csv,
    "parquet": _parquet,
    "chat": _chat,
}


class Dataset:
    """Its bytes, which are made as they are read. `counts` then has how many `runs` it holds, and how many were `left_out`."""

    def __init__(self, groups: Groups, form: str) -> None:
        if form not in FORMATS:
            raise InputError(f"{form!r} is no format for many runs; they are {', '.join(FORMATS)}")
        if form == "parquet" and not find_spec("pyarrow"):
            raise MissingExtraError("parquet", "Parquet")
        self.counts = Counter(runs=0, left_out=0)
        self._pieces = FORMATS[form](groups, self.counts)

    def __iter__(self) -> Iterator[bytes]:
        return self._pieces


def format_of(file_name: str) -> str:
    """The one that its ending names, or else JSON Lines."""
    ending = file_name.lower().rpartition(".")[2]
    return ending if ending in ("csv", "parquet") else "jsonl"


def left_out_in_words(runs: int) -> str:
    return f"left out {counted(runs, 'run')} with no answer from a model, or with parts that are not kept"
