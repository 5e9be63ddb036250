"""Reads runs for evaluators, and logs that. Evaluators that run side by side read each run once."""

import threading
from collections.abc import Sequence
from typing import Final

from cachetools import TTLCache

from backtrail.deployment.base import Deployment
from backtrail.deployment.reader import RunReader
from backtrail.errors import EvidenceMissingError
from backtrail.forensics.reports.recorded_runs import recorded_run
from backtrail.forensics.scores import scores_of
from backtrail.queries.scoring import EndedRun
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.keys import StreamKey

MAX_EVENTS: Final = 200_000  # of one run or session
_KEPT_S: Final = 60  # and so for that long, at most, after an erasure
_KEPT_BYTES: Final = 32 * 1024**2  # of events; the views are several times that
_LOCKS: Final = 64


class TooLongError(Exception):
    """A run or a session has more events than `MAX_EVENTS`."""


class Views:
    def __init__(self, deployment: Deployment, actor: str, purpose: str) -> None:
        self._deployment, self._actor, self._purpose = deployment, actor, purpose
        # The runs have ended, so the store has them whole, and Kafka need not be asked.
        self._reader = RunReader(
            deployment.settings, deployment.store, deployment.keyring, newest=lambda: None, is_known=lambda _: False
        )
        self._kept: TTLCache[object, tuple[RecordedRun, int]] = TTLCache(
            _KEPT_BYTES, _KEPT_S, getsizeof=lambda kept: kept[1]
        )
        self._logged: TTLCache[StreamKey, bool] = TTLCache(100_000, _KEPT_S)
        self._lock, self._reading = threading.Lock(), [threading.Lock() for _ in range(_LOCKS)]

    def log(self, keys: Sequence[StreamKey], sent_to: str) -> None:
        """Call this before `of`. Each sending to a judge's model is logged by itself."""
        journal = self._deployment.journal
        if sent_to and keys:
            purpose = "; ".join(filter(None, (self._purpose, f"sent to {sent_to}")))
            journal.log_listing(keys, "judge", purpose, self._actor)
            return
        with self._lock:
            if new := [key for key in keys if key not in self._logged]:
                journal.log_listing(new, "evaluate", self._purpose, self._actor)
                self._logged.update(dict.fromkeys(new, True))

    def _view(self, run: EndedRun) -> RecordedRun:
        identity = (run.key, run.events)
        with self._reading[hash(run.key) % _LOCKS]:
            with self._lock:
                if kept := self._kept.get(identity):
                    return kept[0]
            verified = self._reader.verify(run.key)
            if verified.evidence.erased:
                raise EvidenceMissingError(f"run {run.key.run_id} was erased")
            scores = [score.model_dump() for score in scores_of(self._deployment, run.key, with_comments=True)]
            view, size = recorded_run(verified, scores), sum(len(event.raw) for event in verified.evidence.events)
            if size <= _KEPT_BYTES:
                with self._lock:
                    self._kept[identity] = view, size
            return view

    def of(self, runs: Sequence[EndedRun]) -> list[RecordedRun]:
        if (events := sum(run.events for run in runs)) > MAX_EVENTS:
            raise TooLongError(f"it has {events:,} events, and an evaluator is given at most {MAX_EVENTS:,}")
        return list(map(self._view, runs))
