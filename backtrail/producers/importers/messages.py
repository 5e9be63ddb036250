"""Message lists in the style of OpenAI chat, OpenAI Responses or Anthropic, bare or wrapped."""

from functools import partial
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.producers.importers.reading import storable
from backtrail.producers.importers.transcript import Importable, Target, Transcript, chat_response, reward_in
from backtrail.providers.reading import content_text
from backtrail.schemas.loose_json import members, objects, text_of

_WRAPPERS: Final = ("messages", "traj", "history")
_ITEMS: Final = ("function_call", "function_call_output", "reasoning")  # of the Responses API, which have no role


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and (isinstance(item.get("role"), str) or item.get("type") in _ITEMS)


def _as_chat(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The other two styles put calls and their results in items or blocks of their own."""
    chat: list[dict[str, Any]] = []
    for message in messages:
        if isinstance(message.get("role"), str):
            chat += _without_blocks(message)
        elif message["type"] == "function_call_output":
            chat.append({"role": "tool", "tool_call_id": message.get("call_id"), "content": message.get("output")})
        elif message["type"] == "function_call":
            asking = chat.pop() if chat and chat[-1]["role"] == "assistant" else {"role": "assistant"}
            call = _call(message.get("call_id"), message.get("name"), message.get("arguments"))
            chat.append({**asking, "tool_calls": [*objects(asking.get("tool_calls")), call]})
    return chat


def _without_blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    blocks = objects(message.get("content"))
    uses, results = ([b for b in blocks if b.get("type") == kind] for kind in ("tool_use", "tool_result"))
    if not (uses or results):
        return [message]
    rest = {**message, "content": [b for b in blocks if b.get("type") not in ("tool_use", "tool_result")]}
    if uses:
        rest["tool_calls"] = [_call(use.get("id"), use.get("name"), text_of(use.get("input"))) for use in uses]
    answers = [{"role": "tool", "tool_call_id": r.get("tool_use_id"), "content": r.get("content")} for r in results]
    return answers + [rest] * bool(uses or rest["content"])


def _call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read(item: Any, run_id: str, where: str) -> Importable:
    wrapper = next((name for name in _WRAPPERS if isinstance(members(item).get(name), list)), None)
    messages = item[wrapper] if wrapper else item
    if not isinstance(messages, list) or not messages:
        raise InputError(
            f"{where} is in no format that Backtrail reads: a list of chat messages (bare, or under "
            f"{', '.join(_WRAPPERS)}), an ATIF trajectory, or OTLP JSON"
        )
    if (bad := next((n for n, message in enumerate(messages, 1) if not is_message(message)), None)) is not None:
        raise InputError(f'{where}: message {bad} has no "role"')
    metadata = {name: value for name, value in members(item).items() if name != wrapper}
    write = partial(_write, run_id, _as_chat(storable(messages)), storable(metadata))
    return Importable(run_id, "messages", write, reward_in(metadata))


def _calls(message: dict[str, Any]) -> list[tuple[str, str, Any]]:
    listed = objects(message.get("tool_calls")) + [
        {"function": call} for call in objects([message.get("function_call")])
    ]
    functions = ((call, members(call.get("function")) or call) for call in listed)
    return [
        (text_of(call.get("id")), text_of(f.get("name")), f.get("arguments", f.get("args"))) for call, f in functions
    ]


def _write(run_id: str, messages: list[dict[str, Any]], metadata: dict[str, Any], target: Target) -> None:
    transcript, model = Transcript(target, run_id, ""), text_of(metadata.get("model"))
    opening = next((n for n, message in enumerate(messages) if message["role"] not in ("system", "developer")), 0)
    transcript.begin("conversation", "messages", {"messages": messages[:opening], **metadata})
    transcript.label(session=text_of(metadata.get("session_id")))
    asked: list[tuple[str, str, Any]] = []
    answer = None
    for position, message in list(enumerate(messages))[opening:]:
        role, content = message["role"].strip().lower(), message.get("content")
        if role == "assistant":
            for call_id, name, arguments in asked:  # asked for, with no result in the source
                transcript.action(name, arguments, call_id)
            asked, text = _calls(message), content_text(content)
            transcript.model({"model": model, "messages": messages[:position]}, chat_response(text, asked))
            answer = text or answer
        elif role in ("tool", "function"):
            named = [call for call in asked if call[0] == message.get("tool_call_id")]
            call = (named or asked or [("", text_of(message.get("name")), None)])[0]
            asked = [other for other in asked if other is not call]
            transcript.result(transcript.action(call[1], call[2], call[0]), call[1], content)
        else:
            transcript.heard(role or "user", content)
    for call_id, name, arguments in asked:
        transcript.action(name, arguments, call_id)
    transcript.end(answer)
    transcript.stamp()
