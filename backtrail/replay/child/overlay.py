"""A scratch copy of the disk. Writes go there, later reads see them, and the real files stay as they are.

It works beneath Python's file functions, so native code does not see it. The kernel still refuses that code's writes.
"""

import builtins
import errno
import inspect
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

from backtrail.common.file_arguments import WRITING_FLAGS, is_relative_to_a_descriptor
from backtrail.common.listings import Scan, errors_naming, kind_of
from backtrail.producers.hooking.guard import for_the_agent, raise_to_agent
from backtrail.producers.hooking.patching import Function, replace_builtin
from backtrail.producers.port.origins import is_called_from, is_importing
from backtrail.replay.child.folders import FoldersMade
from backtrail.replay.child.open_files import FilesOpenedEarly
from backtrail.replay.child.openings import reading_for_backtrail

_lstat, _stat, _chmod, _mkdir, _remove, _scandir = os.lstat, os.stat, os.chmod, os.mkdir, os.remove, os.scandir
_open, _getcwd = io.open, os.getcwd


def _mode(path: str) -> int:
    """0 if nothing is there."""
    try:
        return _lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def is_a_real_file(path: str) -> bool:
    """On today's disk, whatever the scratch copy holds."""
    return stat.S_ISREG(_mode(path))


def _is_a_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(_stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _make_folders(path: str) -> None:
    if not _mode(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            _mkdir(path)


def _unlink(path: str) -> None:
    os.unlink(path)


class Overlay:
    def __init__(self, root: str, passed_through: Sequence[str], read_from_today: Callable[[str], None]) -> None:
        """`read_from_today` is told when the agent opens a copy that holds what the real file holds now."""
        self._removed: set[str] = set()
        self._read_from_today = read_from_today
        self._origins: dict[str, str] = {}  # by the path of each such copy, the real file that it was made from
        self._has_entered_a_copy = False  # then the kernel would take a relative path from there
        self.written: dict[str, None] = {}
        self.folders = FoldersMade()
        self.opened_early = FilesOpenedEarly()
        self.move_to(root, passed_through)

    def move_to(self, root: str, passed_through: Sequence[str]) -> None:
        """`root` holds the copies. Paths within `passed_through` are really written."""
        self._root = root
        self._passed_through = tuple(os.path.join(os.path.realpath(p), "") for p in (*passed_through, "/dev", "/proc"))

    def _absolute(self, path: Any) -> str | None:
        """None for a descriptor."""
        is_named = isinstance(path, str | bytes | os.PathLike) and os.fspath(path)
        return os.path.abspath(os.fsdecode(path)) if is_named else None

    def _is_passed_through(self, path: str) -> bool:
        return os.path.join(path, "").startswith(self._passed_through)

    def _is_removed(self, path: str) -> bool:
        return bool(self._removed) and any(str(each) in self._removed for each in (path, *PurePath(path).parents))

    def holds(self, path: str) -> bool:
        mode = _mode(self._root + path)
        return self._is_removed(path) or bool(mode and not (stat.S_ISDIR(mode) and _mode(path)))

    def original_of(self, path: str) -> str | None:
        """None unless the path is that of a copy."""
        return path.removeprefix(self._root) if path.startswith(self._root + os.sep) else None

    def written_files(self) -> list[str]:
        """Those that are still there. Folders are left out."""
        return [path for path in list(self.written) if stat.S_ISREG(_mode(self._root + path))]

    def to_read(self, path: Any) -> Any:
        absolute = self._absolute(path)
        if absolute and self.holds(absolute):
            return self._root + absolute
        return absolute if absolute and self._has_entered_a_copy else path

    def hide(self, path: str) -> None:
        """See `Replaying.make_absent`. What the replay itself has put there stays."""
        if _mode(path) and not (self._is_passed_through(path) or self.holds(path) or _mode(self._root + path)):
            self._removed.add(path)

    def stand_in(self, path: str, *, is_a_folder: bool) -> None:
        """See `Replaying.make_present`."""
        if not (_mode(self.to_read(path)) or self._is_passed_through(path)):
            _make_folders(self._root + (path if is_a_folder else os.path.dirname(path)))
            if not is_a_folder:
                _open(self._root + path, "wb").close()
                self._origins[path] = path  # so that reading it without a recorded content is noticed

    def to_write(self, path: Any, *, keeps_content: bool = True) -> Any:
        if (absolute := self._absolute(path)) is None:
            return path
        if self._is_passed_through(absolute):
            with suppress(OSError):
                _remove(self._root + absolute)  # what was served in its place
            return path
        copy, folder = self._root + absolute, os.path.dirname(absolute)
        self.folders.note_use(folder)
        if _is_a_folder(self.to_read(folder)):
            _make_folders(self._root + folder)
            if not self.holds(absolute) and _mode(absolute):
                self._copy_up(absolute, keeps_content)
        if not keeps_content:
            self._origins.pop(absolute, None)
        self.written[absolute] = None
        return copy

    def _copy_up(self, path: str, keeps_content: bool) -> None:
        if _is_a_folder(path):
            _make_folders(self._root + path)
            return
        with _open(self._root + path, "wb") as copy:
            if keeps_content:
                with reading_for_backtrail(), _open(path, "rb") as original:
                    shutil.copyfileobj(original, copy)
                self._origins[path] = path
        with suppress(FileNotFoundError):  # it is a link to nothing
            _chmod(self._root + path, stat.S_IMODE(_stat(path).st_mode) | stat.S_IWUSR)

    def _to_make_folder(self, path: Any) -> Any:
        if absolute := self._absolute(path):
            self.folders.note_making(absolute)
            # The recording may have told `makedirs` that a parent is there, which today's disk lacks.
            if is_called_from("os", ["makedirs"]):
                self.stand_in(os.path.dirname(absolute), is_a_folder=True)
        return self.to_write(path)

    def _to_remove_folder(self, path: Any) -> Any:
        """A folder's copy may be empty although the folder is not."""
        copy = self.to_write(path)
        if copy is not path and _is_a_folder(copy) and self._kinds_in(path):
            raise_to_agent(OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path))
        return copy

    def _to_describe_anew(self, path: Any) -> Any:
        """The kernel pretends to change modes and times, even of what is not there, and `Path.touch` goes by that."""
        if self._absolute(path) and not _mode(self.to_read(path)):
            raise_to_agent(FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path))
        return self.to_write(path)

    def _to_move(self, path: Any) -> Any:
        """A folder is copied whole, since all that it holds moves with it."""
        copy, absolute = self.to_write(path), self._absolute(path)
        if absolute and copy is not path and stat.S_ISDIR(_mode(copy)):
            for name in self._kinds_in(absolute) or ():
                self._to_move(os.path.join(absolute, name))
        return copy

    def _note_reading(self, path: Any) -> None:
        if self._origins and (origin := self._origins.get(self._absolute(path) or "")):
            self._read_from_today(origin)

    def _note_moving(self, source: Any, target: Any) -> None:
        old, new = self._absolute(source) or "", self._absolute(target) or ""
        moved = {
            new + path.removeprefix(old): origin
            for path, origin in self._origins.items()
            if path == old or path.startswith(old + os.sep)
        }
        self._origins.pop(new, None)
        self._origins |= moved

    def place(self, path: str, content: bytes | None) -> str:
        """See `Replaying.scratch_copy`. Even a path that may really be written is left alone."""
        copy = self._root + path
        _make_folders(os.path.dirname(copy))
        if content is not None:
            with _open(copy, "wb") as file:
                file.write(content)
            self._origins.pop(path, None)
            return copy
        self.folders.note_use(os.path.dirname(path))
        if not self.holds(path) and _mode(path):
            self._copy_up(path, keeps_content=True)
        return copy

    def place_store(self, path: str, files: Mapping[str, bytes], *, is_a_folder: bool) -> str:
        """See `Replaying.scratch_store`."""
        self.hide(path)
        _make_folders(self._root + (path if is_a_folder else os.path.dirname(path)))
        for rest, content in files.items():
            if ".." not in rest.split(os.sep):
                self.place(path + rest, content)
        return self._root + path

    def _forget(self, path: Any) -> None:
        if (absolute := self._absolute(path)) and not self._is_passed_through(absolute):
            self._removed.add(absolute)

    def _kinds_in(self, path: Any) -> dict[str, str] | None:
        """None if the real listing will do."""
        absolute = self._absolute(path)
        if absolute is None or not (_mode(self._root + absolute) or self._is_removed(absolute)):
            return None
        kinds: dict[str, str] = {}
        for folder in [self._root + absolute] if self.holds(absolute) else [absolute, self._root + absolute]:
            with _scandir(folder) as entries:
                kinds |= {e.name: kind_of(e) for e in entries if folder != absolute or e.path not in self._removed}
        return kinds

    def install(self) -> None:
        replace_builtin(io, "open", self._opening)
        vars(builtins)["open"] = vars(io)["open"]
        replace_builtin(os, "open", self._opening_descriptor)
        replace_builtin(os, "scandir", partial(self._listing, Scan))
        replace_builtin(
            os, "listdir", partial(self._listing, lambda folder, kinds: [e.name for e in Scan(folder, kinds)])
        )
        for name in ("stat", "lstat", "access", "statvfs", "pathconf"):
            replace_builtin(os, name, partial(self._mapping, [self.to_read]))
        for name in filter(partial(hasattr, os), ("listxattr", "getxattr")):  # which `shutil.copy2` calls, on Linux
            replace_builtin(os, name, partial(self._mapping, [self.to_read]))
        replace_builtin(os, "readlink", self._reading_a_link)
        replace_builtin(os, "mkdir", partial(self._mapping, [self._to_make_folder]))
        for name in ("chmod", "utime"):
            replace_builtin(os, name, partial(self._mapping, [self._to_describe_anew]))
        replace_builtin(os, "truncate", self._truncating)
        replace_builtin(os, "chdir", self._entering)
        replace_builtin(os, "getcwd", partial(self._current_folder, os.fsdecode))
        replace_builtin(os, "getcwdb", partial(self._current_folder, os.fsencode))
        replace_builtin(os, "symlink", partial(self._mapping, [lambda target: target, self.to_write]))
        replace_builtin(os, "link", partial(self._mapping, [self.to_write, self.to_write]))
        for name in ("remove", "unlink"):
            replace_builtin(
                os, name, partial(self._mapping, [partial(self.to_write, keeps_content=False)], removes=True)
            )
        replace_builtin(os, "rmdir", partial(self._mapping, [self._to_remove_folder], removes=True))
        for name in ("rename", "replace"):
            replace_builtin(os, name, partial(self._mapping, [self._to_move, self._to_move], removes=True))
        # A temporary file's closer took `os.unlink` for a default, as `tempfile` was imported.
        for method in filter(inspect.isfunction, vars(vars(tempfile)["_TemporaryFileCloser"]).values()):
            defaults = (_unlink if getattr(d, "__name__", "") == "unlink" else d for d in method.__defaults__ or ())
            method.__defaults__ = tuple(defaults)
        # Its other way of removing a tree works by descriptors, which lead to the real folders.
        vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])

    def _mapping(self, maps: Sequence[Callable[[Any], Any]], real: Function, removes: bool = False) -> Function:
        def mapped(*args: Any, **kwargs: Any) -> Any:
            if is_relative_to_a_descriptor(kwargs):
                return real(*args, **kwargs)
            with errors_naming(args[:1]):
                result = real(*(to(path) for to, path in zip(maps, args, strict=False)), *args[len(maps) :], **kwargs)
            if len(maps) == 2 and len(args) >= 2:
                self._note_moving(*args[:2])
            if removes and args:
                self._forget(args[0])
            return result

        return mapped

    def _reading_a_link(self, real: Function) -> Function:
        """Libraries ask `/proc/self/fd` which file they have opened, and must not learn of its copy."""

        def mapped(*args: Any, **kwargs: Any) -> Any:
            target = self._mapping([self.to_read], real)(*args, **kwargs)
            root = os.fsencode(self._root) if isinstance(target, bytes) else self._root
            return target.removeprefix(root)

        return mapped

    def _truncating(self, real: Function) -> Function:
        """The kernel refuses to truncate by name, since an older Landlock cannot tell which names are allowed."""

        def mapped(path: Any, length: int) -> Any:
            if isinstance(path, int):
                return real(path, length)
            with errors_naming([path]), for_the_agent(_open, self.to_write(path), "r+b") as file:
                return real(file.fileno(), length)

        return mapped

    def _entering(self, real: Function) -> Function:
        def mapped(path: Any) -> None:
            with errors_naming([path]):
                real(self.to_read(path))
            self._has_entered_a_copy = _getcwd().startswith(self._root + os.sep)

        return mapped

    def _current_folder(self, spell: Callable[[str], Any], real: Function) -> Function:
        return lambda: spell(os.fsdecode(real()).removeprefix(self._root)) if self._has_entered_a_copy else real()

    def _opening(self, real: Function) -> Function:
        def mapped(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
            writes = isinstance(mode, str) and bool(set(mode) & set("wax+"))
            path = self.to_write(file, keeps_content="w" not in mode) if writes else self.to_read(file)
            if (opener := kwargs.get("opener")) and path is not file:  # its own call of `os.open` is mapped
                kwargs["opener"] = lambda _, flags: opener(os.fspath(file), flags)
            with errors_naming([file]):
                opened = real(path, mode, *args, **kwargs)
            if opened.readable():
                self._note_reading(file)
            if writes and (absolute := self._absolute(file)) and is_importing():
                self.opened_early.add(opened, absolute)
            raw: Any = getattr(buffered := getattr(opened, "buffer", opened), "raw", buffered)
            if path is not file:
                raw.name = os.fspath(file)
            return opened

        return mapped

    def _opening_descriptor(self, real: Function) -> Function:
        def mapped(path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
            to = partial(self.to_write, keeps_content=not flags & os.O_TRUNC) if flags & WRITING_FLAGS else self.to_read
            descriptor = self._mapping([to], real)(path, flags, *args, **kwargs)
            if not flags & os.O_WRONLY:
                self._note_reading(path)
            return descriptor

        return mapped

    def _listing(self, form: Callable[[Any, Mapping[str, str]], Any], real: Function) -> Function:
        def mapped(path: Any = None) -> Any:
            folder = "." if path is None else path
            with errors_naming([folder]):
                kinds = for_the_agent(self._kinds_in, folder)
            return (
                real(self.to_read(folder) if self._has_entered_a_copy else path)
                if kinds is None
                else form(folder, kinds)
            )

        return mapped
