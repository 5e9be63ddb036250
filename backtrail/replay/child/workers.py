"""Lets a whole program's workers be forked in a replay, and gathers what they observed.

Each recorded call is given to one process, which claims it by making a file. A worker leaves its report in a file too.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import wrapt

from backtrail.producers.port.scope import entered, process
from backtrail.replay.child.state import ReplayState
from backtrail.replay.plan import Observed, Openings, Why

_LISTS = ("differences", "missing", "blocked", "reasons", "changed_files", "effects_left_out", "changed_tools")


class Workers:
    def __init__(self, replay: ReplayState, folder: Path) -> None:
        self._replay, self._folder = replay, folder
        self.is_one = False  # whether this process is a worker
        folder.mkdir()

    def install(self) -> None:
        wrapt.register_post_import_hook(self._fork_in_place_of_spawning, "multiprocessing.context")
        wrapt.register_post_import_hook(_without_a_tracker, "multiprocessing.resource_tracker")

    def _fork_in_place_of_spawning(self, module: Any) -> None:
        def forked(worker: Any) -> Any:
            self._replay.assume(
                "workers that the original spawned were forked, so they began with their parent's state"
            )
            return module.ForkProcess._Popen(worker)

        module.SpawnProcess._Popen = module.ForkServerProcess._Popen = staticmethod(forked)

    def claim(self, step: int) -> bool:
        with entered(None), suppress(FileExistsError):
            os.close(os.open(self._folder / f"{step}.step", os.O_CREAT | os.O_EXCL))
            return True
        return False

    def claimed(self) -> set[int]:
        with entered(None):
            return {int(path.stem) for path in self._folder.glob("*.step")}

    def become_one(self, complete: Callable[[], None]) -> None:
        """In a new fork. `complete` adds to what it has observed, before that is reported."""
        self.is_one, self._complete = True, complete
        self._replay.observed, self._replay.witness.seen = Observed(), Openings()
        process.before_the_end.append(self.report)
        if signal.getsignal(signal.SIGTERM) in (
            signal.SIG_DFL,
            self._die_after_reporting,
        ):  # which is how pools end their workers
            signal.signal(signal.SIGTERM, self._die_after_reporting)
        with entered(None):
            (self._folder / f"{os.getpid()}.begun").write_bytes(b"")

    def _die_after_reporting(self, number: int, _: object) -> None:
        process.end()
        self.report()  # again, since the signal may have interrupted it
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def report(self) -> None:
        with entered(None):
            self._complete()
            self._replay.observed.openings = self._replay.witness.so_far()
            draft = self._folder / f"{os.getpid()}.draft"
            draft.write_bytes(self._replay.observed.as_json())
            draft.replace(draft.with_suffix(".report"))
            if self._replay.has_stopped:
                (self._folder / "stopped").write_bytes(b"")

    def has_any_stopped(self) -> bool:
        with entered(None):
            return not self.is_one and (self._folder / "stopped").exists()

    def gather(self) -> None:
        """Add every worker's report to the replay's own."""
        ours, seen = self._replay.observed, self._replay.witness.seen
        with entered(None):
            for begun in sorted(self._folder.glob("*.begun")):
                if not (report := begun.with_suffix(".report")).exists():
                    self._replay.note_reason(
                        Why.NOT_WITNESSED, "a worker was killed, or still ran, and reported nothing"
                    )
                    continue
                theirs = Observed.model_validate_json(report.read_bytes())
                for name in _LISTS:
                    getattr(ours, name).extend(
                        each for each in getattr(theirs, name) if each not in getattr(ours, name)
                    )
                ours.effects += [effect for effect in theirs.effects if effect.proposed]
                if theirs.stopped and not ours.stopped:
                    ours.stopped, ours.stopped_at_effect = theirs.stopped, theirs.stopped_at_effect
                ours.served += theirs.served
                seen.add(theirs.openings)


def _without_a_tracker(module: Any) -> None:
    """It is a program that removes shared memory which is left behind, and the replay's own goes with it anyway."""
    module.register = module.unregister = lambda *_: None
