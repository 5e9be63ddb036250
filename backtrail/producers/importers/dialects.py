"""Gives the spans of the Vercel AI SDK and of Claude Code the attributes that the GenAI conventions would."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from backtrail.producers.importers.dialogue import usage_with_cache_apart
from backtrail.producers.importers.transcript import parsed
from backtrail.schemas.loose_json import members, objects, text_of

Attributes = Mapping[str, Any]
_METADATA: Final = "ai.telemetry.metadata."
_VERCEL: Final = {
    "gen_ai.agent.name": ("ai.telemetry.functionId",),
    "session.id": (f"{_METADATA}sessionId", f"{_METADATA}session_id", f"{_METADATA}threadId"),
    "user.id": (f"{_METADATA}userId", f"{_METADATA}user_id"),
    "gen_ai.tool.name": ("ai.toolCall.name",),
    "gen_ai.tool.call.id": ("ai.toolCall.id",),
    "gen_ai.request.model": ("ai.model.id",),
    "gen_ai.response.model": ("ai.response.model",),
    "input.value": (
        "ai.prompt.messages",
        "ai.prompt",
        "ai.toolCall.args",
        "ai.toolCall.input",
        "ai.values",
        "ai.value",
    ),
    "output.value": ("ai.toolCall.result", "ai.toolCall.output", "ai.response.text", "ai.response.object"),
    "gen_ai.usage.input_tokens": ("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
    "gen_ai.usage.output_tokens": ("ai.usage.outputTokens", "ai.usage.completionTokens"),
    "gen_ai.usage.cached_tokens": ("ai.usage.inputTokenDetails.cacheReadTokens",),
    "gen_ai.usage.cache_write_tokens": ("ai.usage.inputTokenDetails.cacheWriteTokens",),
}
_VERCEL_KINDS: Final = {"doGenerate": "chat", "doStream": "chat", "doEmbed": "embeddings", "toolCall": "execute_tool"}
_CLAUDE_CODE_ARGUMENTS: Final = ("file_path", "full_command", "skill_name", "subagent_type")


def _from_vercel(given: Attributes) -> dict[str, Any]:
    found = {name: next((given[own] for own in names if own in given), None) for name, names in _VERCEL.items()}
    found["gen_ai.operation.name"] = _VERCEL_KINDS.get(text_of(given["ai.operationId"]).rpartition(".")[2], "agent")
    found["gen_ai.provider.name"] = text_of(given.get("ai.model.provider") or given.get("gen_ai.system")).split(".")[0]
    if found["gen_ai.operation.name"] == "chat":
        calls = [{"type": "tool-call", **call} for call in objects(parsed(given.get("ai.response.toolCalls")))]
        if calls or found["output.value"]:
            found["output.value"] = {"role": "assistant", "content": [found["output.value"] or "", *calls]}
        if isinstance(tools := given.get("ai.prompt.tools"), list):
            found["gen_ai.tool.definitions"] = list(map(parsed, tools))
    named = {own for names in _VERCEL.values() for own in names}
    labels = (name for name in given if name.startswith(_METADATA) and name not in named)
    return found | {f"backtrail.label.{name.removeprefix(_METADATA)}": given[name] for name in labels}


def _from_claude_code(name: str, given: Attributes, events: Sequence[Attributes]) -> dict[str, Any]:
    if name == "interaction":
        return {"gen_ai.operation.name": "agent", "input.value": given.get("user_prompt")}
    if name == "llm_request":
        usage = usage_with_cache_apart(given, "cache_read_tokens", "cache_creation_tokens")
        return {f"gen_ai.usage.{each}": count for each, count in usage.items()} | {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": given.get("model"),
            "output.value": given.get("response.model_output"),
        }
    if name == "tool":
        arguments = {each: given[each] for each in _CLAUDE_CODE_ARGUMENTS if each in given}
        return {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": given.get("tool_name"),
            "gen_ai.tool.call.id": given.get("tool_use_id"),
            "input.value": given.get("tool_input") or arguments or None,
            "output.value": next((members(e["attributes"]) for e in events if e["name"] == "tool.output"), None),
        }
    return {}


def in_common_terms(name: str, given: dict[str, Any], events: Sequence[Attributes]) -> dict[str, Any]:
    """A span's attributes, and what they say under the conventions' names. What it already has under those stands."""
    if "ai.operationId" in given:
        found = _from_vercel(given)
    elif name.startswith("claude_code."):
        found = _from_claude_code(name.removeprefix("claude_code."), given, events)
    else:
        return given
    return {each: value for each, value in found.items() if value is not None} | given
