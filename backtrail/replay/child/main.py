"""The replay's process. It confines itself before it loads anything of the operator's."""

import atexit
import faulthandler
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from backtrail.errors import BacktrailError, LoadError
from backtrail.evidence.gathering import gather
from backtrail.evidence.lineage import Lineage
from backtrail.producers.integration import added_since_version_1
from backtrail.producers.port.scope import entered, make_default, process
from backtrail.producers.recording.command import main_file
from backtrail.producers.recording.installation import install
from backtrail.producers.tool_finding.found_tools import declare_tools
from backtrail.replay.child.code_run import note_functions
from backtrail.replay.child.gateway import ReplayGateway
from backtrail.replay.child.guard import Guard
from backtrail.replay.child.keyboard import Keyboard
from backtrail.replay.child.library_use.tracer import Tracer, tracer
from backtrail.replay.child.overlay import Overlay
from backtrail.replay.child.rehearsing import RehearsingGateway
from backtrail.replay.child.sandbox import (
    LOOPBACK,
    NETWORK,
    OWN_VARIABLE,
    admit_the_witness,
    confine,
    devices_for,
    end_with_parent,
)
from backtrail.replay.child.session import Session
from backtrail.replay.child.stage import Stage
from backtrail.replay.child.state import ReplayStopped
from backtrail.replay.child.workers import Workers
from backtrail.replay.matching.needs import needs_of
from backtrail.replay.plan import Openings, Plan
from backtrail.schemas.bodies import CAPTURE_V2
from backtrail.schemas.wire.bundle import unpack


class Child:
    session_type = Session

    def __init__(self, folder: Path, *, will_fork: bool = False) -> None:
        admit_the_witness()
        plan = self._enter(folder, will_fork=will_fork)
        sys.path += [place for place in plan.search_path if place not in sys.path]
        gateway = self.session.gateway
        # A run replays through the boundaries that it was recorded through, and no others.
        captured = gateway.graph.task.body.captured if gateway.graph.task else ()
        process.replays_an_older_run = CAPTURE_V2 not in captured
        is_a_program = gateway.graph.task is not None and gateway.graph.task.body.entry == "command"
        process.is_the_agent = is_a_program and not process.replays_an_older_run
        if captured:
            gateway.overlay = Overlay(str(folder / "out" / "disk"), self._writable, gateway.witness.read_from_today)
            gateway.overlay.install()
        newer = set(added_since_version_1())
        install(frozenset({*plan.disabled_integrations} - newer | newer - {*captured}))
        declare_tools(plan.tools if captured else ())
        if gateway.needs.workers and process.is_the_agent:
            gateway.let_workers_fork(Workers(gateway, folder / "out" / "workers"))
        self.guard = Guard(gateway, [*self._writable, *gateway.witness.seen.own_folders])
        self.guard.install()
        sys.excepthook, threading.excepthook = _quiet(sys.excepthook), _quiet(threading.excepthook)
        gateway.queued_work.install()
        gateway.witness.install()
        if plan.traces_libraries:
            Tracer(plan).install()

    def _enter(self, folder: Path, *, will_fork: bool = False, starts_a_program: bool = False) -> Plan:
        """Confine this process, and make it the replay that the folder describes."""
        self.folder, self._pid, self._reporting = folder, os.getpid(), threading.RLock()
        end_with_parent()
        plan = Plan.model_validate_json((folder / "plan").read_bytes())
        # The forks' folders lie within this one, and the kernel lets a process only narrow what it may write.
        self._writable = [str(folder / "out"), *plan.allow_write]
        # The kernel's refusal ends the process, and this leaves the line that caused it.
        self._trace = (folder / "out" / "trace").open("w")
        faulthandler.register(signal.SIGSYS, self._trace, all_threads=False, chain=True)
        bundle = unpack((folder / "bundle").read_bytes())
        graph = Lineage(bundle.key, gather(bundle.key, [bundle]).events)
        needs, own = needs_of(graph), os.environ.pop(OWN_VARIABLE, "").split()
        keyboard, barred = Keyboard(graph) if plan.command else None, []
        if plan.sandbox:
            barred = confine(
                [*self._writable, *devices_for(terminal=needs.terminal, own=own)],
                network=bool(plan.live),
                programs=plan.allow_exec or starts_a_program,
                forks=will_fork or needs.workers,
                loopback=LOOPBACK in own,
            )
        (folder / "out" / "sandbox").write_text("\n".join(barred))
        stage = Stage(folder, plan, plan.rehearsal, graph) if plan.rehearsal and not will_fork else None
        self.session = self.session_type(graph, plan, self.leave, stage)
        self.session.gateway.has_own_loopback = self.session.gateway.observed.has_own_network = LOOPBACK in own
        self.session.gateway.witness.seen.own_folders = devices_for(terminal=False, own=own)
        self.session.gateway.outsiders.keyboard = keyboard
        self.session.gateway.is_cut_off = NETWORK in barred
        make_default(self.session.scope)
        if plan.notes_functions:
            note_functions()
        return plan

    def _take_over_from(self, earlier: ReplayGateway) -> None:
        """What belongs to the process, such as the witness that has seen what the import opened."""
        gateway = self.session.gateway
        gateway.overlay, gateway.declared_tools = earlier.overlay, earlier.declared_tools
        gateway.witness, gateway.queued_work = earlier.witness, earlier.queued_work
        gateway.fine_print.of_the_process.take_over_from(earlier.fine_print.of_the_process)
        gateway.observed.start_up_writes = earlier.observed.start_up_writes
        self.guard.report_to(gateway, self._writable)

    def _next_turn(self) -> bool:
        """In a rehearsal, goes on to the session's next turn, if the one that was run came to its end."""
        stage, earlier = self.session.stage, self.session.gateway
        if not (stage and isinstance(earlier, RehearsingGateway)) or stage.turn + 1 == len(stage.graphs):
            return False
        with self._reporting, entered(None):
            if earlier.has_stopped:
                return False
            stage.end_the_turn(self.session.finish().model_copy(update={"openings": Openings()}), earlier.last_words)
            plan = earlier.plan.model_copy(update={"function": stage.rehearsal.functions[stage.turn]})
            self.session = self.session_type(stage.graphs[stage.turn], plan, self.leave, stage)
        self.session.gateway.is_cut_off = earlier.is_cut_off
        self._take_over_from(earlier)
        make_default(self.session.scope)
        return True

    def become(self, folder: Path) -> None:
        """In a fork: keep the hooks and the code that is loaded, and be another replay."""
        earlier, overlay = self.session.gateway, self.session.gateway.overlay
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder / "out" / "scratch")
        self._enter(folder)
        self.guard.lets_fork = False
        self._take_over_from(earlier)
        if overlay:
            overlay.move_to(str(folder / "out" / "disk"), self._writable)

    def run(self) -> str:
        """Returns why the replay could not be set up, if it could not."""
        try:
            self.session.run_function()
            while self._next_turn():
                self.session.run_function()
        except BacktrailError as failure:
            self.session.gateway.observed.unloadable = isinstance(failure, LoadError)
            return str(failure)
        return ""

    def report(self, error: str = "") -> None:
        """Once, since the timer that ends a stopped replay may fire just as it ends by itself."""
        if (workers := self.session.gateway.workers) and workers.is_one:
            workers.report()
        elif os.getpid() == self._pid:
            with self._reporting, entered(None):
                if not (path := self.folder / "out" / "observed").exists():
                    observed = self.session.finish()
                    observed.earlier_turns = self.session.stage.ended if self.session.stage else []
                    observed.error, observed.cpu_us = error, int(time.process_time() * 1e6)
                    path.write_bytes(observed.as_json())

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
    child = Child(Path(folder))
    sys.path.append(os.getcwd())  # where doubles are looked for; the program's own folder is put in front later
    child.session.attend_command(main_file())
    sys.path.remove(os.getcwd())
    if tracing := tracer():
        tracing.loading.take_the_program(main_file())
    print_error = sys.excepthook

    def note_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        child.session.note_uncaught(error)
        print_error(kind, error, trace)

    sys.excepthook = note_error
    atexit.register(child.report)
    process.before_the_end.append(child.report)


if __name__ == "__main__":
    running = Child(Path(sys.argv.pop(1)))
    running.leave(running.run())
