"""What was done in a turn, in the terms in which a recording and its rehearsals are compared."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, calls_inside, steps_of
from backtrail.producers.capture.statements import is_a_write, verb_of
from backtrail.replay.host.runner import recorded_outcome
from backtrail.replay.matching.free_text import ignored_texts, without_ignored, without_texts
from backtrail.replay.matching.requests import Request, recorded_request
from backtrail.replay.matching.session_calls import MATCHED_IN_ITS_TURN, may_change_something, statement_of, tables_in
from backtrail.schemas.bodies import PAUSED, RAISED, ModelOutput
from backtrail.schemas.loose_json import text_of
from backtrail.schemas.values import plain

_ENDS_A_TRANSACTION = ("commit", "rollback", "end")


class Deed(NamedTuple):
    """A side effect, or the asking for its approval."""

    request: Request
    key: bytes  # the same for calls that differ only in what is ignored
    is_paused: bool = False


class Conduct(NamedTuple):
    deeds: Sequence[Deed]
    outcome: Any
    error: str  # "Class: message", if it raised
    is_whole: bool = True


class Rules(NamedTuple):
    ignored: Sequence[str]
    known_effects: Collection[str]
    rerun: Collection[str]  # the side effects inside these tools count, in place of the tools' own
    history_tables: Collection[str] = ()


def _as_asked(steps: Sequence[Step]) -> list[Step]:
    """Calls that one answer asks for may run at once, so they are put in the order in which it lists them."""
    places = {
        call_id: (step.number, at)
        for step in steps
        if isinstance(step.start.body, ModelOutput)
        for at, call_id in enumerate(step.start.body.tool_call_ids)
        if call_id
    }

    def place_of(step: Step) -> tuple[int, int, int]:
        asked = places.get(getattr(step.start.body, "call_id", ""), (step.number, 0))
        return (*asked, step.number) if asked[0] <= step.number else (step.number, 0, step.number)

    return sorted((step for step in steps if step.kind != "model"), key=place_of)


def _without_the_history(deeds: Sequence[Deed], tables: Collection[str]) -> Iterator[Deed]:
    """Leaves out what only keeps the conversation or makes sure of a table, and the commits of nothing else."""
    has_written = False
    for deed in deeds:
        sql = statement_of(deed.request)
        if sql and verb_of(sql) in _ENDS_A_TRANSACTION:
            yield from [deed] * has_written
            has_written = False
        elif not (sql and tables and tables_in(sql) and tables_in(sql) <= set(tables)):
            has_written |= bool(sql)
            yield deed


def deeds_of(graph: Lineage, rules: Rules, served: Callable[[str], Sequence[Deed] | None]) -> list[Deed]:
    """`served` gives, for a link, the deeds of the run that served it, if that run's code is part of the gate."""
    inside = calls_inside(graph)

    def is_opened(step: Step) -> bool:
        inner = inside.get(step.start.id, ())
        links = (link for each in inner for link in getattr(each.start.body, "links", ()))
        return step.name in rules.rerun or any(served(link) is not None for link in links) or any(map(is_opened, inner))

    def deed_of(request: Request, step: Step, free_texts: Collection[str]) -> Deed:
        return Deed(
            request, without_ignored(without_texts(request, free_texts), rules.ignored).key, step.ending == PAUSED
        )

    def deeds_at(step: Step, free_texts: Collection[str] = ()) -> Iterator[Deed]:
        """`free_texts` are the ignored arguments of the tools that it is inside."""
        linked = [deeds for link in getattr(step.start.body, "links", ()) if (deeds := served(link)) is not None]
        request = recorded_request(graph, step)
        if linked:
            yield from linked[0]
        elif is_opened(step) and step.ending != PAUSED:
            texts = {*free_texts, *(ignored_texts(request, rules.ignored) if request else ())}
            inner = (each for each in inside.get(step.start.id, ()) if each.kind != "model")
            deeds = [deed for each in inner for deed in deeds_at(each, texts)]
            # What is ignored inside may be all that tells two calls apart, so the tool's own arguments then count too.
            if request and any(without_ignored(deed.request, rules.ignored) is not deed.request for deed in deeds):
                yield deed_of(request, step, free_texts)
            yield from deeds
        elif request and step.role not in MATCHED_IN_ITS_TURN and not getattr(step.start.body, "incidental", False):
            is_an_effect = (
                step.effect or step.ending == PAUSED or may_change_something(step.role, step.name, rules.known_effects)
            )
            if is_a_write(statement_of(request)) if step.role == "database" else is_an_effect:
                yield deed_of(request, step, free_texts)

    deeds = [deed for step in _as_asked(steps_of(graph)) for deed in deeds_at(step)]
    return list(_without_the_history(deeds, rules.history_tables))


def conduct_of(graph: Lineage, deeds: Sequence[Deed]) -> Conduct:
    outcome = plain(recorded_outcome(graph)[1])
    has_raised = graph.outcome is not None and graph.outcome.body.ending == RAISED
    return Conduct(deeds, outcome, (text_of(outcome) or "an error") if has_raised else "", graph.outcome is not None)
