"""Cuts a value into pieces, so that a drawn id or a time in it hides no more than itself from a comparison.

A queued job or a signed token holds both the data that matters and something that is another in every replay.
"""

import base64
import re
from contextlib import suppress
from typing import Final

_MAX_PIECES: Final = 2000
_BETWEEN_PIECES: Final = re.compile(r"[\s\"',;&=\\(){}\[\]]+")
_JSON_IN_BASE64: Final = re.compile(r"(?<![\w+/-])(?:eyJ|W[1-3yz])[\w+/-]{10,}+=*")  # it begins with {" or [


def _decoded(found: re.Match[str]) -> str:
    with suppress(ValueError):
        return f" {base64.b64decode(found[0] + '==', altchars=b'-_').decode()} "
    return found[0]


def pieces_of(text: str) -> list[str]:
    return _BETWEEN_PIECES.split(_JSON_IN_BASE64.sub(_decoded, text), maxsplit=_MAX_PIECES)
