"""Records the files and listings that a run reads, and which files it writes. `capture/file_access.py` has the calls."""

import builtins
import io
import os
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Final

from backtrail.common.file_arguments import WRITING_FLAGS, is_relative_to_a_descriptor
from backtrail.common.listings import Scan, kind_of
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.file_access import (
    Access,
    access_to,
    as_it_existed,
    note_todays_status,
    observe,
    read,
    write,
)
from backtrail.producers.capture.file_askers import (
    begins_a_draft,
    is_asked_by_the_program,
    is_temporary,
    remember_temporary_files,
)
from backtrail.producers.capture.uncaptured import use_uncaptured
from backtrail.producers.hooking.guard import hooks_caller
from backtrail.producers.hooking.patching import Function, replace_builtin
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import outermost_scope
from backtrail.producers.port.gateway import Scope
from backtrail.producers.port.origins import Party, callers, is_importing, is_users_frame, origin, party_of
from backtrail.producers.port.scope import context_scope, current, current_replay, entered, outside_run, process

_MAX_ENTRIES: Final = 100_000
_OUR_FOLDER: Final = ".backtrail"


def _append(access: Access, opening: Callable[[], Any]) -> Any:
    """A file that is opened to append says where it ends, so a replay's copy is given the original's length."""
    is_first = access.is_users and not (access.scope.parent or access.path in access.scope.gateway.memo.written_files)
    is_recorded = is_first and not (process.replays_an_older_run or is_temporary(access.path) or is_importing())
    length = observe(access, "length", partial(_length_of, access.path), incidental=True) if is_recorded else None
    file = write(access, "write", opening)
    if length is not None and (replay := current_replay()) and replay.is_in_scratch(access.path):
        os.ftruncate(file.fileno(), length)
        file.seek(0, os.SEEK_END)
    return file


def _length_of(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _beside_the_step(scope: Scope, opener: Function, path: Any, flags: int) -> Any:
    """A replay opens the file after the step, not within it, so that is where the opener's own calls are noted."""
    with entered(scope):
        return opener(path, flags)


def _patch_open(real: Function) -> Function:
    def captured(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        access = access_to(file) if context_scope() and isinstance(mode, str) else None
        if access is None:
            return real(file, mode, *args, **kwargs)
        if replaces := "w" in mode or "x" in mode:
            begins_a_draft(access.path)
        reads = "r" in mode or ("a" in mode and "+" in mode and outside_run(os.access, access.path, os.F_OK))
        if reads:
            read(access)
        elif "x" in mode:
            as_it_existed(access)
        if kwargs.get("opener") and not process.replays_an_older_run:
            kwargs["opener"] = partial(_beside_the_step, access.scope, kwargs["opener"])
        opened = partial(real, file, mode, *args, **kwargs)
        if not set(mode) & set("wax+"):
            return opened()
        if "a" in mode and "+" not in mode:
            return _append(access, opened)
        return write(access, "write", opened, replaces=replaces, overlays="r" in mode)

    return captured


def _patch_descriptor(real: Function) -> Function:
    def captured(path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        opened = partial(real, path, flags, *args, **kwargs)
        is_wanted = flags & WRITING_FLAGS or (process.is_the_agent and not flags & os.O_DIRECTORY)
        if (access := access_to(path) if is_wanted and kwargs.get("dir_fd") is None else None) is None:
            return opened()
        if flags & (os.O_EXCL | os.O_TRUNC):
            begins_a_draft(access.path)
        if flags & os.O_EXCL:
            as_it_existed(access)
        elif process.is_the_agent and not flags & (os.O_WRONLY | os.O_TRUNC):
            with suppress(*[FileNotFoundError] * bool(flags & os.O_CREAT)):
                read(access, incidental=True)
        overlays = not flags & (os.O_EXCL | os.O_TRUNC | os.O_APPEND)
        return write(access, "write", opened, overlays=overlays) if flags & WRITING_FLAGS else opened()

    return captured


def _patch_change(name: str, position: int, real: Function) -> Function:
    """`position` is that of the argument which names what changes."""

    def captured(*args: Any, **kwargs: Any) -> Any:
        changed = partial(real, *args, **kwargs)
        if len(args) <= position or is_relative_to_a_descriptor(kwargs):
            return changed()
        if not process.replays_an_older_run and (source := access_to(args[0])):
            as_it_existed(source, fails_without_it=True)
            is_kept = process.is_the_agent and position and not is_temporary(source.path)
            if is_kept and outside_run(os.path.isfile, source.path):
                read(source, incidental=True)  # what a moved file holds goes with it
        access = access_to(args[position])
        return write(access, name, changed) if access else changed()

    return captured


def _patch_presence(real: Function, *, fails_without_it: bool = False) -> Function:
    """For making, entering or removing a folder, and for `Path.touch`, which makes a file only if setting its times fails."""

    def captured(path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None and (access := access_to(path)):
            as_it_existed(access, fails_without_it=fails_without_it)
        return real(path, *args, **kwargs)

    return captured


def _kinds_in(path: str) -> dict[str, str] | None:
    with os.scandir(path) as entries:
        kinds = {entry.name: kind_of(entry) for entry in islice(entries, _MAX_ENTRIES + 1)}
    if not process.replays_an_older_run:
        kinds.pop(_OUR_FOLDER, None)
    return kinds if len(kinds) <= _MAX_ENTRIES else None


def _holds_our_folder(folder: Any) -> bool:
    """An agent that searches its project would otherwise find its own recording, and the keys, and tell its model."""
    if process.replays_an_older_run or not (current() and isinstance(folder, str | bytes | os.PathLike)):
        return False
    return bool(outside_run(os.path.isdir, os.path.join(os.fsdecode(folder), _OUR_FOLDER)))


def _patch_listing(form: Callable[[Any, Mapping[str, str]], Any], real: Function) -> Function:
    def captured(path: Any = None) -> Any:
        folder = "." if path is None else path
        access = access_to(folder)
        # Names can look like those of secrets, so they stand apart from their kinds, out of reach of the field rules.
        listed = access and observe(access, "list", partial(_listing, access.path))
        if listed:
            return form(folder, dict(zip(listed["names"], listed["kinds"], strict=True)))
        if not _holds_our_folder(folder):
            return real(path)
        entries = [each for each in real(path) if os.fsdecode(getattr(each, "name", each)) != _OUR_FOLDER]
        return Scan.of(entries) if form is Scan else entries

    return captured


def _listing(path: str) -> dict[str, list[str]] | None:
    kinds = _kinds_in(path)
    return None if kinds is None else {"names": list(kinds), "kinds": list(kinds.values())}


def _note_an_unrecorded_look(path: Any, folder: int | None = None) -> None:
    """Only the user's own counts. `shutil` makes these of all that it copies or removes."""
    scope = outermost_scope()
    parties = (party for party in map(party_of, callers()) if party is not Party.BACKTRAIL)
    if scope and (replay := scope.gateway.replay) and next(parties, None) is Party.USER:
        with suppress(OSError, TypeError), entered(None):  # it is gone, or is no path
            within = os.getcwd() if folder is None else os.readlink(f"/proc/self/fd/{folder}")
            note_todays_status(replay, os.path.normpath(os.path.join(within, os.fsdecode(path))))


def _patch_attributes(real: Function) -> Function:
    def captured(path: Any, *args: Any, **options: Any) -> Any:
        _note_an_unrecorded_look(path)
        return real(path, *args, **options)

    return captured


def _status_access(path: Any, options: Mapping[str, Any]) -> Access | None:
    """No witness sees a file's status being asked for, so a replay is told here of each question that it cannot answer."""
    scope = current()
    if scope is None or scope.parent:
        return None
    if options.get("dir_fd") is not None:
        _note_an_unrecorded_look(path, options["dir_fd"])
        return None
    access, replay = access_to(path, is_for_its_status=True), scope.gateway.replay
    is_unrecorded = replay and not access and isinstance(path, str | bytes | os.PathLike)
    if replay and is_unrecorded and is_asked_by_the_program() and not origin().is_housekeeping:
        with suppress(OSError):  # the current folder is gone
            absolute = os.path.abspath(os.fsdecode(path))
            # A library that goes on to read its own hidden file is witnessed doing that.
            if not rules.is_hidden(absolute):
                note_todays_status(replay, absolute)
    return access


def _patch_status(name: str, real: Function) -> Function:
    def captured(path: Any, **options: Any) -> Any:
        if access := _status_access(path, options):
            asked = name if options.get("follow_symlinks", True) or process.replays_an_older_run else "lstat"
            recorded = observe(access, asked, lambda: real(path, **options).__reduce__()[1], incidental=True)
            if recorded:
                status = os.stat_result(*recorded)
                if process.is_the_agent and stat.S_ISDIR(status.st_mode) and (replay := current_replay()):
                    replay.make_present(access.path, "folder")  # the code may go on to write into it
                return status
        return real(path, **options)

    return captured


def _patch_open_status(real: Function) -> Function:
    """A replay's copy of a file has today's times, so the user's own code is given the original's."""

    def captured(fd: Any) -> Any:
        status, scope = real(fd), outermost_scope()
        if scope is None or not stat.S_ISREG(status.st_mode) or not is_users_frame(hooks_caller()):
            return status
        return os.stat_result(*scope.gateway.ambient(scope, "os.fstat", lambda: status.__reduce__()[1]))

    return captured


def _patch_question(name: str, real: Function) -> Function:
    """For `access` and `readlink`, whose answers are plain values."""

    def captured(path: Any, *args: Any, **options: Any) -> Any:
        if access := _status_access(path, options):
            asked = " ".join([name, *map(str, (*args, *options.values()))])
            if recorded := observe(access, asked, lambda: [real(path, *args, **options)], incidental=True):
                return recorded[0]
        return real(path, *args, **options)

    return captured


def _patch_named_pipe(make: Function) -> Function:
    """A replay starts no program to hold its other end, so opening it would wait for ever."""

    def made(*args: Any, **kwargs: Any) -> Any:
        if is_users_frame(hooks_caller()):
            use_uncaptured("a named pipe")
        return make(*args, **kwargs)

    return made


def _patch(_: Any) -> None:
    replace_builtin(io, "open", _patch_open)
    vars(builtins)["open"] = vars(io)["open"]
    replace_builtin(os, "open", _patch_descriptor)
    for name in ("stat", "lstat"):
        replace_builtin(os, name, partial(_patch_status, name))
    if not process.replays_an_older_run:
        replace_builtin(os, "fstat", _patch_open_status)
        replace_builtin(os, "mkfifo", _patch_named_pipe)
        replace_builtin(os, "utime", partial(_patch_presence, fails_without_it=True))
        for name in filter(partial(hasattr, os), ("getxattr", "listxattr")):
            replace_builtin(os, name, _patch_attributes)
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
    for function in ("mkdir", "chdir", "rmdir") if process.is_the_agent else ():
        replace_builtin(os, function, _patch_presence)


INTEGRATION: Final = Integration(
    name="files", versions="the standard library", patches={"os": _patch, "tempfile": remember_temporary_files}
)
