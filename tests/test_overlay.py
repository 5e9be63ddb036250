"""The replay's scratch copy of the disk behaves as the disk does, and leaves the disk as it was."""

import builtins
import errno
import io
import os
import random
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from backtrail.replay.child.overlay import Overlay

NAMES = ("a", "b", "new", "d", "d/x", "d/new", "d/inner", "d/inner/y", "e", "e/x", "a/x", "new/x")


def lay_out(folder):
    (folder / "d/inner").mkdir(parents=True)
    (folder / "e").mkdir()
    for name in ("a", "b", "d/x", "d/inner/y"):
        (folder / name).write_text(f"old {name}")
    (folder / "b").chmod(0o751)
    return folder


@contextmanager
def overlaid(scratch, passed_through=()):
    """Yields the overlay, and the real files whose contents it said were read."""
    todays, own_thread = [], threading.get_ident()

    def report(path):
        if threading.get_ident() == own_thread:  # an earlier test's shipper may still be at work
            todays.append(path)

    overlay = Overlay(str(scratch), [str(path) for path in passed_through], report)
    before = [(module, dict(vars(module))) for module in (builtins, io, os, shutil)]
    try:
        overlay.install()
        yield overlay, todays
    finally:
        for module, members in before:
            vars(module).update(members)


def through(mode, text):
    def act(path, _):
        with open(path, mode) as file:
            return file.write(text), file.name, file.seek(0), file.read() if "+" in mode else ""

    return act


def through_descriptor(flags):
    def act(path, _):
        with open(os.open(path, flags, 0o640), "r+b" if flags & os.O_RDWR else "wb") as file:
            return file.write(b"raw")

    return act


def kinds_in(path, _):
    with os.scandir(path) as entries:
        return sorted((entry.path, entry.is_dir()) for entry in entries)


ACTIONS = {
    "read": lambda path, _: Path(path).read_text(),
    "write": through("w", "written"),
    "append": through("a+", "more"),
    "create": through("x", "first"),
    "edit": through("r+", "E"),
    "overwrite by descriptor": through_descriptor(os.O_RDWR),
    "replace by descriptor": through_descriptor(os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "truncate": lambda path, _: os.truncate(path, 2),
    "chmod": lambda path, _: os.chmod(path, 0o700),
    "mode": lambda path, _: os.path.isdir(path) or os.stat(path).st_mode,  # a real folder keeps its own
    "exists": lambda path, _: (os.path.lexists(path), os.access(path, os.R_OK)),
    "list": lambda path, _: sorted(os.listdir(path)),
    "scan": kinds_in,
    "mkdir": lambda path, _: os.mkdir(path),
    "remove": lambda path, _: os.remove(path),
    "unlink": lambda path, _: os.unlink(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": lambda path, other: os.rename(path, other),
    "replace": lambda path, other: os.replace(path, other),
    "copy": lambda path, other: shutil.copyfile(path, other),
}


def outcome(action, path, other):
    try:
        return ACTIONS[action](path, other)
    except OSError as error:
        return "fails", error.filename


def contents(folder="."):
    return {
        os.path.join(parent, name): Path(parent, name).read_text() if name in files else None
        for parent, folders, files in os.walk(folder)
        for name in (*folders, *files)
    }


def test_random_work_on_files_goes_as_it_would_on_the_disk(tmp_path):
    for seed in range(250):
        chance = random.Random(seed)
        work = [(chance.choice(list(ACTIONS)), *chance.choices(NAMES, k=2)) for _ in range(12)]
        os.chdir(lay_out(tmp_path / f"{seed}/real"))
        expected = [*((step, outcome(*step)) for step in work), contents()]
        os.chdir(lay_out(tmp_path / f"{seed}/kept"))
        before = contents()
        with overlaid(tmp_path / f"{seed}/scratch"):
            seen = [*((step, outcome(*step)) for step in work), contents()]
        assert seen == expected, work
        assert contents() == before, work


@pytest.fixture
def disk(tmp_path):
    os.chdir(lay_out(tmp_path / "disk"))
    return tmp_path / "disk"


@pytest.mark.parametrize(
    ("work", "todays"),
    [
        ([("append", "a", "")], ["a"]),
        ([("overwrite by descriptor", "a", "")], ["a"]),
        ([("rename", "a", "new"), ("read", "new", "")], ["a"]),
        ([("rename", "d", "new"), ("read", "new/x", "")], ["d/x"]),
        ([("truncate", "a", ""), ("read", "a", "")], ["a"]),
        ([("rename", "a", "new")], []),
        ([("write", "a", ""), ("read", "a", "")], []),
        ([("chmod", "a", ""), ("write", "a", ""), ("read", "a", "")], []),
        ([("chmod", "a", ""), ("replace by descriptor", "a", ""), ("read", "a", "")], []),
        ([("write", "new", ""), ("replace", "new", "a"), ("read", "a", "")], []),
        ([("chmod", "a", ""), ("remove", "a", ""), ("append", "a", "")], []),
    ],
)
def test_a_copy_that_holds_todays_contents_is_reported_when_it_is_read(disk, tmp_path, work, todays):
    with overlaid(tmp_path / "scratch") as (_, reported):
        for action, *paths in work:
            ACTIONS[action](*paths)
    assert reported == [str(disk / name) for name in todays]


def test_what_is_placed_is_read_in_the_files_stead(disk, tmp_path):
    with overlaid(tmp_path / "scratch") as (overlay, reported):
        os.chmod("a", 0o600)
        overlay.place(str(disk / "a"), b"as recorded")
        overlay.place(str(disk / "gone/x"), b"recorded too")
        assert Path(overlay.place(str(disk / "a"), None)).read_text() == "as recorded"
        assert Path(overlay.place(str(disk / "b"), None)).read_text() == "old b"
        assert not Path(overlay.place(str(disk / "new"), None)).exists()
        assert [Path(name).read_text() for name in ("a", "gone/x")] == ["as recorded", "recorded too"]
        assert (reported, overlay.written_files()) == ([], [str(disk / "a")])


def test_only_an_allowed_folder_is_really_written(disk, tmp_path):
    (disk / "dd").mkdir()
    with overlaid(tmp_path / "scratch", [disk / "d"]) as (overlay, _):
        overlay.place(str(disk / "d/x"), b"as recorded")
        for name in ("d/x", "dd/x", os.devnull):
            Path(name).write_text("new")
        os.remove("d/inner/y")
        Path("d/inner/y").write_text("again")
        assert [Path(name).read_text() for name in ("d/x", "d/inner/y")] == ["new", "again"]
        assert overlay.written_files() == [str(disk / "dd/x")]
    assert contents("d") | contents("dd") == {"d/x": "new", "d/inner": None, "d/inner/y": "again"}


def test_links_and_times_change_only_the_copy(disk, tmp_path):
    before = contents(), os.stat("a").st_mtime
    with overlaid(tmp_path / "scratch"):
        os.link("a", "hard")
        os.symlink("a", "soft")
        os.utime("a", (7, 7))
        assert (Path("hard").read_text(), os.readlink("soft"), os.stat("a").st_mtime) == ("old a", "a", 7)
        assert sorted(os.listdir()) == ["a", "b", "d", "e", "hard", "soft"]
    assert (contents(), os.stat("a").st_mtime) == before


def test_descriptors_and_keywords_work_as_they_do_on_the_disk(disk, tmp_path):
    with overlaid(tmp_path / "scratch") as (overlay, reported):
        folder = os.open("d", os.O_RDONLY)
        assert os.stat("x", dir_fd=folder).st_size == len("old d/x")
        assert sorted(os.listdir(folder)) == ["inner", "x"]
        os.close(folder)
        os.mkdir("new", mode=0o700)
        assert os.stat("new", dir_fd=None).st_mode & 0o777 == 0o700
        with pytest.raises(OSError, match="not empty") as refusal:
            os.rmdir("d")
        assert refusal.value.errno == errno.ENOTEMPTY
        with open("text", "w", encoding="utf-16") as file, open("raw", "wb", 0) as unbuffered:
            assert (file.encoding, unbuffered.name, type(unbuffered)) == ("utf-16", "raw", io.FileIO)
        os.close(os.open("d/x", os.O_RDONLY))
        assert overlay.written_files() == [str(disk / "text"), str(disk / "raw")]
        os.truncate("a", 3)
        os.rename("b", "moved")
        with open("a") as file:
            assert (file.read(), reported) == ("old", [str(disk / "a")])
