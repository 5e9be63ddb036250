"""`python -m infra.frameworks [NAME ...]`: record each agent in an environment of its own, replay it, and print a table."""

import argparse
import json
import math
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import uv

from infra.frameworks.model import ANSWER, serving

_AGENTS = Path(__file__).with_name("agents")
_PROJECT = Path(__file__).parents[2]
_UV = uv.find_uv_bin()
_TIMEOUT_S = 600
NO_TELEMETRY = {
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_OFFLINE_MODE": "true",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class Failed(Exception):
    """The agent did not record or replay as it should."""


def dependencies_of(agent: Path) -> list[str]:
    """From its inline script metadata. The first is the framework."""
    declared = re.search(r"(?m)^# (dependencies = .*)", agent.read_text())
    return list(tomllib.loads(declared[1] if declared else "")["dependencies"])


class Trial:
    def __init__(self, agent: Path, folder: Path) -> None:
        self._agent, self._venv, self._desk = agent, folder / "venv", folder / "desk"
        self._environment = NO_TELEMETRY | {
            "PATH": os.pathsep.join((str(self._venv / "bin"), os.defpath)),
            "HOME": str(self._desk),
            "LANG": "C.UTF-8",
            "OPENAI_API_KEY": "only-for-the-scripted-model",
        }

    def install(self) -> None:
        subprocess.run([_UV, "venv", "-q", "-p", sys.executable, self._venv], check=True)
        wanted = ["-e", str(_PROJECT), *dependencies_of(self._agent)]
        subprocess.run([_UV, "pip", "install", "-q", "-p", self._venv, *wanted], check=True)
        self._desk.mkdir()
        for source in (self._agent, _AGENTS / "library.py"):
            shutil.copy(source, self._desk)

    def _sql(self, *statements: str) -> list[Any]:
        with closing(sqlite3.connect(self._desk / "library.db")) as database, database:
            return [database.execute(statement).fetchall() for statement in statements][-1]

    def _backtrail(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["backtrail", *words],
            cwd=self._desk,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
        )

    def record(self) -> None:
        self._sql("CREATE TABLE loans (shelfmark)", "CREATE TABLE books AS SELECT 'blue atlas' title, 'G-12' shelfmark")
        with serving() as (url, requests):
            self._environment["OPENAI_BASE_URL"] = url
            recorded = self._backtrail("record", "--try", "--", "python", self._agent.name)
        if ANSWER not in recorded.stdout or "it can be replayed" not in recorded.stderr:
            raise Failed(f"recording it ended with: {recorded.stderr[-2000:]}")
        events = json.loads(self._backtrail("show", "latest", "--json").stdout)["events"]
        tools = [event["body"]["name"] for event in events if event["body"].get("role") == "tool"]
        model_calls = sum(event["body"].get("input_tokens") == 30 for event in events)
        if not {"find_book", "lend"} <= set(tools) or model_calls != len(requests):
            raise Failed(f"found the tools {tools}, and {model_calls} of {len(requests)} model calls")

    def _replay(self) -> tuple[dict[str, Any], str]:
        done = self._backtrail("replay", "latest", "--json", "--", "python", self._agent.name)
        if not done.stdout:
            raise Failed(f"its replay ended with: {done.stderr[-2000:]}")
        return json.loads(done.stdout), done.stderr

    def replay(self) -> None:
        """The model is gone by now, and so is the book."""
        self._sql("DELETE FROM books")
        report, printed = self._replay()
        if (report["status"], report["exit_status"]) != ("FULL_REPLAY", 0) or ANSWER not in printed:
            raise Failed(f"its replay was {report['status']}: {report['divergence'] or report['assumptions']}")
        tools = self._desk / "library.py"
        tools.write_text(tools.read_text().replace("the blue atlas", "the red atlas"))
        if "[-blue-]{+red+}" not in (self._replay()[0]["divergence"] or {}).get("diff", ""):
            raise Failed("a changed word of the question was not pointed at")
        if self._sql("SELECT * FROM loans") != [("G-12",)]:
            raise Failed("the book was not lent exactly once")


def try_agent(agent: Path) -> str:
    """What went wrong, or nothing."""
    with tempfile.TemporaryDirectory(prefix="backtrail-framework-") as folder:
        trial = Trial(agent, Path(folder))
        try:
            trial.install()
            trial.record()
            trial.replay()
        except (Failed, subprocess.SubprocessError) as failure:
            return str(failure)
    return ""


def in_this_commits_order(names: list[str]) -> list[str]:
    """So that a run which has time for only some does not always try the same ones."""
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=_PROJECT, capture_output=True, text=True).stdout.strip()
    first = int(commit or "0", 16) % len(names)
    return names[first:] + names[:first]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m infra.frameworks")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no framework after this many")
    options = parser.parse_args()
    known = {path.stem.removeprefix("on_"): path for path in sorted(_AGENTS.glob("on_*.py"))}
    if unknown := set(options.names) - set(known):
        parser.error(f"no agent is on {', '.join(unknown)}; choose from {', '.join(known)}")
    names = options.names or (list(known) if options.seconds == math.inf else in_this_commits_order(list(known)))
    agents, failed = [known[name] for name in names], False
    deadline = time.monotonic() + options.seconds

    def try_in_time(agent: Path) -> str | None:
        return try_agent(agent) if time.monotonic() < deadline else None

    print("| Framework | Version | Replays unmodified |\n|---|---|---|")
    with ThreadPoolExecutor(2) as pool:
        for agent, failure in zip(agents, pool.map(try_in_time, agents), strict=True):
            framework, version = re.sub(r"\[.*\]", "", dependencies_of(agent)[0]).split("==")
            verdict = "not tried, for lack of time" if failure is None else f"no: {failure}" if failure else "yes"
            print(f"| {framework} | {version} | {verdict} |", flush=True)
            failed |= bool(failure)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
