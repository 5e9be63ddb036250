"""Fetches the other runs that an investigation reads: a session's earlier turns, and good runs to compare with."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.common.progress import tracked
from backtrail.errors import EvidenceMissingError, InputError, ServiceError
from backtrail.evidence.description import description_of
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.contrast import Profile
from backtrail.forensics.causes.history import History, history_of
from backtrail.forensics.scores import scores_of
from backtrail.forensics.search.finder import MAX_TURNS, Finder, key_of
from backtrail.queries.filters import RunFilter, ScoreTest
from backtrail.schemas.keys import StreamKey

MAX_EARLIER_TURNS: Final = 200
MAX_GOOD_RUNS: Final = 300  # the newest


def graphs_of(finder: Finder, keys: Sequence[StreamKey]) -> Iterator[Lineage]:
    """Loads these runs. The reading is put in the access log first."""
    if keys:
        finder.deployment.journal.log_listing(keys, "read", finder.purpose, finder.actor)
    for key in tracked(keys, "reading runs"):
        yield Lineage(key, finder.deployment.store.load(key).events)


def session_keys(finder: Finder, graph: Lineage) -> list[StreamKey]:
    """Every turn of this run's session, in order. A run with no session is its only turn."""
    if not (session := description_of(graph).session):
        return [graph.key]
    rows = dataclasses.replace(finder, tenant=graph.key.tenant).runs(RunFilter(session=session), MAX_TURNS)
    keys = [key_of(row) for row in reversed(rows) if row["session"] == session]
    return keys if graph.key in keys else [*keys, graph.key]


def check_values_can_be_followed(verified: Verification) -> None:
    graph = verified.graph
    if verified.evidence.erased or not verified.intact:
        raise EvidenceMissingError("the run was erased or altered, so its values say nothing; see `backtrail verify`")
    if graph.task and graph.payloads.get(graph.task, "task") is None and "task" in graph.task.refs:
        raise EvidenceMissingError("the run's payloads are not kept at its tier, so its values cannot be followed")


def history_without_earlier_turns(graph: Lineage) -> History:
    """For a run that is read alone, as in an export. If it has a session, a value may stem from an unseen turn."""
    return History(graph, omits_turns=bool(description_of(graph).session))


def history_with_earlier_turns(finder: Finder, graph: Lineage) -> History:
    try:
        keys = session_keys(finder, graph)
    except ServiceError as error:
        logging.getLogger("backtrail").warning("earlier turns of the session were not read: %s", error)
        return history_of([graph], omits_turns=True)
    earlier = keys[: keys.index(graph.key)]
    turns = [*graphs_of(finder, earlier[-MAX_EARLIER_TURNS:]), graph]
    return history_of(turns, omits_turns=len(earlier) > MAX_EARLIER_TURNS)


def good_runs(finder: Finder, graph: Lineage, score: str) -> list[Profile]:
    """`score` is a test such as `rating>=4`. A name alone means: above 0, and above this run's own."""
    test, finder = ScoreTest.parse(score), dataclasses.replace(finder, tenant=graph.key.tenant)
    if test.name == score.strip():
        own = scores_of(finder.deployment, graph.key, with_comments=False)
        bar = max([0.0, *(each.value for each in own if each.name.lower() == test.name.lower() and not each.step)])
        score = f"{test.name}>{bar:f}".rstrip("0").rstrip(".")
    wanted = RunFilter(agent=graph.task.body.name if graph.task else "", score=[score])
    keys = [key for key in map(key_of, finder.runs(wanted, MAX_GOOD_RUNS)) if key != graph.key]
    if not keys:
        raise InputError(f"no other run of this agent has the score {score}; `backtrail score` gives one")
    return [Profile.of(History(each)) for each in graphs_of(finder, keys) if each.events]
