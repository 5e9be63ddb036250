"""Ollama's own API. Its OpenAI-compatible one is recognised as OpenAI's."""

import re
from typing import Final

from backtrail.providers import openai
from backtrail.providers.base import Answer, Json, Prompt, Provider, RequestedCall, Route, json_frames
from backtrail.schemas.loose_json import integer, members, number, objects, text_of


def read_prompt(request: Json) -> Prompt:
    options = members(request.get("options"))
    return openai.read_prompt(request)._replace(
        schema=members(request.get("format")),
        temperature=number(options.get("temperature")),
        top_p=number(options.get("top_p")),
        seed=integer(options.get("seed")),
        max_output_tokens=integer(options.get("num_predict")),
    )


def read_answer(response: bytes) -> Answer:
    answer = Answer()
    for frame in json_frames(response):
        message = members(frame.get("message"))
        answer.model = text_of(frame.get("model")) or answer.model
        answer.text += text_of(message.get("content") or frame.get("response"))
        answer.finish_reason = text_of(frame.get("done_reason")) or answer.finish_reason
        answer.input_tokens = integer(frame.get("prompt_eval_count"), answer.input_tokens)
        answer.output_tokens = integer(frame.get("eval_count"), answer.output_tokens)
        answer.reached_last_event |= frame.get("done") is True
        for call in objects(message.get("tool_calls")):
            function = members(call.get("function"))
            named = (call.get("id"), function.get("name"), function.get("arguments"))
            answer.tool_calls.append(RequestedCall(*map(text_of, named)))
    return answer


# Many applications have an /api/chat of their own, so the body must look like Ollama's too.
PROVIDER: Final = Provider(
    name="ollama",
    routes=(
        Route(re.compile(r"/api/chat/?$"), "ollama_chat", body_has=["model", "messages"]),
        Route(re.compile(r"/api/generate/?$"), "ollama_generate", body_has=["model", "prompt"]),
        Route(re.compile(r"/api/embed(?:dings)?/?$"), "ollama_embed", body_has=["model"]),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
)
