"""A cost, and the reasons why one may not be known."""

from enum import StrEnum
from typing import NamedTuple

from backtrail.schemas.bodies import ModelOutput


class Reason(StrEnum):
    """The values are shown in SQL, and `docs/sql.md` gives each one's remedy."""

    UNKNOWN_HOST = "unknown_host"
    UNKNOWN_MODEL = "unknown_model"
    UNKNOWN_USAGE = "unknown_usage"
    UNPRICED_UNIT = "unpriced_unit"
    UNPRICED_TERMS = "unpriced_terms"
    UNCLEAR_USAGE = "unclear_usage"
    NO_USAGE = "no_usage"
    UNFINISHED = "unfinished"
    UNPRICED_REQUEST = "unpriced_request"
    NOT_KEPT = "not_kept"

    def of(self, subject: str) -> str:
        return f"{self}: {subject}"


class Source(StrEnum):
    STATED = "stated"  # by the provider or a gateway
    TRACED = "traced"  # by an imported trace
    OWN_PRICE = "own_price"
    LIST_PRICE = "list_price"
    REFUSED = "refused"  # so nothing was billed


class Cost(NamedTuple):
    usd: float | None = None
    source: str = ""  # a `Source`, if the cost is known
    unknown: str = ""  # otherwise a `Reason`, and what it is about
    call: ModelOutput | None = None  # with the tokens as they were billed, which a later answer may have supplied


class Unpriced(Exception):
    """Ends the pricing of one call. The message becomes `Cost.unknown`."""

    def __init__(self, reason: Reason, subject: str) -> None:
        super().__init__(reason.of(subject))
