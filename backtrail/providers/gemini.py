"""Google's generation and embedding APIs, at Google AI or on Vertex AI."""

import re
from collections.abc import Iterator
from typing import Final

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
from backtrail.providers.usage import CUT_SHORT, SEARCH_QUERIES, add_count, check_total, other_counts, terms_in
from backtrail.schemas.loose_json import integer, members, number, objects, text_of

_COUNTED: Final = frozenset(
    f"{kind}TokenCount" for kind in ("prompt", "toolUsePrompt", "cachedContent", "thoughts", "candidates", "total")
)
# The members of a candidate's `groundingMetadata` that show a billed tool at work.
_GROUNDING: Final = {
    "webSearchQueries": SEARCH_QUERIES,
    "imageSearchQueries": "image_search_queries",
    "retrievalQueries": "retrieval_queries",
}


def read_prompt(request: Json) -> Prompt:
    config = members(request.get("generationConfig") or request.get("generation_config"))
    declared = (
        function
        for tool in objects(request.get("tools"))
        for function in objects(tool.get("functionDeclarations") or tool.get("function_declarations"))
    )
    embedded = objects([request.get("content")]) or request.get("requests") or request.get("instances")
    return Prompt(
        system=request.get("systemInstruction") or request.get("system_instruction"),
        turns=as_turns(request.get("contents") or embedded),
        tools=request.get("tools"),
        tool_names=[text_of(function.get("name")) for function in declared],
        schema=config.get("responseSchema") or config.get("responseJsonSchema"),
        temperature=number(config.get("temperature")),
        top_p=number(config.get("topP")),
        seed=integer(config.get("seed")),
        max_output_tokens=integer(config.get("maxOutputTokens")),
        terms=terms_in(request),
    )


def read_answer(response: bytes) -> Answer:
    answer, has_failed = Answer(), False
    groundings: set[tuple[str, str]] = set()  # a stream may repeat them
    for frame in json_frames(response):
        answer.model = text_of(frame.get("modelVersion")) or answer.model
        answer.response_id = text_of(frame.get("responseId")) or answer.response_id
        if usage := members(frame.get("usageMetadata")):
            _read_usage(answer, usage)
        has_failed |= "error" in frame
        for candidate in objects(frame.get("candidates")):
            groundings.update(_groundings(members(candidate.get("groundingMetadata"))))
        if predictions := objects(frame.get("predictions")):
            statistics = (members(members(each.get("embeddings")).get("statistics")) for each in predictions)
            answer.input_tokens = total(*(each.get("token_count") for each in statistics))
        for candidate in objects(frame.get("candidates"))[:1]:
            answer.finish_reason = text_of(candidate.get("finishReason")) or answer.finish_reason
            for part in objects(members(candidate.get("content")).get("parts")):
                _read_part(answer, part)
    answer.reached_last_event = bool(answer.finish_reason)
    for tool, _ in sorted(groundings):
        add_count(answer, tool)
    if has_failed and not answer.finish_reason:
        answer.terms[CUT_SHORT] = "yes"
    return answer


def _groundings(metadata: Json) -> Iterator[tuple[str, str]]:
    """Each use of a tool that Google bills apart from the tokens: the tool, and what it was asked."""
    for member, tool in _GROUNDING.items():
        if isinstance(queries := metadata.get(member), list):
            yield from ((tool, text_of(query)) for query in queries if query)
    chunks = objects(metadata.get("groundingChunks"))
    if any("maps" in chunk for chunk in chunks):
        yield "maps_groundings", ""


def _read_usage(answer: Answer, usage: Json) -> None:
    """Thinking is reported beside the answer's tokens, and is billed as output."""
    answer.input_tokens = total(usage.get("promptTokenCount"), usage.get("toolUsePromptTokenCount"))
    answer.cached_tokens = integer(usage.get("cachedContentTokenCount"))
    answer.reasoning_tokens = integer(usage.get("thoughtsTokenCount"))
    answer.output_tokens = integer(
        total(usage.get("candidatesTokenCount"), answer.reasoning_tokens), answer.reasoning_tokens, answer.output_tokens
    )
    answer.other_usage = other_counts(usage, _COUNTED)
    answer.terms |= terms_in(usage)
    check_total(answer, usage.get("totalTokenCount"))


def _read_part(answer: Answer, part: Json) -> None:
    if call := members(part.get("functionCall")):
        arguments = text_of(call.get("args") or None)
        answer.tool_calls.append(RequestedCall(text_of(call.get("id")), text_of(call.get("name")), arguments))
    elif not part.get("thought"):
        answer.text += text_of(part.get("text"))


PROVIDER: Final = Provider(
    name="gemini",
    routes=(
        Route(re.compile(r"/models/([^/:]+):(?:streamG|g)enerateContent$"), "generate"),
        Route(re.compile(r"/models/([^/:]+):(?:embedContent|batchEmbedContents)$"), "embed_content"),
        Route(re.compile(r"/publishers/google/models/([^/:]*embedding[^/:]*):predict$"), "embed_content"),
    ),
    billed_routes=(
        Route(re.compile(r":(?:batchGenerateContent|asyncBatchEmbedContent)$|/batchPredictionJobs$"), BATCH),
        Route(re.compile(r"/publishers/[^/]+/models/(?!count-tokens)[^/]+:\w*[pP]redict\w*$"), "prediction"),
        Route(re.compile(r"/v1(?:alpha|beta)/models/[^/]+:predict(?:LongRunning)?$"), "prediction"),
        Route(re.compile(r"/(?:endpoints|tunedModels)/[^/]+:(?:streamG|g)enerateContent$"), "tuned_model"),
        Route(re.compile(r"/cachedContents$"), "cache_storage"),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
)
