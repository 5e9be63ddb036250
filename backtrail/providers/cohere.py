"""Version 2 of Cohere's chat API. Its requests are shaped like OpenAI's."""

import re
from typing import Final

from backtrail.providers import openai
from backtrail.providers.base import Answer, Json, Prompt, Provider, RequestedCall, Route, json_frames
from backtrail.providers.usage import other_counts
from backtrail.schemas.loose_json import integer, members, number, objects, text_of


def read_prompt(request: Json) -> Prompt:
    return openai.read_prompt(request)._replace(top_p=number(request.get("p")))


def read_answer(response: bytes) -> Answer:
    answer = Answer()
    for frame in json_frames(response):
        whole = members(frame.get("delta")) or frame
        answer.response_id = answer.response_id or text_of(frame.get("id"))
        answer.finish_reason = text_of(whole.get("finish_reason")) or answer.finish_reason
        answer.reached_last_event |= frame.get("type") == "message-end"
        _read_message(answer, members(whole.get("message")))
        if billed := members(members(whole.get("usage")).get("billed_units")):
            _read_billed_units(answer, billed)
    return answer


def _read_message(answer: Answer, message: Json) -> None:
    """Where a whole message has a list, an event of a stream has one item."""
    content, calls = message.get("content"), message.get("tool_calls")
    answer.text += "".join(text_of(part.get("text")) for part in objects(content) or objects([content]))
    for call in objects(calls) or objects([calls]):
        function = members(call.get("function"))
        if function.get("name"):
            answer.tool_calls.append(RequestedCall(text_of(call.get("id")), text_of(function["name"])))
        if answer.tool_calls:
            answer.tool_calls[-1].arguments += text_of(function.get("arguments"))


def _read_billed_units(answer: Answer, billed: Json) -> None:
    """The rest of the usage includes Cohere's own preamble, which is not billed. Counts may be written as 12.0."""
    billed = {name: int(n) if isinstance(n, float) and n.is_integer() else n for name, n in billed.items()}
    answer.input_tokens = integer(billed.get("input_tokens"))
    answer.output_tokens = integer(billed.get("output_tokens"))
    answer.other_usage = other_counts(billed, ("input_tokens", "output_tokens"))


PROVIDER: Final = Provider(
    name="cohere",
    routes=(Route(re.compile(r"/v2/chat/?$"), "cohere_chat", body_has=["model", "messages"]),),
    billed_routes=(
        Route(re.compile(r"/v[12]/(?:rerank|embed)/?$"), "rerank_or_embed"),
        Route(re.compile(r"cohere\.(?:ai|com)/v1/(?:chat|generate|classify)/?$"), "cohere_v1"),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
)
