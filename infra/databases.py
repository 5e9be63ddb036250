"""PostgreSQL and Redis on loopback, for the tests and the examples."""

import os
import pwd
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from infra.native import free_port
from infra.tools import required

_START_S = 60


class Server:
    def __init__(self, command: Sequence[str], url: str, is_ready: Callable[[], bool], user: int | None = None) -> None:
        self.url = url
        self._command, self._is_ready, self._user = command, is_ready, user
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process is None:
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(self._command, stdout=quiet, stderr=quiet, user=self._user, cwd="/")
        deadline = time.monotonic() + _START_S
        while not self._is_ready():
            if time.monotonic() > deadline or self._process.poll() is not None:
                raise RuntimeError(f"{self._command[0]} did not start")
            time.sleep(0.05)

    def stop(self) -> None:
        if self._process:
            self._process.send_signal(2)  # both take SIGINT as "close the connections, save, and exit"
            self._process.wait(_START_S)
            self._process = None


@contextmanager
def _running(server: Server) -> Iterator[Server]:
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextmanager
def postgresql() -> Iterator[Server]:
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")))
    programs = Path(required("initdb", *debian, hint="on Debian, apt-get install postgresql")).resolve().parent
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None  # it refuses to run as root
    port = str(free_port())

    def is_ready() -> bool:
        return subprocess.run([programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port]).returncode == 0

    with tempfile.TemporaryDirectory(prefix="backtrail-postgresql-") as folder:
        if user is not None:
            os.chown(folder, user, -1)
        setup = [programs / "initdb", "-D", folder, "-U", "agent", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(setup, check=True, capture_output=True, user=user, cwd="/")
        command = [str(programs / "postgres"), "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with _running(Server(command, f"postgresql://agent@127.0.0.1:{port}/postgres", is_ready, user)) as server:
            yield server


@contextmanager
def redis() -> Iterator[Server]:
    program, port = required("redis-server", hint="on Debian, apt-get install redis-server"), free_port()

    def is_ready() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory(prefix="backtrail-redis-") as folder:
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--dir", folder]
        with _running(Server(command, f"redis://127.0.0.1:{port}", is_ready)) as server:
            yield server
