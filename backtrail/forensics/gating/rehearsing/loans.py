"""Finds another run of the same tenant that made a call which a rehearsal's own session lacks."""

import threading
from collections.abc import Sequence
from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.evidence.verification import Verification
from backtrail.forensics.gating.rehearsing.scripts import Script
from backtrail.queries.impact import runs_that_called
from backtrail.replay.matching.session_calls import kept_calls
from backtrail.schemas.bodies import RETURNED
from backtrail.schemas.keys import StreamKey

_MAX_LENDERS: Final = 2000  # for one tool: those nearest in time to the gate's own runs

Calls = dict[str, list[tuple[int, StreamKey]]]  # by a call's key in hex, when it was made and in which run


class Loans:
    def __init__(
        self, deployment: Deployment | None, scripts: Sequence[Script], ignored: Sequence[str], purpose: str
    ) -> None:
        """Without a deployment, only the gate's own runs lend."""
        self._deployment, self._ignored, self._purpose = deployment, ignored, purpose
        self._own = {run.evidence.key: run for each in scripts for run in (*each.turns, *each.called)}
        self._calls: dict[tuple[str, str], Calls] = {}
        self._lock = threading.Lock()

    def _run(self, key: StreamKey) -> Verification:
        return self._own[key] if key in self._own or self._deployment is None else self._deployment.reader.verify(key)

    def _lenders(self, tenant: str, name: str) -> list[StreamKey]:
        own = {key: run for key, run in self._own.items() if key.tenant == tenant}
        if self._deployment is None:
            return list(own)
        times = sorted(run.graph.task.time_us for run in own.values() if run.graph.task)
        with self._deployment.warehouse() as warehouse:
            others = [
                key
                for key in runs_that_called(warehouse, tenant, name, times[len(times) // 2], _MAX_LENDERS)
                if key not in own
            ]
        if others:
            self._deployment.journal.log_listing(others, "replay", self._purpose)
        return [*own, *others]

    def _index(self, tenant: str, name: str) -> Calls:
        calls: Calls = {}
        for run in (run for run in map(self._run, self._lenders(tenant, name)) if run.intact):
            for kept, _ in kept_calls(run.graph, self._ignored, ()):
                if kept.request.name == name and kept.step.ending == RETURNED:
                    for key in (kept.touch.key.hex(), ""):
                        calls.setdefault(key, []).append((kept.step.start.time_us, run.evidence.key))
        return calls

    def lender(self, borrower: Verification, name: str, key: str, *, any_call: bool) -> Verification | None:
        """The run that made this very call nearest in time. With `any_call`, failing that, any call of the tool."""
        tenant, time_us = borrower.evidence.key.tenant, borrower.graph.task.time_us if borrower.graph.task else 0
        with self._lock:
            if (tenant, name) not in self._calls:
                self._calls[tenant, name] = self._index(tenant, name)
            calls = self._calls[tenant, name]
            made = calls.get(key) or (calls.get("") if any_call else None)
            return self._run(min(made, key=lambda call: abs(call[0] - time_us))[1]) if made else None
