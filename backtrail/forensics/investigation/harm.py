"""`impact --from` and `--cause`: the runs that were exposed to a fault, and those among them that acted on it."""

import csv
import dataclasses
import io
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import lru_cache, partial
from itertools import count, islice
from typing import Final

from backtrail.common.progress import tracked
from backtrail.common.spreadsheets import text_cell
from backtrail.deployment.base import Deployment
from backtrail.evidence.contents import Scalar
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.phrases import is_searchable
from backtrail.evidence.verification import Verification, verify
from backtrail.forensics.causes.aftermath import Aftermath, Turn, aftermath_of, aftermath_without_a_call
from backtrail.forensics.causes.encounters import Exposure, Reach
from backtrail.forensics.causes.harm_rules import Reason, Verdict, effect_verdict, run_verdict
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import is_distinctive
from backtrail.forensics.causes.shared_faults import StoredValues
from backtrail.forensics.causes.stores import Write
from backtrail.forensics.search.finder import Finder
from backtrail.queries.impact import projected_runs, turns_that_may_share
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import Row
from backtrail.wording import counted

CSV_COLUMNS: Final = (
    "tenant",
    "run_id",
    "session",
    "time",
    "step",
    "event_id",
    "name",
    "state",
    "operation_id",
    "because",
    "arguments",
)

_MAX_SEARCHES: Final = 20
_MAX_STORED_VALUES: Final = 1000  # whose readers are looked for
_MAX_HOPS: Final = 10  # sessions in a row, each of which read what the one before had stored
_MAX_KEYS: Final = 3
_ORDER: Final = {True: 0, None: 1, False: 2}

log = logging.getLogger("backtrail")


def _turns_to_read(deployment: Deployment, tenant: str, reach: Reach) -> list[Row]:
    """The embedded ClickHouse is loaded from the bundles, so only the index still knows of a run whose bundle is lost."""
    may_be_any = reach.run_ids is None and not deployment.settings.kafka
    indexed = [run.key for run in deployment.summaries() if run.key.tenant == tenant] if may_be_any else []
    by, given = next((name, value) for name, value in reach._asdict().items() if value is not None)
    with deployment.warehouse() as warehouse:
        rows = turns_that_may_share(warehouse, tenant, by, given)
        projected = projected_runs(warehouse, tenant) if indexed else set()
    lost = (key.run_id for key in indexed if key.run_id not in projected)
    return rows + [{"run_id": each, "session": "", "state": "", "is_candidate": True, "called": []} for each in lost]


def _read(finder: Finder, tenant: str, rows: Sequence[Row]) -> Iterator[Turn]:
    """Checks that each run is whole and unaltered. Who signed it is left to `verify`. The reading is logged first."""
    deployment, trust = finder.deployment, finder.deployment.keyring.trust()
    if keys := [StreamKey(tenant, each) for row in rows for each in (row["run_id"], *row.get("called", ()))]:
        deployment.journal.log_listing(keys, "read", finder.purpose, finder.actor)

    def read(run_id: str, *, is_open: bool = False) -> Verification:
        load = deployment.reader.load_so_far if is_open else deployment.store.load
        return verify(load(StreamKey(tenant, run_id)), trust, require_trust=False)

    for row in tracked(rows, "reading runs"):
        yield Turn(read(row["run_id"], is_open=row["state"] == "open"), list(map(read, sorted(row.get("called", ())))))


def _aftermaths(finder: Finder, tenant: str, exposure: Exposure) -> list[tuple[str, Aftermath]]:
    """Each after its session."""
    rows = _turns_to_read(finder.deployment, tenant, exposure.reach)
    candidates = {StreamKey(tenant, row["run_id"]) for row in rows if row["is_candidate"]}
    sessions: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        sessions[row["session"], "" if row["session"] else row["run_id"]].append(row)
    read = _read(finder, tenant, [row for turns in sessions.values() for row in turns])
    return [
        (session, turn)
        for (session, _), turns in sessions.items()
        for turn in aftermath_of(exposure, islice(read, len(turns)), candidates)
    ]


def _described(verdict: Verdict) -> Row:
    return {"harmed": verdict.harmed, "reason": verdict.reason.value, "because": verdict.because}


def _rows_of(turn: Aftermath, session: str, title: str, hops: int, *, is_traceable: bool) -> Iterator[Row]:
    """A turn is as harmed as the runs that it called. One of those has its own row if a side effect of it is in doubt.

    A later turn that did not meet the fault itself is left out only if it is cleared.
    """
    through = turn.through or {True: title, None: "a call that cannot be read", False: "an earlier turn"}[turn.met_it]
    about = {"session": session, "hops": hops + (turn.met_it is False), "through": through}

    def row(run: Aftermath, theirs: Sequence[Verdict] = ()) -> Row:
        verdicts = [effect_verdict(each.link, each.state, fault_is_traceable=is_traceable) for each in run.effects]
        effects = [each.described | _described(verdict) for each, verdict in zip(run.effects, verdicts, strict=True)]
        return {
            **run.key._asdict(),
            **about,
            "effects": effects,
            **_described(run_verdict([*verdicts, *theirs], run.gaps)),
        }

    called = list(map(row, turn.called))
    said = (f"in the run {each['run_id'][:12]} that it called, {each['because']}" for each in called)
    theirs = [Verdict(Reason(each["reason"]), because) for each, because in zip(called, said, strict=True)]
    own = row(turn, [verdict for verdict in theirs if verdict.reason is not Reason.NO_SIDE_EFFECT])
    if turn.met_it is not False or own["harmed"] is not False:
        yield own
    yield from (each for each in called if any(e["harmed"] is not False for e in each["effects"]))


def _judged(found: Sequence[tuple[str, Aftermath]], exposure: Exposure, hops: int) -> Iterator[Row]:
    runs = (run for _, turn in found for run in (turn, *turn.called))
    is_traceable = any(effect.link.harmed for run in runs for effect in run.effects)
    for session, turn in found:
        ids = [run.key.run_id for run in (turn, *turn.called)]
        title = (exposure.through(ids) if isinstance(exposure, StoredValues) else "") or exposure.title
        yield from _rows_of(turn, session, title, hops, is_traceable=is_traceable)


def _with_the_value_alone(finder: Finder, exposure: Exposure, judged: Set[str]) -> Iterator[tuple[str, Aftermath]]:
    """The other runs whose side effects hold a wrong value, each after its session."""
    terms = [text for value in exposure.telling_values[:_MAX_SEARCHES] if is_searchable(text := str(value))]
    holders = (row for term in terms for row in finder.candidates([term]))
    rows = list({row["run_id"]: row for row in holders if row["run_id"] not in judged}.values())
    for row, (run, _) in zip(rows, _read(finder, finder.tenant or "", rows), strict=True):
        if turn := aftermath_without_a_call(exposure, History(run.graph)):
            yield row["session"], turn


def _holders_of(finder: Finder, *terms: str) -> list[tuple[str, str]]:
    """The id and the session of each run that may hold them all."""
    return [(row["run_id"], row["session"]) for row in finder.candidates(terms)] if terms else []


def _searches_for(write: Write) -> list[tuple[str, ...]]:
    """A common value is looked for beside the ids that it was stored with."""
    ids = [] if is_distinctive(write.value) else sorted(filter(is_distinctive, write.access.keys), key=len)[:_MAX_KEYS]
    searches = [[str(write.value), each] for each in ids] or [[str(write.value)]]
    return [tuple(filter(is_searchable, terms)) for terms in searches]


def _is_anothers(holder: tuple[str, str], session: str, write: Write) -> bool:
    return holder[0] != write.run_id and holder[1] != (session or None)


def _possible_readers(
    holders_of: Callable[..., list[tuple[str, str]]], stored: Iterable[tuple[str, Write]]
) -> tuple[list[Write], set[str]]:
    """The writes whose values a run of another session holds, and all such runs."""
    writes, readers = dict[Write, None](), set[str]()
    left: dict[tuple[str, ...], list[tuple[str, str]]] = {}  # for each search, the holders that are no readers so far
    for session, write in stored:
        for terms in _searches_for(write):
            if any(_is_anothers(holder, session, write) for holder in holders_of(*terms)):
                writes[write], holders = None, left.get(terms, holders_of(*terms))
                readers.update(holder[0] for holder in holders if _is_anothers(holder, session, write))
                left[terms] = [holder for holder in holders if holder[0] not in readers]
    return list(writes), readers


def _through_stores(
    finder: Finder, tenant: str, found: Sequence[tuple[str, Aftermath]], faulty_tool: str | None
) -> Iterator[Row]:
    """The sessions that read what these turns stored, then those that read what they stored in turn, and so on."""
    followed: set[tuple[str, int, Scalar]] = set()
    holders_of = lru_cache(_MAX_SEARCHES)(partial(_holders_of, finder))  # many turns store the same value
    for hops in count(1):
        stored = ((session, write) for session, turn in found for run in (turn, *turn.called) for write in run.writes)
        new = {
            (w.run_id, w.step, w.value): (session, w)
            for session, w in stored
            if (w.run_id, w.step, w.value) not in followed
        }
        room = _MAX_STORED_VALUES - len(followed) if hops <= _MAX_HOPS else 0
        if len(new) > room:
            log.warning(
                "the list may be short: readers of %s were not looked for", counted(len(new) - room, "stored value")
            )
        followed.update(taken := dict(islice(new.items(), room)))
        writes, readers = _possible_readers(holders_of, taken.values())
        if not writes:
            return
        exposure = StoredValues(writes, readers, faulty_tool)
        found = _aftermaths(finder, tenant, exposure)
        yield from _judged(found, exposure, hops)


def exposed_runs(finder: Finder, exposure: Exposure, origin: Lineage) -> list[Row]:
    """The harmed first, then those of which it is not known, then the cleared. A run that is reached twice has its worse row."""
    tenant = origin.key.tenant
    finder = dataclasses.replace(finder, tenant=tenant)
    found = _aftermaths(finder, tenant, exposure)
    further = list(_through_stores(finder, tenant, found, exposure.reach.tool))
    judged = {run.key.run_id for _, turn in found for run in (turn, *turn.called)} | {row["run_id"] for row in further}
    found += _with_the_value_alone(finder, exposure, judged)
    worst: dict[str, Row] = {}
    for row in sorted((*_judged(found, exposure, 0), *further), key=lambda row: _ORDER[row["harmed"]]):
        worst.setdefault(row["run_id"], row)
    harmed = {row["session"] for row in worst.values() if row["harmed"] and row["session"]}
    for row in (row for row in worst.values() if row["harmed"] is False and row["session"] in harmed):
        row["because"] += "; another turn of its session was harmed"
    return list(worst.values())


def may_need_undoing(effect: Row) -> bool:
    """Whether a side effect rests on the fault, and went through or may have."""
    return bool(effect["harmed"]) or effect["reason"] == Reason.EFFECT_OUTCOME_UNKNOWN


def effects_to_undo(runs: Sequence[Row]) -> str:
    """As CSV. Arguments stay together as JSON, so that a spreadsheet makes no number or date of an id among them."""
    table = csv.writer(out := io.StringIO())
    table.writerow(CSV_COLUMNS)
    for run in runs:
        effects = filter(may_need_undoing, run["effects"])
        table.writerows([text_cell((run | effect)[column]) for column in CSV_COLUMNS] for effect in effects)
    return out.getvalue()
