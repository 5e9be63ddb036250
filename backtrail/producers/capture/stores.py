"""Keeps the files of a store that native code opens, such as a vector database, so that a replay can open them as they were."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, Final

from backtrail.common.peeking import content_of
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Memo, Scope, ToolCall
from backtrail.producers.port.scope import entered, outside_run, process

# A service would store a copy for each of its runs, so it gets the limit of any other file.
_MAX_BYTES_OF_AN_APPLICATION: Final = 64 * 1024**2
_MAX_FILES: Final = 5000


def _files_in(path: str) -> Iterator[str]:
    """A database that is one file keeps its latest changes beside it."""
    yield from filter(os.path.isfile, (path, f"{path}.wal", f"{path}-wal"))
    yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in sorted(names))


def _copy_of(path: str) -> dict[str, Any]:
    limit = _MAX_BYTES_OF_AN_APPLICATION if process.is_the_agent else rules.MAX_STORED_BYTES
    files = list(islice(_files_in(path), _MAX_FILES + 1))
    if len(files) > _MAX_FILES or sum(map(os.path.getsize, files)) > limit:
        return {"not kept": f"is over {limit >> 20} MB or {_MAX_FILES} files"}
    if any(map(rules.may_hold_secrets, files)):
        return {"not kept": "may hold secrets"}
    names = [file.removeprefix(path) for file in files]
    return {"is_a_folder": os.path.isdir(path), "names": names, "contents": [content_of(file) for file in files]}


def opened_store(scope: Scope, path: str, *, can_change: bool) -> str | None:
    """The path to give the native code: in a replay, that of a copy. None if the store is not in the recording."""
    memo, name, replay = scope.gateway.memo, rules.portable(path), scope.gateway.replay
    if path in memo.stores:
        return memo.stores[path]
    copies: list[dict[str, Any]] = []

    def copy() -> dict[str, Any]:
        try:
            copies.append(outside_run(_copy_of, path))
        except OSError:
            copies.append({"not kept": "could not be read"})
        return copies[0]

    kept = cross(scope, ToolCall("store", {"path": name}, role="file", incidental=True), copy, dict)
    if "names" not in kept:
        what = f"the store {name}, which {kept.get('not kept', 'is not in the recording')}"
        scope.gateway.uncaptured(what, "Put its uses in functions with `@backtrail.tool`.")
        if replay:
            replay.substituted(f"{what}, was opened as it is today")
        return None
    if replay and any(b"[REDACTED:" in content for content in kept["contents"]):
        replay.lack(f"the store {name}: a secret was taken out of its files. Put its uses in tools")
    files = dict(zip(kept["names"], kept["contents"], strict=True))
    place = (
        replay.scratch_store(path, files, is_a_folder=kept["is_a_folder"], can_change=can_change) if replay else path
    )
    if can_change:
        memo.stores[path] = place
    return place


def state_of_stores(memo: Memo) -> list[tuple[str, int, int]]:
    """Differs after any write to a store that the run has opened."""
    with entered(None):
        files = [file for path in list(memo.stores) for file in islice(_files_in(path), _MAX_FILES)]
        return [(file, (status := os.stat(file)).st_size, status.st_mtime_ns) for file in files if os.path.exists(file)]
