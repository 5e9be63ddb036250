"""Answers a call from anywhere in a recorded session, for code whose model goes its own way."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import orjson

from backtrail.evidence.contents import leaves
from backtrail.evidence.effect_names import sounds_like_a_read, sounds_like_an_effect
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, calls_inside, steps_of
from backtrail.replay.matching.free_text import without_ignored
from backtrail.replay.matching.requests import Request, recorded_request, same, tool_request
from backtrail.replay.matching.shared_reads import queries_in
from backtrail.schemas.bodies import BOUNDARY_ROLES, PAUSED, RETURNED
from backtrail.schemas.loose_json import members, text_of
from backtrail.schemas.values import plain

# Files, programs and channels are matched within their own turn, as in any replay.
MATCHED_IN_ITS_TURN: Final = frozenset(("file", "program", "socket", "message"))
_NUMBER: Final = re.compile(rb"\d+(?:\.\d+)?")
_TABLE: Final = re.compile(r"(?i)\b(?:from|join|into|update|table(?: if not exists)?)\s+[\"`\[]?([a-z_][\w.]*)")


def tables_in(statement: str) -> frozenset[str]:
    return frozenset(name.lower() for name in _TABLE.findall(statement)) - {"set"}


def statement_of(request: Request) -> str:
    return text_of(members(request.tree).get("statement")) if request.role == "database" else ""


def may_change_something(role: str, name: str, known_effects: Collection[str]) -> bool:
    """Of a tool that this call of it does not show to be a side effect."""
    if role in (*BOUNDARY_ROLES, "model"):
        return False
    is_an_mcp_tool = role == "mcp" and not name.startswith("mcp.")
    return name in known_effects or (not sounds_like_a_read(name) if is_an_mcp_tool else sounds_like_an_effect(name))


class Touch(NamedTuple):
    """What a call reads or writes, as far as can be seen."""

    key: bytes
    title: str
    tables: frozenset[str]
    values: frozenset[str]

    @classmethod
    def of(cls, request: Request, tables: frozenset[str] = frozenset()) -> "Touch":
        values = (str(value) for path, value in leaves(plain(request.tree)) if path != ("statement",))
        telling = frozenset(value for value in values if len(value) >= 4 and " " not in value)
        address = text_of(members(request.tree).get("url")).partition(" ")[2].partition("?")[0]
        return cls(request.key, request.title, tables | tables_in(statement_of(request)), telling | {address} - {""})

    def bears_on(self, read: "Touch") -> bool:
        return bool(self.tables & read.tables if self.tables and read.tables else self.values & read.values)


@dataclass(eq=False)
class Kept:
    """A recorded call."""

    graph: Lineage
    step: Step
    request: Request  # whole
    touch: Touch  # without what is ignored
    is_effect: bool
    links: Sequence[str]  # that it sent, itself or from within
    inner_names: Collection[str]  # of the calls that it made
    writes_before: int = 0
    is_used: bool = False

    @property
    def is_paused(self) -> bool:
        return self.step.ending == PAUSED


def kept_calls(graph: Lineage, ignored: Sequence[str], known_effects: Collection[str]) -> Iterator[tuple[Kept, bool]]:
    """At any depth, each with whether it is a step."""
    inside = calls_inside(graph)

    def within(step: Step) -> list[Step]:
        return [each for inner in inside.get(step.start.id, ()) for each in (inner, *within(inner))]

    for top in steps_of(graph):
        for step in (top, *within(top)):
            if step.role in MATCHED_IN_ITS_TURN or not step.end or not (whole := recorded_request(graph, step)):
                continue
            inner = within(step)
            statements = (recorded_request(graph, each) for each in inner if each.role == "database")
            tables = frozenset(name for each in statements if each for name in tables_in(statement_of(each)))
            links = [link for each in (step, *inner) for link in getattr(each.start.body, "links", ())]
            is_effect = (
                bool(step.effect) or step.ending == PAUSED or may_change_something(step.role, step.name, known_effects)
            )
            parts = [tool_request(step.name, orjson.dumps(query), step.role) for query in queries_in(step, whole.tree)]
            for part, request in enumerate(parts) if parts else [(None, whole)]:
                touch = Touch.of(without_ignored(request, ignored), tables)
                yield (
                    Kept(
                        graph, step._replace(part=part), request, touch, is_effect, links, {each.name for each in inner}
                    ),
                    step is top,
                )


class SessionCalls:
    def __init__(
        self, graphs: Sequence[Lineage], ignored: Sequence[str], known_effects: Collection[str], linked: Collection[str]
    ) -> None:
        """`linked` has the links to runs that are replayed too. A call that sent one is itself no write."""
        self._turns = {id(graph): number for number, graph in enumerate(graphs)}
        self._ignored, self._linked = ignored, set(linked)
        tasks = (graph.payloads.get(graph.task, "task") or b"" for graph in graphs if graph.task)
        self._numbers_given = {number for task in tasks for number in _NUMBER.findall(task)}
        self._by_key: defaultdict[bytes, list[Kept]] = defaultdict(list)
        self._by_name: defaultdict[tuple[str, str], list[Kept]] = defaultdict(list)
        self._writes: list[Touch] = []
        self._written: list[Touch] = []  # by the code that runs now
        self._waiting = Counter[bytes]()  # its calls that are paused
        for kept, is_a_step in (pair for graph in graphs for pair in kept_calls(graph, ignored, known_effects)):
            kept.writes_before = len(self._writes)
            self._by_key[kept.touch.key].append(kept)
            self._by_name[kept.request.kind, kept.request.name].append(kept)
            if is_a_step and kept.is_effect and not (kept.is_paused or self.calls_a_linked_run(kept)):
                self._writes.append(kept.touch)

    def calls_a_linked_run(self, kept: Kept) -> bool:
        return not self._linked.isdisjoint(kept.links)

    def must_be_run(self, kept: Kept, rerun: Collection[str]) -> bool:
        """A linked run, or a tool that another calls, is reached only by running the code that calls it."""
        return self.calls_a_linked_run(kept) or any(name in kept.inner_names for name in rerun)

    def key_of(self, request: Request) -> bytes:
        return without_ignored(request, self._ignored).key

    def _nearest_first(self, calls: Sequence[Kept], turn: int) -> list[Kept]:
        """Those not yet used come first, in their order. Of the used ones, the latest does."""

        def remoteness(at: int) -> tuple[int, bool, int]:
            kept = calls[at]
            return abs(self._turns[id(kept.graph)] - turn), kept.is_used, -at if kept.is_used else at

        return [calls[at] for at in sorted(range(len(calls)), key=remoteness)]

    def like(self, request: Request, turn: int) -> list[Kept]:
        """The calls of the same tool, statement or address."""
        named = self._by_name.get((request.kind, request.name), ())
        if request.kind == "http" or request.role == "database":
            named = [kept for kept in named if _shape_of(kept.request) == _shape_of(request)]
        return self._nearest_first(named, turn)

    def equal(self, request: Request, turn: int) -> list[Kept]:
        asked = without_ignored(request, self._ignored)
        if found := self._by_key.get(asked.key):
            return self._nearest_first(found, turn)
        with_secrets = (kept for kept in self.like(request, turn) if b"[REDACTED]" in kept.request.text)
        return [kept for kept in with_secrets if same(without_ignored(kept.request, self._ignored).text, asked.text)]

    def _spoiler_of(self, read: Kept) -> str:
        """A write that bears on the read, and that came before it on one side alone."""
        then, now = Counter(self._writes[: read.writes_before]), Counter(self._written)
        return next((write.title for write in (then - now) + (now - then) if write.bears_on(read.touch)), "")

    def read(self, request: Request, turn: int) -> tuple[Kept | None, str]:
        """The answer and, if that may no longer hold, the write that is why."""
        found = self.equal(request, turn)
        chosen = next((kept for kept in found if not self._spoiler_of(kept)), found[0] if found else None)
        if chosen is None:
            return None, ""
        chosen.is_used = True
        return chosen, self._spoiler_of(chosen)

    def asks_of_another_number(self, request: Request, answered_by: Kept) -> bool:
        """Ignored words may be put otherwise. A number from the session's own tasks makes them another question."""
        added = set(_NUMBER.findall(request.text)) - set(_NUMBER.findall(answered_by.request.text))
        return not added.isdisjoint(self._numbers_given) and answered_by.touch.key == self.key_of(request)

    def _at_its_stage(self, calls: Sequence[Kept], *, resumes: bool) -> Iterator[Kept]:
        """A call that waited for approval in the original waits now too, whichever turn makes it."""
        for kept in calls:
            if not resumes:
                yield next((each for each in self._by_key[kept.touch.key] if each.is_paused), kept)
            elif not kept.is_paused:
                yield kept

    def effect(self, request: Request, turn: int, *, is_a_step: bool) -> tuple[Kept | None, bool]:
        """The recorded call that a side effect's result is taken from, and whether it is this very call."""
        resumes = self._waiting[request.key] > 0
        equal = sorted(self.equal(request, turn), key=lambda kept: kept.is_used)
        chosen = exact = next(self._at_its_stage(equal, resumes=resumes), None)
        if chosen is None:
            alike = sorted(self.like(request, turn), key=lambda kept: kept.step.ending not in (RETURNED, PAUSED))
            chosen = next(self._at_its_stage(alike, resumes=resumes), None)
        if chosen is None:
            return None, False
        is_this_call = exact is not None and not exact.is_used
        chosen.is_used |= exact is not None
        self._waiting[request.key] += chosen.is_paused - resumes
        if is_a_step and not chosen.is_paused:
            own = Touch.of(without_ignored(request, self._ignored), chosen.touch.tables)
            self._written.append(exact.touch if exact else own)
        return chosen, is_this_call


def _shape_of(request: Request) -> str:
    """A statement, or an address without its query and without the parts that may be ids."""
    address = text_of(members(request.tree).get("url")).partition("?")[0]
    return statement_of(request) or re.sub(r"/[^/]*\d[^/]*", "/", address)
