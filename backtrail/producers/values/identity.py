"""Immutable identities, and the explicit mark for names that are not."""

from hashlib import sha256

from backtrail.producers.values.encoding import encode_value
from backtrail.schemas.bodies import ALIAS


class Alias(str):
    """A name that may come to mean something else, such as "latest". It is recorded as `alias:NAME`."""


def marked(name: object) -> str:
    """A version or snapshot id as it is stored."""
    return "" if name is None else f"{ALIAS}{name}" if isinstance(name, Alias) else str(name)


def content_sha256(value: object) -> str:
    """The plain SHA-256 of text or bytes, as `sha256sum` gives it; of anything else, that of its encoding.

    Empty for an alias, and for a value that cannot be encoded whole.
    """
    if isinstance(value, Alias):
        return ""
    if isinstance(value, str):
        return sha256(value.encode("utf-8", "surrogatepass")).hexdigest()
    if isinstance(value, bytes | bytearray):
        return sha256(value).hexdigest()
    encoded = encode_value(value, for_hashing=True)
    return "" if encoded.lossy else sha256(encoded.data).hexdigest()
