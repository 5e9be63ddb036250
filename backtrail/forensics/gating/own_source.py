"""Replays runs on their own stored source, to learn what the recorded release does where no recording says."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from backtrail.common.ownership import is_users
from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError, LoadError
from backtrail.evidence.verification import Verification
from backtrail.forensics.gating.rehearsing.sides import ReleasedCode
from backtrail.replay.host.cohorts import Replayed, replay_each
from backtrail.replay.host.runner import replay_stored
from backtrail.replay.plan import Plan, Restored
from backtrail.schemas.bodies import NODE
from backtrail.schemas.keys import StreamKey

Tools = Mapping[StreamKey, Sequence[str]]  # to run in each replay, beyond those that the gate's plan names
_MAX_TRIES: Final = 3  # of one release's runs, before its source is taken for one that cannot be run


def _folders_of_packages() -> list[str]:
    """Stored source is run without PYTHONPATH, which would lead to today's code. It may lead to packages too."""
    folders = map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [folder for folder in folders if not is_users(os.path.join(folder, ""))]


class OwnSource:
    """Of the candidate's plan, only the code's name, the tools to run again and the terms of its hashes are taken."""

    def __init__(self, deployment: Deployment, plan: Plan, scratch: Path) -> None:
        self._deployment, self._plan, self._code = deployment, plan, ReleasedCode(deployment, scratch)

    def _plan_for(self, function: str, tools: Tools, verified: Verification) -> Plan:
        return Plan(
            mode="logical",
            function=function,
            command=self._plan.command,
            release=self._code.of(verified),
            rerun=[*self._plan.rerun, *tools[verified.graph.key]],
            fingerprint_key=self._plan.fingerprint_key,
            traces_libraries=self._plan.traces_libraries,
            trusted_libraries=self._plan.trusted_libraries,
            search_path=_folders_of_packages(),
            quiet=True,
        )

    def _first_that_runs(self, key: StreamKey, tools: Tools) -> tuple[str, Replayed] | None:
        """The function may have had another name in that source, and its new name may lead to other code."""
        verified, plan = self._deployment.reader.verify(key), self._plan
        recorded = verified.graph.task.body.function if verified.graph.task else ""
        first = None
        for function in dict.fromkeys([plan.function] if plan.command else [plan.function, recorded]):
            with suppress(BacktrailError):
                own = self._plan_for(function, tools, verified)
                found = function, Replayed(verified, replay_stored(self._deployment, verified, own, keeps=False))
                if not found[1].experiment.observed.stopped:
                    return found
                first = first or found
        return first

    def replayed(self, key: StreamKey, tools: Sequence[str] = ()) -> Replayed | None:
        """None if that source cannot be run."""
        found = self._first_that_runs(key, {key: tools})
        return found[1] if found else None

    def each(self, tools: Tools, releases: Mapping[StreamKey, str], jobs: int) -> Iterator[Replayed]:
        """Those whose source can be run."""
        groups = defaultdict[str, list[StreamKey]](list)
        for key in tools:
            groups[releases[key]].append(key)
        for keys in groups.values():
            yield from self._each_of_a_release(keys, tools, jobs)

    def _each_of_a_release(self, keys: Sequence[StreamKey], tools: Tools, jobs: int) -> Iterator[Replayed]:
        """The first run that can be replayed shows under which name the rest can."""
        for tried, key in enumerate(keys[:_MAX_TRIES], 1):
            if found := self._first_that_runs(key, tools):
                function, first = found
                yield first
                plan_for, rest = partial(self._plan_for, function, tools), keys[tried:]
                results = replay_each(self._deployment, rest, plan_for, jobs=jobs, keeps=False) if rest else ()
                with suppress(LoadError):
                    yield from (each for each in results if isinstance(each, Replayed))
                return

    def is_stored(self, run: Verification) -> bool:
        if run.graph.task is None or NODE in run.graph.task.body.captured:
            return False
        with suppress(BacktrailError):
            return bool(self._code.of(run))
        return False

    def restored(self, run: Verification) -> Restored:
        """Of a run that has been replayed so."""
        return self._code.of(run)
