"""Message lists in the style of OpenAI chat, OpenAI Responses or Anthropic, bare or wrapped."""

from typing import Any, Final

from backtrail.errors import InputError
from backtrail.producers.importers.dialogue import Dialogue, Said, chat_call
from backtrail.producers.importers.reading import storable
from backtrail.producers.importers.scores import reward_in
from backtrail.producers.importers.transcript import Importable
from backtrail.schemas.loose_json import members, objects, text_of

_WRAPPERS: Final = ("messages", "traj", "history")
_ITEMS: Final = ("function_call", "function_call_output", "reasoning")  # of the Responses API, which have no role


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and (isinstance(item.get("role"), str) or item.get("type") in _ITEMS)


def as_chat_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The other two styles put calls and their results in items or blocks of their own."""
    chat: list[dict[str, Any]] = []
    for message in messages:
        if isinstance(message.get("role"), str):
            chat += _without_blocks(_with_calls_named(message))
        elif message["type"] == "function_call_output":
            chat.append({"role": "tool", "tool_call_id": message.get("call_id"), "content": message.get("output")})
        elif message["type"] == "function_call":
            asking = chat.pop() if chat and chat[-1]["role"] == "assistant" else {"role": "assistant"}
            call = chat_call(message.get("call_id"), message.get("name"), message.get("arguments"))
            chat.append({**asking, "tool_calls": [*objects(asking.get("tool_calls")), call]})
    return chat


def _without_blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    blocks = objects(message.get("content"))
    uses, results = ([b for b in blocks if b.get("type") == kind] for kind in ("tool_use", "tool_result"))
    if not (uses or results):
        return [message]
    rest = {**message, "content": [b for b in blocks if b.get("type") not in ("tool_use", "tool_result")]}
    if uses:
        rest["tool_calls"] = [chat_call(use.get("id"), use.get("name"), text_of(use.get("input"))) for use in uses]
    answers = [{"role": "tool", "tool_call_id": r.get("tool_use_id"), "content": r.get("content")} for r in results]
    return answers + [rest] * bool(uses or rest["content"])


def _with_calls_named(message: dict[str, Any]) -> dict[str, Any]:
    """Inspect gives a call's name as its `function`, with the arguments beside it."""
    if not any(isinstance(call.get("function"), str) for call in objects(message.get("tool_calls"))):
        return message
    calls = objects(message["tool_calls"])
    return message | {
        "tool_calls": [chat_call(c.get("id"), c.get("function"), text_of(c.get("arguments"))) for c in calls]
    }


def is_a_conversation(item: Any) -> bool:
    return isinstance(item, list) or any(isinstance(members(item).get(name), list) for name in _WRAPPERS)


def read(item: Any, run_id: str, where: str) -> Importable:
    wrapper = next((name for name in _WRAPPERS if isinstance(members(item).get(name), list)), None)
    messages = item[wrapper] if wrapper else item
    if not isinstance(messages, list) or not messages:
        raise InputError(
            f"{where} is in no format that Backtrail reads: a list of chat messages (bare, or under "
            f"{', '.join(_WRAPPERS)}), an ATIF trajectory, OTLP JSON, a Langfuse or LangSmith export, "
            "a Claude Code or Codex session, or an Inspect log"
        )
    if (bad := next((n for n, message in enumerate(messages, 1) if not is_message(message)), None)) is not None:
        raise InputError(f'{where}: message {bad} has no "role"')
    about = storable({name: value for name, value in members(item).items() if name != wrapper})
    said = [Said(message, model=text_of(about.get("model"))) for message in as_chat_messages(storable(messages))]
    session = text_of(about.get("session_id"))
    dialogue = Dialogue(source="messages", agent="conversation", said=said, about=about, session=session)
    return dialogue.importable(run_id, reward_in(about))
