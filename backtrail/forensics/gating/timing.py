"""Doubts a run whose code now has other time limits, deadlines or concurrency than its stored source has.

Like a probe, this can only take a verdict away.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.evidence.lineage import Lineage
from backtrail.forensics.gating.timed_code import MODULE, Kind, Source, Timed, beyond
from backtrail.replay.host.cohorts import Replayed, replay_each
from backtrail.replay.host.released import stored_source
from backtrail.replay.plan import Durations, Plan, Why
from backtrail.schemas.keys import StreamKey

_LIMITS = (Kind.LIMIT_ON_A_CALL, Kind.LIMIT_ON_WORK)
_SHORTEST_DEFAULT_S = 5.0  # of a call that is given no limit, in httpx and in SQLite


class Edit(NamedTuple):
    timed: Timed
    is_new: bool  # else it was removed
    function: str  # that the run must enter for it to matter

    def __str__(self) -> str:
        what = f"{'adds' if self.is_new else 'drops'} {self.timed.kind.value} in `{self.timed.code[:120]}`"
        return f"its code {what}, which a replay cannot test, since each call ends at once and as it did"


def _is_made_longer(old: Timed, added: Sequence[Timed]) -> bool:
    lengths = (each.seconds for each in added if (each.kind, each.function) == (old.kind, old.function))
    return old.seconds is not None and any(each is not None and each >= old.seconds for each in lengths)


def _edits_between(old: Source, new: Source) -> Iterator[Edit]:
    """A server's stored source has modules that a replay of its agent does not load. Nothing was removed from those."""
    loaded = set(map(os.path.basename, new.by_file))
    still_loaded = [each for path, found in old.by_file.items() if os.path.basename(path) in loaded for each in found]
    added = beyond(new.timed, old.timed)
    yield from (Edit(each, True, each.function) for each in added if each.kind not in (Kind.WAIT, Kind.PAUSE))
    for each in beyond(still_loaded, new.timed):
        if each.kind in (Kind.WAIT, Kind.UNRECORDED_DEADLINE, *_LIMITS) or (
            each.kind is Kind.PAUSE and not _is_made_longer(each, added)
        ):
            is_left_to_a_library = each.kind is Kind.LIMIT_ON_A_CALL and not _is_made_longer(each, added)
            if is_left_to_a_library and each.seconds is not None:
                each = each._replace(seconds=min(each.seconds, _SHORTEST_DEFAULT_S))
            yield Edit(each, False, each.function if each.function in new.functions else MODULE)


def _longest_call_s(graph: Lineage) -> float:
    return max(getattr(event.body, "latency_us", 0) for event in graph.events) / 1e6


def _whole_run_s(graph: Lineage) -> float:
    times_us = [event.time_us for event in graph.events]
    return (max(times_us) - min(times_us)) / 1e6


def _could_have_mattered(timed: Timed, graph: Lineage, *, read_the_clock_anew: bool) -> bool:
    """A limit that is longer than the recorded call or run took would not have ended it."""
    if timed.kind is Kind.DEADLINE:
        return read_the_clock_anew  # on recorded readings it is tested like any other condition
    if timed.kind not in _LIMITS or timed.seconds is None:
        return True
    return timed.seconds <= (_longest_call_s(graph) if timed.kind is Kind.LIMIT_ON_A_CALL else _whole_run_s(graph))


def _other_durations(now: Durations, then: Durations, graph: Lineage) -> Iterator[str]:
    new, old = Counter(now.limits_on_calls), Counter(then.limits_on_calls)
    for other, taken_s in (
        ({*(new - old), *(old.keys() - new.keys())}, _longest_call_s(graph)),
        (now.limits_on_work ^ then.limits_on_work, _whole_run_s(graph)),
    ):
        yield from (f"a time limit of {each:g} s is given to other calls" for each in sorted(other) if each <= taken_s)
    longest_new = max(now.pauses - then.pauses, default=0)
    yield from (
        f"a pause of {each:g} s is gone, or is shorter"
        for each in sorted(then.pauses - now.pauses)
        if each > longest_new
    )


def doubt_from_durations(now: Durations, own: Replayed) -> str:
    """Against the run's replay on its stored source. This sees a value that comes from a file of settings or a caller."""
    what = next(_other_durations(now, own.experiment.observed.durations, own.verified.graph), "")
    return (
        what
        and f"{what} than in the recorded release, which a replay cannot test; check that, and then pass --trust-timing"
    )


class TimedEdits:
    """Reads each release's source once."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._known: dict[object, list[Edit]] = {}

    def _in_the_release(self, replayed: Replayed) -> list[Edit]:
        with suppress(BacktrailError, OSError):  # as when no source is stored
            stored = stored_source(self._deployment, replayed.verified).files
            old = {
                name: file.text.encode("latin-1", "replace") for name, file in stored.items() if name.endswith(".py")
            }
            new = {path: Path(path).read_bytes() for path in replayed.experiment.observed.users_files}
            return list(_edits_between(Source(old), Source(new)))
        return []

    def bearing_on(self, replayed: Replayed) -> list[Edit]:
        graph, report = replayed.verified.graph, replayed.experiment.report
        if not (report.release_changes and graph.task):
            return []
        release = (graph.key.tenant, graph.task.body.source_files, *replayed.experiment.observed.users_files)
        if release not in self._known:
            self._known[release] = self._in_the_release(replayed)
        anew = any(reason.why is Why.SUBSTITUTED for reason in report.reasons)
        return [
            edit for edit in self._known[release] if _could_have_mattered(edit.timed, graph, read_the_clock_anew=anew)
        ]


def doubts_from_timing(
    deployment: Deployment, edits: Mapping[StreamKey, Sequence[Edit]], plan: Plan, *, jobs: int
) -> dict[StreamKey, str]:
    """Each of these runs is replayed once more, to see whether it enters the edited code."""
    noting, doubts = plan.model_copy(update={"notes_functions": True}), {}
    for result in replay_each(deployment, list(edits), lambda _: noting, jobs=jobs) if edits else ():
        is_seen = isinstance(result, Replayed) and bool(result.experiment.observed.ending)
        key = result.verified.graph.key if isinstance(result, Replayed) else result.key
        entered = {MODULE, *(result.experiment.observed.functions_entered if isinstance(result, Replayed) else ())}
        if edit := next((each for each in edits[key] if each.function in entered or not is_seen), None):
            doubts[key] = f"{edit}; check that, and then pass --trust-timing"
    return doubts
