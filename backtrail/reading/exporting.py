"""Reads the runs of an export, a few at a time. `Reading.export` has checked the asker, and held the list to a tenant."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Final

from backtrail.forensics.reports.datasets import Exported
from backtrail.forensics.reports.recorded_runs import recorded_run
from backtrail.forensics.scores import scores_of
from backtrail.forensics.search.finder import Finder, key_of
from backtrail.reading.opened_runs import OpenedRun
from backtrail.sinks.clickhouse.warehouse import Row

_RUNS_A_RECORD: Final = 100  # of the access log


def _read(finder: Finder, rows: Sequence[Row]) -> Iterator[Exported]:
    deployment, keys = finder.deployment, list(map(key_of, rows))
    deployment.journal.log_listing(keys, "export", finder.purpose, finder.actor)
    for row, verified in zip(rows, deployment.reader.verify_each(keys, so_far=True), strict=True):
        scores = [score.model_dump() for score in scores_of(deployment, key_of(row), with_comments=True)]
        run = recorded_run(verified, scores, row if "labels" in row else None)
        yield Exported(run, OpenedRun(verified, deployment.settings.prices).totals)


def each_run(finder: Finder, rows: Iterable[Row]) -> Iterator[Iterable[Exported]]:
    kept = (row for row in rows if not row.get("erased"))
    while batch := list(islice(kept, _RUNS_A_RECORD)):
        yield from ([each] for each in _read(finder, batch))


def each_session(finder: Finder, rows: Iterable[Row]) -> Iterator[Iterable[Exported]]:
    """Every turn of each session that has one of these runs. A run in no session stands alone."""
    seen: set[tuple[str, str]] = set()
    for row in (row for row in rows if not row.get("erased")):
        if not row["session"]:
            yield _read(finder, [row])
        elif (row["tenant"], row["session"]) not in seen:
            seen.add((row["tenant"], row["session"]))
            turns = Finder(finder.deployment, row["tenant"]).turns(row["session"])
            yield _read(finder, [key._asdict() for key in turns])
