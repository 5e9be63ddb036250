"""Whatever a run used is named by something that cannot come to mean anything else."""

from collections.abc import Iterable, Iterator
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import (
    ALIAS,
    BOUNDARY_ROLES,
    RETURNED,
    Body,
    ModelOutput,
    Retrieval,
    ToolAction,
)
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import is_sha256


def is_pinned(identity: str) -> bool:
    return bool(identity) and not identity.startswith(ALIAS)


def _once_each(code: Code, events: Iterable[Event[Body]], what: str, artifact: str) -> Iterator[Finding]:
    first: dict[str, Event[Body]] = {}
    for event in events:
        first.setdefault(event.body.name, event)
    return (Finding(code, f"{name} {what}", at=event, about=name, artifact=artifact) for name, event in first.items())


def identities_are_immutable(graph: Lineage) -> Iterator[Finding]:
    if (task := graph.task) and not is_sha256(task.body.release):
        detail = f"the release is known only as {task.body.release}" if task.body.release else "no release is named"
        yield Finding(
            Code.MISSING_RELEASE_ARTIFACT,
            detail,
            at=task,
            severity=Severity.NOTICE,
            artifact="release",
            remedy="Let Backtrail derive the release, or declare one with `Release`.",
        )
    if task and not task.body.environment:
        yield Finding(Code.MISSING_ENVIRONMENT_SNAPSHOT, "no environment was captured", at=task, artifact="environment")
    answered = (e for e in graph.of(ModelOutput) if e.body.ending == RETURNED and e.body.status < 400)
    models = (event for event in answered if not event.body.revision)
    yield from _once_each(Code.MODEL_REVISION_UNAVAILABLE, models, "is only an alias", "model revision")
    tools = (e for e in graph.of(ToolAction) if e.body.role not in BOUNDARY_ROLES and not is_pinned(e.body.version))
    yield from _once_each(Code.TOOL_VERSION_UNAVAILABLE, tools, "has no fixed version", "tool version")
    searches = (event for event in graph.of(Retrieval) if not is_pinned(event.body.index_snapshot))
    yield from _once_each(Code.RETRIEVAL_SNAPSHOT_UNAVAILABLE, searches, "names no fixed index", "retrieval snapshot")


RULES: Final = [identities_are_immutable]
