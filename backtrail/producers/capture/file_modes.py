"""Follows the mode that a run's code gives a draft, until the draft is moved into place.

The disk is not asked, since what it says depends on the machine's umask, and a replay's kernel only pretends to change modes.
"""

import os
from contextlib import suppress
from typing import Any, Final

from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.file_askers import is_temporary
from backtrail.producers.port.scope import current, outside_run

_MAX_DRAFTS: Final = 1000  # of one run
_ORDINARY: Final = 0o644  # what `open` gives a new file, under the usual umask

Mode = int | str  # a number, or words that say whose mode it is


def _path_of(file: Any) -> str:
    with suppress(OSError, TypeError):
        name = outside_run(os.readlink, f"/proc/self/fd/{file}") if isinstance(file, int) else file
        return os.path.abspath(os.fsdecode(name))
    return ""


def give_mode(file: Any, mode: Mode | None) -> None:
    """`file` is a path or a descriptor, and need not be a draft's."""
    if (scope := current()) and mode is not None:
        modes = scope.gateway.memo.modes
        modes[_path_of(file)] = mode
        if len(modes) > _MAX_DRAFTS:
            modes.pop(next(iter(modes)), None)


def mode_of(file: Any) -> Mode | None:
    """None for a draft that was given none."""
    scope, path = current(), _path_of(file)
    if is_temporary(path):
        return scope.gateway.memo.modes.get(path) if scope else None
    return f"that of {rules.portable(path)}"


def new_mode_from(source: Any, path: str) -> Mode | None:
    """The mode that `path` gets from a file that is copied or moved there. None if a plain write would leave the same."""
    mode = mode_of(source)
    return None if mode in (_ORDINARY, mode_of(path)) else mode
