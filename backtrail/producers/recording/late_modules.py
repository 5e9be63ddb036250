"""Records the hashes of the user's modules that were imported by name once the process had begun to record.

A release names only the modules that import statements lead to, and the stored source only those that were loaded by the
first run. A replay needs the hashes of the rest to tell that it runs the same code. So it does of a Python file that an
application reads and runs by itself, such as a plugin or a page. If a tool loads code by name, every module is listed.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any, Final

from backtrail.common.ownership import is_users, users_modules
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import incidental_calls
from backtrail.producers.capture.file_history import is_the_runs_own
from backtrail.producers.capture.file_rules import fingerprint_of, portable
from backtrail.producers.port.gateway import Gateway, Live, Scope, ToolCall
from backtrail.producers.port.scope import current, entered, process
from backtrail.producers.release.manifest import MAX_FILES, Entry, sources_of
from backtrail.schemas.bodies import RETURNED
from backtrail.schemas.loose_json import members

_CALL: Final = "modules"


def _loaded_files() -> set[str]:
    return {os.path.abspath(file) for module in users_modules() if (file := vars(module).get("__file__"))}


class LateModules:
    def __init__(self) -> None:
        self._early: set[str] | None = None
        self._hashes: dict[str, str] = {}  # by path, taken as soon as a module was noticed
        self._modules_seen = 0
        self._late: set[str] = set()

    def watch(self, run: Gateway, entry: Entry) -> None:
        if self._early is None:
            self._early = _loaded_files()
        run.memo.at_end[self] = lambda: self._record(run, entry)

    def _record(self, run: Gateway, entry: Entry) -> None:
        with entered(None), suppress(OSError):
            if self._modules_seen != (count := len(users_modules())):
                self._modules_seen, self._late = count, _loaded_files() - (self._early or set())
            in_the_release = (
                {str(each.root / each.name) for each in sources_of(entry).modules}
                if self._late or process.sources_run
                else ()
            )
            self._hashes |= process.sources_run
            unnamed = self._late.union(process.sources_run).difference(in_the_release)
            if run.memo.loads_code_by_name:
                unnamed |= _loaded_files() - {os.path.abspath(entry.file)}
            if paths := sorted(unnamed)[:MAX_FILES]:
                self._hashes |= {path: fingerprint_of(path) for path in paths if path not in self._hashes}
                # Names can look like those of secrets, so they stand apart from their hashes.
                listed = {"paths": list(map(portable, paths)), "hashes": [self._hashes[path] for path in paths]}
                call = run.call(Scope(run), ToolCall(_CALL, {}, role="file", incidental=True))
                if isinstance(call, Live):
                    call.end(RETURNED, listed)


def note_running(event: str, arguments: tuple[Any, ...]) -> None:
    """Hears Python's audit events for code that is run, and for text that is compiled without a file's name."""
    if not process.is_the_agent or (scope := current()) is None or scope.gateway.replay:
        return
    if event == "exec":
        path = getattr(arguments[0], "co_filename", "")
    elif arguments[1] == "<string>" and isinstance(arguments[0], bytes) and process.sources_read:
        path = process.sources_read.get(sha256(arguments[0]).hexdigest(), "")
    else:
        return
    if path.endswith(".py") and is_users(path) and len(process.sources_run) < MAX_FILES:
        with entered(None), suppress(OSError):
            if (path := os.path.abspath(path)) not in process.sources_run and not is_the_runs_own(scope.gateway, path):
                process.sources_run[path] = fingerprint_of(path)


def recorded_modules(graph: Lineage) -> Mapping[str, str]:
    """The hash of each, by its path."""
    for call in incidental_calls(graph):
        if (call.role, call.name) == ("file", _CALL) and call.end:
            listed = members(graph.value(call.end, "result"))
            return dict(zip(listed.get("paths", ()), listed.get("hashes", ()), strict=False))
    return {}
