"""Amazon Bedrock: Converse, and InvokeModel, whose bodies are those of the model's own maker."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Final

from backtrail.providers import anthropic, openai
from backtrail.providers.base import (
    BATCH,
    Answer,
    Json,
    Prompt,
    Provider,
    RequestedCall,
    Route,
    as_turns,
    json_frames,
    total,
)
from backtrail.providers.event_stream import Frame, split_frames
from backtrail.providers.usage import add_count, check_total, other_counts, terms_in
from backtrail.schemas.loose_json import integer, members, number, objects, parse, text_of

_METRICS: Final = "amazon-bedrock-invocationMetrics"  # in the last chunk of any invoked model's stream
_COUNTED: Final = frozenset(
    (
        "inputTokens", "outputTokens", "totalTokens", "cacheReadInputTokens", "cacheReadInputTokenCount",
        "cacheWriteInputTokens", "cacheWriteInputTokenCount",
    )
)  # fmt: skip


def read_prompt(request: Json) -> Prompt:
    if "anthropic_version" in request:
        return anthropic.read_prompt(request)
    config = members(request.get("inferenceConfig") or request.get("textGenerationConfig"))
    tools = members(request.get("toolConfig")).get("tools")
    plain = openai.read_prompt(request)
    return plain._replace(
        turns=plain.turns or as_turns(request.get("inputText") or request.get("texts")),
        tools=tools or plain.tools,
        tool_names=[text_of(members(tool.get("toolSpec")).get("name")) for tool in objects(tools)] or plain.tool_names,
        temperature=number(config.get("temperature"), plain.temperature),
        top_p=number(config.get("topP"), plain.top_p),
        max_output_tokens=integer(config.get("maxTokens"), request.get("max_gen_len"), plain.max_output_tokens),
    )


def _chunk_in(frame: Frame) -> bytes | None:
    """InvokeModel wraps each of the model's own events in base64."""
    try:
        return b64decode(members(parse(frame.payload))["bytes"]) if frame.event_type == "chunk" else None
    except (KeyError, TypeError, ValueError):
        return None


def _as_line(json: bytes) -> bytes:
    return b"data:" + json.replace(b"\n", b" ") + b"\n"


def read_answer(response: bytes) -> Answer:
    if frames := split_frames(response)[0]:
        named = (_chunk_in(f) or b'{"%s":%s}' % (f.event_type.encode(), f.payload) for f in frames)
        response = b"".join(map(_as_line, named))
    events = list(json_frames(response))
    first = events[0] if events else {}
    if "type" in first:
        answer = anthropic.read_answer(response)
    else:
        answer = openai.read_answer(response)
        for event in events:
            _read_event(answer, event)
    if metrics := members(events[-1].get(_METRICS) if events else None):
        answer.input_tokens = integer(answer.input_tokens, metrics.get("inputTokenCount"))
        answer.output_tokens = integer(answer.output_tokens, metrics.get("outputTokenCount"))
        answer.reached_last_event = True
    return answer


def _read_event(answer: Answer, event: Json) -> None:
    """A whole Converse response, one event of its stream, or a body in the style of Titan, Llama or Mistral."""
    blocks = objects(members(members(event.get("output")).get("message")).get("content"))
    blocks += objects([members(event.get("contentBlockStart")).get("start")])
    blocks += objects([members(event.get("contentBlockDelta")).get("delta")])
    for block in [*blocks, *objects(event.get("outputs"))]:
        answer.text += text_of(block.get("text"))
        use = members(block.get("toolUse"))
        if "name" in use:
            answer.tool_calls.append(RequestedCall(text_of(use.get("toolUseId")), text_of(use["name"])))
        if use and answer.tool_calls:
            answer.tool_calls[-1].arguments += text_of(use.get("input"))
    result = next(iter(objects(event.get("results"))), event)
    answer.text += text_of(result.get("outputText") or event.get("generation"))
    reason = (members(event.get("messageStop")) or event).get("stopReason") or event.get("stop_reason")
    answer.finish_reason = text_of(reason) or answer.finish_reason
    answer.reached_last_event |= "metadata" in event
    metadata = members(event.get("metadata")) or event
    usage = members(metadata.get("usage"))
    if "inputTokens" in usage:  # which leaves out what was read from the cache, or written to it
        answer.cached_tokens = integer(usage.get("cacheReadInputTokens"), usage.get("cacheReadInputTokenCount"))
        answer.cache_write_tokens = integer(usage.get("cacheWriteInputTokens"), usage.get("cacheWriteInputTokenCount"))
        answer.input_tokens = total(usage["inputTokens"], answer.cached_tokens, answer.cache_write_tokens)
    sent = (event.get("inputTextTokenCount"), event.get("prompt_token_count"))
    made = (usage.get("outputTokens"), result.get("tokenCount"), event.get("generation_token_count"))
    answer.input_tokens = integer(*sent, answer.input_tokens)
    answer.output_tokens = integer(*made, answer.output_tokens)
    if "inputTokens" in usage:
        answer.other_usage = other_counts(usage, _COUNTED)
        answer.terms |= terms_in({**metadata, "speed": members(metadata.get("performanceConfig")).get("latency")})
        check_total(answer, usage.get("totalTokens"))
        if members(metadata.get("trace")).get("guardrail"):
            add_count(answer, "guardrail_assessments")


def redact_stream(response: bytes, redact: Callable[[bytes], bytes]) -> bytes:
    """Redact the events as one text, since a secret can span several, and frame them again with right checksums."""
    frames, rest = split_frames(response)
    if not frames:
        return response
    chunks = list(map(_chunk_in, frames))
    lines = [_as_line(chunk or frame.payload) for frame, chunk in zip(frames, chunks, strict=True)]
    redacted = redact(b"".join(lines)).split(b"\n")[:-1]
    packed = []
    for frame, chunk, before, after in zip(frames, chunks, lines, redacted, strict=True):
        if after != before[:-1]:
            payload = after.removeprefix(b"data:")
            frame = frame._replace(payload=b'{"bytes":"%s"}' % b64encode(payload) if chunk else payload)
        packed.append(frame.packed())
    return b"".join(packed) + rest


PROVIDER: Final = Provider(
    name="bedrock",
    routes=(
        Route(re.compile(r"/model/([^/]+)/converse(?:-stream)?$"), "converse"),
        # An id such as `meta.llama3` has a dot, and an ARN has colons. Any service may have a /model/7/invoke.
        Route(re.compile(r"/model/([^/]*(?:\.|:|%3A)[^/]*)/invoke(?:-with-response-stream)?$"), "invoke"),
    ),
    billed_routes=(
        Route(re.compile(r"/model-invocation-job$"), BATCH),
        Route(re.compile(r"/async-invoke$|/retrieveAndGenerate(?:Stream)?$|/agentAliases/.+/text$"), "bedrock_service"),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
    redact_response=redact_stream,
)
