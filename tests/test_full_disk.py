"""A disk that refuses writes gives a clear error, and costs no run. Full and read-only disks are real ones, in memory."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import backtrail
from tests.support import cli, program, python, shell, sql, unavailable

RECORD = "import backtrail\nfor _ in range(10):\n    with backtrail.run('hello'): pass"
ON_A_SMALL_DISK = """
import contextlib, json, os, subprocess, sys
from tests.support import cli, python, shell

def fill(leaving=0):
    with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as filler:
        while filler.write(bytes(2**20)): pass
    os.truncate("disk/filler", os.path.getsize("disk/filler") - leaving)

def remount(how):
    subprocess.run(["mount", "-o", f"remount,{how}", "disk"], check=True)

subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", "disk"], check=True)
seen = {}
"""


@pytest.fixture
def on_a_small_disk(monkeypatch):
    """Runs a program whose home is on a disk that only it can see. Returns what it puts in `seen`."""
    unshare = [program("unshare"), "--map-root-user", "--mount"]
    Path("disk").mkdir()
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", "disk"], capture_output=True).returncode:
        unavailable("this user may not mount a disk in a namespace of its own")
    monkeypatch.setenv("BACKTRAIL_HOME", str(Path("disk/home").absolute()))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))

    def run(*lines):
        source = "\n".join((ON_A_SMALL_DISK, f"python('-c', {RECORD!r})", *lines, "print(json.dumps(seen))"))
        done = subprocess.run([*unshare, sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_each_command_names_a_full_or_read_only_disk_and_no_run_is_lost(on_a_small_disk):
    commands = ["runs", "show latest", "verify latest", "sql 1", "erase latest", "audit", "rebuild", "replay latest"]
    try_each = f"[cli(*command.split()) for command in {commands}]"
    seen = on_a_small_disk(
        "cli('runs'), fill()",
        f"seen['full'], seen['doctor'] = {try_each}, cli('doctor')",
        f"os.remove('disk/filler'), python('-c', {RECORD!r}), remount('ro')",
        f"seen['read-only'] = {try_each}",
        "remount('rw')",
        "seen['runs'] = cli('runs', '--json', '--limit', 100).json",
    )
    for disk, cause in (("full", "No space left on device"), ("read-only", "Read-only file system")):
        for command, (status, _, err) in zip(commands, seen[disk], strict=True):
            assert (command, status, cause in err, "disk/home" in err) == (command, 4, True, True), err
    assert seen["doctor"][0] == 2
    assert seen["doctor"][1].startswith("failed   home")
    assert [run["state"] for run in seen["runs"]] == ["sealed"] * 20


def test_sql_works_again_after_the_disk_filled_while_its_tables_were_made(on_a_small_disk):
    seen = on_a_small_disk(
        "cli('runs'), fill(leaving=32 * 1024)",
        "seen['full'] = shell('sql', 'SELECT 1')",
        "os.remove('disk/filler')",
        "seen['after'] = shell('sql', 'SELECT count() AS n FROM runs', '--json')",
    )
    assert (seen["full"][0], "No space left on device" in seen["full"][2]) == (4, True)
    assert seen["after"][:2] == [0, '[{"n": 10}]\n'], seen["after"]


def test_a_sql_folder_that_a_full_disk_broke_earlier_is_made_anew(home):
    python("-c", RECORD)
    assert shell("sql", "SELECT 1").status == 0
    for definition in home.glob("clickhouse/store/*/*/erased_rows.sql"):
        definition.write_text("")
    assert "makes that folder anew" in shell("sql", "SELECT 1").err
    assert sql("SELECT count() AS n FROM runs") == [{"n": 10}]


def test_an_index_that_cannot_grow_is_kept_and_an_open_run_stays_open(home):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    with backtrail.run("waiting"):
        assert [run["state"] for run in cli("runs", "--json").json] == ["open"]
        python("-c", RECORD)
        refused = shell("runs", preexec_fn=limit_file_size)
        assert (refused.status, f"{home}/index.db: File too large" in refused.err) == (4, True), refused.err
        assert sorted(run["state"] for run in cli("runs", "--json").json) == ["open"] + ["sealed"] * 10


@pytest.mark.parametrize("is_log_full_too", [False, True])
def test_output_to_a_full_disk_never_exits_as_a_violation_does(is_log_full_too):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "backtrail", "runs", "--json"]
        done = subprocess.run(command, stdout=full, stderr=full if is_log_full_too else subprocess.PIPE, text=True)
    assert done.returncode == 4
    assert is_log_full_too or "No space left on device" in done.stderr
