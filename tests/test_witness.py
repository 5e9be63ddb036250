"""A replay is full only if a witness saw it read nothing but the recording, the release and the system."""

import json
import os
import pty
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from backtrail.replay.child import sandbox
from tests.replaying import assert_replays_in_full, edit_app, record_app, replay_app, replay_program, write_app
from tests.support import cli, python, shell, sql

LIBRARY = """
import os
def read(path): return open(path).read()
def read_for_update(path): return open(path, "r+").read()
def names(path): return sorted(os.listdir(os.path.dirname(path)))
"""
READERS = """
    import ctypes, json, linecache, os, pathlib, runpy, shelf, sqlite3, sys
    libc = ctypes.CDLL(None)

    def natively(path, folder=-100):
        buffer = ctypes.create_string_buffer(64)
        libc.read(libc.openat(folder, os.fsencode(path), os.O_RDONLY), buffer, 63)
        return buffer.value.decode()

    WAYS = {
        "open": lambda path: open(path).read(),
        "size": os.path.getsize,
        "lstat": lambda path: os.lstat(path).st_size,
        "size within a folder": lambda path: os.stat(os.path.basename(path), dir_fd=os.open(os.path.dirname(path), os.O_PATH)).st_size,
        "access": lambda path: os.access(path, os.X_OK),
        "listing": lambda path: sorted(os.listdir(os.path.dirname(path))),
        "descriptor": lambda path: os.read(os.open(path, os.O_RDONLY), 64).decode(),
        "linecache": lambda path: linecache.getline(path, 1),
        "code": lambda path: runpy.run_path(path)["value"],
        "library": shelf.read,
        "library for update": shelf.read_for_update,
        "library listing": shelf.names,
        "native": natively,
        "native within a folder": lambda path: natively(os.path.basename(path), os.open(os.path.dirname(path), os.O_PATH)),
    }

    @backtrail.agent(labels=lambda way, path: {"way": way, "path": path})
    def main(way, path):
        try: return WAYS[way](path)
        except Exception as error: return type(error).__name__

    if __name__ == "__main__":
        print(json.dumps({path: main(way, path) for way, path in json.load(sys.stdin)}))
"""
WAYS = ("open", "size", "lstat", "access", "listing", "descriptor", "linecache", "code", "library")
WAYS += ("library for update", "library listing", "native", "native within a folder", "size within a folder")


@pytest.fixture
def library(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/shelf.py").write_text(LIBRARY)
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()))


def test_a_replay_that_read_the_changed_world_is_never_full(library, module, tmp_path_factory):
    chance, tasks = random.Random(20), []
    for number, way in enumerate(WAYS * 4):
        folder = Path(chance.choice(["data", ".hidden", str(tmp_path_factory.mktemp("elsewhere"))]), str(number))
        folder.mkdir(parents=True)
        path = folder / chance.choice(["notes.txt", "password_faq.md", "rules.py"])
        path.write_text("value = 1")
        tasks.append((way, str(path)))
    recorded = json.loads(python(module(READERS), input=json.dumps(tasks)).out)
    for _, path in tasks:
        Path(path).write_text("value = 22")
        Path(path).chmod(0o755)
        Path(path).with_name("new").touch()
        if "hidden" not in path and chance.random() < 0.25:
            Path(path).unlink()
    replays = cli("replay", "--where", "true", "--agent", "app:main", "--json").json["replays"]
    runs = {row["run_id"]: (row["labels"]["way"], row["labels"]["path"]) for row in sql("SELECT * FROM runs")}
    read_today = [each for each in replays if each["outcome"] != recorded[runs[each["run_id"]][1]]]
    assert len(replays) == len(tasks)
    assert [runs[each["run_id"]] for each in read_today if each["status"] == "FULL_REPLAY"] == []
    assert {"native", "library", "descriptor"} <= {runs[each["run_id"]][0] for each in read_today}
    full = {runs[each["run_id"]][0] for each in replays if each["status"] == "FULL_REPLAY"}
    assert {"open", "size", "lstat", "access", "listing"} <= full


def test_a_look_at_a_files_extended_attributes_is_a_read_of_todays_disk():
    Path("invoice").touch()
    record_app("import os\n@backtrail.agent\ndef main(): return os.listxattr('invoice')")
    report = replay_app()
    assert (report["status"], "invoice" in str(report["reasons"])) == ("PARTIAL_REPLAY", True)


def test_a_marker_that_was_touched_is_made_again_although_it_now_exists():
    record_app("import pathlib\n@backtrail.agent\ndef main(): pathlib.Path('done').touch()")
    assert Path("done").exists()
    assert cli("gate", "--where", "true", "--agent", "app:main", "--json").json["same"] == 1


NATIVE = """
    import ctypes
    @backtrail.agent
    def main(): ctypes.CDLL(None).open(b"index.lance", 0)
"""


@pytest.mark.parametrize("replayed", [replay_app, replay_program, lambda: replay_app("--no-sandbox")])
def test_the_kernel_names_a_file_that_native_code_opened(replayed):
    Path("index.lance").touch()
    record_app(NATIVE)
    report = replayed()
    assert (report["status"], report["result"], report["witness"]) == ("PARTIAL_REPLAY", "same", "kernel")
    (text,) = (reason["text"] for reason in report["reasons"] if reason["why"] == "read_todays")
    assert text.endswith(": index.lance")


# The kernel gives one listener to a process and its children, so a replay that starts under this has none of its own.
ANOTHER_LISTENER = """
import os, sys
from backtrail.replay.child import sandbox
assert sandbox._give_up_new_privileges()
os.set_inheritable(sandbox._add_filter([sandbox._answer(sandbox._ALLOW)], sandbox._WITH_A_LISTENER), True)
os.execv(sys.executable, [sys.executable, "-m", "backtrail", "replay", "latest", "--agent", "app:main"])
"""


def test_where_the_kernel_gives_no_listener_python_is_the_witness_and_the_report_says_so():
    Path("notes.txt").touch()
    record_app("import os\n@backtrail.agent\ndef main(): os.open('notes.txt', os.O_RDONLY)")
    said = python("-c", ANOTHER_LISTENER).out
    assert said.startswith("PARTIAL_REPLAY")
    assert "nor the release: notes.txt" in said
    assert "a file that native code opened was not seen" in said


@pytest.mark.parametrize("times", [1, 2])
def test_a_file_that_is_as_it_was_recorded_may_be_read_natively_too(times):
    Path("index.lance").write_text("old")
    record_app(NATIVE.replace("main():", "main():" + " open('index.lance').read();" * times))
    assert_replays_in_full(None)
    Path("index.lance").write_text("new")
    assert replay_app()["status"] == "PARTIAL_REPLAY"


@pytest.mark.parametrize("where", ["", "def main(): "], ids=["at import", "in the run"])
def test_a_module_that_is_imported_by_name_counts_as_code_of_the_release(where):
    Path("plugin.py").write_text("RATE = 1")
    load = "importlib.import_module('plug' + 'in')"
    record_app(f"import importlib\n{'' if where else load}\n@backtrail.agent\ndef main(): {load}")
    assert_replays_in_full(None)
    Path("plugin.py").write_text("RATE = 22")
    report = replay_app()
    assert (report["status"], report["release_changes"]) == ("COUNTERFACTUAL_REPLAY", ["files/plugin.py"])


def test_a_file_that_may_hold_a_secret_is_not_stored_and_a_change_to_it_is_named():
    Path("password_faq.md").write_text("old advice")
    record_app("@backtrail.agent\ndef main(): open('password_faq.md').read()")
    assert_replays_in_full(None)
    assert "old advice" not in cli("show", "latest", "--json").out
    Path("password_faq.md").write_text("new advice")
    report = replay_app()
    assert report["status"] == "PARTIAL_REPLAY"
    assert any(text.startswith("password_faq.md may hold a secret") for text in report["assumptions"])


def test_links_and_permissions_are_answered_as_they_were():
    Path("data").mkdir()
    Path("data/v1").touch()
    Path("data/current").symlink_to("v1")
    source = """
    import os
    @backtrail.agent
    def main(): return [os.path.islink("data/current"), os.readlink("data/current"), os.access("data/v1", os.R_OK)]
    """
    assert record_app(source) == [True, "v1", True]
    shutil.rmtree("data")
    assert_replays_in_full([True, "v1", True])


def test_what_a_program_wrote_into_a_file_is_put_there_again():
    source = """
    import subprocess, tempfile
    @backtrail.agent
    def main():
        with tempfile.TemporaryFile("w+") as log:
            subprocess.run(["echo", "3 passed"], stdout=log, stderr=log)
            log.seek(0)
            return log.read()
    """
    assert record_app(source) == "3 passed\n"
    assert_replays_in_full("3 passed\n")
    edit_app("stderr=log)", "stderr=log).wait()")
    edit_app("subprocess.run", "subprocess.Popen")
    python("app.py")
    assert "what echo wrote into a file is not in the recording" in replay_app()["assumptions"]


def test_input_and_variables_that_are_not_recorded_are_named():
    write_app("import os, sys\ndef main(): sys.stdin.read(); os.getenv('RATE')")
    shell(
        "record",
        "--",
        sys.executable,
        "app.py",
        input="piped",
        env={"BACKTRAIL_DISABLED_INTEGRATIONS": "standard_input"},
    )
    report = shell("replay", "latest", "--json", "--", sys.executable, "app.py", stdin=subprocess.DEVNULL).json
    assert report["status"] == "PARTIAL_REPLAY"
    assert "the standard input is not recorded, so the code read nothing" in report["assumptions"]
    assert "variables are not recorded, so the code got today's RATE" in report["assumptions"]


def test_the_first_words_say_how_a_replay_came_out():
    record_app("import os\n@backtrail.agent\ndef main(): return os.getenv('ANSWER')")
    assert shell("replay", "latest", "--agent", "app:main").out.startswith("FULL_REPLAY of ")
    said = shell("replay", "latest", "--agent", "app:main", env={"ANSWER": "another"}).out
    assert said.startswith("DIVERGED replay of ")


def recorded(*options):
    return shell("record", "--json", *options, "--", sys.executable, "app.py").json


def test_record_promises_a_replay_only_after_a_trial():
    write_app("def main(): open('ran', 'a').write('once')")
    assert recorded()["replayable"] is None
    assert "it can be replayed" not in shell("record", "--", sys.executable, "app.py").err
    assert recorded("--try")["replayable"] is True
    assert Path("ran").read_text() == "once" * 3
    assert sql("SELECT * FROM replays") == []


@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        ("import ctypes\ndef main(): ctypes.CDLL(None).open(b'index.lance', 0)", "nor the release: index.lance"),
        ("import os\ndef main(): open('pid.txt', 'w').write(str(os.getpid()))", "what was written to pid.txt differs"),
    ],
)
def test_a_trial_finds_what_the_recorder_could_not_know(source, obstacle):
    Path("index.lance").touch()
    write_app(source)
    result = recorded("--try")
    assert (result["replayable"], result["exit_status"]) == (False, 0)
    assert obstacle in result["obstacles"][0]


@pytest.mark.parametrize(("options", "is_tried"), [((), True), (("--no-try",), False)])
def test_on_a_terminal_record_makes_a_trial_unless_told_not_to(options, is_tried):
    assert sandbox.is_available()
    write_app("def main(): pass")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "backtrail", "record", *options, "--", sys.executable, "app.py"]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    said = os.read(screen, 65536).decode()
    os.close(screen), os.close(terminal)
    assert ("it can be replayed" in said, "to see whether it replays" in said) == (is_tried, not is_tried)
