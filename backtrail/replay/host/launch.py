"""Starts a replay's process, and reads back what it observed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from backtrail.common.ownership import is_users
from backtrail.errors import InputError, LoadError
from backtrail.evidence.verification import Verification
from backtrail.producers.redaction.secret_formats import is_secret_variable
from backtrail.producers.runtime.command import bootstrap_environment, exit_outcome
from backtrail.replay.child import sandbox
from backtrail.replay.plan import Observed, Plan
from backtrail.schemas.events import stand_in_for
from backtrail.schemas.loose_json import members, parse
from backtrail.schemas.wire.bundle import pack


def _in_dotenv() -> list[str]:
    """The variables that `.env` gives. Loaders of that file leave one alone that is already set, even to a stand-in."""
    try:
        return re.findall(r"(?m)^[ \t]*(?:export +)?(\w+) *=", Path(".env").read_text("utf-8-sig", "replace"))
    except OSError:
        return []


def _inherited(verified: Verification, spared: list[str]) -> dict[str, str]:
    """Stand-ins for the secret variables that the original had, so that SDKs start without a key; and its hash seed.

    A recording supplies only names that look like secrets, and one number.
    """
    task = verified.graph.task
    environment = members(parse(verified.evidence.documents.get(task.body.environment if task else "", b"")))
    listed = environment.get("secret_variables")
    names = (
        [n for n in listed[:200] if isinstance(n, str) and re.fullmatch(r"\w{1,80}", n, re.ASCII)]
        if isinstance(listed, list)
        else []
    )
    seed = str(members(environment.get("runtime")).get("hash_seed"))
    seeded = {"PYTHONHASHSEED": seed} if re.fullmatch(r"[0-9]{1,10}", seed) and int(seed) < 2**32 else {}
    return seeded | {name: stand_in_for(name) for name in names if is_secret_variable(name) and name not in spared}


def _time_zone(verified: Verification) -> dict[str, str]:
    zone = verified.graph.task.body.time_zone if verified.graph.task else ""
    return {"TZ": zone} if re.fullmatch(r"[\w<][\w<>+,:./-]{0,100}", zone, re.ASCII) and ".." not in zone else {}


def _command(plan: Plan, folder: Path) -> tuple[list[str], dict[str, str]]:
    if not plan.command:
        return [sys.executable, "-P", "-m", "backtrail.replay.child.main", str(folder)], {}
    if not shutil.which(plan.command[0]):
        raise InputError(f"cannot run {plan.command[0]}: no such program")
    options = [word for word in plan.command[1:4] if re.fullmatch(r"-[a-zA-Z]*[IES][a-zA-Z]*", word)]
    is_python = os.path.basename(plan.command[0]).startswith("python")
    if (is_python and options) or not (is_python or (plan.sandbox and sys.platform == "linux")):
        raise InputError(
            "the command must start Python, and without -I, -E or -S, which skip Backtrail's start-up hook"
        )
    confinement = json.dumps({"writable": [str(folder / "out"), *plan.allow_write], "network": bool(plan.live)})
    launcher = [sys.executable, "-I", "-S", sandbox.__file__, confinement] if plan.sandbox else []
    return [*launcher, *plan.command], bootstrap_environment("backtrail.replay.child.main", folder)


def observe(verified: Verification, plan: Plan) -> Observed:
    with tempfile.TemporaryDirectory(prefix="backtrail-replay-") as name:
        folder = Path(name)
        (scratch := folder / "out" / "scratch").mkdir(parents=True)
        (folder / "plan").write_text(plan.model_dump_json(), encoding="utf-8")
        (folder / "bundle").write_bytes(pack(verified.evidence.bundle()))
        command, variables = _command(plan, folder)
        variables |= {"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1", "BACKTRAIL_ENABLED": "false"}
        variables |= _time_zone(verified)
        output = subprocess.DEVNULL if plan.quiet else 2  # the agent's own output must stay out of --json
        is_piped = plan.command and not plan.quiet and not os.isatty(0)
        child = subprocess.Popen(
            command,
            env=_inherited(verified, _in_dotenv() if plan.live else []) | os.environ | variables,
            stdin=None if is_piped else subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = _wait(child, plan.timeout_s)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        observed = _read(folder / "out", status)
    task = verified.graph.task
    if (
        plan.command
        and task
        and task.body.entry == "command"
        and not (observed.stopped or observed.missing or observed.blocked)
    ):
        (observed.ending, observed.outcome), observed.has_outcome = exit_outcome(status), True
    return observed


def _wait(child: subprocess.Popen[bytes], timeout_s: float) -> int:
    try:
        return child.wait(timeout_s)
    except subprocess.TimeoutExpired:
        raise InputError(f"the replay did not end within {timeout_s:g} s; raise --timeout if it needs longer") from None


def _read(out: Path, status: int) -> Observed:
    if status in (-signal.SIGSYS, 128 + signal.SIGSYS):
        trace = (out / "trace").read_text(errors="replace") if (out / "trace").exists() else ""
        frames = re.findall(r'File "(.*)", line (\d+) in (\S+)', trace)
        sites = [
            f" at {os.path.basename(file)}:{line} in {function}" for file, line, function in frames if is_users(file)
        ]
        observed = Observed(blocked=[f"reach the network or start a program from native code{''.join(sites[:1])}"])
    elif (out / "observed").exists():
        observed = Observed.model_validate_json((out / "observed").read_bytes())
    else:
        raise InputError(
            f"the replay's process ended with status {status} and reported nothing. It must be a Python in which "
            "Backtrail is installed, and must not leave through os._exit or a signal."
        )
    if observed.error:
        raise (LoadError if observed.unloadable else InputError)(observed.error)
    observed.sandbox = (out / "sandbox").read_text().splitlines() if (out / "sandbox").exists() else []
    return observed
