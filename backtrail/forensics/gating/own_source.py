"""Replays a run on its own stored source, to learn what the recorded release does where no recording says."""

from contextlib import suppress

from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.forensics.gating.rehearsing.sides import ReleasedCode
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.host.runner import replay_stored
from backtrail.replay.plan import Observed, Plan
from backtrail.schemas.keys import StreamKey


def on_its_own_source(deployment: Deployment, code: ReleasedCode, key: StreamKey, plan: Plan) -> Observed | None:
    replayed = replayed_on_its_own_source(deployment, code, key, plan)
    return replayed.experiment.observed if replayed else None


def replayed_on_its_own_source(
    deployment: Deployment, code: ReleasedCode, key: StreamKey, plan: Plan
) -> Replayed | None:
    """Of the plan, only the code and the tools to run again are taken. None if that source cannot be run."""
    verified = deployment.reader.verify(key)
    recorded = verified.graph.task.body.function if verified.graph.task else ""
    for function in dict.fromkeys([plan.function] if plan.command else [plan.function, recorded]):
        with suppress(BacktrailError):
            own = Plan(
                mode="logical",
                function=function,
                command=plan.command,
                release=code.of(verified),
                rerun=plan.rerun,
                quiet=True,
            )
            return Replayed(verified, replay_stored(deployment, verified, own, keeps=False))
    return None
