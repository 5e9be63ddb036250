"""Records what a run writes into files, and what it moves, removes, links and makes executable.

The `files` integration makes a step of the first write to each path. These notes are no steps and answer nothing: a
replay makes the same notes, and they are compared. A file's content is noted when the file is closed.
"""

import builtins
import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any, Final, NamedTuple

from backtrail.common.file_arguments import WRITING_FLAGS, is_relative_to_a_descriptor
from backtrail.common.peeking import peeking
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.file_access import access_to, as_it_existed
from backtrail.producers.capture.file_askers import begins_a_draft, is_temporary, told_of_temporaries, writer
from backtrail.producers.capture.file_history import is_a_librarys_own
from backtrail.producers.capture.file_modes import give_mode, mode_of, new_mode_from
from backtrail.producers.capture.stamped_files import without_stamps
from backtrail.producers.capture.uncaptured import notice
from backtrail.producers.hooking.guard import contained
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function, replace_builtin
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import FileChange, Live, OpenFile, Scope, ToolCall
from backtrail.producers.port.origins import Party, is_importing, origin
from backtrail.producers.port.scope import context_scope, current, current_replay, entered, outside_run, process
from backtrail.schemas.bodies import OBSERVED, RETURNED

_MAX_CHANGES: Final = 5000  # of one run
_MAX_TEXT_BYTES: Final = 256 * 1024  # larger contents are noted by their hash
_MAX_HASHED_BYTES: Final = 64 * 1024**2  # hashing more would hold the agent up


class _Target(NamedTuple):
    scope: Scope
    path: str  # absolute
    is_users: bool  # else a library changes it
    was: str | None = None  # the text that it held before, for a person to compare with

    def with_what_it_holds(self) -> "_Target":
        if self.scope.gateway.replay:
            return self
        if not outside_run(os.path.lexists, self.path):
            return self._replace(was="")
        is_small = outside_run(os.path.isfile, self.path) and outside_run(os.path.getsize, self.path) <= _MAX_TEXT_BYTES
        text = _on_disk(self).get("holds") if is_small else None
        return self._replace(was=text if isinstance(text, str) else None)

    def note(self, name: str, **compared: Any) -> None:
        gateway, arguments = self.scope.gateway, {"path": rules.portable(self.path), **compared}
        if gateway.replay:
            gateway.replay.file_changed(self.scope, FileChange(name, arguments, self.is_users))
        elif not gateway.closed:
            call = ToolCall(name, arguments, role="file", incidental=True, source="" if self.is_users else "library")
            if isinstance(ticket := gateway.call(self.scope, call), Live):
                ticket.end(RETURNED, None if self.was is None else {"was": self.was})

    def note_mode_from(self, source: Any) -> None:
        if (mode := new_mode_from(source, self.path)) is not None:
            self.note("mode", to=mode)


def _absolute(file: Any) -> str:
    """Empty for a descriptor, and where the current folder is gone."""
    try:
        return os.path.abspath(os.fsdecode(file))
    except (OSError, TypeError):
        return ""


def _note_if_left(draft: _Target) -> None:
    if outside_run(os.path.lexists, draft.path):
        draft.note("contents", **_on_disk(draft))


def _note_if_kept(scope: Scope, path: str, lasting: str) -> None:
    with entered(None):
        inner = (os.path.join(parent, each) for parent, _, names in os.walk(path) for each in names)
        files = [path] if os.path.isfile(path) else sorted(islice(inner, _MAX_CHANGES))
    for file in files:
        named = _Target(scope, lasting + file.removeprefix(path), is_users=True, was="")
        cross(
            scope, ToolCall("write", {"path": rules.portable(named.path)}, role="file", effect=OBSERVED), lambda: None
        )
        named.note("contents", **_on_disk(named._replace(path=file)))


def _saw_temporary(path: str, lasting: str) -> None:
    """`tempfile` is also how a file that is to stay gets a name of its own, as in an outbox."""
    scope, folder = current(), os.path.dirname(path)
    if scope is None or process.replays_an_older_run or is_importing() or origin().library:
        return
    is_the_systems = folder == os.path.abspath(outside_run(sys.modules["tempfile"].gettempdir))
    if not (is_the_systems or is_temporary(folder) or rules.is_no_input(path)):
        scope.gateway.memo.at_end[path] = partial(_note_if_kept, scope, path, lasting)


def _target(file: Any, *, is_made_anew: bool = False) -> _Target | None:
    """None if a change to this file is no part of what the agent does."""
    scope = current() if "files" in process.integrations else None
    if scope is None or not (path := _absolute(file)) or (party := writer()) is None:
        return None
    is_a_draft = is_made_anew and not is_temporary(os.path.dirname(path)) and begins_a_draft(path)
    if rules.is_no_input(path) or (is_temporary(path) and not is_a_draft) or is_importing():
        return None
    if is_a_draft:
        scope.gateway.memo.at_end[path] = partial(_note_if_left, _Target(scope, path, party is Party.USER))
    if is_a_draft or (party is Party.LIBRARY and is_a_librarys_own(scope, path)):
        return None
    scope.gateway.memo.changed_files.add(path)
    scope.gateway.memo.counts["changes"] += 1
    if scope.gateway.memo.counts["changes"] > _MAX_CHANGES:
        notice(f"changes to files past the first {_MAX_CHANGES}")
        return None
    return _Target(scope, path, party is Party.USER)


def _note_at_start_up(name: str, file: Any) -> None:
    """No recording holds what a module changes as it is imported, so a replay keeps a list for the gate."""
    replay = current_replay()
    if replay and is_importing() and not origin().library and (path := _absolute(file)) and not is_temporary(path):
        replay.wrote_at_start_up(f"{name} {rules.portable(path)}")


def _described(target: _Target, content: bytes | None, name: str) -> dict[str, Any]:
    """Text is kept as text, so that secrets can be taken out of it and a difference can be shown."""
    if rules.may_hold_secrets(target.path):
        return {"unknown": "its name says that it may hold a secret"}
    if content is None:
        return {"unknown": f"it is over {_MAX_HASHED_BYTES // 1024**2} MB"}
    if len(content) <= _MAX_TEXT_BYTES and b"\0" not in content:
        cleaned = rules.without_secret_settings(target.path, content, target.scope.gateway.redactor)
        if (text := cleaned.decode("utf-8", "replace")).encode() == cleaned:
            return {name: text}
    lasting = without_stamps(content)
    size = {"bytes": len(content)} if lasting is content else {}
    return {name: {**size, "sha256": sha256(lasting).hexdigest()}}


def _on_disk(target: _Target, start: int = 0, name: str = "holds") -> dict[str, Any]:
    replay = target.scope.gateway.replay
    try:
        with entered(None), replay.comparing() if replay else nullcontext():
            status = os.stat(target.path)
            if not stat.S_ISREG(status.st_mode):
                return {"unknown": "it is no regular file"}
            if status.st_size - start > _MAX_HASHED_BYTES:
                return _described(target, None, name)
            with peeking(target.path) as file:
                file.seek(start)
                return _described(target, file.read(_MAX_HASHED_BYTES), name)
    except OSError:
        return {"unknown": "it could not be read back"}


class _Writing:
    """A file that is open for writing. Without its object, as after `os.open`, it is noted when the run ends."""

    def __init__(self, target: _Target, descriptor: int, *, appends: bool, file: Any = None) -> None:
        self.target = target
        self._file: Callable[[], Any] | None = None
        self._start = os.fstat(descriptor).st_size if appends else None
        # Other processes may append to the same file, so what this one appends is copied as it is written.
        self._appended: bytearray | None = None
        others = (each for each in list(target.scope.gateway.memo.at_end) if isinstance(each, _Writing))
        self._sharers: list[_Writing] = [each for each in others if each.target.path == target.path]
        for other in self._sharers:
            other._sharers.append(self)
        target.scope.gateway.memo.at_end[self] = self._note_at_the_end
        raw = getattr(buffered := getattr(file, "buffer", file), "raw", buffered)
        # These hooks make a cycle with the raw file, which would keep an unbuffered file from closing when it is dropped.
        if type(raw) is io.FileIO and raw is not file:
            self._file, self._raw = weakref.ref(file), raw
            vars(raw)["close"] = self._close
            if appends:
                self._appended, vars(raw)["write"] = bytearray(), self._write
            if target.is_users:
                target.scope.gateway.memo.open_files[self] = OpenFile(target.path, threading.get_ident(), self._size)

    def _size(self) -> int:
        return os.fstat(self._raw.fileno()).st_size if self._appended is None else len(self._appended)

    @property
    def has_a_file(self) -> bool:
        return self._file is not None

    def _write(self, data: Any) -> int:
        count = io.FileIO.write(self._raw, data)
        with contained("what was written to a file", self.target.scope.gateway):
            if self._appended is not None and len(self._appended) <= _MAX_HASHED_BYTES:
                self._appended += memoryview(data).cast("B")[: count or 0]
        return count

    def _close(self) -> None:
        try:
            io.FileIO.close(self._raw)
        finally:
            with contained("what was written to a file", self.target.scope.gateway):
                self.note()

    def _note_at_the_end(self) -> None:
        """Flushing a file would change what the agent does, unless the process is ending anyway."""
        file = self._file and self._file()
        if file is None or not threading.main_thread().is_alive():
            if file is not None:
                file.flush()
            self._note(self._contents)
        else:
            self._note(lambda: {"unknown": "it was still open when the run ended"})

    def note(self) -> None:
        if self.target.scope.gateway.memo.at_end.pop(self, None):
            self._note(self._contents)

    def _note(self, contents: Callable[[], dict[str, Any]]) -> None:
        self.target.scope.gateway.memo.open_files.pop(self, None)
        if self._file:
            vars(self._raw).pop("close", None)
            vars(self._raw).pop("write", None)
        self.target.note("contents", **contents())

    def _contents(self) -> dict[str, Any]:
        if self._start is None:
            return _on_disk(self.target)
        if self._appended is None:
            return _on_disk(self.target, self._start, "gains")
        if len(self._appended) > _MAX_HASHED_BYTES:
            return _described(self.target, None, "gains")
        appended = _described(self.target, bytes(self._appended), "gains")
        # No other process appends to a replay's copy, so there the disk shows whether anything got past the hook.
        # What the run's other open files appended is compared when they close.
        is_shared = bool(self._sharers) and all(each._appended is not None for each in self._sharers)
        if (
            self.target.scope.gateway.replay
            and not is_shared
            and appended != _on_disk(self.target, self._start, "gains")
        ):
            return {"unknown": "it was also written through its descriptor, or through another file object"}
        return appended


def _descriptors_writing(path: str) -> list[_Writing]:
    waiting = list(scope.gateway.memo.at_end) if (scope := current()) else []
    return [each for each in waiting if isinstance(each, _Writing) and each.target.path == path and not each.has_a_file]


def _settle(path: str) -> None:
    """Note what was written to this path while it can still be read there."""
    for writing in _descriptors_writing(path):
        writing.note()


def _patch_open(real: Function) -> Function:
    def captured(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        writes = context_scope() and isinstance(mode, str) and not set(mode).isdisjoint("wax+")
        target = _target(file, is_made_anew="w" in mode or "x" in mode) if writes else None
        if target and "a" not in mode:
            target = target.with_what_it_holds()
        opened = real(file, mode, *args, **kwargs)
        if target:
            for by_the_opener in _descriptors_writing(target.path) if kwargs.get("opener") else ():
                target.scope.gateway.memo.at_end.pop(by_the_opener, None)
            _Writing(target, opened.fileno(), appends="a" in mode, file=opened)
        return opened

    return captured


def _patch_descriptor(real: Function) -> Function:
    def captured(path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        writes = flags & WRITING_FLAGS and kwargs.get("dir_fd") is None
        target = _target(path, is_made_anew=bool(flags & (os.O_EXCL | os.O_TRUNC))) if writes else None
        # A file that is opened to be read too may be a lock, which closing another descriptor of it would give up.
        if target and flags & os.O_WRONLY and not flags & os.O_APPEND:
            target = target.with_what_it_holds()
        descriptor = real(path, flags, *args, **kwargs)
        if target:
            _settle(target.path)
            if flags & os.O_CREAT and (args or "mode" in kwargs):
                target.note("mode", to=args[0] if args else kwargs["mode"])
            _Writing(target, descriptor, appends=bool(flags & os.O_APPEND))
        elif writes and flags & os.O_CREAT and (mode := args[0] if args else kwargs.get("mode")) != 0o666:
            give_mode(path, mode)
        return descriptor

    return captured


def _patch_move(real: Function) -> Function:
    def captured(src: Any, dst: Any, **kwargs: Any) -> None:
        target = None if is_relative_to_a_descriptor(kwargs) else _target(dst)
        if target is None:
            real(src, dst, **kwargs)
            return
        source = _absolute(src)
        _settle(source)
        target = target.with_what_it_holds() if is_temporary(source) else target
        real(src, dst, **kwargs)
        if is_temporary(source):
            target.note("contents", **_on_disk(target))
            target.note_mode_from(source)
        else:
            target.note("move", source=rules.portable(source))

    return captured


def _patch_change(name: str, position: int, describe: Callable[..., dict[str, Any]], real: Function) -> Function:
    """`position` is that of the argument which names what changes. It is the attempt that is noted."""

    def captured(*args: Any, **kwargs: Any) -> Any:
        is_named = len(args) > position and not is_relative_to_a_descriptor(kwargs)
        if is_named:
            _note_at_start_up(name, args[position])
        if is_named and (target := _target(args[position])):
            _settle(target.path)
            target.note(name, **describe(*args, **kwargs))
        return real(*args, **kwargs)

    return captured


def _patch_mode(real: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> Any:
        if args and not is_relative_to_a_descriptor(kwargs):
            give_mode(args[0], args[1] if args[1:] else kwargs.get("mode"))
        return real(*args, **kwargs)

    return captured


def _nothing_more(*_args: Any, **_kwargs: Any) -> dict[str, Any]:
    return {}


def _link(source: Any, *_args: Any, **_kwargs: Any) -> dict[str, Any]:
    return {"source": rules.portable(os.fsdecode(source))}


def _number(_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {"to": next(iter((*args, *kwargs.values())), None)}


def _patch(_: Any) -> None:
    told_of_temporaries.append(_saw_temporary)
    replace_builtin(io, "open", _patch_open)
    vars(builtins)["open"] = vars(io)["open"]
    replace_builtin(os, "open", _patch_descriptor)
    for function in ("rename", "replace"):
        replace_builtin(os, function, _patch_move)
    for function, name, position, describe in (
        ("remove", "remove", 0, _nothing_more),
        ("unlink", "remove", 0, _nothing_more),
        ("rmdir", "remove", 0, _nothing_more),
        ("truncate", "truncate", 0, _number),
        ("chmod", "mode", 0, _number),
        ("symlink", "link", 1, _link),
        ("link", "link", 1, _link),
    ):
        replace_builtin(os, function, partial(_patch_change, name, position, describe))
    for function in filter(partial(hasattr, os), ("chmod", "fchmod")):
        replace_builtin(os, function, _patch_mode)


def _patch_trees(shutil: Any) -> None:
    """Removing a tree is one change, however many files it holds today. A mode that is copied is noted by its source."""

    def removing(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tree = None if kwargs.get("dir_fd") is not None else args[0] if args else kwargs.get("path")
        _note_at_start_up("remove", tree)
        if target := _target(tree):
            if access := access_to(target.path):
                as_it_existed(access, fails_without_it=True)
            target.note("remove")
        with entered(None):
            return real(*args, **kwargs)

    def copying_a_mode(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args[1:] and (target := _target(args[1])):
            target.note_mode_from(args[0])
        elif args[1:]:
            give_mode(args[1], mode_of(args[0]))
        with entered(None):
            return real(*args, **kwargs)

    intercept(shutil.rmtree, removing)
    intercept(shutil.copymode, copying_a_mode)
    intercept(shutil.copystat, copying_a_mode)


INTEGRATION: Final = Integration(
    name="writes", versions="the standard library", patches={"os": _patch, "shutil": _patch_trees}
)
