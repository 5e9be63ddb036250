"""Replays many runs, each in a process of its own, and groups them by how they came out."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.deployment.progress import progress
from backtrail.errors import EvidenceMissingError, InputError, LoadError
from backtrail.replay.host.runner import replay_stored
from backtrail.replay.plan import INCOMPLETE, Divergence, Plan, Report
from backtrail.schemas.keys import StreamKey

_LISTED_FIELDS: Final = {"run_id", "replay_id", "status", "diverged", "outcome", "exit_status"}


class Group(NamedTuple):
    """Runs that first diverged in the same way."""

    divergence: Divergence  # that of the first of them
    run_ids: list[str]


@dataclass(frozen=True)
class Cohort:
    reports: Sequence[Report]
    unreplayed: Mapping[str, str]  # by run id, why there is no report

    @cached_property
    def groups(self) -> list[Group]:
        """The largest first."""
        groups: dict[tuple[str, ...], Group] = {}
        for report in self.reports:
            if found := report.divergence:
                words = [text for change, text in found.words if change != "same" and found.kind == "changed"]
                way = (found.kind, found.call, found.call_site, " ".join(words))
                groups.setdefault(way, Group(found, [])).run_ids.append(report.run_id)
        return sorted(groups.values(), key=lambda group: len(group.run_ids), reverse=True)

    @cached_property
    def unknown(self) -> dict[str, str]:
        """By run id, why it is not known whether the run stays the same."""
        incomplete = (report for report in self.reports if report.status == INCOMPLETE and not report.diverged)
        return {**self.unreplayed, **{r.run_id: (r.missing or ["the evidence was altered"])[0] for r in incomplete}}

    @property
    def exit_status(self) -> int:
        return 1 if any(report.exit_status == 1 for report in self.reports) else 3 if self.unknown else 0

    def counts(self) -> dict[str, Any]:
        runs, diverged = len(self.reports) + len(self.unreplayed), sum(len(group.run_ids) for group in self.groups)
        return {
            "runs": runs,
            "same": runs - diverged - len(self.unknown),
            "diverged": diverged,
            "unknown": len(self.unknown),
            "outcome_unknown": sum(report.calls_unknown for report in self.reports),
            "coverage": sum(bool(r.ending) and r.run_id not in self.unknown for r in self.reports) / runs,
        }

    def describe(self) -> dict[str, Any]:
        return {
            **self.counts(),
            "groups": [{"divergence": group.divergence.model_dump(), "runs": group.run_ids} for group in self.groups],
            "unknown_runs": self.unknown,
            "replays": [report.model_dump(mode="json", include=_LISTED_FIELDS) for report in self.reports],
        }


def replay_cohort(deployment: Deployment, keys: Sequence[StreamKey], plan: Plan, *, jobs: int) -> Cohort:
    """Evidence is fetched in this thread, only a few runs ahead of the replays."""
    reports: list[Report] = []
    unreplayed: dict[str, str] = {}
    running: deque[tuple[StreamKey, Future[Report]]] = deque()

    def collect_oldest() -> None:
        key, future = running.popleft()
        try:
            reports.append(future.result())
        except LoadError:
            raise  # it would be the same for every run
        except InputError as error:
            unreplayed[key.run_id] = str(error)
        advance(1)

    with progress("replaying", "runs", len(keys)) as advance, ThreadPoolExecutor(jobs) as pool:
        for key in keys:
            try:
                running.append((key, pool.submit(replay_stored, deployment, deployment.reader.verify(key), plan)))
            except EvidenceMissingError as error:
                unreplayed[key.run_id] = str(error)
            if len(running) > 2 * jobs:
                collect_oldest()
        while running:
            collect_oldest()
    return Cohort(reports, unreplayed)
