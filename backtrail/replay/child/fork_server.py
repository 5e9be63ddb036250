"""Imports an agent once, and forks a replay for each run. It never runs the agent itself, so no run sees another's state.

It is confined like any replay, except that it may fork. It declines if the import left anything that forks would share,
such as a thread or a connection, or asked for anything that a recording may answer. Each run then gets a new process.

The host sends a run's folder over a socket, with a pipe. Down that pipe go the fork's id, and then its exit status.
"""

import fcntl
import gc
import importlib
import os
import posix
import select
import shutil
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NoReturn

from backtrail.common.ownership import users_modules
from backtrail.errors import BacktrailError
from backtrail.producers.port.functions import source_file
from backtrail.producers.port.scope import default_scope, entered, outside_run
from backtrail.producers.release.manifest import Release, derive_release
from backtrail.replay.child.main import Child
from backtrail.replay.child.openings import reading_for_backtrail
from backtrail.replay.child.state import ReplayStopped
from backtrail.replay.plan import UNLOADABLE

_DESCRIPTORS: Final = "/proc/self/fd"
_MAX_MESSAGE_BYTES: Final = 8192


def _open_descriptors() -> dict[int, str]:
    """What each is open on."""
    found = {}
    for name in os.listdir(_DESCRIPTORS):
        with suppress(OSError):  # the listing's own is closed by now
            found[int(name)] = posix.readlink(f"{_DESCRIPTORS}/{name}")  # `os.readlink` hides the overlay
    return found


class ForkServer:
    def __init__(self, folder: Path, requests: socket.socket) -> None:
        self._child, self._requests = Child(folder, will_fork=True), requests
        self._disk = folder / "out" / "disk"
        self._own_descriptors = outside_run(_open_descriptors)
        self._files: dict[int, str] = {}  # that the import left open
        self._running: dict[
            int, tuple[int, int, Path]
        ] = {}  # by a pipe that ends with it: a fork's id, reply and folder
        self._tried: set[str] = set()
        self._has_obstacle = False

    def load(self) -> None:
        with suppress(ReplayStopped):
            function, _ = self._child.session.load_code()
            with reading_for_backtrail():
                entry = self._child.session.entry(source_file(function))
                outside_run(derive_release, Release(), entry)  # which fills its cache

    def obstacle(self) -> str:
        """Why forks would not be as new processes are; empty if they would."""
        gateway = self._child.session.gateway
        own = {*self._own_descriptors, *self._running, *(reply for _, reply, _ in self._running.values())}
        self._files = {number: path for number, path in _open_descriptors().items() if number not in own}
        if gateway.has_stopped or gateway.roles_asked - {"file"} or gateway.observed.reasons:
            return "it makes calls as it is imported"
        if threading.active_count() > 1:
            return "it starts a thread as it is imported"
        if gateway.has_native_copies or not all(map(os.path.isfile, self._files.values())):
            return "it opens a connection as it is imported"
        return "it makes temporary files as it is imported" if os.listdir(tempfile.gettempdir()) else ""

    def serve(self) -> None:
        self._child.guard.lets_fork = True
        gc.freeze()  # or the collector would touch, and so copy, every page in each fork
        while True:
            for ready in select.select([self._requests.fileno(), *self._running], [], [])[0]:
                if ready in self._running:
                    self._reap(ready)
                    continue
                name, descriptors, *_ = socket.recv_fds(self._requests, _MAX_MESSAGE_BYTES, 1)
                if not name:
                    return
                self._fork(Path(os.fsdecode(name)), descriptors[0])

    def _fork(self, folder: Path, reply: int) -> None:
        if self._has_obstacle:
            os.close(reply)
            return
        ended, alive = os.pipe()
        if pid := os.fork():
            os.close(alive)
            self._running[ended] = (pid, reply, folder)
            os.write(reply, b"%d\n" % pid)
            return
        try:
            self._requests.close()
            for descriptor in (ended, reply, *self._running, *(other for _, other, _ in self._running.values())):
                os.close(descriptor)
            self._replay(folder)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _replay(self, folder: Path) -> NoReturn:
        os.setsid()
        loaded, disk = set(sys.modules), folder / "out" / "disk"
        if self._disk.exists():
            shutil.copytree(self._disk, disk, symlinks=True)
        for number, path in self._files.items():
            _reopen(
                number,
                str(disk / Path(path).relative_to(self._disk)) if Path(path).is_relative_to(self._disk) else path,
            )
        self._child.become(folder)
        with entered(default_scope()):
            error = self._child.run()
        theirs = {module.__name__.partition(".")[0] for module in users_modules()}
        libraries = [name for name in list(sys.modules) if name not in loaded and name.partition(".")[0] not in theirs]
        (folder / "out" / "modules").write_text("\n".join(libraries))
        self._child.leave(error)

    def _reap(self, ended: int) -> None:
        pid, reply, folder = self._running.pop(ended)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        listed = folder / "out" / "modules"
        libraries = listed.read_text().split() if listed.exists() else []
        with suppress(BrokenPipeError):
            os.write(reply, b"%d\n" % status)
        os.close(reply)
        os.close(ended)
        self._load_ahead([name for name in libraries if name not in self._tried])

    def _load_ahead(self, libraries: Sequence[str]) -> None:
        """Libraries put off much of their loading until first use, which every fork would otherwise pay for."""
        for name in libraries:
            self._tried.add(name)
            with suppress(Exception):
                importlib.import_module(name)
        if libraries:
            self._has_obstacle = bool(self.obstacle())
            users_modules()  # which fills its cache
            gc.freeze()


def _reopen(descriptor: int, path: str) -> None:
    """A descriptor that is inherited shares its position with every other fork."""
    own = os.open(path, fcntl.fcntl(descriptor, fcntl.F_GETFL))
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)


def main(folder: str, descriptor: str) -> NoReturn:
    requests = socket.socket(fileno=int(descriptor))
    server = ForkServer(Path(folder), requests)
    try:
        server.load()
        obstacle = outside_run(server.obstacle)
    except BacktrailError as error:
        obstacle = outside_run(server.obstacle) or UNLOADABLE + str(error)[:4000]
    os.write(requests.fileno(), obstacle.encode("utf-8", "replace") + b"\n")
    if not obstacle:
        outside_run(server.serve)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv.pop(1), sys.argv.pop(1))
