"""What a set of redaction rules answers, and the scan that every set shares.

A replay compares what the code asks for now with what was recorded, both without their secrets. So it must hide just
what the recorder hid, and each released set of rules is kept.
"""

import re
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

Stretch = tuple[int, int]

_CLASSES: Final = bytes(
    ord("a" if re.fullmatch(rb"[\w.~+/-]", bytes([byte])) else "!" if byte in b"=@" else " " if byte == 32 else ".")
    for byte in range(256)
)
_SIGNS: Final = (b"!", b"a" * 15)
_SHORT_BYTES: Final = 1024
_STRIDE: Final = 64  # text that is dense with signs is scanned in stretches, not word by word


class Rules(NamedTuple):
    secrets_in_text: Callable[[bytes, int, int], Iterator[Stretch]]  # within data[start:end]
    is_secret_variable: Callable[[str, str], bool]  # given its name and its value
    is_secret_header: Callable[[str], bool]
    # Given the name of a header, of a cookie ("" for none) and a value: whether to hide that value wherever it recurs.
    is_credential: Callable[[str, str, str], bool]
    field_endings: tuple[
        bytes, ...
    ]  # in lower case; JSON without any of them has no field that the next one would find
    may_have_secret_field: Callable[[bytes, int, int], bool]  # a quick look at JSON, which errs towards yes
    is_secret_field: Callable[[str, str], bool]  # given its name and its text; beyond the names in SECRET_FIELDS
    is_worth_learning: Callable[[str], bool]  # whether a secret from a field or an argument is hidden where it recurs
    secret_in_argument: Callable[[str, str], int | None]  # given the word before, and the word: where its secret starts


SECRET_FIELDS: Final = (
    "password", "passwd", "api_key", "apiKey", "secret_key", "client_secret", "private_key", "access_token",
    "refresh_token", "authorization", "Authorization",
)  # fmt: skip


def scan(
    formats: re.Pattern[bytes],
    secret_in: Callable[[bytes, re.Match[bytes]], Stretch | None],
    data: bytes,
    start: int,
    end: int,
) -> Iterator[Stretch]:
    """`formats` finds candidates in `data[start:end]`, and `secret_in` says which part of each is a secret, if any."""
    for position, limit in _suspect_stretches(data, start, end):
        while match := formats.search(data, position, limit):
            span = secret_in(data, match)
            if span:
                yield span
            position = span[1] if span else match.start() + 1


def _suspect_stretches(data: bytes, start: int, end: int) -> Iterator[Stretch]:
    """Every format but PEM holds `=`, `@` or a long unbroken word. Finding those costs a tenth of what `re` does."""
    if end - start < _SHORT_BYTES or data.find(b"-----BEGIN", start, end) >= 0:
        yield start, end
        return
    classes, position = data[start:end].translate(_CLASSES), 0
    ahead = [classes.find(sign) for sign in _SIGNS]
    while found := [at for at in ahead if at >= 0]:
        first = max(classes.rfind(b" ", position, min(found)), position) - len(b"Bearer")
        position = classes.find(b" ", min(found) + _STRIDE) % (len(classes) + 1)
        yield start + max(first, 0), start + position
        ahead = [classes.find(s, position) if 0 <= at < position else at for s, at in zip(_SIGNS, ahead, strict=True)]
