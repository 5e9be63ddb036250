"""What one model call cost, at the rates of its own day."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache
from typing import TYPE_CHECKING, Any, Final

from backtrail.providers import usage
from backtrail.schemas.bodies import RETURNED, ModelOutput
from backtrail.settings import Price
from backtrail.stream_processors.pricing.cost import Cost, Reason, Source, Unpriced
from backtrail.stream_processors.pricing.price_lists import Listing, described, find_listing
from backtrail.stream_processors.pricing.units import Units, units_of

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

_XAI_TICKS_A_DOLLAR: Final = 1e10
_STANDARD_TERMS: Final = frozenset(
    (
        "default", "standard", "standard_only", "auto", "on_demand", "unspecified", "service_tier_unspecified",
        "traffic_type_unspecified", "global", "not_available",
    )
)  # fmt: skip
# Errors that show that no model worked on the request: it never reached a server, or a trace says it was refused.
_UNBILLED_ERRORS: Final = re.compile(
    r"Connect(?:Error|Timeout|TimeoutError)|ConnectionRefusedError|NewConnectionError|NameResolutionError|gaierror"
    r"|ClientConnector\w*|PoolTimeout|UnsupportedProtocol|SSLCertVerificationError|[45]\d\d|ThrottlingException"
    r"|(?:RateLimit|BadRequest|Authentication|PermissionDenied|NotFound|InternalServer|Overloaded)Error"
)
_ALWAYS_SEARCHES: Final = re.compile(r"-search-(?:preview|api)|:online$")  # for a fee that the usage leaves out
_EMBEDDING_APIS: Final = ("embeddings", "embed_content")
# Tokens that every seller bills at the rate of the total that holds them, unless it lists one of their own.
_AT_THE_TOTALS_RATE: Final = re.compile(
    r"\w{1,40}_(?:text|tool|reasoning|citation)_\w++|(?:input|cache)_(?:image|video)_\w+|cache_write_5m_tokens"
)
_TOTALS: Final = frozenset(("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"))


class Pricer:
    def __init__(self, own_prices: Sequence[Price]) -> None:
        self._own_prices = own_prices

    def __call__(self, call: ModelOutput, time_us: int) -> Cost:
        """`time_us` is 0 if the call's time is not known."""
        try:
            usd, source = self._price(call, time_us)
        except Unpriced as unpriced:
            return Cost(unknown=str(unpriced), call=call)
        return Cost(round(usd, 12), source, call=call)

    def _price(self, call: ModelOutput, time_us: int) -> tuple[float, Source]:
        if (stated := _stated_cost(call.other_usage)) is not None:
            return _checked(stated), Source.STATED
        if call.input_tokens is None and _was_refused(call):
            return 0.0, Source.REFUSED
        served = call.revision.partition("+")[0]
        matching = [price for price in self._own_prices if _applies(price, call, served)]
        free = [name for price in matching for name in price.free]
        if kind := call.terms.get(usage.REQUEST_KIND):
            if kind not in free:
                raise Unpriced(Reason.UNPRICED_REQUEST, f"{kind} at {call.host}")
            return 0.0, Source.OWN_PRICE
        own = [price for price in matching if price.sold_by or price.input is not None]
        has_own_rates = bool(own) and not own[0].sold_by
        if usage.TRACED_COST in call.other_usage and not has_own_rates:  # a tracer knows nothing of a private rate
            return _checked(call.other_usage[usage.TRACED_COST]), Source.TRACED
        _check_is_final(call)
        if has_own_rates:
            return _at_own_rates(call, own, free), Source.OWN_PRICE
        found = find_listing(call.host, call.provider, own[0].sold_by if own else "", call.name, served)
        if not isinstance(found, Listing):
            raise Unpriced(*found)
        when = datetime.fromtimestamp(time_us / 1e6, UTC) if time_us else datetime.now(UTC)
        return _at_listed_rates(call, found, when, free), Source.LIST_PRICE


def _stated_cost(reported: Mapping[str, float]) -> float | None:
    if "cost" in reported:  # With the user's own key, OpenRouter states its fee apart from the provider's bill.
        upstream = reported.get("cost_details.upstream_inference_cost") if reported.get("is_byok") else 0.0
        if upstream is None:
            raise Unpriced(Reason.UNCLEAR_USAGE, "the stated cost is only the gateway's fee")
        return reported["cost"] + upstream
    if "cost_in_usd_ticks" in reported:
        return reported["cost_in_usd_ticks"] / _XAI_TICKS_A_DOLLAR
    others = ("cost.total_cost", "estimated_cost", usage.HEADER_COST)  # of Perplexity, DeepInfra and LiteLLM
    return next((reported[name] for name in others if name in reported), None)


def _checked(usd: float) -> float:
    if not 0 <= usd < 1e9:
        raise Unpriced(Reason.UNCLEAR_USAGE, f"the stated cost is {usd:g}")
    return usd


def _was_refused(call: ModelOutput) -> bool:
    return call.status >= 400 or bool(_UNBILLED_ERRORS.fullmatch(call.terms.get(usage.ERROR_TYPE, "")))


def _check_is_final(call: ModelOutput) -> None:
    """A model may go on, and be billed, after its caller has stopped listening."""
    was_interrupted = call.ending != RETURNED and not call.finish_reason and _gives_a_finish_reason(call)
    if usage.CUT_SHORT in call.terms or was_interrupted:
        raise Unpriced(Reason.UNFINISHED, f"the call of {call.name} ended before its final usage")
    is_filled_with_zeros = call.input_tokens == 0 and not (call.output_tokens or call.other_usage)
    if call.input_tokens is None or is_filled_with_zeros:
        reason = Reason.NO_USAGE if call.ending == RETURNED else Reason.UNFINISHED
        raise Unpriced(reason, f"{call.name or 'the model'} reported no tokens")


def _gives_a_finish_reason(call: ModelOutput) -> bool:
    """Embeddings and images have no finish reason, and report their usage only once they are whole."""
    return call.api not in (*_EMBEDDING_APIS, "images")


def _applies(price: Price, call: ModelOutput, served: str) -> bool:
    is_the_model = any(fnmatchcase(name.lower(), price.model.lower()) for name in (served, call.name))
    return is_the_model and fnmatchcase(call.host, price.host.lower())


def _special_terms(terms: Mapping[str, str]) -> dict[str, str]:
    """Those that are not the standard ones, as genai-prices spells them."""
    special = {
        name: value.removeprefix("on_demand_")
        for name, value in terms.items()
        if value not in _STANDARD_TERMS and name != usage.ERROR_TYPE
    }
    if special.get(usage.SERVICE_TIER) == "batch":
        special["processing"] = special.pop(usage.SERVICE_TIER)
    return special


def _at_own_rates(call: ModelOutput, matching: Sequence[Price], free: Sequence[str]) -> float:
    from genai_prices.types import ModelPrice

    terms = _special_terms(call.terms)
    price = next((price for price in matching if not price.sold_by and _special_terms(price.terms) == terms), None)
    if price is None:
        raise Unpriced(Reason.UNPRICED_TERMS, f"{described(terms)} for {call.name} in `prices`")
    units = units_of(call, "", free)
    rates = {"input_mtok": price.input, "output_mtok": price.output}
    # A cache's rate beside one for audio makes genai-prices ask for a rate for cached audio, even if none was used.
    for unit, rate in (("cache_read", price.cached_input), ("cache_write", price.cache_write)):
        if units.get(f"{unit}_tokens"):
            rates[f"{unit}_mtok"] = price.input if rate is None else rate
    rates |= price.rates
    if misspelt := sorted(rates.keys() - _price_names().values()):
        raise Unpriced(Reason.UNPRICED_UNIT, f"genai-prices has no rate named {misspelt[0]}")
    prices = ModelPrice(**{name: Decimal(str(rate)) for name, rate in rates.items()})
    return _dollars(call, units, prices, f"{call.name} in `prices`")


def _at_listed_rates(call: ModelOutput, listing: Listing, when: datetime, free: Sequence[str]) -> float:
    prices = listing.prices(when, _special_terms(call.terms))
    units = units_of(call, listing.seller.id, free)
    if not any(vars(prices).values()) and usage.WEB_SEARCHES not in units:
        return 0.0  # it is listed as free
    if call.api in _EMBEDDING_APIS and vars(prices).get("output_mtok"):
        raise Unpriced(Reason.UNKNOWN_MODEL, f"{listing} is not listed as a model for embeddings")
    if _ALWAYS_SEARCHES.search(listing.model.id) or _ALWAYS_SEARCHES.search(call.name):
        units.setdefault(usage.WEB_SEARCHES, 1)
    if usage.WEB_SEARCHES in units and listing.model.id.startswith(("gemini-1", "gemini-2")):
        units[usage.WEB_SEARCHES] = 1  # these bill for the grounded prompt, and later models for each query
    for unit in _in_the_totals_of(listing):
        if _price_names()[unit] not in vars(prices):
            units.pop(unit, None)
    return _dollars(call, units, prices, str(listing))


def _in_the_totals_of(listing: Listing) -> Sequence[str]:
    """The units that this model is known to bill at the rate of their total, when it lists none of their own."""
    model = listing.model.id
    if model.endswith(("-tts", "-tts-preview")):
        return ["output_audio_tokens"]
    if model.startswith("gpt-image"):
        return ["output_image_tokens"]
    if model.startswith("gemini"):
        return ["input_audio_tokens", "cache_audio_read_tokens"]
    return ["cache_write_tokens"] if listing.seller.id in ("openai", "azure") and "claude" not in model else []


@cache
def _price_names() -> Mapping[str, str]:
    """By unit."""
    from genai_prices.data_units import unit_data

    return {unit: about.get("price_key", unit) for unit, about in unit_data.items()}


def _dollars(call: ModelOutput, units: Units, prices: "ModelPrice", whose: str) -> float:
    """genai-prices skips a unit that has no price, or bills it as plain text. Here that makes the cost unknown."""
    from genai_prices import Usage

    rates: dict[str, Any] = {name: rate for name, rate in vars(prices).items() if rate is not None}
    if call.output_tokens is None and rates.get("output_mtok") and call.api != "generate":  # Gemini omits a zero
        raise Unpriced(Reason.NO_USAGE, f"{call.name} reported no output tokens")
    priced = {unit: count for unit, count in units.items() if _price_names()[unit] in rates}
    for unit in sorted(units.keys() - priced.keys()):
        if not _AT_THE_TOTALS_RATE.fullmatch(unit):
            raise Unpriced(Reason.UNPRICED_UNIT, f"{unit} of {whose}")
    input_tokens = units.get("input_tokens", 0)
    is_long = _rate(rates.get("input_mtok"), input_tokens) != _rate(rates.get("input_mtok"), 0)
    if is_long and usage.COMPACTIONS in call.other_usage:
        raise Unpriced(Reason.UNCLEAR_USAGE, "a long prompt's rate may apply to only part of a compacted call")
    if priced.keys() <= _TOTALS and "requests_kcount" not in rates:
        return _dollars_for_totals(priced, rates)
    if any(unit.startswith("cache_") and unit.endswith("_read_tokens") for unit in units.keys() - _TOTALS):
        # The cache's contents were itemised, so a kind that is not among them counts zero.
        priced = {f"cache_{kind}_read_tokens": 0.0 for kind in ("audio", "image", "video")} | priced
    try:
        counts = {"input_tokens": 0.0, "output_tokens": 0.0} | priced
        return float(prices.calc_price(Usage(**counts))["total_price"])
    except ValueError:
        raise Unpriced(Reason.UNCLEAR_USAGE, f"the counts overlap, or do not add up, for {whose}") from None


def _rate(price: Any, input_tokens: float) -> float:
    if hasattr(price, "tiers"):  # a long prompt makes the whole call dearer
        price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
    return float(price or 0)


def _dollars_for_totals(units: Units, rates: Mapping[str, Any]) -> float:
    """Most calls come here: `calc_price` would cost a worker as much again as the rest of the event.

    A test checks that the two agree.
    """
    input_tokens = units.get("input_tokens", 0)
    uncached = input_tokens - units.get("cache_read_tokens", 0) - units.get("cache_write_tokens", 0)
    if uncached < 0:
        raise Unpriced(Reason.UNCLEAR_USAGE, "more tokens were cached than were sent")
    counts = units | {"input_tokens": uncached}
    return math.fsum(n * _rate(rates.get(_price_names()[unit]), input_tokens) for unit, n in counts.items()) / 1e6
