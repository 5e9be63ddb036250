"""Takes what it can from JSON of unknown shape. Nothing here raises."""

import math
import re
from typing import Any, Final

import orjson

# Matches every escape, so that the second half of a pair, or of an escaped backslash, is never taken alone.
_ESCAPE: Final = re.compile(rb"(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.")


def parse(data: bytes) -> Any:
    """None if it is not JSON. A lone surrogate, as a model's cut answer may hold, is read as U+FFFD."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            return None
    try:
        return orjson.loads(_ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data))
    except orjson.JSONDecodeError:
        return None


def kept_json(value: Any, option: int = 0) -> bytes:
    """For JSON that stays in memory. It is a copy, since orjson's own result holds on to a buffer of several kilobytes."""
    return bytes(memoryview(orjson.dumps(value, option=option)))


def members(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else orjson.dumps(value).decode()


def integer(*values: Any) -> int | None:
    for value in values:
        if type(value) is int and abs(value) < 2**63:
            return value
    return None


def number(*values: Any) -> float | None:
    for value in values:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    return None
