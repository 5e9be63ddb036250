"""Clients that reach the world from native code, where no hook sees it.

One that opens a path is given the files as they were. A run that uses any other outside a tool says so.
"""

import copy
import os
from functools import partial
from typing import Any, Final, NamedTuple

from backtrail.producers.capture.stores import opened_store
from backtrail.producers.capture.uncaptured import report_use, use_uncaptured
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import outermost_scope
from backtrail.producers.port.scope import current, outside_run, process


class _Opener(NamedTuple):
    """A function or a method whose first argument is the path of a file or a folder."""

    name: str
    parameter: str
    can_change: bool = False  # whether what it returns can write there
    default: str = ""


def _readers(parameter: str, *names: str) -> tuple[_Opener, ...]:
    return tuple(_Opener(name, parameter) for name in names)


# By module.
_OPENERS: Final = {
    "chromadb": (_Opener("PersistentClient", "path", True, "./chroma"), _Opener("Client", "settings", True)),
    "lancedb": (_Opener("connect", "uri", True), _Opener("connect_async", "uri", True)),
    "duckdb": (_Opener("connect", "database", True),),
    "faiss": _readers("fname", "read_index"),
    "hnswlib": _readers("path_to_index", "Index.load_index"),
    "polars": _readers("source", "read_csv", "read_parquet", "read_json", "scan_csv", "scan_parquet"),
    "pyarrow": _readers("path", "memory_map"),
    "pyarrow.feather": _readers("source", "read_table"),
    "pyarrow.parquet": _readers("source", "read_table"),
    "pyarrow.csv": _readers("input_file", "read_csv"),
}
# The functions that are not captured, and whether they read files, as a replay's sandbox lets them do.
_UNCAPTURED: Final = {
    "duckdb": (("sql", "execute", "query", "read_csv", "read_parquet", "read_json"), True),
    "dbm": (("open",), True),
    "psycopg2": (("connect",), False),
    "pyodbc": (("connect",), False),
    "MySQLdb": (("connect",), False),
    "grpc._channel": (("_UnaryUnaryMultiCallable._prepare", "_UnaryStreamMultiCallable.__call__"), False),
    "zmq.sugar.socket": (("Socket.connect", "Socket.bind"), False),
}
_CHROMAS_READS: Final = "chromadb.api.models.Collection"
_opened_unrecorded: set[str] = set()  # the libraries that have a store open whose files no run holds


def _local_path(given: Any) -> str:
    """Empty for a URL, a pattern, a database in memory, and anything that is no path."""
    given = getattr(given, "persist_directory", "") if getattr(given, "is_persistent", False) is True else given
    text = os.fsdecode(given) if isinstance(given, str | os.PathLike) else ""
    is_local = text and not any(mark in text for mark in (":", "*"))
    return os.path.abspath(os.path.expanduser(text)) if is_local else ""


def _at(place: str, given: Any) -> Any:
    if not hasattr(given, "persist_directory"):
        return place
    settings = copy.copy(given)
    settings.persist_directory = place
    return settings


def _opening(library: str, opener: _Opener, real: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> Any:
        at = int("." in opener.name)  # a method's comes after `self`
        given = args[at] if args[at:] else kwargs.get(opener.parameter, opener.default)
        path, scope = _local_path(given), outermost_scope()
        place = opened_store(scope, path, can_change=opener.can_change) if scope and path else None
        if path and not place:
            _opened_unrecorded.add(library)
        elif not place and library != "chromadb" and not hasattr(given, "read"):
            use_uncaptured(library, stops_a_replay=False)
        if place is None:
            return real(*args, **kwargs)
        if place != path and args[at:]:
            args = (*args[:at], _at(place, given), *args[at + 1 :])
        elif place != path:
            kwargs = kwargs | {opener.parameter: _at(place, given)}
        return outside_run(real, *args, **kwargs)

    return captured


def _reading_chroma(read: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> Any:
        if current() and (process.replays_an_older_run or "chromadb" in _opened_unrecorded):
            use_uncaptured("chromadb", stops_a_replay=False)
        return read(*args, **kwargs)

    return captured


def _holder_and_name(module: Any, path: str) -> tuple[Any, str]:
    owner, _, function = path.rpartition(".")
    return getattr(module, owner, None) if owner else module, function


def _patch(name: str, module: Any) -> None:
    library = name.partition(".")[0]
    for opener in _OPENERS.get(name, ()):
        holder, function = _holder_and_name(module, opener.name)
        if hasattr(holder, function) and not process.replays_an_older_run:
            replace(holder, function)(partial(_opening, library, opener))
        elif hasattr(holder, function) and library not in ("chromadb", "lancedb"):
            report_use(holder, function, library, stops_a_replay=False)
    paths, reads_files = _UNCAPTURED.get(name, ((), False))
    for holder, function in (_holder_and_name(module, path) for path in paths):
        if hasattr(holder, function):
            report_use(holder, function, library, stops_a_replay=not reads_files)
    for function in ("query", "get") if name == _CHROMAS_READS else ():
        replace(module.Collection, function)(_reading_chroma)


INTEGRATION: Final = Integration(
    name="native_clients",
    versions="any",
    patches={name: partial(_patch, name) for name in (*_OPENERS, *_UNCAPTURED, _CHROMAS_READS)},
)
