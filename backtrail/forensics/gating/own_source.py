"""Replays a run on its own stored source, to learn what the recorded release does where no recording says."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.forensics.gating.rehearsing.sides import ReleasedCode
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.host.runner import replay_stored
from backtrail.replay.plan import Observed, Plan, Restored
from backtrail.schemas.keys import StreamKey

_MAX_REMEMBERED: Final = 32  # of replays. Several checks take the same first runs as their examples


class OwnSource:
    """Of the candidate's plan, only the code's name, the tools to run again and the key of its hashes are taken."""

    def __init__(self, deployment: Deployment, plan: Plan, scratch: Path) -> None:
        self._deployment, self._plan, self._code = deployment, plan, ReleasedCode(deployment, scratch)
        self.observed = lru_cache(maxsize=_MAX_REMEMBERED)(self.observed_anew)

    def replayed(self, key: StreamKey, also_rerun: Sequence[str] = ()) -> Replayed | None:
        """None if that source cannot be run."""
        verified, plan = self._deployment.reader.verify(key), self._plan
        recorded = verified.graph.task.body.function if verified.graph.task else ""
        for function in dict.fromkeys([plan.function] if plan.command else [plan.function, recorded]):
            with suppress(BacktrailError):
                own = Plan(
                    mode="logical",
                    function=function,
                    command=plan.command,
                    release=self._code.of(verified),
                    rerun=[*plan.rerun, *also_rerun],
                    fingerprint_key=plan.fingerprint_key,
                    quiet=True,
                )
                return Replayed(verified, replay_stored(self._deployment, verified, own, keeps=False))
        return None

    def observed_anew(self, key: StreamKey, also_rerun: Sequence[str] = ()) -> Observed | None:
        replayed = self.replayed(key, also_rerun)
        return replayed.experiment.observed if replayed else None

    def restored(self, key: StreamKey) -> Restored | None:
        with suppress(BacktrailError):
            return self._code.of(self._deployment.reader.verify(key))
        return None
