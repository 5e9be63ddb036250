"""Every text in a model's response, whatever field holds it: refusals, reasoning, transcripts, citations, other choices.

A field counts unless it is known to be bookkeeping, so a field that a provider adds is searched too.
"""

import binascii
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

from backtrail.providers.base import Json, json_frames
from backtrail.providers.event_stream import split_frames
from backtrail.schemas.loose_json import objects, parse, text_of

_MAX_DEPTH: Final = 20
_BOOKKEEPING: Final = frozenset(
    """
    id item_id call_id responseId toolUseId object type role model modelVersion system_fingerprint service_tier
    created_at status finish_reason finishReason stop_reason stopReason done_reason usage usageMetadata logprobs
    safetyRatings content_filter_results prompt_filter_results embedding embeddings signature thoughtSignature
    encrypted_content encrypted_index obfuscation p data inlineData instructions tools tool_choice truncation format
    effort verbosity
    """.split()  # noqa: SIM905 - a list would take a line for each name
)
# Members that say which text a streamed piece continues. Pieces at one path are joined only if these agree.
_PLACES: Final = ("index", "contentBlockIndex", "output_index", "content_index", "summary_index", "type", "thought")


def _frames_of(response: bytes) -> Iterator[Json]:
    """Bedrock streams binary frames, and wraps an invoked model's own JSON in base64."""
    binary_frames = [] if response.startswith((b"{", b"data:")) else split_frames(response)[0]
    if not binary_frames:
        yield from json_frames(response)
    for frame in objects([parse(each.payload) for each in binary_frames]):
        with suppress(ValueError):
            yield from json_frames(binascii.a2b_base64(text_of(frame["bytes"]))) if "bytes" in frame else [frame]


def _collect(value: Any, place: tuple[Any, ...], depth: int, pieces: dict[tuple[Any, ...], list[str]]) -> None:
    if type(value) is str:
        pieces[place].append(value)
    elif type(value) is dict and depth < _MAX_DEPTH:
        if not value.keys().isdisjoint(_PLACES):
            place += tuple(str(value[name]) for name in _PLACES if name in value)
        for name, member in value.items():
            if member and name not in _BOOKKEEPING:
                _collect(member, (*place, name), depth + 1, pieces)
    elif type(value) is list and depth < _MAX_DEPTH:
        for position, item in enumerate(value):
            _collect(item, (*place, position), depth + 1, pieces)


def texts_of_response(response: bytes) -> list[str]:
    """The pieces of a stream are joined. Takes any bytes without raising."""
    pieces = defaultdict[tuple[Any, ...], list[str]](list)
    for frame in _frames_of(response):
        _collect(frame, (), 0, pieces)
    return ["".join(parts) for parts in pieces.values()]
