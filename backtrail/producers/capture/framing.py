"""Cuts the bytes of a program's stream into messages: whole lines, or JSON that comes after its length."""

from typing import Final, Literal

from backtrail.evidence.channels import BIG_ENDIAN, LINES, LITTLE_ENDIAN
from backtrail.producers.port.channel import Message

_MAX_LINE_BYTES: Final = 8 * 1024**2  # a longer line is stored in parts
_MAX_BLOCK_BYTES: Final = 64 * 1024  # of a private key, whose lines must be stored together
_LENGTH_BYTES: Final = 4
_ORDERS: Final[dict[str, Literal["little", "big"]]] = {LITTLE_ENDIAN: "little", BIG_ENDIAN: "big"}


def _frame_of(start: bytes | bytearray) -> str:
    """Text has no zero byte, and the length of any first message has one at its high end."""
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        return LINES
    return BIG_ENDIAN if start[0] == 0 else LITTLE_ENDIAN if start[3] == 0 else LINES


def with_its_length(data: bytes, frame: str) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, _ORDERS[frame]) + data


class Framer:
    def __init__(self) -> None:
        self._held = bytearray()
        self._frame: str | None = None

    def feed(self, data: bytes) -> list[Message]:
        self._held += data
        if self._frame is None:
            if len(self._held) <= _LENGTH_BYTES and b"\0" in self._held:  # it may be a length
                return [Message(b"", unfinished=self._held)]
            self._frame = _frame_of(self._held) if len(self._held) > _LENGTH_BYTES or b"\n" in data else None
        return self._sized(self._frame) if self._frame else [self._lines(data)]

    def _sized(self, frame: str) -> list[Message]:
        messages = []
        while len(self._held) >= (end := _LENGTH_BYTES + int.from_bytes(self._held[:_LENGTH_BYTES], _ORDERS[frame])):
            messages.append(Message(bytes(self._held[_LENGTH_BYTES:end]), frame))
            self._held = self._held[end:]
        return messages

    def _lines(self, new: bytes) -> Message:
        end = self._held.rfind(b"\n") + 1 if b"\n" in new else 0
        if (block := self._held.rfind(b"-----BEGIN", 0, end)) >= 0 and self._held.find(b"-----END", block, end) < 0:
            end = self._held.rfind(b"\n", 0, block) + 1 if len(self._held) - block < _MAX_BLOCK_BYTES else end
        if len(self._held) - end > _MAX_LINE_BYTES:
            end = len(self._held)
        lines = bytes(self._held[:end])
        if end:
            self._held = self._held[end:]
        return Message(lines, unfinished=self._held)
