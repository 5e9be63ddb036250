"""`impact --from`: the runs that were exposed to the same fault as one step, and those among them that acted on it."""

import csv
import dataclasses
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import islice
from typing import Final

from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.phrases import is_searchable
from backtrail.evidence.verification import Verification, verify
from backtrail.forensics.causes.aftermath import Aftermath, aftermath_of, aftermath_without_a_call
from backtrail.forensics.causes.exposure import Exposure
from backtrail.forensics.causes.harm_rules import Reason, Verdict, effect_verdict, run_verdict
from backtrail.forensics.causes.history import History
from backtrail.forensics.search.finder import Finder, key_of
from backtrail.queries.impact import projected_runs, runs_that_may_share
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import text_of
from backtrail.sinks.clickhouse.warehouse import Row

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
_BEGINS_A_FORMULA: Final = re.compile(r"\s*[=+@＝＋－＠-]|[\t\r]")
_MAX_SEARCHES: Final = 20
_ORDER: Final = {True: 0, None: 1, False: 2}


def _runs_to_read(deployment: Deployment, tenant: str, exposure: Exposure) -> list[Row]:
    """The embedded ClickHouse is loaded from the bundles, so only the index still knows of a run whose bundle is lost."""
    indexed = [] if deployment.settings.kafka else [r.key for r in deployment.summaries() if r.key.tenant == tenant]
    with deployment.warehouse() as warehouse:
        rows = runs_that_may_share(warehouse, tenant, exposure.tool, exposure.release)
        projected = projected_runs(warehouse, tenant) if indexed else set()
    lost = (key.run_id for key in indexed if key.run_id not in projected)
    return rows + [{"run_id": run_id, "session": "", "state": "", "is_candidate": True} for run_id in lost]


def _read(finder: Finder, tenant: str, rows: Sequence[Row]) -> Iterator[Verification]:
    """Checks that each run is whole and unaltered. Who signed it is left to `verify`. The reading is logged first."""
    deployment, keys = finder.deployment, [StreamKey(tenant, row["run_id"]) for row in rows]
    if keys:
        deployment.journal.log_listing(keys, "read", finder.purpose, finder.actor)
    trust = deployment.keyring.trust()
    for key, row in zip(tracked(keys, "reading runs"), rows, strict=True):
        load = deployment.reader.load_so_far if row["state"] == "open" else deployment.store.load
        yield verify(load(key), trust, require_trust=False)


def _described(verdict: Verdict) -> Row:
    return {"harmed": verdict.harmed, "reason": verdict.reason.value, "because": verdict.because}


def _row_of(turn: Aftermath, session: str, exposure: Exposure, fault_is_traceable: bool) -> Row:
    verdicts = [effect_verdict(each.link, each.state, fault_is_traceable=fault_is_traceable) for each in turn.effects]
    through = {True: exposure.title, None: "a call that cannot be read", False: "an earlier turn"}[turn.met_it]
    return {
        **turn.key._asdict(),
        "session": session,
        "hops": int(turn.met_it is False),
        "through": turn.through or through,
        "effects": [each.described | _described(verdict) for each, verdict in zip(turn.effects, verdicts, strict=True)],
        **_described(run_verdict(verdicts, turn.gaps)),
    }


def _with_the_value_alone(
    finder: Finder, tenant: str, exposure: Exposure, judged: Set[StreamKey]
) -> Iterator[tuple[str, Aftermath]]:
    """The other runs whose side effects hold a wrong value, each after its session."""
    terms = [text for value in exposure.telling_values[:_MAX_SEARCHES] if is_searchable(text := str(value))]
    holders = (row for term in terms for row in dataclasses.replace(finder, tenant=tenant).candidates([term]))
    rows = list({row["run_id"]: row for row in holders if key_of(row) not in judged}.values())
    for row, run in zip(rows, _read(finder, tenant, rows), strict=True):
        if turn := aftermath_without_a_call(exposure, History(run.graph)):
            yield row["session"], turn


def exposed_runs(finder: Finder, exposure: Exposure, origin: Lineage) -> list[Row]:
    """The harmed first, then those of which it is not known, then the cleared.

    A later turn that did not meet the fault itself is left out only if it is cleared.
    """
    tenant = origin.key.tenant
    rows = _runs_to_read(finder.deployment, tenant, exposure)
    candidates = {StreamKey(tenant, row["run_id"]) for row in rows if row["is_candidate"]}
    sessions: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        sessions[row["session"], "" if row["session"] else row["run_id"]].append(row)
    read = _read(finder, tenant, [row for turns in sessions.values() for row in turns])
    found = [
        (session, turn)
        for (session, _), turns in sessions.items()
        for turn in aftermath_of(exposure, islice(read, len(turns)), candidates)
    ]
    found += _with_the_value_alone(finder, tenant, exposure, {turn.key for _, turn in found})
    is_traceable = any(effect.link.harmed for _, turn in found for effect in turn.effects)
    judged = (_row_of(turn, session, exposure, is_traceable) for session, turn in found)
    listed = (row for row in judged if row["hops"] == 0 or row["harmed"] is not False)
    return sorted(listed, key=lambda row: _ORDER[row["harmed"]])


def _as_text(value: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = text_of(value)
    return f"'{text}" if _BEGINS_A_FORMULA.match(text) else text


def may_need_undoing(effect: Row) -> bool:
    """Whether a side effect rests on the fault, and went through or may have."""
    return bool(effect["harmed"]) or effect["reason"] == Reason.EFFECT_OUTCOME_UNKNOWN


def effects_to_undo(runs: Sequence[Row]) -> str:
    """As CSV. Arguments stay together as JSON, so that a spreadsheet makes no number or date of an id among them."""
    table = csv.writer(out := io.StringIO())
    table.writerow(CSV_COLUMNS)
    for run in runs:
        effects = filter(may_need_undoing, run["effects"])
        table.writerows([_as_text((run | effect)[column]) for column in CSV_COLUMNS] for effect in effects)
    return out.getvalue()
