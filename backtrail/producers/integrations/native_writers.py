"""Functions that write a file from native code, where no hook on `open` sees it. A replay gives them a path in its scratch copy."""

import os
from functools import partial
from operator import attrgetter
from typing import Any, Final, NamedTuple

from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.file_askers import is_temporary
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.producers.port.scope import current, outside_run
from backtrail.schemas.bodies import OBSERVED


class _Writer(NamedTuple):
    name: str
    position: int  # of the path among its arguments, `self` included
    keyword: str


# By module.
_WRITERS: Final = {
    "pandas": [_Writer(f"DataFrame.to_{form}", 1, "path") for form in ("parquet", "feather", "orc")],
    "pyarrow.parquet": [_Writer("ParquetWriter.__init__", 1, "where")],
    "pyarrow.feather": [_Writer("write_feather", 1, "dest")],
    "polars": [_Writer(f"DataFrame.write_{form}", 1, "file") for form in ("parquet", "csv", "json", "ndjson", "ipc")],
    "faiss": [_Writer("write_index", 1, "")],
    "hnswlib": [_Writer("Index.save_index", 1, "path_to_index")],
    "cv2": [_Writer("imwrite", 0, "filename")],
}


def _place_for(scope: Scope, path: str) -> str | None:
    """Notes the write as a side effect. Returns where a replay is to make it."""
    call = ToolCall("write", {"path": rules.portable(path)}, role="file", effect=OBSERVED)
    cross(scope, call, lambda: None)
    if (replay := scope.gateway.replay) is None:
        return None
    if path not in scope.gateway.memo.changed_files:  # else Python has it open too, and reads it back at closing
        replay.cannot_compare(f"what native code wrote to {rules.portable(path)}")
    return str(outside_run(replay.scratch_copy, path, b""))


def _writing(writer: _Writer, real: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> Any:
        is_by_position = len(args) > writer.position
        given, scope = args[writer.position] if is_by_position else kwargs.get(writer.keyword), current()
        name = os.fsdecode(given) if isinstance(given, str | os.PathLike) else ""
        if not (scope and name) or "://" in name or is_temporary(path := os.path.abspath(os.path.expanduser(name))):
            return real(*args, **kwargs)
        place = _place_for(scope, path) or given
        if is_by_position:
            args = (*args[: writer.position], place, *args[writer.position + 1 :])
        else:
            kwargs = kwargs | {writer.keyword: place}
        return outside_run(partial(real, *args, **kwargs))  # one writer may call another, and the write is one step

    return captured


def _patch(name: str, module: Any) -> None:
    for writer in _WRITERS[name]:
        owner, _, function = writer.name.rpartition(".")
        if hasattr(holder := attrgetter(owner)(module) if owner else module, function):
            replace(holder, function)(partial(_writing, writer))


INTEGRATION: Final = Integration(
    name="native_writers", versions="any", patches={name: partial(_patch, name) for name in _WRITERS}
)
