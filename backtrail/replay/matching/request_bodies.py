"""Says whether two bodies of JSON that match as values could still mean something else to their server."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Final

from backtrail.producers.port.gateway import Headers
from backtrail.replay.matching.requests import normalised, same
from backtrail.schemas.loose_json import parse

_OF_THE_BYTES: Final = re.compile(r"signature|hmac|digest")  # in a header's name
_ONE_DOCUMENT: Final = re.compile(r"(?i)\s*application/(?:[\w.-]+\+)?json\s*(?:;|$)")


def _numbers_in(body: bytes) -> list[Decimal]:
    """With all their digits, of which a float keeps only about sixteen."""
    found: list[str] = []
    with suppress(ValueError, RecursionError):
        json.loads(body, parse_float=found.append, parse_int=found.append)
    return sorted(map(Decimal, found))


def may_be_read_otherwise(recorded: bytes, sent: bytes, headers: Headers) -> bool:
    """Spaces and the order of keys count in a body that is signed, or that is not declared as one document of JSON."""
    if recorded == sent or parse(sent) is None:
        return False
    is_signed = any(_OF_THE_BYTES.search(name) for name, _ in headers)
    if is_signed or not _ONE_DOCUMENT.match(dict(headers).get("content-type", "")):
        return not same(*(normalised(body.decode("utf-8", "replace")) for body in (recorded, sent)))
    return _numbers_in(recorded) != _numbers_in(sent)
