"""Remembers the tenant and the tier of this process's runs, so that a score which names only a run's id follows both."""

from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from backtrail.producers.recording.live_run import Recording

MAX_RECENT_RUNS: Final = 10_000


class KnownRun(NamedTuple):
    tenant: str
    tier: int


class RecentRuns:
    """Knows every run that is under way, and at least the last MAX_RECENT_RUNS that began.

    It takes no lock, since a signal handler may start a run. Two generations bound its size without one.
    """

    def __init__(self) -> None:
        self._under_way: WeakValueDictionary[str, Recording] = WeakValueDictionary()
        self._newer: dict[str, KnownRun] = {}
        self._older: dict[str, KnownRun] = {}

    def add(self, recording: Recording) -> None:
        if len(self._newer) >= MAX_RECENT_RUNS:
            self._older, self._newer = self._newer, {}
        self._under_way[recording.key.run_id] = recording
        self._newer[recording.key.run_id] = KnownRun(recording.key.tenant, recording.tier)

    def get(self, run_id: str) -> KnownRun | None:
        if (recording := self._under_way.get(run_id)) is not None:
            return KnownRun(recording.key.tenant, recording.tier)
        return self._newer.get(run_id) or self._older.get(run_id)
