"""Reads the events on a WebSocket of OpenAI's Realtime API as turns, each of which is a model call.

A turn's request is the session and the conversation so far, spelled as a request to the Responses API would be.
"""

import re
from typing import Any, Final

from backtrail.providers.base import Json
from backtrail.schemas.loose_json import members, objects, text_of

PATH: Final = re.compile(r"/realtime/?$")
# Other model APIs on WebSockets, whose usage is not read.
OTHER_PATHS: Final = re.compile(r"BidiGenerate\w{1,40}$|/responses/?$")
_OF_A_SESSION: Final = ("model", "instructions", "tools", "temperature", "max_output_tokens")
_TRANSCRIBED: Final = "conversation.item.input_audio_transcription.completed"


def is_billed_apart(event: Json) -> bool:
    """Another model transcribes what the user says."""
    return event.get("type") == _TRANSCRIBED


class Conversation:
    def __init__(self, model: str) -> None:
        self._session: Json = {"model": model}
        self._items: list[Json] = []
        self._next_response: Json = {}

    def _take_session(self, event: Json) -> None:
        self._session |= {name: value for name, value in members(event.get("session")).items() if name in _OF_A_SESSION}

    def sent(self, event: Json) -> None:
        if event.get("type") == "session.update":
            self._take_session(event)
        elif event.get("type") == "conversation.item.create":
            self._items.append(members(event.get("item")))
        elif event.get("type") == "response.create":
            self._next_response = members(event.get("response"))

    def received(self, event: Json) -> None:
        kind = event.get("type")
        if kind in ("session.created", "session.updated"):
            self._take_session(event)
        elif kind == "input_audio_buffer.committed":
            self._items.append({"id": event.get("item_id"), "role": "user", "content": [{"type": "input_audio"}]})
        elif kind == _TRANSCRIBED:
            words = [{"type": "input_text", "text": text_of(event.get("transcript"))}]
            self._items = [i | {"content": words} if i.get("id") == event.get("item_id") else i for i in self._items]
        elif kind == "response.done":
            self._items += objects(members(event.get("response")).get("output"))

    def next_request(self) -> dict[str, Any]:
        own, self._next_response = self._next_response, {}
        chosen = {name: value for name, value in own.items() if name in (*_OF_A_SESSION, "input")}
        return self._session | {"input": list(self._items)} | chosen
