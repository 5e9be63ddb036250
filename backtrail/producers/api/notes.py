"""One-line ways to record what a run saw, inferred, chose and verified. Outside a run they record nothing."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar, cast

from backtrail.producers.api.tools import Tool
from backtrail.producers.hooking.guard import contained, records_only
from backtrail.producers.port import boundary
from backtrail.producers.port.functions import is_async, name_of, named_arguments, signature_of, source_version
from backtrail.producers.port.gateway import Note, Scope, ToolCall
from backtrail.producers.port.scope import current
from backtrail.producers.values.identity import Alias, content_sha256, marked
from backtrail.schemas.bodies import (
    FAIL,
    PASS,
    Candidate,
    Inference,
    Observation,
    Outcome,
    PolicyDecision,
    VerifierEvidence,
)
from backtrail.schemas.events import EdgeKind, Link, link

F = TypeVar("F", bound=Callable[..., Any])
_MAX_CANDIDATES = 100_000


@dataclass(frozen=True)
class Ref:
    """Points at recorded evidence, so that later evidence can rest on it."""

    event: str = ""
    sha256: str = ""


def note(scope: Scope | None, recorded: Note, sha256: str = "") -> Ref:
    return Ref(scope.gateway.note(scope, recorded) if scope else "", sha256)


def links_to(kind: EdgeKind, sources: Iterable[object]) -> list[Link]:
    return link(kind, *(source.event for source in sources if isinstance(source, Ref)))


def as_number(value: Any) -> float | None:
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


@records_only(Ref())
def observe(
    value: Any,
    *,
    source: str,
    snapshot: str | None = None,
    freshness: str = "live",
    authority: str = "",
    scope: str = "",
) -> Ref:
    """Record something that was read from the world. To have a replay supply it too, read it in a `tool`."""
    body = Observation(
        source or "",
        source=source or "",
        snapshot=marked(snapshot),
        freshness=freshness,
        authority=authority,
        scope=scope,
    )
    return note(current(), Note(body, {"result": value}), content_sha256(value))


def _inference(kind: str, statement: Any, sources: Iterable[object]) -> Ref:
    given = list(sources)
    documents = [s.sha256 if isinstance(s, Ref) else content_sha256(getattr(s, "content", s)) for s in given]
    body = Inference(kind, list(filter(None, documents)))
    return note(current(), Note(body, {"statement": statement}, links_to(EdgeKind.DERIVED_FROM, given)))


@records_only(Ref())
def infer(statement: Any, *, sources: Iterable[object] = ()) -> Ref:
    """Record something concluded rather than observed."""
    return _inference("inference", statement, sources)


@records_only(Ref())
def claim(statement: Any, *, sources: Iterable[object]) -> Ref:
    """Record a claim with what supports it: `Ref`s, retrieved `Document`s, or their content."""
    return _inference("claim", statement, sources)


@records_only(Ref())
def decide(
    policy: str,
    selected: object,
    *,
    alternatives: Sequence[object] = (),
    version: str | None = None,
    state: Any = None,
    expected_cost: float | None = None,
    expected_value: float | None = None,
    reason_code: str = "",
    sources: Iterable[Ref] = (),
) -> Ref:
    """Record a routing, search, budget or stopping decision. `state` is what the policy saw."""
    body = PolicyDecision(
        name=policy,
        version=marked(version),
        selected=str(selected),
        alternatives=[str(a) for a in alternatives],
        expected_cost=as_number(expected_cost),
        expected_value=as_number(expected_value),
        reason_code=reason_code,
    )
    return note(current(), Note(body, {"state": {"state": state}}, links_to(EdgeKind.DERIVED_FROM, sources)))


def policy(*, alternatives: Sequence[object] = (), version: str | None = None, name: str = "") -> Callable[[F], F]:
    """Record each call of a pure function as a decision: its arguments are the state, and its result the choice."""

    def decorate(function: F) -> F:
        signature = signature_of(function)

        def decided(args: Any, kwargs: Any, selected: Any) -> Any:
            if scope := current():
                with contained("a decision"):
                    known = source_version(function) if version is None else marked(version)
                    body = PolicyDecision(name or name_of(function), known, str(selected), list(map(str, alternatives)))
                    note(scope, Note(body, {"state": named_arguments(signature, args, kwargs)}))
            return selected

        def plain(*args: Any, **kwargs: Any) -> Any:
            return decided(args, kwargs, function(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return decided(args, kwargs, await function(*args, **kwargs))

        return cast(F, functools.wraps(function)(coroutine if is_async(function) else plain))

    return decorate


def _candidate(scope: Scope | None, content: Any, name: str = "", sources: Iterable[Ref] = ()) -> Ref:
    if isinstance(content, Ref):
        return content
    digest = content_sha256(content)
    if scope is None or not digest:
        return Ref(sha256=digest)
    known = scope.gateway.candidates
    if digest in known and not name:
        return Ref(known[digest], digest)
    ref = note(scope, Note(Candidate(name, digest), {"content": content}, links_to(EdgeKind.DERIVED_FROM, sources), 2))
    if len(known) < _MAX_CANDIDATES:
        known[digest] = ref.event
    return Ref(ref.event, digest)


@records_only(Ref())
def candidate(content: Any, *, name: str = "", sources: Iterable[Ref] = ()) -> Ref:
    """Record a possible result. It is identified by its content, so an edited candidate is another candidate."""
    return _candidate(current(), content, name, sources)


def _judged(scope: Scope | None, subject: Any, body: Mapping[str, Any], values: dict[str, Any], call: str = "") -> Ref:
    tested = _candidate(scope, subject)
    evidence = VerifierEvidence(candidate=tested.sha256, **body)
    return note(scope, Note(evidence, values, link(EdgeKind.DERIVED_FROM, tested.event, call), 2), tested.sha256)


@records_only(Ref())
def verdict(
    candidate: Any,
    passed: bool,
    *,
    verifier: str,
    version: str | None = None,
    evidence: Any = None,
    score: float | None = None,
) -> Ref:
    """Record a verifier's judgement of one candidate, given by content or by `Ref`."""
    body = {"name": verifier, "version": marked(version), "verdict": verdict_of(passed), "score": as_number(score)}
    return _judged(current(), candidate, body, {"evidence": evidence})


_WORDS: Final = {
    **dict.fromkeys(("pass", "passed", "true", "ok", "yes"), PASS),
    **dict.fromkeys(("fail", "failed", "false", "no"), FAIL),
}


def verdict_of(result: Any) -> str:
    """PASS, FAIL, or "" if the result does not say. Being truthy is not enough: `(False, "why")` is that too."""
    passed = result.get("passed", result) if isinstance(result, Mapping) else getattr(result, "passed", result)
    if isinstance(passed, tuple | list) and passed and isinstance(passed[0], bool):
        with_reason = isinstance(passed, tuple) and not any(isinstance(item, bool) for item in passed[1:])
        passed = passed[0] if with_reason else all(item is True for item in passed)
    if isinstance(passed, str) and passed:
        return _WORDS.get(passed.strip().lower(), "")
    try:
        is_truthy = bool(passed)
    except (TypeError, ValueError):  # an array of several
        return ""
    is_a_truth_value = hasattr(type(passed), "__bool__")
    return FAIL if not is_truthy else PASS if is_a_truth_value else ""


def verifier(*, version: str | None = None, name: str = "") -> Callable[[F], F]:
    """A tool whose first argument is a candidate, and whose result is a truth value, begins with one, or has `passed`."""

    def decorate(function: F) -> F:
        def annotate(scope: Scope, arguments: Mapping[str, Any], answer: boundary.Crossed) -> None:
            body = {"name": call.name, "version": described.resolved_version, "verdict": verdict_of(answer.value)}
            _judged(scope, next(iter(arguments.values()), None), body, {}, answer.event)

        call = ToolCall(name or name_of(function), {}, "verifier")
        described = Tool(function, call, version, annotate=annotate)
        return cast(F, described.wrapped())

    return decorate


@records_only()
def conclude(
    candidate: Any = None,
    *,
    passed: bool | None = None,
    evidence: Iterable[Ref] = (),
    decision: Ref | None = None,
) -> None:
    """State which candidate the run selected, and whether it claims a PASS.

    Without `evidence`, the claim rests on whatever verdicts the run recorded.
    """
    if (scope := current()) is None:
        return
    selected = Ref() if candidate is None else _candidate(scope, candidate)
    unnamed = "" if candidate is None or selected.sha256 else f"<{type(candidate).__name__}>"
    name = marked(candidate) if isinstance(candidate, Alias) else unnamed
    links = link(EdgeKind.DERIVED_FROM, selected.event) + links_to(EdgeKind.SELECTED_BY, [decision])
    links += links_to(EdgeKind.VERIFIED_BY, [evidence] if isinstance(evidence, Ref) else evidence)
    claimed = "" if passed is None else verdict_of(passed)
    scope.gateway.conclude(Outcome(name, verdict=claimed, candidate=selected.sha256), links)
