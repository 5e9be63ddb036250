"""Names what a replay tried to touch, and latches it.

The kernel does the barring; audit hooks only supply the message.
"""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, Final

import wrapt

from backtrail.producers.capture.file_rules import portable
from backtrail.producers.capture.own_servers import is_on_loopback, is_own_address
from backtrail.producers.capture.statements import is_in_memory
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import current, outside_run, process
from backtrail.replay.child.gateway import ReplayGateway
from backtrail.replay.child.process_parts import AUDITED

_NETWORK: Final = frozenset(("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"))
_LOOKUPS: Final = frozenset(("socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo", "socket.bind"))
_PROGRAMS: Final = frozenset(
    ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn")
)
# For each event that changes a file: which arguments are paths, and which is the folder that they are relative to.
_FILES: Final = {
    "os.remove": ((0,), 1),
    "os.rmdir": ((0,), 1),
    "os.mkdir": ((0,), 2),
    "os.rename": ((0, 1), 2),
    "os.link": ((1,), 3),
    "os.symlink": ((1,), 2),
    "os.truncate": ((0,), None),
    "os.chmod": ((0,), 2),
    "os.chown": ((0,), 3),
    "os.utime": ((0,), 3),
}
_WRITING: Final = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_SQLITE_WRITES: Final = {9: "DELETE", 11: "DROP", 18: "INSERT", 23: "UPDATE", 26: "ALTER"}
_WATCHED: Final = _NETWORK | _LOOKUPS | _PROGRAMS | _FILES.keys() | {"open", "os.kill", "os.killpg"}


_SQLITE_PRAGMA: Final = 19
_PRAGMAS_THAT_WRITE: Final = ("journal_mode", "user_version", "application_id", "schema_version", "auto_vacuum")
_MAX_LISTED: Final = 100


def _as_folder(path: Any) -> str:
    return os.path.join(outside_run(os.path.realpath, os.fsdecode(path)), "")


def _is_of_this_session(pid: int) -> bool:
    """A replay leads a session of its own, and its workers are in it."""
    try:
        return pid > 0 and os.getsid(pid) == os.getsid(0)
    except ProcessLookupError:
        return True  # the signal is about to raise the same


class Guard:
    def __init__(self, gateway: ReplayGateway, writable: Sequence[str]) -> None:
        self.lets_fork = False
        self.report_to(gateway, writable)

    def report_to(self, gateway: ReplayGateway, writable: Sequence[str]) -> None:
        """An audit hook cannot be removed, so a forked replay points the one that it inherited at itself."""
        self._gateway = gateway
        self._allowed = tuple(os.path.join(os.path.realpath(path), "") for path in gateway.plan.allow_write)
        self._writable = tuple(os.path.join(os.path.realpath(path), "") for path in (*writable, os.devnull))

    def install(self) -> None:
        sys.addaudithook(self._hook)
        if "sqlite" not in process.integrations:  # else every connection is to a scratch copy
            wrapt.register_post_import_hook(self._watch_sqlite, "sqlite3")
        # A process pool fails on its semaphores before it forks, with an error that the agent could swallow.
        wrapt.register_post_import_hook(lambda module: self._watch_pool(module.Pool), "multiprocessing.pool")
        wrapt.register_post_import_hook(
            lambda module: self._watch_pool(module.ProcessPoolExecutor), "concurrent.futures.process"
        )

    def _hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in AUDITED and self._gateway.plan.fingerprint_key:
            self._gateway.fine_print.of_the_process.note_audit_event(event, arguments)
        if event in _WATCHED and (what := self._offence(event, arguments)):
            if event in _LOOKUPS or origin().is_housekeeping:
                raise PermissionError(f"a replay may not {what}")
            if current() is None:  # a library's own background thread, which the recording left out too
                self._gateway.assume(f"a library's background thread was not allowed to {what}")
                raise PermissionError(f"a replay may not {what}")
            is_a_write = event == "open" or event in _FILES
            self._gateway.block(what, "write" if is_a_write else "program" if event in _PROGRAMS else "other")

    def _offence(self, event: str, arguments: tuple[Any, ...]) -> str | None:
        if event in _NETWORK or event in _LOOKUPS:
            address = arguments[:2] if event == "socket.getaddrinfo" else arguments[-1]
            if self._is_within_its_own_network(event, address):
                return None
            return None if self._gateway.live.in_flight else f"reach the network ({address})"
        if event == "os.fork" and self._gateway.workers:
            return None
        if event in _PROGRAMS:
            return None if self._gateway.plan.allow_exec or self.lets_fork else "start a program"
        if event in ("os.kill", "os.killpg"):
            is_its_own = arguments[0] == os.getpid() or (self._gateway.workers and _is_of_this_session(arguments[0]))
            return None if is_its_own or self._gateway.plan.allow_exec else "signal a process"
        if event == "open":
            paths = arguments[:1] if arguments[2] & _WRITING else ()
        else:
            positions, folder = _FILES[event]
            relative = folder is not None and arguments[folder] not in (None, -1)
            paths = () if relative else tuple(arguments[position] for position in positions)
        outside = next(filter(self._is_outside, paths), None)
        for path in paths if self._allowed and outside is None else ():
            self._note_if_real(path, "")
        return None if outside is None or (event == "os.mkdir" and os.path.isdir(outside)) else f"write to {outside}"

    def _is_within_its_own_network(self, event: str, address: Any) -> bool:
        if not (self._gateway.has_own_loopback and isinstance(address, tuple) and is_on_loopback(address[0])):
            return False
        if event == "socket.connect" and is_own_address(address):
            self._gateway.witness.seen.ports.add(address[1])
        return event in ("socket.bind", "socket.getaddrinfo") or is_own_address(address)

    def _is_outside(self, path: Any) -> bool:
        return not isinstance(path, int) and not _as_folder(path).startswith(self._writable)

    def _note_if_real(self, path: Any, what: str) -> None:
        writes = self._gateway.observed.real_writes
        if not isinstance(path, int) and _as_folder(path).startswith(self._allowed) and len(writes) < _MAX_LISTED:
            described = f"{what}{portable(os.path.abspath(os.fsdecode(path)))}"
            writes += [described] if described not in writes else []

    def _watch_pool(self, pool: Any) -> None:
        original = pool.__init__

        def init(instance: Any, *args: Any, **kwargs: Any) -> None:
            if type(instance).__name__ != "ThreadPool" and not (self._gateway.plan.allow_exec or self._gateway.workers):
                vars(instance)["_state"] = "INIT"
                self._gateway.block("start a pool of processes")
            original(instance, *args, **kwargs)

        pool.__init__ = init

    def _watch_sqlite(self, module: Any) -> None:
        def watch(connect: Function) -> Function:
            def guarded(database: Any, *args: Any, **kwargs: Any) -> Any:
                connection, name = connect(database, *args, **kwargs), os.fsdecode(database)
                if not is_in_memory(name):
                    connection.set_authorizer(partial(self._authorise, name.removeprefix("file:").partition("?")[0]))
                return connection

            return guarded

        replace(module, "connect")(watch)
        replace(module.dbapi2, "connect")(watch)

    def _authorise(self, database: str, action: int, first: str | None, second: str | None, *_: object) -> int:
        what = _SQLITE_WRITES.get(action) if not (first or "").startswith("sqlite_") else None
        if action == _SQLITE_PRAGMA and second and (first or "").lower() in _PRAGMAS_THAT_WRITE:
            what = f"PRAGMA {first}"
        if what and self._is_outside(database):
            self._gateway.block(f"{what} in {database}")  # SQLite takes the error as a refusal
        elif what:
            self._note_if_real(database, f"{what} in ")
        return 0
