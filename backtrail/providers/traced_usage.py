"""Reads tokens, cost and host from a span's attributes, under the many names that instrumentations give them."""

from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import urlsplit

from backtrail.providers.base import Answer, total
from backtrail.providers.usage import TRACED_COST, UNEXPLAINED_TOKENS, amount_in, check_total, other_counts, terms_in
from backtrail.schemas.loose_json import integer, members, objects, text_of

_PREFIXES: Final = ("gen_ai.usage.details.", "gen_ai.usage.", "llm.token_count.", "llm.usage.")
# Each quantity's names, without a prefix and with _ for a dot. The first name that a span has counts.
_NAMES: Final = {
    "input": ("input_tokens", "prompt_tokens", "prompt"),
    "output": ("output_tokens", "completion_tokens", "completion"),
    "total": ("total_tokens", "total"),
    "cached": (
        "cache_read_input_tokens", "cache_read_tokens", "cached_tokens", "input_tokens_cached", "cached_input_tokens",
        "cached_content_tokens", "prompt_details_cache_read", "prompt_details_cache_input",
    ),
    "written": (
        "cache_creation_input_tokens", "cache_write_input_tokens", "cache_write_tokens", "cache_creation_tokens",
        "input_tokens_cache_write", "prompt_details_cache_write",
    ),
    "reasoning": (
        "reasoning_output_tokens", "reasoning_tokens", "output_tokens_reasoning", "thoughts_tokens",
        "completion_details_reasoning",
    ),
    "input_audio_tokens": ("input_audio_tokens", "audio_input_tokens", "audio_prompt_tokens", "prompt_details_audio"),
    "output_audio_tokens": ("output_audio_tokens", "audio_output_tokens", "completion_details_audio"),
    "input_image_tokens": ("input_image_tokens", "image_input_tokens", "image_prompt_tokens", "prompt_details_image"),
    "input_text_tokens": ("input_text_tokens", "text_input_tokens", "text_prompt_tokens", "prompt_details_text"),
    "output_text_tokens": ("output_text_tokens", "text_output_tokens", "text_candidates_tokens", "completion_details_text"),
    TRACED_COST: ("cost", "total_cost", "cost_usd"),
    "input_cost": ("input_cost",),
    "output_cost": ("output_cost",),
}  # fmt: skip
_OTHER_ATTRIBUTES: Final = {
    "llm.cost.total": "cost",
    "operation.cost": "cost",
    "gen_ai.cost.total_cost": "cost",
    "llm.cost.prompt": "input_cost",
    "llm.cost.completion": "output_cost",
    "ai.usage.cachedInputTokens": "cached_tokens",
    "ai.usage.reasoningTokens": "reasoning_tokens",
}
_TIERS: Final = (
    "openai.response.service_tier", "gen_ai.openai.response.service_tier", "gen_ai.response.service_tier",
    "gen_ai.usage.service_tier", "openai.request.service_tier", "gen_ai.openai.request.service_tier",
)  # fmt: skip


def _amounts(attributes: Mapping[str, Any]) -> dict[str, float]:
    """A name under `details` gives way to the same name outside it, which may include more."""
    found: dict[str, float] = {}
    for prefix in _PREFIXES:
        for name, value in attributes.items():
            is_longest_prefix = name.startswith(prefix) and not name.startswith(f"{prefix}details.")
            if is_longest_prefix and (amount := amount_in(value)) is not None:
                found[name.removeprefix(prefix).replace(".", "_")] = amount
    for name, short_name in _OTHER_ATTRIBUTES.items():
        if (amount := amount_in(attributes.get(name))) is not None:
            found.setdefault(short_name, amount)
    return found


def read_traced_usage(attributes: Mapping[str, Any]) -> Answer:
    """An answer that holds only what bears on the cost."""
    amounts, known = _amounts(attributes), dict[str, float]()
    for quantity, names in _NAMES.items():
        if given := [amounts.pop(name) for name in names if name in amounts]:
            known[quantity] = given[0]

    def take(quantity: str) -> int | None:
        return integer(int(known.pop(quantity))) if quantity in known else None

    answer = Answer(
        input_tokens=take("input"),
        output_tokens=take("output"),
        cached_tokens=take("cached"),
        cache_write_tokens=take("written"),
        reasoning_tokens=take("reasoning"),
        terms=terms_in({"service_tier": next(filter(None, map(attributes.get, _TIERS)), None)}),
    )
    in_cache = (answer.cached_tokens or 0) + (answer.cache_write_tokens or 0)
    if in_cache > (answer.input_tokens or 0):  # so the span counts as Anthropic does, with the cache apart
        answer.input_tokens = total(answer.input_tokens, in_cache)
    halves = [known.pop(half) for half in ("input_cost", "output_cost") if half in known]
    if len(halves) == 2:
        known.setdefault(TRACED_COST, sum(halves))
    all_tokens = take("total")
    answer.other_usage = other_counts(amounts | known, ())  # a traced cost of zero means "not known", and is dropped
    check_total(answer, all_tokens)
    return answer


def traced_host(attributes: Mapping[str, Any]) -> str:
    address = text_of(attributes.get("server.address") or attributes.get("gen_ai.openai.api_base"))
    try:
        return urlsplit(address if "//" in address else f"//{address}").hostname or ""
    except ValueError:
        return address


def traced_error_type(attributes: Mapping[str, Any], events: Any) -> str:
    """The class of a failed span's exception without its module, or the HTTP status that stands for it."""
    raised = (members(event.get("attributes")).get("exception.type") for event in objects(events))
    return text_of(attributes.get("error.type") or next(filter(None, raised), "")).rpartition(".")[2]


def span_totals(attributes: Mapping[str, Any]) -> tuple[int | None, float | None]:
    """The tokens and the dollars that an agent's or a tool's span reports for all that happened within it."""
    usage = read_traced_usage(attributes)
    tokens = total(usage.input_tokens or 0, usage.output_tokens, int(usage.other_usage.get(UNEXPLAINED_TOKENS, 0)))
    return tokens or None, usage.other_usage.get(TRACED_COST)
