"""Inspect's logs, as JSON or as the zip that it names `.eval`. Each epoch of each sample is a run."""

import copy
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any, Final

from backtrail.common.compression import inflate
from backtrail.errors import InputError
from backtrail.producers.importers.dialogue import Dialogue, Said, usage_of, usage_with_cache_apart
from backtrail.producers.importers.messages import as_chat_messages, is_message
from backtrail.producers.importers.scores import GivenScore, given_scores
from backtrail.producers.importers.transcript import Importable, content_id, time_us_of
from backtrail.providers.reading import content_text
from backtrail.schemas.loose_json import integer, members, objects, text_of

Json = dict[str, Any]
_GRADES: Final = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}  # correct, partly, incorrect, no answer
_ZSTANDARD: Final = 93  # a zip's method, which zipfile reads only from Python 3.14
_HEADERS: Final = ("header.json", "_journal/start.json")  # an evaluation that did not end has only the second


def is_of_this_format(item: Any) -> bool:
    return "task" in members(members(item).get("eval"))


def _member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.compress_type != _ZSTANDARD:
        return archive.read(entry)
    packed = copy.copy(entry)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, entry.compress_size
    del packed.CRC  # which is of the unpacked bytes
    return inflate(archive.read(packed), "zstd", entry.file_size)


def log_in_zip(data: bytes, where: str, max_bytes: int) -> bytes:
    """The same log as JSON. Raises OverflowError if that would take more than `max_bytes`."""
    try:
        with zipfile.ZipFile(BytesIO(data)) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}  # a sample that was retried comes twice
            if sum(entry.file_size for entry in entries.values()) > max_bytes:
                raise OverflowError
            if not (header := next((entries[name] for name in _HEADERS if name in entries), None)):
                raise InputError(f"{where} is a zip file, but no Inspect log; unpack it, and import its files")
            names = sorted(name for name in entries if name.startswith("samples/") and name.endswith(".json"))
            samples = b",".join(_member(archive, entries[name]) for name in names)
            return _member(archive, header).rstrip().removesuffix(b"}") + b', "samples": [' + samples + b"]}"
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise InputError(f"{where} is a zip file that is damaged, encrypted or cut short") from None


def _with_attachments(value: Any, attachments: Mapping[str, Any]) -> Any:
    if isinstance(value, str) and value.startswith("attachment://"):
        return attachments.get(value.removeprefix("attachment://"), value)
    if isinstance(value, dict):
        return {name: _with_attachments(each, attachments) for name, each in value.items()}
    return [_with_attachments(each, attachments) for each in value] if isinstance(value, list) else value


def _identity(message: Json) -> tuple[str, list[Any]]:
    return content_text(message.get("content")), [call.get("id") for call in objects(message.get("tool_calls"))]


def _said_in(sample: Json, model: str) -> list[Said]:
    """The events say when each of the assistant's messages was made, and at what cost."""
    attachments, events = members(sample.get("attachments")), objects(sample.get("events"))
    calls = [
        (_identity(_with_attachments(members(choice.get("message")), attachments)), event)
        for event in events
        if event.get("event") == "model"
        for choice in objects(members(event.get("output")).get("choices"))[:1]
    ]
    said: list[Said] = []
    for message in _with_attachments([m for m in objects(sample.get("messages")) if is_message(m)], attachments):
        call = next(
            (each for each in calls if message.get("role") == "assistant" and each[0] == _identity(message)), None
        )
        event, error = call[1] if call else {}, members(message.get("error")).get("message")
        calls = [each for each in calls if each is not call]
        spoken = {name: message[name] for name in ("role", "content", "tool_calls", "tool_call_id") if name in message}
        provider, _, name = (text_of(event.get("model")) or model).partition("/")
        usage = members(members(event.get("output")).get("usage"))
        counts = usage_with_cache_apart(usage, "input_tokens_cache_read", "input_tokens_cache_write")
        if usage.get("total_tokens") == (integer(usage.get("input_tokens")) or 0) + (
            integer(usage.get("output_tokens")) or 0
        ):
            counts["input_tokens"] = usage.get("input_tokens")  # older logs count the cache within the input
        time_us = time_us_of((event or (events[0] if events and not said else {})).get("timestamp"))
        for each in as_chat_messages([spoken | {"content": error} if error else spoken]):
            said.append(Said(each, time_us, name or provider, provider if name else "", usage_of(counts), bool(error)))
    return said


def _graded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _graded(each) for name, each in value.items()}
    return _GRADES.get(value, value) if isinstance(value, str) else value


def _scores_in(sample: Json, time_us: int) -> list[GivenScore]:
    scores = ((name, members(score)) for name, score in members(sample.get("scores")).items())
    return [
        given
        for name, score in scores
        for given in given_scores(
            name, _graded(score.get("value")), "inspect", text_of(score.get("explanation")), time_us
        )
    ]


def _run_of(about: Json, sample: Json) -> Importable:
    said, model = _said_in(sample, text_of(about.get("model"))), text_of(about.get("model"))
    used = (integer(members(usage).get("total_tokens")) for usage in members(sample.get("model_usage")).values())
    place = {"sample": sample.get("id"), "epoch": sample.get("epoch")}
    dialogue = Dialogue(
        source="inspect",
        agent=text_of(about["task"]),
        said=said,
        about={name: sample[name] for name in ("target", "metadata") if sample.get(name)},
        release=model,
        labels={"eval": about.get("eval_id") or about.get("run_id"), **place},
        error=text_of(members(sample.get("error")).get("message")),
        tokens=integer(sum(filter(None, used))),
    )
    run_id = content_id(["inspect", about.get("task_id"), about.get("created"), model, place])
    return dialogue.importable(run_id, _scores_in(sample, max((each.time_us for each in said), default=0)))


def read_file(items: Sequence[Any], where: str) -> list[Importable]:
    if not all(map(is_of_this_format, items)):
        raise InputError(f"{where} holds an Inspect log and something else; import them apart")
    if not any(objects(log.get("samples")) for log in items):
        raise InputError(f"{where} is an Inspect log without samples; run the evaluation with --log-samples")
    return [_run_of(log["eval"], sample) for log in items for sample in objects(log.get("samples"))]
