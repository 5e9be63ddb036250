"""Schema Registry's framing of events on a topic: a zero byte and the schema's id, in place of our ten-byte header.

It is undone as soon as a record is read, so hashes and bundles never depend on it.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Final, TypeVar
from urllib.parse import urlsplit

from cachetools import LRUCache

from backtrail.common.tls import tls_context
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.schemas.topics import Record
from backtrail.schemas.wire.codec import SCHEMA_FILES, header_of, schema_text
from backtrail.settings import Settings

T = TypeVar("T")

_HEADER_BYTES: Final = 10
_FRAME_BYTES: Final = 5
_NOT_FOUND: Final = 404


def _library() -> Any:
    try:
        return importlib.import_module("confluent_kafka.schema_registry")
    except ImportError:
        raise MissingExtraError("registry", "`schema_registry_url`") from None


class Framing:
    """Adds and removes a schema registry's framing. With no `schema_registry_url`, every value is left as it is."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._frames: dict[tuple[str, bytes], bytes] = {}
        self._headers: LRUCache[bytes, bytes | None] = LRUCache(1000)

    @cached_property
    def _registry(self) -> Any:
        trust = {"ssl.ca.location": tls_context(self._settings.ca_file)} if self._settings.ca_file else {}
        return _library().SchemaRegistryClient(
            {"url": self._settings.schema_registry_url, "timeout": 10, "max.retries": 0, **trust}
        )

    def _ask(self, question: Callable[[Any], T]) -> T | None:
        """None if the registry has no such schema or subject."""
        registry = self._registry
        try:
            return question(registry)
        except Exception as error:  # the registry's client passes on its HTTP library's errors
            if getattr(error, "http_status_code", 0) == _NOT_FOUND:
                return None
            place = urlsplit(self._settings.schema_registry_url or "").hostname
            raise ServiceError(
                f"the schema registry at {place} failed: {getattr(error, 'error_message', type(error).__name__)}"
            ) from None

    def register(self, topic: str, text: str) -> int:
        """The schema is looked up first, since an agent may be allowed only to read the registry."""
        subject, schema = f"{topic}-value", _library().Schema(text, "AVRO")
        known = self._ask(lambda registry: registry.lookup_schema(subject, schema).schema_id)
        if (number := known or self._ask(lambda registry: registry.register_schema(subject, schema))) is None:
            raise ServiceError("`schema_registry_url` does not lead to a schema registry")
        return int(number)

    def framed(self, topic: str, value: bytes) -> bytes:
        if not self._settings.schema_registry_url:
            return value
        slot = (topic, value[:_HEADER_BYTES])
        if slot not in self._frames:
            text = next((text for text in map(schema_text, SCHEMA_FILES) if header_of(text) == slot[1]), None)
            self._frames[slot] = b"\0" + self.register(topic, text).to_bytes(4) if text else slot[1]
        return self._frames[slot] + value[_HEADER_BYTES:]

    def opened(self, value: bytes) -> bytes:
        """A value whose schema is not known stays as it is, and so becomes a dead letter."""
        if value[:1] != b"\0" or len(value) < _FRAME_BYTES or not self._settings.schema_registry_url:
            return value
        if (frame := value[:_FRAME_BYTES]) not in self._headers:
            text = self._ask(lambda registry: registry.get_schema(int.from_bytes(frame[1:])).schema_str)
            try:
                self._headers[frame] = header_of(text) if text else None
            except Exception:  # the schema is not Avro
                self._headers[frame] = None
        header = self._headers[frame]
        return header + value[_FRAME_BYTES:] if header else value

    def opened_records(self, records: Sequence[Record]) -> Sequence[Record]:
        if not self._settings.schema_registry_url:
            return records
        return [record._replace(value=self.opened(record.value)) for record in records]
