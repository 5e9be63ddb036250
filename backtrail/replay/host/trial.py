"""Tries a replay of a program that was just recorded. Nothing else shows that a run can be replayed."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.replay.host.accounting import stored_hashes_of
from backtrail.replay.host.runner import replay
from backtrail.replay.plan import FULL, Plan, Report
from backtrail.replay.verdicts import short_of_full
from backtrail.replay.wording import why_unknown
from backtrail.schemas.keys import StreamKey

_MIN_TIMEOUT_S: Final = 60


class Trial(NamedTuple):
    replayable: bool | None  # None if the trial could not be made
    obstacles: Sequence[str] = ()


def _obstacles(report: Report) -> list[str]:
    found = []
    if report.divergence:
        step = f" at step {report.divergence.step}" if report.divergence.step else ""
        found.append(f"the same code diverged{step}: {report.divergence.message}")
    elif report.result == "unknown":
        found.append(why_unknown(report))
    found += [reason.text for reason in short_of_full(report.reasons)]
    found += [f"the release is no longer as it was, in {name}" for name in report.release_changes]
    return list(dict.fromkeys(found)) or [f"its trial was a {report.status}"]


def try_replay(deployment: Deployment, key: StreamKey, command: Sequence[str], *, took_s: float) -> Trial:
    """The trial is not stored. `took_s` is how long the program itself ran."""
    plan = Plan(mode="logical", command=list(command), quiet=True, timeout_s=max(_MIN_TIMEOUT_S, round(2 * took_s)))
    try:
        deployment.catch_up()
        verified = deployment.reader.verify(key)
        report = replay(verified, plan, deployment.settings, None, stored_hashes_of(deployment, verified)).report
    except BacktrailError as error:
        return Trial(None, [str(error)])
    return Trial(True) if (report.status, report.result) == (FULL, "same") else Trial(False, _obstacles(report))
