"""Records a program's `main`, and replays it."""

import json
import os
import sys
import textwrap
from pathlib import Path
from unittest import mock

from tests.support import cli, python, shell

_RUNNER = """

if __name__ == "__main__":
    import asyncio, inspect, json
    for _ in range({runs}):
        result = main()
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    print(json.dumps(result))
"""


def write_app(source, runs=1):
    Path("app.py").write_text("import backtrail\n" + textwrap.dedent(source) + _RUNNER.format(runs=runs))


def run_app(**env):
    done = python("app.py", env=env)
    assert done.err == ""
    return json.loads(done.out.splitlines()[-1])


def record_app(source, runs=1, **env):
    """Returns the outcome of the last run. With `runs=2` the process is warm by then, as a replay's is not."""
    write_app(source, runs)
    return run_app(**env)


def _replay(*words, env):
    """The command itself runs in this process, which saves starting one. The replay always has its own."""
    with mock.patch.dict(os.environ, env):
        return cli("replay", "latest", "--json", *words).json


def replay_app(*options, **env):
    return _replay("--agent", "app:main", *options, env=env)


def replay_program(*options, **env):
    return _replay(*options, "--", sys.executable, "app.py", env=env)


def assert_replays_in_full(outcome, **env):
    report = replay_app(**env)
    assert (report["divergence"], report["missing"]) == (None, [])
    assert (report["status"], report["exit_status"]) == ("FULL_REPLAY", 0), json.dumps(report["reasons"])
    assert report["outcome"] == outcome
    return report


def doubts_of_the_gate():
    """Why it calls any of the runs unknown, as one text."""
    return " ".join(cli("gate", "--where", "true", "--agent", "app:main", "--json").json["unknown_runs"].values())


def edit_app(old, new):
    source = Path("app.py").read_text()
    assert old in source
    Path("app.py").write_text(source.replace(old, new))


def spooled():
    """Every byte that the recorder has written."""
    return b"".join(path.read_bytes() for path in Path(os.environ["BACKTRAIL_HOME"]).glob("spool/*.spool"))


def record_program(source, *command, env=None, **options):
    """Records `app.py`, which knows nothing of Backtrail. Returns what it printed."""
    Path("app.py").write_text(textwrap.dedent(source))
    done = shell("record", "--no-try", "--", *(command or (sys.executable, "app.py")), env=env, **options)
    assert done.status == 0, done.err
    return done.out


def assert_program_replays(printed, *command, env=None, **options):
    """In full, and printing the same."""
    done = shell("replay", "latest", "--json", "--", *(command or (sys.executable, "app.py")), env=env, **options)
    report = done.json
    assert (report["divergence"], report["missing"]) == (None, []), done.err
    assert (report["status"], report["exit_status"]) == ("FULL_REPLAY", 0), json.dumps(report["reasons"])
    assert printed.strip()
    assert printed in done.err
    return report


def install(name, source):
    """Writes a module of an installed package. Returns the variables with which it can be imported."""
    Path("site-packages").mkdir(exist_ok=True)
    Path("site-packages", f"{name}.py").write_text(textwrap.dedent(source))
    return {"PYTHONPATH": os.path.abspath("site-packages")}


def reasons(report, why):
    return [reason["text"] for reason in report["reasons"] if reason["why"] == why]
