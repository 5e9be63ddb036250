"""Replays many runs, each in a process or a fork of its own, and groups them by how they came out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, NamedTuple

from backtrail.common.progress import progress
from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError, InputError, LoadError
from backtrail.evidence.verification import Verification
from backtrail.replay.host.forks import ForkServers
from backtrail.replay.host.runner import Experiment, replay_stored
from backtrail.replay.plan import Divergence, Plan, Report
from backtrail.replay.verdicts import short_of_full
from backtrail.replay.wording import why_unknown
from backtrail.schemas.keys import StreamKey

_LISTED_FIELDS: Final = {"run_id", "replay_id", "status", "result", "diverged", "outcome", "exit_status"}


class Replayed(NamedTuple):
    verified: Verification
    experiment: Experiment


class Unreplayed(NamedTuple):
    key: StreamKey
    why: str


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
        return {**self.unreplayed, **{r.run_id: why_unknown(r) for r in self.reports if r.result == "unknown"}}

    @property
    def changed_tools(self) -> list[str]:
        return sorted({name for report in self.reports for name in report.changed_tools})

    @property
    def exit_status(self) -> int:
        return 1 if any(report.exit_status == 1 for report in self.reports) else 3 if self.unknown else 0

    def counts(self) -> dict[str, Any]:
        runs, diverged = len(self.reports) + len(self.unreplayed), sum(len(group.run_ids) for group in self.groups)
        return {
            "runs": runs,
            "same": sum(report.result == "same" for report in self.reports),
            "partial": sum(report.result == "same" and bool(short_of_full(report.reasons)) for report in self.reports),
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
            "changed_tools": self.changed_tools,
            "replays": [report.model_dump(mode="json", include=_LISTED_FIELDS) for report in self.reports],
        }


def turns_taken_by(deployment: Deployment, turns: Sequence[StreamKey], function: str) -> list[StreamKey]:
    """Several agents may share a session. If some of its runs are this MODULE:FUNCTION's, only those are for its code."""

    def function_of(key: StreamKey) -> str:
        try:
            task = deployment.reader.verify(key).graph.task
        except EvidenceMissingError:
            return ""
        return (task.body.function or task.body.name) if task else ""

    functions = {key: function_of(key) for key in turns} if function else {}
    # A script's module is `__main__` when it is recorded, so the function's own name counts if the whole name finds none.
    for name_of in (str, lambda whole: whole.rpartition(":")[2]):
        if any(name_of(each) == name_of(function) for each in functions.values()):
            return [key for key in turns if name_of(functions[key]) in ("", name_of(function))]
    return list(turns)


def replay_each(
    deployment: Deployment,
    keys: Sequence[StreamKey],
    plan_for: Callable[[Verification], Plan],
    *,
    jobs: int,
    keeps: bool = True,
) -> Iterator[Replayed | Unreplayed]:
    """In the order of `keys`. Evidence is fetched in this thread, only a few runs ahead of the replays."""
    running: deque[Future[Replayed | Unreplayed]] = deque()

    def replay_one(key: StreamKey, verified: Verification | EvidenceMissingError) -> Replayed | Unreplayed:
        if isinstance(verified, EvidenceMissingError):
            return Unreplayed(key, str(verified))
        try:
            plan = plan_for(verified)
            return Replayed(verified, replay_stored(deployment, verified, plan, servers, keeps=keeps, spool=spool))
        except LoadError:
            raise  # it would be the same for every run
        except (InputError, EvidenceMissingError) as error:
            return Unreplayed(key, str(error))

    def fetched(key: StreamKey) -> Verification | EvidenceMissingError:
        try:
            return deployment.reader.verify(key)
        except EvidenceMissingError as error:
            return error

    with (
        deployment.journal.shared_spool() as spool,
        progress("replaying", "runs", len(keys)) as advance,
        ForkServers() as servers,
        ThreadPoolExecutor(jobs) as pool,
    ):
        for position, key in enumerate(keys, 1):
            running.append(pool.submit(replay_one, key, fetched(key)))
            while len(running) > (2 * jobs if position < len(keys) else 0):
                yield running.popleft().result()
                advance(1)


def cohort_of(results: Iterable[Replayed | Unreplayed]) -> Cohort:
    reports, unreplayed = [], {}
    for result in results:
        if isinstance(result, Replayed):
            reports.append(result.experiment.report)
        else:
            unreplayed[result.key.run_id] = result.why
    return Cohort(reports, unreplayed)
