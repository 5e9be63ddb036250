"""Records the files and listings that a run reads, and which files its own code writes.

While recording, the agent always gets the real thing, and a copy is taken beside it. In a replay an observed file is
put in the scratch copy of the disk as it was, and is then opened like any other. `capture/file_rules.py` says which.
"""

import builtins
import io
import os
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any, Final, NamedTuple

from backtrail.common.file_arguments import WRITING_FLAGS, is_relative_to_a_descriptor
from backtrail.common.interruptions import pass_on_interruption
from backtrail.common.listings import Scan, errors_naming, kind_of
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.file_askers import (
    is_asked_by_the_program,
    is_temporary,
    reader,
    remember_temporary_files,
)
from backtrail.producers.capture.uncaptured import notice
from backtrail.producers.hooking.patching import Function, replace_builtin
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Replaying, Scope, ToolCall
from backtrail.producers.port.origins import Party, is_importing, origin
from backtrail.producers.port.scope import context_scope, current, current_replay, entered, outside_run, process
from backtrail.schemas.bodies import IN_THE_RELEASE, OBSERVED

_MAX_CALLS: Final = 5000  # a walk over a large tree must not fill the spool
_MAX_ENTRIES: Final = 100_000


class _Access(NamedTuple):
    scope: Scope
    path: str  # absolute
    given: Any  # as the caller spelled it
    is_users: bool  # else a library makes it, as it seems for the user


def _access(file: Any) -> _Access | None:
    """None if this is nothing that the run should record."""
    scope = current()
    if scope is None or not isinstance(file, str | bytes | os.PathLike):
        return None
    party = reader()
    if party is None:
        return None
    with entered(None):
        try:
            path = os.path.abspath(os.fsdecode(file))
            is_for_the_user = party is Party.USER or (rules.is_the_projects(path) and not origin().is_housekeeping)
        except (OSError, TypeError):  # the current folder is gone, or the real call is about to raise
            return None
        # An older run holds nothing of a file that may hold a secret, not even its name.
        is_left_out = rules.is_never_recorded if process.replays_an_older_run else rules.is_no_input
        if not is_for_the_user or is_left_out(path):
            return None
    scope.gateway.memo.counts["files"] += 1
    if scope.gateway.memo.counts["files"] > _MAX_CALLS:
        notice(f"files past the first {_MAX_CALLS}")
        return None
    return _Access(scope, path, file, party is Party.USER)


def _call(access: _Access, name: str, *, incidental: bool = False, effect: str = "") -> ToolCall:
    arguments = {"path": rules.portable(access.path)}
    return ToolCall(name, arguments, role="file", effect=effect, incidental=incidental or not access.is_users)


def _observe(access: _Access, name: str, read: Callable[[], Any], *, incidental: bool = False) -> Any:
    """What `read` gave in the original, or None if the disk is to be asked. An error is raised as it was."""
    if access.path in access.scope.gateway.memo.own_files:
        return None

    def outside_the_run() -> Any:
        with entered(None):
            return read()

    def unanswered() -> None:
        replay = current_replay()
        if replay is None or replay.is_in_scratch(access.path) or access.scope.parent:
            return
        if name not in ("read", "list", "length"):
            _note_todays_status(replay, access.path)
        elif name != "length" and access.is_users and not is_importing():
            replay.account_for(access.path)
            replay.assume(f"{rules.portable(access.path)} is not in the recording, so today's was read", degrades=True)

    call = _call(access, name, incidental=incidental)
    if current_replay():
        with errors_naming([access.given]):
            return cross(access.scope, call, lambda: None, unanswered)
    try:
        cross(access.scope, call, outside_the_run)
    except (OSError, ValueError) as error:  # the real call is about to raise the same
        pass_on_interruption(error)
    return None


def _describe(access: _Access) -> dict[str, Any]:
    status = os.stat(access.path)
    if not stat.S_ISREG(status.st_mode):
        return {"kept": "nothing: it is no regular file"}
    if rules.may_hold_secrets(access.path):
        return {"kept": "by its size and times", "stamp": rules.stamp_of(access.path)}
    if rules.is_part_of_the_release(access.path):
        return {"kept": IN_THE_RELEASE, "fingerprint": rules.fingerprint_of(access.path)}
    if status.st_size > rules.MAX_STORED_BYTES:
        return {"kept": "by its hash", "fingerprint": rules.fingerprint_of(access.path)}
    content = Path(access.path).read_bytes()
    return {"content": rules.without_secret_settings(access.path, content, access.scope.gateway.redactor)}


def _restore(access: _Access, recorded: Mapping[str, Any], replay: Replaying) -> None:
    name = rules.portable(access.path)
    with entered(None), replay.comparing():
        identify = rules.stamp_of if "stamp" in recorded else rules.fingerprint_of
        now = identify(access.path) if os.path.isfile(access.path) else ""
        if (content := recorded.get("content")) is None or now == sha256(content).hexdigest():
            replay.account_for(access.path)
        if content is not None:
            is_comparable = b"[REDACTED:" not in content and not replay.is_in_scratch(access.path)
            if is_comparable and now != sha256(content).hexdigest():
                replay.served_as_it_was(access.path, still_exists=bool(now))
            replay.scratch_copy(access.path, content)
        elif "stamp" in recorded:
            if now != recorded["stamp"]:
                what = f"{name} may hold a secret, so it was not recorded, and it may no longer be as it was"
                replay.assume(what, degrades=True)
        elif "fingerprint" not in recorded:
            replay.assume(f"{name} is no regular file, so today's was read", degrades=True)
        elif now != recorded["fingerprint"] and recorded["kept"] == IN_THE_RELEASE:
            replay.release_differs(f"files/{name}")
        elif now != recorded["fingerprint"]:
            replay.assume(f"{name} was too large to record, and is no longer as it was", degrades=True)


def _write(access: _Access, name: str, real: Callable[[], Any], *, replaces: bool = False) -> Any:
    """The first write to each path is a step. `writes.py` notes what is written."""
    scope, path, memo = access.scope, access.path, access.scope.gateway.memo
    is_a_side_effect = access.is_users and not is_temporary(path) and not is_importing()
    if not scope.parent and replaces:
        memo.own_files.add(path)
    if not is_a_side_effect or (path in memo.written_files and not scope.parent):
        return real()
    if not scope.parent:
        memo.written_files.add(path)
    results = []
    cross(scope, _call(access, name, effect=OBSERVED), lambda: results.append(real()))
    if results:
        return results[0]
    outside_run(os.makedirs, os.path.dirname(path), exist_ok=True)  # the original found the folder there
    return real()  # a replay's goes to the scratch copy


def _append(access: _Access, opening: Callable[[], Any]) -> Any:
    """A file that is opened to append says where it ends, so a replay's copy is given the original's length."""
    is_first = access.is_users and not (access.scope.parent or access.path in access.scope.gateway.memo.written_files)
    is_recorded = is_first and not (process.replays_an_older_run or is_temporary(access.path) or is_importing())
    length = _observe(access, "length", partial(_length_of, access.path), incidental=True) if is_recorded else None
    file = _write(access, "write", opening)
    if length is not None and (replay := current_replay()) and replay.is_in_scratch(access.path):
        os.ftruncate(file.fileno(), length)
        file.seek(0, os.SEEK_END)
    return file


def _length_of(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _patch_open(real: Function) -> Function:
    def captured(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        access = _access(file) if context_scope() and isinstance(mode, str) else None
        if access is None:
            return real(file, mode, *args, **kwargs)
        reads = "r" in mode or ("a" in mode and "+" in mode and outside_run(os.access, access.path, os.F_OK))
        if (
            reads
            and (recorded := _observe(access, "read", partial(_describe, access)))
            and (replay := current_replay())
        ):
            _restore(access, recorded, replay)
        opened = partial(real, file, mode, *args, **kwargs)
        if not set(mode) & set("wax+"):
            return opened()
        if "a" in mode and "+" not in mode:
            return _append(access, opened)
        return _write(access, "write", opened, replaces="w" in mode or "x" in mode)

    return captured


def _patch_descriptor(real: Function) -> Function:
    def captured(path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        opened = partial(real, path, flags, *args, **kwargs)
        access = _access(path) if flags & WRITING_FLAGS and kwargs.get("dir_fd") is None else None
        return _write(access, "write", opened) if access else opened()

    return captured


def _patch_change(name: str, position: int, real: Function) -> Function:
    """`position` is that of the argument which names what changes."""

    def captured(*args: Any, **kwargs: Any) -> Any:
        changed = partial(real, *args, **kwargs)
        is_relative = is_relative_to_a_descriptor(kwargs)
        access = _access(args[position]) if len(args) > position and not is_relative else None
        return _write(access, name, changed) if access else changed()

    return captured


def _kinds_in(path: str) -> dict[str, str] | None:
    with os.scandir(path) as entries:
        kinds = {entry.name: kind_of(entry) for entry in islice(entries, _MAX_ENTRIES + 1)}
    return kinds if len(kinds) <= _MAX_ENTRIES else None


def _patch_listing(form: Callable[[Any, Mapping[str, str]], Any], real: Function) -> Function:
    def captured(path: Any = None) -> Any:
        folder = "." if path is None else path
        access = _access(folder)
        # Names can look like those of secrets, so they stand apart from their kinds, out of reach of the field rules.
        listed = access and _observe(access, "list", partial(_listing, access.path))
        return form(folder, dict(zip(listed["names"], listed["kinds"], strict=True))) if listed else real(path)

    return captured


def _listing(path: str) -> dict[str, list[str]] | None:
    kinds = _kinds_in(path)
    return None if kinds is None else {"names": list(kinds), "kinds": list(kinds.values())}


def _status_access(path: Any, options: Mapping[str, Any]) -> _Access | None:
    """No witness sees a file's status being asked for, so a replay is told here of each question that it cannot answer."""
    scope = current()
    if scope is None or scope.parent or options.get("dir_fd") is not None:
        return None
    access, replay = _access(path), scope.gateway.replay
    is_unrecorded = replay and not access and isinstance(path, str | bytes | os.PathLike)
    if replay and is_unrecorded and is_asked_by_the_program() and not origin().is_housekeeping:
        with suppress(OSError):  # the current folder is gone
            absolute = os.path.abspath(os.fsdecode(path))
            # A library that goes on to read its own hidden file is witnessed doing that.
            if not rules.is_hidden(absolute):
                _note_todays_status(replay, absolute)
    return access


def _note_todays_status(replay: Replaying, path: str) -> None:
    """That a folder exists says little, and resolving any path asks about each folder on the way."""
    with entered(None):
        if not (rules.is_no_input(path) or is_temporary(path) or replay.is_in_scratch(path) or os.path.isdir(path)):
            replay.read_from_today(path)


def _patch_status(name: str, real: Function) -> Function:
    def captured(path: Any, **options: Any) -> Any:
        if access := _status_access(path, options):
            asked = name if options.get("follow_symlinks", True) or process.replays_an_older_run else "lstat"
            recorded = _observe(access, asked, lambda: real(path, **options).__reduce__()[1], incidental=True)
            if recorded:
                return os.stat_result(*recorded)
        return real(path, **options)

    return captured


def _patch_question(name: str, real: Function) -> Function:
    """For `access` and `readlink`, whose answers are plain values."""

    def captured(path: Any, *args: Any, **options: Any) -> Any:
        if access := _status_access(path, options):
            asked = " ".join([name, *map(str, (*args, *options.values()))])
            if recorded := _observe(access, asked, lambda: [real(path, *args, **options)], incidental=True):
                return recorded[0]
        return real(path, *args, **options)

    return captured


def _patch(_: Any) -> None:
    replace_builtin(io, "open", _patch_open)
    vars(builtins)["open"] = vars(io)["open"]
    replace_builtin(os, "open", _patch_descriptor)
    for name in ("stat", "lstat"):
        replace_builtin(os, name, partial(_patch_status, name))
    for name in ("access", "readlink"):
        replace_builtin(os, name, partial(_patch_question, name))
    replace_builtin(os, "scandir", partial(_patch_listing, Scan))
    replace_builtin(os, "listdir", partial(_patch_listing, lambda folder, kinds: [e.name for e in Scan(folder, kinds)]))
    for function, name, position in (
        ("remove", "remove", 0),
        ("unlink", "remove", 0),
        ("truncate", "write", 0),
        ("rename", "write", 1),
        ("replace", "write", 1),
    ):
        replace_builtin(os, function, partial(_patch_change, name, position))


INTEGRATION: Final = Integration(
    name="files", versions="the standard library", patches={"os": _patch, "tempfile": remember_temporary_files}
)
