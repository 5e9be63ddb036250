"""`python -m infra.apps [NAME ...]`: record each application, replay it from another folder, and print a table.

A driver's inline metadata has its packages, of which the first is the application, and a table `tool.trial`:

- `needs`: the words for the table.
- `script`: what the model says; see `model.next_message`. In it, `{here}` stands for the working folder.
- `command`, by default `python DRIVER`; `setup`, a shell script; and `python`, by default 3.13.
- `visitor`: a command that is run again and again while the application is recorded, until it succeeds.
"""

import argparse
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uv

from infra import tools
from infra.apps.model import serving
from infra.frameworks.__main__ import NO_TELEMETRY, Failed, in_this_commits_order
from infra.frameworks.model import ANSWER
from infra.native import free_port

_DRIVERS = Path(__file__).with_name("drivers")
_PROJECT = Path(__file__).parents[2]
_TIMEOUT_S = 400
_QUIET = {
    **dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("AIDER_ANALYTICS", "AIDER_CHECK_UPDATE", "STREAMLIT_BROWSER_GATHER_USAGE_STATS"), "false"),
    "OPENHANDS_SUPPRESS_BANNER": "1",
}


def metadata_of(driver: Path) -> dict[str, Any]:
    block = re.search(r"(?s)# /// script\n(.*?)# ///", driver.read_text())
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block[1] if block else ""))


class Trial:
    def __init__(self, driver: Path, folder: Path) -> None:
        self._driver, self._folder, self._world = driver, folder, folder / "first"
        self._metadata = metadata_of(driver)
        self._options = self._metadata["tool"]["trial"]
        self._command = self._options.get("command", f"python {driver.name}")
        self._variables = NO_TELEMETRY | _QUIET | {
            "PATH": os.pathsep.join((str(folder / "venv/bin"), os.defpath)),
            "BACKTRAIL_HOME": str(folder / "store"),
            "LANG": "C.UTF-8",
            "PORT": str(free_port()),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "only-for-the-scripted-model"),
        }  # fmt: skip

    def _started(self, *words: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [word.replace("{port}", self._variables["PORT"]) for word in words],
            cwd=self._world / "desk",
            env=self._variables | {"HOME": str(self._world / "home")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def _ended(self, process: subprocess.Popen[str]) -> tuple[str, str]:
        try:
            return process.communicate(timeout=_TIMEOUT_S)
        finally:
            process.kill()

    def install(self) -> None:
        program, venv = uv.find_uv_bin(), self._folder / "venv"
        subprocess.run(
            [program, "venv", "-q", "-p", tools.python(self._options.get("python", "3.13")), venv], check=True
        )
        wanted = ["-e", str(_PROJECT), *self._metadata["dependencies"]]
        subprocess.run([program, "pip", "install", "-q", "-p", venv, *wanted], check=True)
        for name in ("desk", "home"):
            (self._world / name).mkdir(parents=True)
        shutil.copy(self._driver, self._world / "desk")
        (self._world / "desk/catalogue.txt").write_text("The atlas has the shelfmark G-12.\n")

    def _visit(self, application: subprocess.Popen[str]) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while "visitor" in self._options and application.poll() is None and time.monotonic() < deadline:
            self._ended(visitor := self._started(*shlex.split(self._options["visitor"])))
            if visitor.returncode == 0:
                application.terminate()
                return

    def record(self) -> None:
        script = json.loads(json.dumps(self._options["script"]).replace("{here}", str(self._world / "desk")))
        with serving([line | {"text": line.get("text", "").replace("{answer}", ANSWER)} for line in script]) as model:
            self._variables |= {"ANTHROPIC_BASE_URL": model.url, "REALTIME_URL": model.websocket_url}
            self._variables |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{model.url}/v1")
            errors = self._ended(setup := self._started("sh", "-ec", self._options.get("setup", "")))[1]
            if setup.returncode:
                raise Failed(f"its set-up ended with: {errors[-2000:]}")
            self._visit(application := self._started("backtrail", "record", "--", *shlex.split(self._command)))
            printed, errors = self._ended(application)
        if ANSWER not in printed:
            raise Failed(f"recording it ended with: {(printed + errors)[-2000:]}")
        events = json.loads(self._ended(self._started("backtrail", "show", "latest", "--json"))[0])["events"]
        if (found := sum(event["body"].get("input_tokens") == 30 for event in events)) != len(model.requests):
            raise Failed(f"found {found} of {len(model.requests)} model calls")

    def _replay(self, command: str) -> tuple[dict[str, Any], str]:
        report, printed = self._ended(
            self._started("backtrail", "replay", "latest", "--json", "--", *shlex.split(command))
        )
        if not report:
            raise Failed(f"its replay ended with: {printed[-2000:]}")
        return json.loads(report), printed

    def _files(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in self._world.rglob("*") if path.is_file()}

    def replay(self) -> None:
        """The model is gone by now, and so are the data and the folder."""
        self._world = self._world.rename(self._folder / "second")
        (self._world / "desk/catalogue.txt").unlink()
        shutil.rmtree(self._world / "desk/data", ignore_errors=True)
        before, (report, printed) = self._files(), self._replay(self._command)
        if (report["status"], report["exit_status"]) != ("FULL_REPLAY", 0) or ANSWER not in printed:
            raise Failed(f"its replay was {report['status']}: {report['divergence'] or report['reasons']}")
        if self._files() != before:
            raise Failed("its replay changed a file")
        driver = self._world / "desk" / self._driver.name
        driver.write_text(driver.read_text().replace("blue atlas", "red atlas"))
        divergence = self._replay(self._command.replace("blue atlas", "red atlas"))[0]["divergence"]
        if "[-blue-]{+red+}" not in (divergence or {}).get("diff", ""):
            raise Failed(f"a changed word was not pointed at: {divergence}")


def try_application(driver: Path) -> str:
    """What went wrong, or nothing."""
    with tempfile.TemporaryDirectory(prefix="backtrail-app-") as folder:
        trial = Trial(driver, Path(folder).resolve())
        try:
            trial.install()
            trial.record()
            trial.replay()
        except (Failed, subprocess.SubprocessError) as failure:
            return str(failure)
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m infra.apps")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no application after this many")
    options = parser.parse_args()
    known = {path.stem.removeprefix("on_"): path for path in sorted(_DRIVERS.glob("on_*.py"))}
    if unknown := set(options.names) - set(known):
        parser.error(f"no driver is on {', '.join(unknown)}; choose from {', '.join(known)}")
    names = options.names or (list(known) if options.seconds == math.inf else in_this_commits_order(list(known)))
    drivers, failed = [known[name] for name in names], False
    for version in {metadata_of(driver)["tool"]["trial"].get("python", "3.13") for driver in drivers}:
        tools.python(version)  # here, so that two trials do not fetch one at once
    deadline = time.monotonic() + options.seconds

    def try_in_time(driver: Path) -> str | None:
        return try_application(driver) if time.monotonic() < deadline else None

    print("| Application | Version | Needs | Replays unmodified |\n|---|---|---|---|")
    with ThreadPoolExecutor(2) as pool:
        for driver, failure in zip(drivers, pool.map(try_in_time, drivers), strict=True):
            metadata = metadata_of(driver)
            application, version = re.sub(r"\[.*\]", "", metadata["dependencies"][0]).split("==")
            verdict = "not tried, for lack of time" if failure is None else f"no: {failure}" if failure else "yes"
            print(f"| {application} | {version} | {metadata['tool']['trial']['needs']} | {verdict} |", flush=True)
            failed |= bool(failure)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
