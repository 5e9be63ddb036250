"""The host's side of `child/fork_server.py`: many replays of the same code, for the price of one import."""

import logging
import os
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Final

from backtrail.errors import LoadError
from backtrail.evidence.verification import Verification
from backtrail.replay.host.processes import end_group, prepare_folder, start, too_slow
from backtrail.replay.host.witness import KernelWitness, Sightings
from backtrail.replay.plan import UNLOADABLE, Plan
from backtrail.schemas.wire.bundle import Bundle

_MAX_SERVERS: Final = 4

log = logging.getLogger("backtrail")


def _read_line(descriptor: int, timeout_s: float) -> bytes:
    """Empty if the writer has gone."""
    line, waiting = b"", select.poll()
    waiting.register(descriptor, select.POLLIN)
    while not line.endswith(b"\n"):
        if not waiting.poll(min(timeout_s * 1000, 2**31 - 1)):
            raise too_slow(timeout_s)
        if not (byte := os.read(descriptor, 1)):
            return b""
        line += byte
    return line


class ForkServer:
    def __init__(self, cleanup: ExitStack, verified: Verification, plan: Plan, variables: Mapping[str, str]) -> None:
        """It is given only the run's first event, which says what was captured. So no run's answers get into it."""
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="backtrail-forks-")))
        prepare_folder(folder, plan, Bundle(verified.graph.key, [task.raw for task in [verified.graph.task] if task]))
        self.folder, self.forks_folder = folder, str(folder / "out")
        self._witness = cleanup.enter_context(KernelWitness())
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        cleanup.enter_context(self._requests)
        with theirs:
            command = [
                sys.executable,
                "-P",
                "-m",
                "backtrail.replay.child.fork_server",
                str(folder),
                str(theirs.fileno()),
            ]
            child = start(command, folder, plan, variables, self._witness, pass_fds=[theirs.fileno()])
        cleanup.callback(child.wait)
        cleanup.callback(end_group, child.pid)
        self._requests.settimeout(plan.timeout_s)
        try:
            self.obstacle = (self._requests.recv(65536) or b"it ends as it is imported").decode().strip()
        except TimeoutError:
            raise LoadError(f"{plan.function} was not imported within {plan.timeout_s:g} s") from None
        if self.obstacle.startswith(UNLOADABLE):
            raise LoadError(self.obstacle.removeprefix(UNLOADABLE))
        self._opened_by_the_import = self._witness.take()

    def replay(self, folder: Path, timeout_s: float) -> tuple[int, Sightings | None] | None:
        """The fork's exit status, and what it and the import opened. None if no fork was made."""
        reply, theirs = os.pipe()
        try:
            with suppress(ConnectionError):
                socket.send_fds(self._requests, [os.fsencode(folder)], [theirs])
        finally:
            os.close(theirs)
        with ExitStack() as cleanup:
            cleanup.callback(os.close, reply)
            if not (pid := _read_line(reply, timeout_s)):
                return None
            cleanup.callback(end_group, int(pid))
            status = int(_read_line(reply, timeout_s) or -signal.SIGKILL)
            opened = self._witness.take(session=int(pid))
            return status, opened and self._opened_by_the_import and opened + self._opened_by_the_import


class ForkServers(ExitStack):
    """One for each way in which a process must be started, since runs may differ in time zone or hash seed.

    Use it for one plan's code. A server ends with the thread that started it, so that thread must outlive the replays.
    """

    def __init__(self) -> None:
        super().__init__()
        self._servers: dict[object, ForkServer] = {}
        self._mutex = threading.Lock()

    def server_for(self, verified: Verification, plan: Plan, variables: Mapping[str, str]) -> ForkServer | None:
        has_other_packages = plan.release is not None and plan.release.python != sys.executable
        if plan.command or has_other_packages or verified.graph.task is None or sys.platform != "linux":
            return None
        way = (tuple(verified.graph.task.body.captured), frozenset(variables.items()))
        with self._mutex:
            if way not in self._servers and len(self._servers) < _MAX_SERVERS:
                self._servers[way] = ForkServer(self, verified, plan, variables)
                if obstacle := self._servers[way].obstacle:
                    log.warning("%s is imported anew for each run, which is slower: %s", plan.function, obstacle)
            server = self._servers.get(way)
        return server if server and not server.obstacle else None
