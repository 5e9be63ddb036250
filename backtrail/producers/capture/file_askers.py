"""Says, from the stack, who asks for a file: the user's own code, a library, or nobody whose files a run records."""

import os
import re
import threading
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any, Final

from backtrail.producers.capture.places import record_temporary
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function
from backtrail.producers.port.boundary import outermost_scope
from backtrail.producers.port.origins import Party, callers, module_of, party_of
from backtrail.producers.port.scope import process

_MAX_TEMPORARY: Final = 10_000
_DRAWN_CHARS: Final = 8  # in a name that `tempfile` makes
# The standard library opens many files for itself. These modules open only what their caller names.
_READS_FOR_ITS_CALLER: Final = re.compile(
    r"(?:os|posixpath|genericpath|pathlib|glob|shutil|codecs|gzip|bz2|lzma|zipfile|tarfile|configparser|fileinput"
    r"|filecmp|contextlib|wave|concurrent|threading|asyncio)(?:\.|$)"
)
# It writes few files for itself, and these modules are the ones that do.
_WRITES_FOR_ITSELF: Final = re.compile(r"(?:logging|tempfile|py_compile|compileall|multiprocessing|readline)(?:\.|$)")
# Backtrail's modules whose frames lie between a caller and the function that it called.
_HOOKS: Final = (
    ".files",
    ".file_access",
    "._program_streams",
    ".writes",
    ".file_askers",
    ".guard",
    ".patching",
    ".concurrency",
    ".interception",
    ".listings",
)
# A name such as `state.json.tmp.4711`, whose number differs from one process to the next.
_DRAFT: Final = re.compile(r"(?i)(?=.*\d\d).*\.(?:tmp|temp|part|partial)(?![a-z])")
# What `tempfile` has made in this process, and whether a run did so outside any call, as its replay then does too.
_temporary: dict[str, bool] = {}
# Each is given the path, and the same without the characters that were drawn.
told_of_temporaries: Final[list[Callable[[str, str], None]]] = []


class _PoolThread(threading.local):
    works_for = Party.USER  # who submitted its present work


pool_thread: Final = _PoolThread()


def _asker(acts_for_its_caller: Callable[[str], object]) -> Party | None:
    for frame in callers():
        module, party = module_of(frame), party_of(frame)
        if process.is_the_agent and not module:  # code that the application ran from text, such as a plugin
            return Party.LIBRARY if party is Party.PLUMBING else party
        if party is Party.BACKTRAIL:
            if not module.endswith(_HOOKS):
                return None
        elif party is not Party.PLUMBING or not acts_for_its_caller(module):
            return party if party in (Party.USER, Party.LIBRARY) else None
    return pool_thread.works_for  # the function itself was handed to a thread


def reader() -> Party | None:
    return _asker(_READS_FOR_ITS_CALLER.match)


def writer() -> Party | None:
    return _asker(lambda module: not _WRITES_FOR_ITSELF.match(module))


def is_asked_by_the_program() -> bool:
    """By its own code or any library, the standard one included. Backtrail's own questions do not count."""
    return _asker(lambda _: True) is not None


def is_temporary(path: str) -> bool:
    return any(str(folder) in _temporary for folder in (path, *PurePath(path).parents))


def has_temporary_files() -> bool:
    return bool(_temporary)


def is_own_temporary(path: str) -> bool:
    return any(_temporary.get(str(folder)) for folder in (path, *PurePath(path).parents))


def _remember(path: str) -> None:
    _temporary[path] = bool(outermost_scope())
    if len(_temporary) > _MAX_TEMPORARY:
        _temporary.pop(next(iter(_temporary)), None)


def begins_a_draft(path: str) -> bool:
    """This file is about to be made. If it is named as one that is then moved into place, it counts as temporary."""
    if is_a_draft := not process.replays_an_older_run and bool(_DRAFT.match(os.path.basename(path))):
        _remember(path)
    return is_a_draft


def remember_temporary_files(tempfile: Any) -> None:
    def remembering(suffix_at: int, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made = real(*args, **kwargs)
        path, scope = os.path.abspath(os.fsdecode(made[1] if isinstance(made, tuple) else made)), outermost_scope()
        _remember(path)
        suffix = os.fsdecode((args[suffix_at] if args[suffix_at:] else kwargs.get("suffix")) or "")
        for listener in told_of_temporaries:
            listener(path, f"{path.removesuffix(suffix)[:-_DRAWN_CHARS]}(drawn){suffix}")
        if scope and process.is_the_agent:
            record_temporary(scope, path)
        return made

    intercept(tempfile._mkstemp_inner, partial(remembering, 2))
    intercept(tempfile.mkdtemp, partial(remembering, 0))
