"""AWS's binary event stream: frames of headers and a payload, each with two CRC-32 checksums."""

import re
import struct
import zlib
from typing import Final, NamedTuple

_PRELUDE: Final = struct.Struct(">III")  # the frame's length, its headers' length, and the checksum of those two
_CHECKSUM_BYTES: Final = 4


class Frame(NamedTuple):
    headers: bytes
    payload: bytes

    @property
    def event_type(self) -> str:
        found = re.search(rb"(?s):event-type\x07\x00(.)", self.headers)
        return self.headers[found.end() :][: found[1][0]].decode("ascii", "replace") if found else ""

    def packed(self) -> bytes:
        length = _PRELUDE.size + len(self.headers) + len(self.payload) + _CHECKSUM_BYTES
        lengths = struct.pack(">II", length, len(self.headers))
        data = lengths + zlib.crc32(lengths).to_bytes(_CHECKSUM_BYTES) + self.headers + self.payload
        return data + zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def split_frames(data: bytes) -> tuple[list[Frame], bytes]:
    """The whole frames at the start of `data`, and what follows them."""
    frames, start = [], 0
    while start + _PRELUDE.size <= len(data):
        length, headers_length, checksum = _PRELUDE.unpack_from(data, start)
        payload_start, end = start + _PRELUDE.size + headers_length, start + length
        if zlib.crc32(data[start : start + 8]) != checksum or not payload_start + _CHECKSUM_BYTES <= end <= len(data):
            break
        frames.append(Frame(data[start + _PRELUDE.size : payload_start], data[payload_start : end - _CHECKSUM_BYTES]))
        start = end
    return frames, data[start:]
