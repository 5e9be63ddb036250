"""Codex's session files, which it calls rollouts. Each turn is a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from backtrail.producers.importers.dialogue import INSTRUCTING, Dialogue, Said, chat_call, turns_in, usage_of
from backtrail.producers.importers.transcript import Importable, time_us_of
from backtrail.providers.reading import content_text
from backtrail.schemas.loose_json import members, text_of

Item = dict[str, Any]
_CONTEXT: Final = ("<environment_context>", "<user_instructions>", "# AGENTS.md instructions")  # sent as the user's
_SPEAKERS: Final = {"user_message": "user", "agent_message": "assistant"}


def is_of_this_format(item: Any) -> bool:
    line = members(item)
    return line.get("type") in ("session_meta", "response_item") and isinstance(line.get("payload"), dict)


@dataclass
class _Session:
    about: Item
    items: list[tuple[str, Item, int]] = field(default_factory=list)  # each line's type, payload and time


class _Listener:
    """Gathers a session's items into messages. All that the model says before a result or a count is one answer."""

    def __init__(self, session: _Session) -> None:
        self.said: list[Said] = []
        self._provider, self._model = text_of(session.about.get("model_provider")), ""
        self._answer: Said | None = None  # the latest
        self._total: Any = None  # of tokens, as last counted
        # An event usually repeats a message that is also an item, but some files have only the event.
        self._roles_with_items = [item.get("role") for kind, item, _ in session.items if kind == "response_item"]

    def hear(self, kind: str, item: Item, time_us: int) -> None:
        what = text_of(item.get("type"))
        if kind == "turn_context":
            self._model = text_of(item.get("model")) or self._model
        elif kind == "event_msg" and what == "token_count":
            self._count(members(item.get("info")))
        elif kind == "event_msg" and what in _SPEAKERS and _SPEAKERS[what] not in self._roles_with_items:
            self._message(_SPEAKERS[what], item.get("message"), time_us)
        elif kind == "response_item" and what == "message":
            self._message(text_of(item.get("role")) or "user", item.get("content"), time_us)
        elif kind == "response_item" and what.endswith("_call"):
            self._call(what, item, time_us)
        elif kind == "response_item" and what.endswith("_output"):
            result = {"role": "tool", "tool_call_id": text_of(item.get("call_id")), "content": item.get("output")}
            self.said.append(Said(result, time_us))

    def _open_answer(self, time_us: int) -> Item:
        if self._answer is None or self._answer is not self.said[-1] or self._answer.usage:
            self._answer = Said({"role": "assistant", "content": ""}, time_us, self._model, self._provider)
            self.said.append(self._answer)
        return self._answer.message

    def _message(self, role: str, content: Any, time_us: int) -> None:
        if role == "user" and content_text(content).startswith(_CONTEXT):
            role = "system"
        if role == "assistant":
            answer = self._open_answer(time_us)
            answer["content"] = "\n\n".join(filter(None, (answer["content"], content_text(content))))
        else:
            self.said.append(Said({"role": role, "content": content}, time_us))

    def _call(self, what: str, item: Item, time_us: int) -> None:
        arguments = next((item[name] for name in ("arguments", "input", "action") if name in item), None)
        name, call_id = item.get("name") or what.removesuffix("_call"), item.get("call_id") or item.get("id")
        self._open_answer(time_us).setdefault("tool_calls", []).append(chat_call(call_id, name, text_of(arguments)))

    def _count(self, info: Item) -> None:
        """A count is written again, unchanged, whenever the rate limits are."""
        total, usage = info.get("total_token_usage"), members(info.get("last_token_usage"))
        if usage and self._answer and not self._answer.usage and (total is None or total != self._total):
            self._answer.usage = usage_of(usage)
        self._total = total or self._total


def _runs_of(session: _Session) -> list[Importable]:
    listener, about = _Listener(session), session.about
    for item in session.items:
        listener.hear(*item)
    base = members(about.get("base_instructions")).get("text") or about.get("instructions")
    instructions = [Said({"role": "system", "content": base})] if base else []
    has_begun = any(said.role not in INSTRUCTING for said in listener.said)
    return [
        Dialogue(
            source="codex",
            agent="codex",
            said=instructions + turn,
            session=text_of(about.get("id")),
            release=text_of(about.get("cli_version")),
        ).importable()
        for turn in turns_in(listener.said if has_begun else [])
    ]


def read_file(items: Sequence[Any], where: str) -> list[Importable]:
    sessions = [_Session({})]
    for line in map(members, items):
        kind, payload = text_of(line.get("type")), members(line.get("payload"))
        if kind != "session_meta":
            sessions[-1].items.append((kind, payload, time_us_of(line.get("timestamp"))))
        elif payload.get("id") != sessions[-1].about.get("id"):
            sessions.append(_Session(payload))
    return [run for session in sessions for run in _runs_of(session)]
