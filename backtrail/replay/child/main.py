"""The replay's process. It confines itself before it loads anything of the operator's."""

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from backtrail.errors import BacktrailError, LoadError
from backtrail.evidence.gathering import gather
from backtrail.evidence.lineage import Lineage
from backtrail.producers.integration import added_since_version_1
from backtrail.producers.runtime.command import main_file
from backtrail.producers.runtime.found_tools import declare_tools
from backtrail.producers.runtime.hooks import install
from backtrail.producers.runtime.scope import entered, process
from backtrail.replay.child.guard import Guard
from backtrail.replay.child.overlay import Overlay
from backtrail.replay.child.sandbox import confine, end_with_parent
from backtrail.replay.child.session import Session
from backtrail.replay.child.state import ReplayStopped
from backtrail.replay.plan import Plan
from backtrail.schemas.wire.bundle import unpack


class _Child:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pid, self._reporting = folder, os.getpid(), threading.RLock()
        end_with_parent()
        plan = Plan.model_validate_json((folder / "plan").read_bytes())
        writable = [str(folder / "out"), *plan.allow_write]
        # The kernel's refusal ends the process, and this leaves the line that caused it.
        self._trace = (folder / "out" / "trace").open("w")
        faulthandler.register(signal.SIGSYS, self._trace, all_threads=False, chain=True)
        barred = confine(writable, network=bool(plan.live), programs=plan.allow_exec) if plan.sandbox else []
        (folder / "out" / "sandbox").write_text("\n".join(barred))
        sys.path += [place for place in plan.search_path if place not in sys.path]
        bundle = unpack((folder / "bundle").read_bytes())
        self.session = Session(Lineage(bundle.key, gather(bundle.key, [bundle]).events), plan, self.leave)
        process.replay = self.session.scope
        gateway = process.replaying = self.session.gateway
        # A run replays through the boundaries that it was recorded through, and no others.
        captured = gateway.graph.task.body.captured if gateway.graph.task else ()
        if captured:
            gateway.overlay = Overlay(str(folder / "out" / "disk"), writable)
            gateway.overlay.install()
        newer = set(added_since_version_1())
        install(frozenset({*plan.disabled_integrations} - newer | newer - {*captured}))
        declare_tools(plan.tools if captured else ())
        Guard(self.session.gateway, writable).install()
        sys.excepthook, threading.excepthook = _quiet(sys.excepthook), _quiet(threading.excepthook)

    def report(self, error: str = "") -> None:
        """Once, since the timer that ends a stopped replay may fire just as it ends by itself."""
        if os.getpid() == self._pid:
            with self._reporting, entered(None):
                if not (path := self._folder / "out" / "observed").exists():
                    observed = self.session.finish()
                    observed.error, observed.cpu_us = error, int(time.process_time() * 1e6)
                    path.write_text(observed.model_dump_json(), encoding="utf-8")

    def leave(self, error: str = "") -> NoReturn:
        """Without waiting for the agent's threads, or running its exit handlers."""
        self.report(error)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _quiet(hook: Any) -> Any:
    def unless_stopped(*arguments: Any) -> None:
        error = arguments[1] if len(arguments) > 1 else arguments[0].exc_value
        if not (
            isinstance(error, ReplayStopped)
            or (isinstance(error, BaseExceptionGroup) and error.subgroup(ReplayStopped))
        ):
            hook(*arguments)

    return unless_stopped


def bootstrap(folder: str) -> None:
    """Called inside a command, before its program."""
    child = _Child(Path(folder))
    sys.path.append(os.getcwd())  # where doubles are looked for; the program's own folder is put in front later
    child.session.attend_command(main_file())
    sys.path.remove(os.getcwd())
    atexit.register(child.report)


if __name__ == "__main__":
    running = _Child(Path(sys.argv.pop(1)))
    try:
        running.session.run_function()
    except BacktrailError as failure:
        running.session.gateway.observed.unloadable = isinstance(failure, LoadError)
        running.leave(str(failure))
    running.leave()
