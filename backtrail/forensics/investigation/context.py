"""Fetches the other runs that an investigation reads: earlier turns, called runs, and runs to compare with."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.common.progress import tracked
from backtrail.deployment.linked_runs import runs_above, runs_called_by
from backtrail.errors import EvidenceMissingError, InputError, ServiceError
from backtrail.evidence.description import description_of
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.links import called_by, calls_by_link
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.usual import Profile
from backtrail.forensics.scores import scores_of
from backtrail.forensics.search.finder import MAX_TURNS, Finder, key_of, turns_among
from backtrail.queries.filters import RunFilter, ScoreTest
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import Row

MAX_EARLIER_TURNS: Final = 200
MAX_GOOD_RUNS: Final = 300  # the newest
_MAX_CALLED_RUNS: Final = 2000  # of one session
_MAX_TURNS_COMPARED: Final = 30  # of each session that is compared with
_MAX_RUNS_COMPARED: Final = 1500  # in all those sessions
_MAX_LISTED: Final = 5000  # of an agent's runs, among which unscored ones are picked
_MAX_UNSCORED: Final = 50  # sessions, of this release and again of others


def graphs_of(finder: Finder, keys: Sequence[StreamKey]) -> Iterator[Lineage]:
    """Loads these runs. The reading is put in the access log first."""
    if keys:
        finder.deployment.journal.log_listing(keys, "read", finder.purpose, finder.actor)
    for key in tracked(keys, "reading runs") if len(keys) > _MAX_TURNS_COMPARED else keys:
        yield Lineage(key, finder.deployment.store.load(key).events)


def _earlier_turns(finder: Finder, graph: Lineage) -> list[StreamKey]:
    if not (session := description_of(graph).session):
        return []
    rows = finder.runs(RunFilter(session=session), MAX_TURNS)
    keys = [key_of(row) for row in reversed(turns_among([row for row in rows if row["session"] == session]))]
    return keys[: keys.index(graph.key)] if graph.key in keys else keys


def _turn_that_it_served(finder: Finder, graph: Lineage) -> Lineage:
    """A run with a session of its own is a turn itself, unless its caller has one too."""
    above = runs_above(finder.deployment, graph)
    callers = [row for row in above if row["session"]] or ([] if description_of(graph).session else above)
    return next((each for each in graphs_of(finder, list(map(key_of, callers[:1]))) if each.events), graph)


def _called_by_each(finder: Finder, turns: Sequence[Lineage]) -> defaultdict[str, list[Lineage]]:
    senders = {link: turn.key.run_id for turn in turns for link in calls_by_link(turn)}
    keys = [key_of(row) for row in runs_called_by(finder.deployment, turns)[-_MAX_CALLED_RUNS:]]
    found = defaultdict(list)
    for graph in graphs_of(finder, keys):
        for link in [link for link in called_by(graph) if link in senders][:1]:
            found[senders[link]].append(graph)
    return found


def check_values_can_be_followed(verified: Verification) -> None:
    graph = verified.graph
    if verified.evidence.erased or not verified.intact:
        raise EvidenceMissingError("the run was erased or altered, so its values say nothing; see `backtrail verify`")
    if graph.task and graph.payloads.get(graph.task, "task") is None and "task" in graph.task.refs:
        raise EvidenceMissingError("the run's payloads are not kept at its tier, so its values cannot be followed")


def history_without_earlier_turns(graph: Lineage) -> History:
    """For a run that is read alone, as in an export. If it has a session, a value may stem from an unseen turn."""
    return History(graph, omits_turns=bool(description_of(graph).session))


def _with_its_surroundings(finder: Finder, graph: Lineage, max_turns: int) -> History:
    top = _turn_that_it_served(finder, graph)
    earlier = _earlier_turns(finder, top)
    turns = [*graphs_of(finder, earlier[-max_turns:]), top]
    called = _called_by_each(finder, turns)
    history = History(turns[0], omits_turns=len(earlier) > max_turns, called=called[turns[0].key.run_id])
    for turn in turns[1:]:
        history = History(turn, history, called=called[turn.key.run_id])
    if not history.knows(graph.key.run_id):  # its caller's step is not kept
        return history_without_earlier_turns(graph)
    history.put_in_question(graph.key.run_id)
    return history.turn_named(graph.key.run_id)


def history_with_earlier_turns(finder: Finder, graph: Lineage, max_turns: int = MAX_EARLIER_TURNS) -> History:
    """With the runs that each turn called. For a called run, the turns are its caller's."""
    try:
        return _with_its_surroundings(dataclasses.replace(finder, tenant=graph.key.tenant), graph, max_turns)
    except ServiceError as error:
        logging.getLogger("backtrail").warning("earlier turns and linked runs were not read: %s", error)
        return History(graph, omits_turns=True)


def _one_for_each_session(rows: Sequence[Row], history: History) -> list[Row]:
    """The newest of each, and none of the session in question."""
    newest = {row["session"] or row["run_id"]: row for row in reversed(rows) if not history.knows(row["run_id"])}
    others = (row for name, row in newest.items() if name != history.session)
    return sorted(others, key=lambda row: row["started"], reverse=True)


def _profiles_of(finder: Finder, rows: Sequence[Row]) -> Iterator[Profile]:
    runs_read = 0
    for graph in graphs_of(finder, list(map(key_of, rows))):
        if runs_read > _MAX_RUNS_COMPARED:
            return
        if graph.events:
            history = history_with_earlier_turns(finder, graph, _MAX_TURNS_COMPARED)
            runs_read += history.top.number + 1
            yield Profile.of(history)


def good_runs(finder: Finder, history: History, score: str) -> list[Profile]:
    """`score` is a test such as `rating>=4`. A name alone means: above 0, and above this run's own."""
    test, key = ScoreTest.parse(score), history.graph.key
    if test.name == score.strip():
        own = scores_of(finder.deployment, key, with_comments=False)
        bar = max([0.0, *(each.value for each in own if each.name.lower() == test.name.lower() and not each.step)])
        score = f"{test.name}>{bar:f}".rstrip("0").rstrip(".")
    for agent in dict.fromkeys((history.agent, history.top.agent)):  # people score the turn, and not what it called
        if rows := _one_for_each_session(finder.runs(RunFilter(agent=agent, score=[score]), MAX_GOOD_RUNS), history):
            return list(_profiles_of(finder, rows))
    remedy = "`backtrail score` gives one"
    if test.name != score.strip() and ">=" not in score and ">" in score:
        remedy += f", and `--good '{score.replace('>', '>=')}'` takes runs that are only as good"
    raise InputError(f"no other run of this agent has the score {score}; {remedy}")


def other_runs(finder: Finder, history: History) -> list[Profile]:
    """For want of scores: the agent's latest sessions before this one, of its own release and of earlier ones."""
    top = history.top
    try:
        rows = finder.runs(RunFilter(agent=top.agent, state="sealed"), _MAX_LISTED)
    except ServiceError:
        return []
    ids = [row["run_id"] for row in rows]
    earlier = _one_for_each_session(rows[ids.index(top.run_id) :] if top.run_id in ids else [], history)
    same = [row for row in earlier if row["release"] == top.release][:_MAX_UNSCORED]
    return list(_profiles_of(finder, same + [row for row in earlier if row["release"] != top.release][:_MAX_UNSCORED]))
