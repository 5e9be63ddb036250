"""Retrieval and memory: tools whose results carry their own provenance, so a replay serves them as they were."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar, cast

from backtrail.producers.api.notes import Ref, as_number, note
from backtrail.producers.api.tools import Derived, Tool, derive
from backtrail.producers.hooking.guard import records_only
from backtrail.producers.port.boundary import Crossed
from backtrail.producers.port.functions import name_of
from backtrail.producers.port.gateway import Note, Scope, ToolCall
from backtrail.producers.port.scope import current
from backtrail.producers.values.identity import content_sha256, marked
from backtrail.schemas.bodies import Memory, Retrieval
from backtrail.schemas.events import EdgeKind, link

F = TypeVar("F", bound=Callable[..., Any])
_MAX_DOCUMENTS = 1000


@dataclass(frozen=True)
class Document:
    """A retrieved document. One that was ranked but not used has `selected=False`."""

    content: Any
    source: str = ""
    score: float | None = None
    selected: bool = True


@dataclass(frozen=True)
class MemoryItem:
    id: str
    content: Any
    written_at: datetime | None = None
    source_run: str = ""
    schema_version: str = ""
    confidence: float | None = None
    verified: bool = False
    policy: str = ""  # the version of the policy that promoted it to memory
    superseded_at: datetime | None = None  # when it was replaced or deleted


def ranked(result: Any) -> list[Document]:
    """A retriever's result as documents: ours, LangChain's, (document, score) pairs, or any other values."""

    def document(item: Any) -> Document:
        if isinstance(item, Document):
            return item
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], float):
            return Document(document(item[0]).content, score=item[1])
        return Document(getattr(item, "page_content", item))

    items = result if isinstance(result, list | tuple) else [] if result is None else [result]
    return [document(item) for item in items[:_MAX_DOCUMENTS]]


def retriever(
    *, index: Derived = None, version: str | None = None, embedding_model: str = "", name: str = ""
) -> Callable[[F], F]:
    """A tool that returns ranked documents. `index` is the index's snapshot id, or a function that gives it."""

    def decorate(function: F) -> F:
        def annotate(scope: Scope, arguments: Mapping[str, Any], answer: Crossed) -> None:
            documents = ranked(answer.value)
            hashes = [content_sha256(document.content) for document in documents]
            body = Retrieval(
                name=call.name,
                version=described.resolved_version,
                embedding_model=marked(embedding_model),
                index_snapshot="" if scope.gateway.replay else derive(index, (), {}),
                documents=hashes,
                scores=[as_number(document.score) for document in documents],
                selected=[digest for digest, document in zip(hashes, documents, strict=True) if document.selected],
            )
            note(scope, Note(body, links=link(EdgeKind.DERIVED_FROM, answer.event)))

        call = ToolCall(name or name_of(function), {}, "retriever")
        described = Tool(function, call, version, annotate=annotate)
        return cast(F, described.wrapped())

    return decorate


def _micros(moment: datetime | None) -> int | None:
    return int(moment.timestamp() * 1_000_000) if isinstance(moment, datetime) else None


def _memory(item: MemoryItem, access: str, as_of: datetime | None = None) -> Memory:
    return Memory(
        name=item.id,
        access=access,
        sha256=content_sha256(item.content),
        written_us=_micros(item.written_at),
        superseded_us=_micros(item.superseded_at),
        as_of_us=_micros(as_of),
        source_run=item.source_run,
        schema_version=item.schema_version,
        confidence=as_number(item.confidence),
        verified=bool(item.verified),
        policy=item.policy,
    )


def memory(*, name: str = "", version: str | None = None) -> Callable[[F], F]:
    """A tool that returns a `MemoryItem`, several, or none. An argument named `as_of` is the time that it reads at."""

    def annotate(scope: Scope, arguments: Mapping[str, Any], answer: Crossed) -> None:
        for item in answer.value if isinstance(answer.value, list | tuple) else [answer.value]:
            if isinstance(item, MemoryItem):
                body = _memory(item, "read", arguments.get("as_of"))
                note(scope, Note(body, links=link(EdgeKind.DERIVED_FROM, answer.event)))

    def decorate(function: F) -> F:
        call = ToolCall(name or name_of(function), {}, "memory")
        return cast(F, Tool(function, call, version, annotate=annotate).wrapped())

    return decorate


@records_only(Ref())
def remembered(item: MemoryItem) -> Ref:
    """Record that the run wrote `item` to memory. Call it in the tool that stores it."""
    body = _memory(item, "write")
    return note(current(), Note(body, {"content": item.content}), body.sha256)
