"""Keeps all that a response says about its bill, including what no reader here understands.

A reader counts five totals: input, output, cached, written to the cache, and reasoning. Every other number in the
provider's usage is kept under the provider's own name for it. Prices are found later, in the processor, so a name that
is unknown today can be priced by a later release.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Final

from backtrail.providers.base import Answer, Json
from backtrail.schemas.loose_json import integer, number, objects, parse, text_of

# Names that we give to what a response shows without counting it.
WEB_SEARCHES: Final = "web_searches"
SEARCH_QUERIES: Final = "search_queries"  # Google's, which some models bill one by one and others once for the call
FILE_SEARCHES: Final = "storage_searches"
CODE_EXECUTIONS: Final = "code_executions"
COMPACTIONS: Final = "compactions"
UNEXPLAINED_TOKENS: Final = "tokens_only_in_the_total"
HEADER_COST: Final = "x-litellm-response-cost"
TRACED_COST: Final = "traced_cost"  # dollars, by the account of an imported trace

# Names of terms.
SERVICE_TIER: Final = "service_tier"
CUT_SHORT: Final = "cut_short"  # the stream ended before its final counts
ERROR_TYPE: Final = "error_type"  # of a call that got no response
REQUEST_KIND: Final = "request_kind"  # of a billed request whose usage no reader takes, such as speech

_TERM_NAMES: Final = {
    "service_tier": SERVICE_TIER,
    "serviceTier": SERVICE_TIER,
    "trafficType": SERVICE_TIER,
    "x-amzn-bedrock-service-tier": SERVICE_TIER,
    "speed": "speed",
    "x-amzn-bedrock-performanceconfig-latency": "speed",
    "inference_geo": "inference_geo",
    "search_context_size": "search_context_size",
}
_LABELS: Final = ("modality", "ttl", "type")  # the members that tell apart the items of a list of counts
# These names go into the hashed part of an event, which can never be erased, so they are held to a plain form.
_PLAIN_NAME: Final = re.compile(r"[\w.-]{1,96}", re.ASCII)
# A usage object with a count of tokens that is not zero. Inside a JSON string its quotes would be escaped.
_TOKENS_USED: Final = re.compile(
    rb'"(?:usage|usageMetadata|billed_units)"\s{0,9}:\s{0,9}\{[^{}]{0,400}?[tT]oken\w{0,9}"\s{0,9}:\s{0,9}[1-9]'
)
_ENDS_BYTES: Final = 16_384
_UNREADABLE: Final = "unreadable"
_MAX_FIELDS: Final = 64
_MAX_DEPTH: Final = 5


def _plain(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else _UNREADABLE


def amount_in(value: Any) -> float | None:
    """A number, also if it is written as text."""
    return number(parse(value.encode("utf-8", "replace")) if isinstance(value, str) and len(value) < 40 else value)


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
    elif depth > _MAX_DEPTH:
        yield _UNREADABLE, 1
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{path}.{name}" if path else name, depth + 1)
    else:
        for item in value:
            labels = [text_of(each[name]) for each in objects([item]) for name in _LABELS if name in each]
            yield from _leaves(item, ".".join([path, *labels[:1]]), depth + 1)


def other_counts(usage: Json, counted: Collection[str]) -> dict[str, float]:
    """The numbers of `usage` by their dotted paths, without those that the reader has `counted` in the five totals.

    A zero is left out, unless it is a cost: that says that the call was free.
    """
    found: dict[str, float] = {}
    rest = {
        name: value
        for name, value in usage.items()
        if not (name in counted and type(value) is int and 0 <= value < 2**63)
    }
    for path, value in _leaves(rest, "", 0) if rest else ():
        if path in counted and (integer(value) or -1) > 0:
            continue
        amount = 1.0 if value is True else amount_in(value)
        if amount or (amount is not None and path in ("cost", "cost.total_cost")):
            name = _plain(path) if len(found) < _MAX_FIELDS else _UNREADABLE
            found[name] = found.get(name, 0.0) + (amount or 0.0)
    return found


def reports_tokens(response: bytes) -> bool:
    """Whether a response of any shape looks like a model's. Usage stands near the start or the end of one."""
    return any(_TOKENS_USED.search(part) for part in {response[:_ENDS_BYTES], response[-_ENDS_BYTES:]})


def add_count(answer: Answer, name: str, count: float = 1) -> None:
    name = _plain(name) if len(answer.other_usage) < _MAX_FIELDS else _UNREADABLE
    answer.other_usage[name] = answer.other_usage.get(name, 0.0) + count


def terms_in(holder: Mapping[str, Any]) -> dict[str, str]:
    """The members of a request, a response or its usage that choose among a model's prices."""
    found: dict[str, str] = {}
    for name, term in () if _TERM_NAMES.keys().isdisjoint(holder) else _TERM_NAMES.items():
        if value := holder.get(name):
            found[term] = _plain(text_of(value.get("type") if isinstance(value, dict) else value).lower())
    return found


def check_total(answer: Answer, total: Any) -> None:
    """Some servers count reasoning beside the output and not within it. Any other excess is of an unknown kind."""
    output, reasoning = answer.output_tokens or 0, answer.reasoning_tokens or 0
    excess = (integer(total) or 0) - (answer.input_tokens or 0) - output
    if reasoning > 0 and (excess >= reasoning or reasoning > output):
        answer.output_tokens, excess = integer(output + reasoning), excess - reasoning
    if excess > 0:
        answer.other_usage[UNEXPLAINED_TOKENS] = float(excess)


def billing_fields(
    answer: Answer,
    asked_terms: Mapping[str, str] | None = None,
    headers: Iterable[tuple[str, str]] = (),
    error_type: str = "",
) -> dict[str, Any]:
    """The fields of a `ModelOutput` that decide its cost. What the response says of a term overrides the request."""
    replied = dict(headers)
    other_usage = dict(answer.other_usage)
    # LiteLLM sends zero for a model whose price it does not know.
    if HEADER_COST in replied and (cost := amount_in(replied[HEADER_COST])):
        other_usage[HEADER_COST] = cost
    failure = {ERROR_TYPE: _plain(error_type)} if error_type else {}
    return {
        "input_tokens": answer.input_tokens,
        "output_tokens": answer.output_tokens,
        "cached_tokens": answer.cached_tokens,
        "cache_write_tokens": answer.cache_write_tokens,
        "reasoning_tokens": answer.reasoning_tokens,
        "other_usage": other_usage,
        "terms": {**(asked_terms or {}), **terms_in(replied), **answer.terms, **failure},
    }
