"""Starts a replay's process, and reads back what it observed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from backtrail.common.ownership import is_users
from backtrail.errors import InputError, LoadError
from backtrail.evidence.verification import Verification
from backtrail.producers.recording.command import bootstrap_environment, exit_outcome
from backtrail.replay.child import sandbox
from backtrail.replay.host.forks import ForkServers
from backtrail.replay.host.processes import end_group, prepare_folder, start, too_slow
from backtrail.replay.host.variables import variables_for
from backtrail.replay.plan import Observed, Plan


def _command(plan: Plan, folder: Path) -> list[str]:
    python = plan.release.python if plan.release else sys.executable
    confinement = json.dumps({"writable": [str(folder / "out"), *plan.allow_write], "network": bool(plan.live)})
    launcher = [sys.executable, "-I", "-S", sandbox.__file__, confinement] if plan.sandbox else []
    if not plan.command:
        # A restored package can run code as Python starts, so there the process is confined before that.
        return [*(launcher if plan.release else ()), python, "-P", "-m", "backtrail.replay.child.main", str(folder)]
    options = [word for word in plan.command[1:4] if re.fullmatch(r"-[a-zA-Z]*[IES][a-zA-Z]*", word)]
    is_python = os.path.basename(plan.command[0]).startswith("python")
    if (is_python and options) or not (is_python or (plan.sandbox and sys.platform == "linux" and not plan.release)):
        raise InputError(
            "the command must start Python, and without -I, -E or -S, which skip Backtrail's start-up hook"
        )
    if not (plan.release or shutil.which(plan.command[0])):
        raise InputError(f"cannot run {plan.command[0]}: no such program")
    return [*launcher, python if plan.release else plan.command[0], *plan.command[1:]]


def observe(verified: Verification, plan: Plan, servers: ForkServers | None = None) -> Observed:
    """With `servers`, in a fork of a process that has already imported the code, where that can be done."""
    variables = variables_for(verified, plan)
    server = servers.server_for(verified, plan, variables) if servers else None
    with tempfile.TemporaryDirectory(prefix="backtrail-replay-", dir=server.forks_folder if server else None) as name:
        folder = prepare_folder(Path(name), plan, verified.evidence.bundle())
        status = server.replay(folder, plan.timeout_s) if server else _run_process(folder, plan, variables)
        if status is None:
            return observe(verified, plan)
        observed = _read(folder / "out", status)
    task = verified.graph.task
    is_whole = not (observed.stopped or observed.missing or observed.blocked)
    if plan.command and task and task.body.entry == "command" and is_whole:
        (observed.ending, observed.outcome), observed.has_outcome = exit_outcome(status), True
    return observed


def _run_process(folder: Path, plan: Plan, variables: dict[str, str]) -> int:
    if plan.command:
        variables = variables | bootstrap_environment("backtrail.replay.child.main", folder, variables)
    is_piped = plan.command and not plan.quiet and not os.isatty(0)
    child = start(_command(plan, folder), folder, plan, variables, stdin=None if is_piped else subprocess.DEVNULL)
    try:
        return child.wait(plan.timeout_s)
    except subprocess.TimeoutExpired:
        raise too_slow(plan.timeout_s) from None
    finally:
        end_group(child.pid)
        child.wait()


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
