"""Undoes HTTP content encodings, within a limit."""

import zlib
from io import BytesIO

import zstandard


def decompress(data: bytes, encodings: str, max_bytes: int) -> bytes | None:
    """As much of the content as `data` holds; None if it is damaged, in an unknown encoding or past the limit."""
    try:
        for encoding in reversed(encodings.lower().replace(" ", "").split(",")):
            if data and encoding not in ("", "identity"):
                data = _decode(data, encoding, max_bytes + 1)
    except Exception:
        return None
    return data if len(data) <= max_bytes else None


def _decode(data: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("gzip", "x-gzip", "deflate"):
        chunks = []
        wrapped = encoding != "deflate" or data[0] & 0x0F == 8
        while data and limit > 0:  # gzip may hold several members
            decoder = zlib.decompressobj(47 if wrapped else -15)
            chunks.append(decoder.decompress(data, limit))
            data, limit = decoder.unused_data, limit - len(chunks[-1])
        return b"".join(chunks)
    if encoding == "zstd":
        reader, out = zstandard.ZstdDecompressor().stream_reader(BytesIO(data), read_across_frames=True), bytearray()
        while len(out) < limit and (chunk := reader.read(1024**2)):
            out += chunk
        return bytes(out)
    if encoding == "br":
        import brotli  # a client that asked for this encoding has it

        return bytes(brotli.Decompressor().process(data, output_buffer_limit=limit))
    raise LookupError(encoding)
