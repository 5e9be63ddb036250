"""Reads the scores that a source gives its runs."""

import math
from contextlib import suppress
from typing import Any, Final, NamedTuple

from backtrail.producers.log.scores import MAX_COMMENT_CHARS, MAX_NAME_CHARS, OPERATOR_SIGNS
from backtrail.schemas.loose_json import members, number

_WORDS: Final = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class GivenScore(NamedTuple):
    name: str
    value: float
    author: str = "import"
    comment: str = ""
    time_us: int = 0  # 0 if the source does not say


def _as_number(value: Any) -> float | None:
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value) if math.isfinite(float(value)) else None
        return _WORDS.get(value.strip().lower())
    return float(value) if isinstance(value, bool) else number(value)


def given_scores(name: str, value: Any, author: str, comment: str = "", time_us: int = 0) -> list[GivenScore]:
    """A score here is a number. So a category becomes `name: category` with the value 1, and a mapping several scores."""
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value, 1)
        return [one for part, each in parts for one in given_scores(f"{name}.{part}", each, author, comment, time_us)]
    if (amount := _as_number(value)) is None:
        if not (isinstance(value, str) and value.strip()):
            return []
        name, amount, comment = f"{name}: {value}", 1.0, comment or value
    plain = "".join("_" if letter in OPERATOR_SIGNS else letter for letter in name).strip()
    return [GivenScore(plain[:MAX_NAME_CHARS].strip() or "score", amount, author, comment[:MAX_COMMENT_CHARS], time_us)]


def reward_in(*holders: Any) -> list[GivenScore]:
    """The number by which a source says how well its run did."""
    rewards = (members(holder).get("reward") for holder in holders)
    value = number(*(float(reward) if isinstance(reward, bool) else reward for reward in rewards))
    return [] if value is None else [GivenScore("reward", value)]
