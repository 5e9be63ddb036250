"""Claude Code's session files. Each turn is a run, and so is each turn of a subagent."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import orjson

from backtrail.producers.importers.dialogue import Dialogue, Said, turns_in
from backtrail.producers.importers.messages import as_chat_messages, is_message
from backtrail.producers.importers.transcript import Importable, time_us_of
from backtrail.providers.reading import read_answer
from backtrail.schemas.loose_json import members, objects, text_of

Line = dict[str, Any]


def is_of_this_format(item: Any) -> bool:
    line = members(item)
    return line.get("type") in ("user", "assistant") and "sessionId" in line and is_message(line.get("message"))


def _blocks(content: Any) -> list[Line]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(content)


def _with_answers_joined(lines: Sequence[Line]) -> list[Line]:
    """One answer is written as a line for each block, with results in between. The last line has its final usage."""
    joined: dict[object, Line] = {}
    for at, line in enumerate(lines):
        message = line["message"]
        identity = text_of(message.get("id")) if line["type"] == "assistant" else ""
        if first := joined.get(identity):
            content = _blocks(first["message"].get("content")) + _blocks(message.get("content"))
            first["message"] = first["message"] | message | {"content": content}
        else:
            joined[identity or at] = dict(line)
    return list(joined.values())


def _said_in(line: Line) -> list[Said]:
    message, time_us = line["message"], time_us_of(line.get("timestamp"))
    # The program's own notices are written as the user's messages, or as a model's.
    is_a_notice = line.get("isMeta") or line.get("isCompactSummary") or message.get("model") == "<synthetic>"
    failed = [block.get("tool_use_id") for block in objects(message.get("content")) if block.get("is_error")]
    spoken = {"role": "system" if is_a_notice else message.get("role", line["type"]), "content": message.get("content")}
    return [
        Said(
            each,
            time_us,
            model=text_of(message.get("model")),
            provider="anthropic",
            usage=read_answer("messages", orjson.dumps({"usage": message.get("usage")})),
            has_failed=each["role"] == "tool" and each.get("tool_call_id") in failed,
        )
        for each in as_chat_messages([spoken])
    ]


def read_file(items: Sequence[Any], where: str) -> list[Importable]:
    """Other kinds of line, such as summaries and snapshots of files, are no part of the conversation."""
    threads: defaultdict[tuple[str, str], dict[object, Line]] = defaultdict(dict)
    for at, line in enumerate(filter(is_of_this_format, items)):
        subagent = text_of(line.get("agentId")) or "sidechain" if line.get("isSidechain") else ""
        threads[text_of(line["sessionId"]), subagent].setdefault(text_of(line.get("uuid")) or at, line)
    runs = []
    for (session, subagent), by_id in threads.items():
        lines = list(by_id.values())
        for turn in turns_in([said for line in _with_answers_joined(lines) for said in _said_in(line)]):
            dialogue = Dialogue(
                source="claude-code",
                agent="claude-code-subagent" if subagent else "claude-code",
                said=turn,
                labels={"branch": lines[0].get("gitBranch") or None},
                session=session,
                release=text_of(lines[0].get("version")),
            )
            runs.append(dialogue.importable())
    return runs
