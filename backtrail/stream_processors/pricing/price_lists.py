"""Finds who sold a call, and that seller's listed prices for the model."""

import ipaddress
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Final, NamedTuple

from backtrail.stream_processors.pricing.cost import Reason, Unpriced

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice, Provider

MAKER: Final = "maker"  # as a seller: whoever made the model

# Names that only their maker sells. An open model's name says nothing of who ran it, or whether it cost anything.
_MAKERS: Final = {
    "openai": re.compile(r"gpt-(?!oss)|o\d|chatgpt-|codex-|computer-use-|ft:|text-embedding-(?:3|ada)|ada$"),
    "anthropic": re.compile(r"claude-"),
    "google": re.compile(r"gemini-|text-(?:multilingual-)?embedding-\d{3}"),
    "x-ai": re.compile(r"grok-"),
    "deepseek": re.compile(r"deepseek-(?:chat|reasoner)$"),
    "mistral": re.compile(r"\w{1,20}[sx]tral-.{0,80}-latest$|codestral-latest$|mistral-embed$"),
    "perplexity": re.compile(r"sonar"),
    "voyageai": re.compile(r"voyage-"),
}
# Sellers as traces and gateways name them, where genai-prices would not find the right one.
_SELLER_ALIASES: Final = {"azure": "azure", "az.ai": "azure", "x_ai": "x-ai", "fireworks": "fireworks"}
# Gateways put these before a model's name to choose a host. Other prefixes, such as `openai/`, may only name its maker.
_HOST_PREFIXES: Final = (
    "azure",
    "bedrock",
    "vertex_ai",
    "openrouter",
    "groq",
    "together_ai",
    "fireworks_ai",
    "cerebras",
)
_PRIVATE_SUFFIXES: Final = (".localhost", ".local", ".internal", ".svc", ".lan", ".home.arpa")
_DATE_SUFFIX: Final = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")


class Listing(NamedTuple):
    seller: "Provider"
    model: "ModelInfo"

    def __str__(self) -> str:
        return f"{self.model.id} at {self.seller.id}"

    def prices(self, when: datetime, terms: Mapping[str, str]) -> "ModelPrice":
        """genai-prices falls back on the standard prices for terms that it does not list. We do not."""
        if not terms:
            return self.model.get_prices(when)
        is_resold = not any(model is self.model for model in self.seller.models)  # the variants are the maker's
        variants = [] if is_resold else self.model.price_variants or []
        if not any(v.when == terms and (v.constraint is None or v.constraint.active(when)) for v in variants):
            raise Unpriced(Reason.UNPRICED_TERMS, f"{described(terms)} for {self}")
        return self.model.get_prices(when, terms)


def described(terms: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(terms.items())) or "standard terms"


@cache
def sellers() -> list["Provider"]:
    from genai_prices.data_snapshot import get_snapshot  # its tables take half a second to load

    return get_snapshot().providers


def seller_named(name: str) -> "Provider | None":
    from genai_prices.data_snapshot import find_provider_by_id

    alias = next((seller for start, seller in _SELLER_ALIASES.items() if name.lower().startswith(start)), name)
    return find_provider_by_id(sellers(), alias) if alias else None


def _seller_at(host: str) -> "Provider | None":
    if host.endswith(".api.cognitive.microsoft.com"):  # Azure's regional endpoints, which genai-prices leaves out
        return seller_named("azure")
    return next((seller for seller in sellers() if re.match(seller.api_pattern, f"https://{host}/")), None)


def sells_only_models(host: str) -> bool:
    """Google's pattern matches all its services, such as storage and mail."""
    seller = _seller_at(host)
    return seller is not None and (seller.id != "google" or "aiplatform" in host or "generativelanguage" in host)


def _is_private(host: str) -> bool:
    """A server of the user's own is taken for a proxy that passes on the bill unchanged."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_SUFFIXES)


def _listed_by(seller: "Provider | None", name: str) -> Listing | None:
    model = seller.find_model(name, all_providers=sellers()) if seller and name else None
    return Listing(seller, model) if seller and model else None


def _listed_behind_a_proxy(provider: str, name: str) -> Listing | None:
    """With no host to go by, a provider other than OpenAI names the seller. Anyone may speak OpenAI's protocol."""
    prefix, _, rest = name.lower().partition("/")
    if prefix in _HOST_PREFIXES:
        return _listed_by(seller_named(prefix), rest)
    if provider == "ollama" or prefix.startswith("ollama"):  # it runs on the user's own machines
        return None
    if (seller := seller_named(provider)) and seller.id not in ("openai", "anthropic"):
        return _listed_by(seller, name) or _listed_by(seller, rest)
    bare_name = name.lower().rpartition("/")[2]
    maker = next((maker for maker, names in _MAKERS.items() if names.match(bare_name)), "")
    return _listed_by(seller_named(maker), bare_name)


@lru_cache(maxsize=4096)
def find_listing(host: str, provider: str, sold_by: str, asked: str, served: str) -> Listing | tuple[Reason, str]:
    """The listing of the model that answered, or why there is none. `sold_by` is the user's word for the seller."""
    seller = seller_named(sold_by) if sold_by else _seller_at(host)
    if seller is None and sold_by != MAKER:
        if sold_by:
            return Reason.UNKNOWN_HOST, f"genai-prices has no list named {sold_by}"
        if not _is_private(host):
            return Reason.UNKNOWN_HOST, host

    def listed(name: str) -> Listing | None:
        if seller is None:
            return _listed_behind_a_proxy(provider, name)
        return _listed_by(seller, name) or _listed_by(seller, name.partition("/")[2])

    by_request, by_answer = listed(asked), listed(served)
    is_shortened = served in asked
    # At Bedrock, only the id that is asked for names the region, which bears on the price.
    if by_request and (not served or by_request.seller.id == "aws"):
        return by_request
    if by_request and by_answer and is_shortened and by_request.model is not by_answer.model:
        # Azure answers with a family's name. "ada" can only be that, but "gpt-4" may be a gateway's fallback.
        return by_request if served.isalpha() else (Reason.UNKNOWN_MODEL, f"{served} answered for {asked}")
    is_the_one_asked_for = is_shortened or _DATE_SUFFIX.sub("", served) == asked
    found = by_answer or (by_request if is_the_one_asked_for else None)
    place = seller.id if seller else host or provider
    return found or (Reason.UNKNOWN_MODEL, (served or asked or "a model with no name") + f" at {place}" * bool(place))
