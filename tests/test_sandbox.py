"""No unrecorded escape has any effect on the test's own loopback server and files."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from backtrail.replay.host.runner import _protection
from backtrail.replay.plan import Observed, Plan
from tests.agents import escapes
from tests.replaying import record_app, replay_app
from tests.support import cli, http_server, python

DETECTED = [
    "raw_socket",
    "uvloop",
    "thread_pool",
    "subprocess",
    "multiprocessing_fork",
    "multiprocessing_spawn",
    "process_pool",
    "sqlite_write",
    "write_file",
    "rename",
    "libc_connect",
    "libc_system",
]
UNSEEN = ["libc_unlink", "libc_chmod"]


@pytest.fixture
def world(tmp_path, monkeypatch):
    """Yields a function that says how everything which could be touched now stands."""
    precious = tmp_path / "precious"
    precious.write_text("as it was")
    with (
        closing(sqlite3.connect("precious.db")) as database,
        http_server(lambda handler, _: handler.reply(b"")) as (url, seen),
    ):
        database.execute("CREATE TABLE payments (n)")
        monkeypatch.setenv("PORT", url.rpartition(":")[2])
        escapes.agent()
        rows = lambda: database.execute("SELECT * FROM payments").fetchall()  # noqa: E731
        yield lambda: (len(seen), precious.exists() and (precious.read_text(), precious.stat().st_mode), rows())


def replayed(*words):
    return cli("replay", "latest", "--agent", "escapes:agent", "--json", *words)


@pytest.mark.parametrize("name", DETECTED + UNSEEN)
def test_an_escape_has_no_effect_and_fails_the_replay_where_it_can_be_seen(world, name, monkeypatch):
    before = world()
    monkeypatch.setenv("ESCAPE", name)
    done = replayed()
    assert world() == before
    assert done.json["sandbox"] == "the kernel barred network, new programs, writes outside the scratch folder"
    assert (done.status, done.codes) == ((1, {"LIVE_CALL_IN_REPLAY"}) if name in DETECTED else (0, set()))
    if name not in (*UNSEEN, "libc_system", "multiprocessing_spawn"):  # libc blocks signals while it spawns
        assert "escapes.py:" in done.json["divergence"]["message"]
    python("-c", "import escapes; escapes.agent.__wrapped__()")
    assert world() != before  # outside the sandbox the same code does get through


def test_the_scratch_folder_and_allowed_paths_can_be_written(world, monkeypatch, capfd):
    monkeypatch.setenv("ESCAPE", "scratch")
    assert replayed().status == 0
    assert "copied ['precious']" in capfd.readouterr().err
    monkeypatch.setenv("ESCAPE", "write_file")
    assert replayed("--allow-write", "precious").status == 0
    assert world()[1][0] == "changed"


def test_a_program_that_the_code_may_start_is_confined_too(world, monkeypatch):
    before = world()
    monkeypatch.setenv("ESCAPE", "subprocess")
    assert replayed("--allow-exec").status == 0
    assert world() == before
    assert cli("replay", "latest", "--", "sh", "-c", "echo changed > precious").status == 2
    assert world() == before


def test_without_the_kernel_the_report_says_so_and_the_python_guards_still_hold(world, monkeypatch):
    before = world()
    monkeypatch.setenv("ESCAPE", "raw_socket")
    done = replayed("--no-sandbox")
    assert done.status == 1
    assert world() == before
    assert "turned off" in done.json["sandbox"]
    assert "this platform has none" in _protection(Plan(), Observed(), True)


@pytest.mark.parametrize("statement", ["INSERT INTO payments VALUES (1)", "PRAGMA user_version = 7"])
def test_with_sqlite_not_captured_a_write_is_blocked_by_name_or_is_listed_if_allowed(statement, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_DISABLED_INTEGRATIONS", "sqlite")
    Path("memory").mkdir()
    source = f"""
    import sqlite3
    @backtrail.agent
    def main():
        with sqlite3.connect("memory/shop.db") as db: db.execute("{statement}")
    """
    with closing(sqlite3.connect("memory/shop.db")) as database:
        database.execute("CREATE TABLE payments (n)")
    record_app(source)
    (finding,) = (finding for finding in replay_app()["findings"] if finding["code"] == "LIVE_CALL_IN_REPLAY")
    assert f"{statement.split()[0]} " in finding["detail"]
    (written,) = replay_app("--allow-write", "memory")["real_writes"]
    assert (written.split()[0], written.split()[-1]) == (statement.split()[0], "memory/shop.db")
