"""A whole data folder, as an earlier release left it, gives the answers that it gave then."""

import json
import sys
from pathlib import Path

import pytest

from tests.golden.home import unpack_home
from tests.support import cli, shell, sql

HOMES = sorted((Path(__file__).parent / "golden" / "homes").iterdir())
# Wording may improve. Counts of what reading and replaying themselves add depend on the order of the questions.
FREE_TO_CHANGE = frozenset(("detail", "remedy", "replay_id", "assumptions", "sandbox"))


@pytest.fixture(params=HOMES, ids=lambda path: path.name)
def answers(request, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_ACTOR", "operator")
    return unpack_home(request.param, tmp_path)


def as_then(now, then):
    """`now` without the fields that were added since, so that it can be compared with `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {
            name: value if name in FREE_TO_CHANGE and name in now else as_then(now.get(name, "(gone)"), value)
            for name, value in then.items()
        }
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return now


def assert_views_answer_as_then(views):
    for view, rows in views.items():
        columns = [name for name in rows[0] if name not in FREE_TO_CHANGE]
        then = [json.dumps({name: row[name] for name in columns}) for row in rows]
        assert sorted(map(json.dumps, sql(f"SELECT {', '.join(columns)} FROM {view}"))) == sorted(then), view


def test_its_tables_migrate_and_rebuild_to_the_same_answers(answers):
    assert_views_answer_as_then(answers["views"])
    assert cli("rebuild").status == 0
    assert_views_answer_as_then(answers["views"])


def test_its_runs_verify_and_every_command_answers_as_it_did(answers):
    for asked in answers["commands"]:
        done = cli(*asked["words"], "--json")
        assert (done.status, as_then(done.json, asked["json"])) == (asked["status"], asked["json"]), asked["words"]


def test_its_runs_replay_through_code_as_they_did(answers):
    for asked in answers["replays"]:
        then = asked["json"]
        if "--" in asked["words"] and sys.version_info[:2] != (3, 11):  # another Python is another release
            then = {name: then[name] for name in ("diverged", "outcome", "calls_served")}
        done = shell("--json", *asked["words"])
        assert (done.status, as_then(done.json, then)) == (asked["status"], then), (asked["words"], done.err)
        assert "status ran" not in done.err
        # That release did not take this function for a tool, so it runs in the replay as it did then.
        assert ("double ran" in done.err) == ("program.py" in asked["words"])
