"""`impact --from`: the runs that were exposed to the same fault as one step, and those among them that acted on it."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Final

from backtrail.evidence.description import description_of
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import steps_of
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.exposure import Encounter, Exposure, Harm
from backtrail.forensics.causes.history import History
from backtrail.forensics.investigation.context import graphs_of
from backtrail.forensics.search.finder import Finder
from backtrail.queries.impact import runs_that_may_share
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
_NEEDS_NO_UNDOING: Final = ("failed", "paused")
_BEGINS_A_FORMULA: Final = re.compile(r"\s*[=+@＝＋－＠-]|[\t\r]")


def _effect_row(call: Call, harm: Harm | None) -> Row:
    end = call.step.end or call.step.start
    when = datetime.fromtimestamp(min(max(end.time_us / 1e6, 0), 9e9), UTC)
    return {
        "event_id": end.id,
        "step": call.step.number,
        "name": call.name,
        "state": "failed" if call.failure and not call.failure.was_raised else getattr(end.body, "state", "unknown"),
        "operation_id": getattr(end.body, "operation_id", ""),
        "time": when.strftime("%Y-%m-%d %H:%M:%S.%f"),
        "arguments": call.arguments,
        "harmed": harm is not None,
        "because": harm.because if harm else "",
    }


def _assessed(exposure: Exposure, turns: Iterable[Lineage]) -> Iterator[Row]:
    """Of one session. A later turn that did not meet the fault itself is listed only if it acted on it."""
    history: History | None = None
    encounters: list[Encounter] = []
    for graph in turns:
        history = History(graph, history)
        here = exposure.encounters_in(history)
        begins = 0 if encounters else min((each.step for each in here), default=math.inf)
        encounters += here
        calls = [call for call in history.calls if call.is_effect and call.step.number >= begins]
        effects = [_effect_row(call, exposure.harm_to(history, call, encounters)) for call in calls]
        harmed = any(effect["harmed"] and effect["state"] not in _NEEDS_NO_UNDOING for effect in effects)
        if here or harmed:
            yield {
                **graph.key._asdict(),
                "session": description_of(graph).session,
                "hops": 0 if here else 1,
                "through": exposure.title if here else "an earlier turn",
                "effects": effects,
                "harmed": harmed,
            }


def exposed_runs(finder: Finder, exposure: Exposure, origin: Lineage) -> list[Row]:
    """The harmed first. Runs whose payloads are gone cannot be judged, and are listed with `harmed` as None."""
    tenant, task = origin.key.tenant, origin.task
    with finder.deployment.warehouse() as warehouse:
        candidates = runs_that_may_share(warehouse, tenant, exposure.tool, task.body.release if task else "")
    sessions: defaultdict[str, list[StreamKey]] = defaultdict(list)
    for row in candidates:
        sessions[row["session"] or f"\0{row['run_id']}"].append(StreamKey(tenant, row["run_id"]))
    graphs, rows = graphs_of(finder, [key for keys in sessions.values() for key in keys]), list[Row]()
    for keys in sessions.values():
        turns = list(islice(graphs, len(keys)))
        found = {row["run_id"]: row for row in _assessed(exposure, turns)}
        for graph in (turn for turn in turns if turn.key.run_id not in found and _is_unreadable(turn, exposure.tool)):
            about = {
                "session": description_of(graph).session,
                "hops": 0,
                "through": "a call whose result is no longer kept",
            }
            found[graph.key.run_id] = {**graph.key._asdict(), **about, "effects": [], "harmed": None}
        rows += found.values()
    return sorted(rows, key=lambda row: (row["harmed"] is None, not row["harmed"]))


def _is_unreadable(graph: Lineage, tool: str) -> bool:
    ends = (step.end for step in steps_of(graph) if step.name == tool and step.end)
    return any(graph.payloads.get(end, name) is None for end in ends for name in end.refs)


def _as_text(value: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = text_of(value)
    return f"'{text}" if _BEGINS_A_FORMULA.match(text) else text


def effects_to_undo(runs: Sequence[Row]) -> str:
    """As CSV. Arguments stay together as JSON, so that a spreadsheet makes no number or date of an id among them."""
    table = csv.writer(out := io.StringIO())
    table.writerow(CSV_COLUMNS)
    for run in runs:
        effects = (effect for effect in run["effects"] if effect["harmed"] and effect["state"] not in _NEEDS_NO_UNDOING)
        table.writerows([_as_text((run | effect)[column]) for column in CSV_COLUMNS] for effect in effects)
    return out.getvalue()
