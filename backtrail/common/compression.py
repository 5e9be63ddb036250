"""Undoes HTTP content encodings, within a limit."""

import importlib
import zlib
from importlib.util import find_spec
from io import BytesIO
from typing import Final

import zstandard

_BROTLI_SLICE_BYTES: Final = 64  # a few bytes can stand for megabytes, so the size is checked often


def inflate(data: bytes, encodings: str, max_bytes: int, *, whole: bool = True) -> bytes:
    """Raises OverflowError past the limit, and ValueError if the data is damaged or, when it must be `whole`, cut."""
    for encoding in reversed(encodings.lower().replace(" ", "").split(",")):
        if data and encoding not in ("", "identity"):
            try:
                data = _decode(data, encoding, max_bytes + 1, whole)
            except Exception:
                raise ValueError(f"it is damaged or cut, or {encoding[:20]!r} is not a known encoding") from None
        if len(data) > max_bytes:
            raise OverflowError
    return data


def decompress(data: bytes, encodings: str, max_bytes: int) -> bytes | None:
    """As much of the content as a body that may have been cut holds; None if that cannot be had."""
    try:
        return inflate(data, encodings, max_bytes, whole=False)
    except (ValueError, OverflowError):
        return None


def _decode(data: bytes, encoding: str, limit: int, whole: bool) -> bytes:
    out = bytearray()
    if encoding in ("gzip", "x-gzip", "deflate"):
        wrapped = encoding != "deflate" or data[0] & 0x0F == 8
        while data and len(out) < limit:  # gzip may hold several members
            decoder = zlib.decompressobj(47 if wrapped else -15)
            out += decoder.decompress(data, limit - len(out))
            if whole and not decoder.eof and len(out) < limit:
                raise EOFError
            data = decoder.unused_data
    elif encoding == "zstd":
        reader = zstandard.ZstdDecompressor().stream_reader(BytesIO(data), read_across_frames=True)
        while len(out) < limit and (chunk := reader.read(1024**2)):
            out += chunk
    elif encoding == "br":
        out += _unbrotli(data, limit)
    else:
        raise LookupError(encoding)
    return bytes(out)


def _unbrotli(data: bytes, limit: int) -> bytes:
    """A client that asked for Brotli has one of its two packages. Only their newest versions can limit the output."""
    module = importlib.import_module("brotli" if find_spec("brotli") else "brotlicffi")
    decompressor, out = module.Decompressor(), bytearray()
    for start in range(0, len(data), _BROTLI_SLICE_BYTES):
        out += decompressor.process(data[start : start + _BROTLI_SLICE_BYTES])
        if len(out) >= limit:
            break
    return bytes(out)
