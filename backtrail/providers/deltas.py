"""Replaces text in a payload, even where a model's stream has cut that text into tokens."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Final

Cut = tuple[int, int, bytes]  # where it starts and ends, and what goes in its place

_DELTA: Final = re.compile(
    rb'"(content|text|delta|response|arguments|partial_json|thinking|reasoning_content)":\s?"((?:[^"\\]++|\\.)*+)"'
)


def is_a_stream(data: bytes) -> bool:
    """Server-sent events, JSON Lines, or the array in which Gemini streams."""
    if data.startswith(b"{"):
        return b"}\n{" in data
    return data.startswith((b"data:", b"event:", b":")) or (data.startswith(b"[{") and b'"candidates"' in data)


def with_cuts(data: bytes, cuts: Iterable[Cut]) -> bytes:
    chunks: list[bytes] = []
    position = 0
    for start, end, replacement in cuts:
        chunks += (data[position:start], replacement)
        position = end
    return b"".join((*chunks, data[position:])) if chunks else data


def replace_across_deltas(stream: bytes, cuts_in: Callable[[bytes], Iterable[Cut]]) -> bytes:
    """`cuts_in` is given the joined text. Each cut is made in every piece that it touches, and filled in the first."""
    pieces: dict[bytes, list[tuple[int, int]]] = {}
    for match in _DELTA.finditer(stream):
        pieces.setdefault(match[1], []).append(match.span(2))
    cuts = []
    for spans in pieces.values():
        starts = [0, *accumulate(b - a for a, b in spans)]
        for low, high, replacement in cuts_in(b"".join(stream[a:b] for a, b in spans)):
            index = bisect_right(starts, low) - 1
            while index < len(spans) and starts[index] < high:
                shift = spans[index][0] - starts[index]
                cuts.append((max(low, starts[index]) + shift, min(high, starts[index + 1]) + shift, replacement))
                replacement, index = b"", index + 1
    return with_cuts(stream, sorted(cuts))
