"""What a model call cost, at the rates of its own day. Nothing here uses the network."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from backtrail.providers.reading import providers
from backtrail.schemas.bodies import ModelOutput
from backtrail.settings import Price


class Rates(NamedTuple):
    """Dollars for a million tokens. One that is None is billed as ordinary input or output."""

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None
    request: float = 0.0  # dollars for the call itself

    def cost_usd(self, call: ModelOutput) -> float:
        cached, written, reasoning = (
            max(n or 0, 0) for n in (call.cached_tokens, call.cache_write_tokens, call.reasoning_tokens)
        )
        billed = (
            (max((call.input_tokens or 0) - cached - written, 0), self.input),
            (cached, self.input if self.cached_input is None else self.cached_input),
            (written, self.input if self.cache_write is None else self.cache_write),
            (max((call.output_tokens or 0) - reasoning, 0), self.output),
            (reasoning, self.output if self.reasoning is None else self.reasoning),
        )
        return round(self.request + sum(tokens * rate for tokens, rate in billed) / 1e6, 12)


def _lists_to_try(provider: str, model: str) -> Iterator[tuple[str | None, str]]:
    """A call in OpenAI's protocol may be to anyone's model, and a gateway puts the maker's name in front of it."""
    if provider:
        yield next((each.price_list for each in providers() if each.name == provider), "") or provider, model
    if provider != "ollama":  # which runs on the user's own machines
        yield None, model
        yield model.rpartition("/")[0] or None, model.rpartition("/")[2]


@lru_cache(maxsize=4096)
def _listed_model(provider: str, model: str) -> Any:
    from genai_prices.data_snapshot import get_snapshot  # its tables take half a second to load

    for price_list, name in _lists_to_try(provider, model):
        with suppress(LookupError):
            return get_snapshot().find_provider_model(name, None, price_list, None)[1]
    return None


def _public_rates(model: Any, when: datetime, input_tokens: int) -> Rates | None:
    """genai-prices' own `calc_price` would cost a worker as much again as the rest of the event. A test holds the two alike."""
    prices = vars(model.get_prices(when))

    def rate(name: str) -> float | None:
        price: Any = prices.get(name)
        if hasattr(price, "tiers"):  # a long prompt makes the whole call dearer
            price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
        return None if price is None else float(price)

    if prices and rate("input_mtok") is None and rate("output_mtok") is None:
        return None  # it is billed by the hour or the page
    return Rates(
        input=rate("input_mtok") or 0.0,
        output=rate("output_mtok") or 0.0,
        cached_input=rate("cache_read_mtok"),
        cache_write=rate("cache_write_mtok"),
        reasoning=rate("output_reasoning_mtok"),
        request=(rate("requests_kcount") or 0.0) / 1000,
    )


class Pricer:
    def __init__(self, own_prices: Sequence[Price]) -> None:
        self._own_prices = own_prices

    def __call__(self, call: ModelOutput, time_us: int) -> float | None:
        """None if the model or its tokens are not known. `time_us` is 0 if the call's time is not."""
        if call.input_tokens is None:
            return None
        names = list(filter(None, (call.revision.partition("+")[0], call.name)))
        for price in self._own_prices:
            if any(fnmatchcase(name.lower(), price.model.lower()) for name in names):
                return Rates(price.input, price.output, price.cached_input, price.cache_write).cost_usd(call)
        model = next(filter(None, (_listed_model(call.provider, name) for name in names)), None)
        when = datetime.fromtimestamp(time_us / 1e6, UTC) if time_us else datetime.now(UTC)
        rates = _public_rates(model, when, call.input_tokens) if model else None
        return rates.cost_usd(call) if rates else None
