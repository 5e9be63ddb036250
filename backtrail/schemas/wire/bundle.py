"""The bundle: one stream's evidence as one compressed object. An exported run is a bundle too.

    "BTBUNDLE", version byte, one Zstandard frame (with content size and checksum) of entries
    entry = tag byte, big-endian 32-bit length, bytes

A bundle holds no file names and no code. Its size is checked before anything is expanded.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import zstandard

from backtrail.errors import FormatError
from backtrail.schemas.keys import StreamKey

MAGIC: Final = b"BTBUNDLE"
VERSION: Final = 1
MAX_BUNDLE_BYTES: Final = 512 * 1024**2
MAX_ENTRIES: Final = 1_000_000
_ENTRY: Final = struct.Struct(">cI")
_TAGS: Final = {b"E": "events", b"M": "manifests", b"R": "markers", b"D": "documents"}


@dataclass(frozen=True)
class Bundle:
    key: StreamKey
    events: Sequence[bytes] = ()  # ordered by writer, then sequence number
    manifests: Sequence[bytes] = ()
    markers: Sequence[bytes] = ()
    documents: Sequence[bytes] = ()  # in an export: the release manifest and the environment snapshot


def pack(bundle: Bundle) -> bytes:
    entries = [(b"K", str(bundle.key).encode())]
    entries += [(tag, item) for tag, name in _TAGS.items() for item in getattr(bundle, name)]
    content = b"".join(chunk for tag, item in entries for chunk in (_ENTRY.pack(tag, len(item)), item))
    if len(content) > MAX_BUNDLE_BYTES or len(entries) > MAX_ENTRIES:
        raise FormatError(f"{bundle.key} exceeds a bundle's limit of {MAX_BUNDLE_BYTES} bytes or {MAX_ENTRIES} events")
    return MAGIC + bytes([VERSION]) + zstandard.ZstdCompressor(level=3, write_checksum=True).compress(content)


def unpack(data: bytes) -> Bundle:
    content, position = _expand(data), 0
    found: dict[bytes, list[bytes]] = {tag: [] for tag in (b"K", *_TAGS)}
    for _ in range(MAX_ENTRIES + 1):
        if position + _ENTRY.size > len(content):
            break
        tag, length = _ENTRY.unpack_from(content, position)
        position += _ENTRY.size + length
        if tag not in found:
            raise FormatError("the bundle is damaged: it holds an entry of unknown type")
        found[tag].append(content[position - length : position])
    else:
        raise FormatError(f"the bundle exceeds the limit of {MAX_ENTRIES} entries")
    key = StreamKey.parse(b"".join(found[b"K"])[:512].decode("ascii", "replace"))
    if position != len(content) or len(found[b"K"]) != 1 or not key.is_valid:
        raise FormatError("the bundle is damaged: its entries are malformed")
    return Bundle(key, **{name: found[tag] for tag, name in _TAGS.items()})


def _expand(data: bytes) -> bytes:
    if not data.startswith(MAGIC) or len(data) == len(MAGIC):
        raise FormatError("it is not a Backtrail bundle; `backtrail export` writes those")
    if (version := data[len(MAGIC)]) != VERSION:
        raise FormatError(f"the bundle has format version {version}; upgrade Backtrail to read it")
    frame = data[len(MAGIC) + 1 :]
    try:
        size = zstandard.frame_content_size(frame)
        if not 0 <= size <= MAX_BUNDLE_BYTES:
            raise FormatError(f"the bundle would expand past the limit of {MAX_BUNDLE_BYTES} bytes")
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"the bundle is damaged or cut short ({error})") from None
