"""Reads a call's usage as counts of the units that genai-prices has prices for.

genai-prices knows which of each provider's fields counts which unit. The tables here add the fields that it lacks.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Final

from backtrail.providers import usage
from backtrail.schemas.bodies import ModelOutput
from backtrail.stream_processors.pricing.cost import Reason, Unpriced
from backtrail.stream_processors.pricing.price_lists import sellers

if TYPE_CHECKING:
    from genai_prices.types import Provider

Units = dict[str, float]  # by genai-prices' name. A finer unit is also counted in the coarser one that holds it.

_PROTOCOL_OWNERS: Final = ("openai", "anthropic", "google", "aws")
_MODALITIES: Final = {"text": "text", "audio": "audio", "image": "image", "video": "video", "document": "image"}
# Fields that say nothing about the bill, or that are part of a total at that total's price.
_NOT_BILLED: Final = re.compile(
    r"completion_tokens_details\.(?:accepted|rejected)_prediction_tokens|(?:accepted|rejected)_prediction_tokens"
    r"|(?:queue|prompt|completion|total)_time|latency_checkpoint\..*"  # Groq's and Azure's timings
    r"|prompt_cache_miss_tokens|initial_input_tokens|server_tool_use\.web_fetch_requests"
    r"|.*\.cache_write_tokens_details\.ttl_30m_tokens"  # OpenAI's default lifetime
    rf"|{usage.COMPACTIONS}"
)


def _more_fields() -> Iterator[tuple[str, str]]:
    for name, modality in _MODALITIES.items():
        for field in ("prompt_tokens_details", "input_tokens_details", "input_token_details"):
            yield f"{field}.{name}_tokens", f"input_{modality}_tokens"
        for field in ("completion_tokens_details", "output_tokens_details", "output_token_details"):
            yield f"{field}.{name}_tokens", f"output_{modality}_tokens"
        yield f"input_tokens_by_modality.{name}.tokens", f"input_{modality}_tokens"
        yield f"tool_use_tokens_by_modality.{name}.tokens", f"input_{modality}_tokens"
        yield f"output_tokens_by_modality.{name}.tokens", f"output_{modality}_tokens"
        yield f"input_token_details.cached_tokens_details.{name}_tokens", f"cache_{modality}_read_tokens"
        yield f"cached_tokens_by_modality.{name}.tokens", f"cache_{modality}_read_tokens"
        for unit in (f"input_{modality}_tokens", f"output_{modality}_tokens"):
            yield unit, unit
    for lifetime in ("5m", "1h"):  # as LiteLLM passes on Anthropic's
        field = f"prompt_tokens_details.cache_creation_token_details.ephemeral_{lifetime}_input_tokens"
        yield field, f"cache_write_{lifetime}_tokens"
    for unit in (usage.WEB_SEARCHES, usage.FILE_SEARCHES, usage.CODE_EXECUTIONS):
        yield unit, unit
    yield usage.SEARCH_QUERIES, usage.WEB_SEARCHES
    yield "grounding_tool_count.google_search.count", usage.WEB_SEARCHES


def _dotted(path: str | Sequence[Any]) -> str:
    """As `usage.other_counts` writes a path, in which an item of a list goes by its label."""
    steps = [path] if isinstance(path, str) else path
    return ".".join(step if isinstance(step, str) else getattr(step.match, "equals", "?") for step in steps)


@cache
def _fields_of(seller_id: str) -> Mapping[str, Sequence[str]]:
    """The units that each field counts. The seller's own reading of a field overrides any other."""
    fields: dict[str, Sequence[str]] = {name: [unit] for name, unit in _more_fields()}
    by_id: dict[str, Provider] = {seller.id: seller for seller in sellers()}
    for seller in filter(None, map(by_id.get, (*_PROTOCOL_OWNERS, seller_id))):
        for extractor in reversed(seller.extractors or []):
            paths = [_dotted(mapping.path) for mapping in extractor.mappings]
            units = [mapping.dest for mapping in extractor.mappings]
            fields |= {path: [u for p, u in zip(paths, units, strict=True) if p == path] for path in paths}
    return fields


def units_of(call: ModelOutput, seller_id: str, free: Collection[str]) -> Units:
    """Those with a count. `free` has the fields that the user says add nothing to the bill."""
    totals = {
        "input_tokens": call.input_tokens,
        "output_tokens": call.output_tokens,
        "cache_read_tokens": call.cached_tokens,
        "cache_write_tokens": call.cache_write_tokens,
        "output_reasoning_tokens": call.reasoning_tokens,
    }
    units: Units = {unit: count for unit, count in totals.items() if count}
    for field, count in call.other_usage.items():
        if not count or field in free or field == usage.TRACED_COST or _NOT_BILLED.fullmatch(field):
            continue
        if field not in _fields_of(seller_id):
            raise Unpriced(Reason.UNKNOWN_USAGE, field)
        for unit in _fields_of(seller_id)[field]:
            units[unit] = units.get(unit, 0) + count
    for unit, count in units.items():
        if not 0 < count < 2**63:
            raise Unpriced(Reason.UNCLEAR_USAGE, f"{unit} is {count:g}")
    return units
