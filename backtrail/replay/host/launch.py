"""Starts a replay's process, and reads back what it observed."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from backtrail.common.ownership import is_users
from backtrail.errors import InputError, LoadError
from backtrail.evidence.verification import Verification
from backtrail.producers.recording.launching import bootstrap_environment, exit_outcome
from backtrail.replay.child import sandbox
from backtrail.replay.host.accounting import Hashes, account_for_reads
from backtrail.replay.host.forks import ForkServers
from backtrail.replay.host.preparation import runs_node
from backtrail.replay.host.processes import end_group, prepare_folder, start, too_slow
from backtrail.replay.host.variables import variables_for
from backtrail.replay.host.witness import KernelWitness, Sightings
from backtrail.replay.line import Message, answering
from backtrail.replay.matching.needs import Needs, needs_of
from backtrail.replay.plan import Blocked, Observed, Plan


def _command(plan: Plan, folder: Path, needs: Needs) -> list[str]:
    if runs_node(plan):
        return [sys.executable, "-P", "-m", "backtrail.replay.child.node", str(folder)]
    python = plan.release.python if plan.release else sys.executable
    allowed = {"writable": [str(folder / "out"), *plan.allow_write], "network": bool(plan.live)}
    confinement = json.dumps(allowed | needs._replace(loopback=needs.loopback and not plan.live)._asdict())
    launcher = [sys.executable, "-I", "-S", sandbox.__file__, confinement] if plan.sandbox else []
    if not plan.command:
        # A restored package can run code as Python starts, so there the process is confined before that.
        return [*(launcher if plan.release else ()), python, "-P", "-m", "backtrail.replay.child.main", str(folder)]
    options = [word for word in plan.command[1:4] if re.fullmatch(r"-(?=.*[IES])[a-zA-Z]++", word)]
    is_python = os.path.basename(plan.command[0]).startswith("python")
    if (is_python and options) or not (is_python or (plan.sandbox and sys.platform == "linux" and not plan.release)):
        raise InputError(
            "the command must start Python, and without -I, -E or -S, which skip Backtrail's start-up hook"
        )
    if not (plan.release or shutil.which(plan.command[0])):
        raise InputError(f"cannot run {plan.command[0]}: no such program")
    return [*launcher, python if plan.release else plan.command[0], *plan.command[1:]]


def observe(
    verified: Verification,
    plan: Plan,
    servers: ForkServers | None = None,
    stored_hashes: Hashes = dict,
    answer: Callable[[Message], Message] | None = None,
) -> Observed:
    """With `servers`, in a fork of a process that has already imported the code, where that can be done.

    `stored_hashes` gives the hashes of the run's stored source, if the code reads a file that its release does not name.
    `answer` serves a rehearsal's line.
    """
    variables = variables_for(verified, plan)
    needs = needs_of(verified.graph)
    server = servers.server_for(verified, plan, variables) if servers and not (any(needs) or runs_node(plan)) else None
    # A worker that has just been killed may still finish making a file there.
    parent = server.forks_folder if server else None
    with tempfile.TemporaryDirectory(prefix="backtrail-replay-", dir=parent, ignore_cleanup_errors=True) as name:
        folder = prepare_folder(Path(name), plan, verified.evidence.bundle())
        with answering(folder, answer) if answer else nullcontext():
            ended = server.replay(folder, plan.timeout_s) if server else _run_process(folder, plan, variables, needs)
        if ended is None:
            return observe(verified, plan, stored_hashes=stored_hashes, answer=answer)
        status, sightings = ended
        observed = _read(folder / "out", status)
        if observed.finished:
            own_folder = server.folder if server else folder
            account_for_reads(observed, sightings, verified, plan, str(own_folder), stored_hashes, _is_piped(plan))
    task = verified.graph.task
    is_whole = not (observed.stopped or observed.missing or observed.blocked)
    if plan.command and task and task.body.entry == "command" and is_whole:
        (observed.ending, observed.outcome), observed.has_outcome = exit_outcome(status), True
    return observed


def _is_piped(plan: Plan) -> bool:
    """Whether the operator's own standard input is passed on to the program."""
    if not plan.command or plan.quiet:
        return False
    try:
        return not stat.S_ISCHR(os.fstat(0).st_mode)  # a terminal, or /dev/null
    except OSError:
        return False


def _run_process(folder: Path, plan: Plan, variables: dict[str, str], needs: Needs) -> tuple[int, Sightings | None]:
    if plan.command and not runs_node(plan):
        variables = variables | bootstrap_environment("backtrail.replay.child.main", folder, variables)
    with KernelWitness() as witness:
        stdin = None if _is_piped(plan) else subprocess.DEVNULL
        child = start(_command(plan, folder, needs), folder, plan, variables, witness, stdin=stdin)
        try:
            return child.wait(plan.timeout_s), witness.take()
        except subprocess.TimeoutExpired:
            raise too_slow(plan.timeout_s) from None
        finally:
            end_group(child.pid)
            child.wait()


def _read(out: Path, status: int) -> Observed:
    if status in (-signal.SIGSYS, 128 + signal.SIGSYS):
        trace = (out / "trace").read_text(errors="replace") if (out / "trace").exists() else ""
        frames = re.findall(r'(?m)^ *File "(.*)", line (\d+) in (\S+)', trace)
        sites = [
            f" at {os.path.basename(file)}:{line} in {function}" for file, line, function in frames if is_users(file)
        ]
        attempt = f"reach the network or start a program from native code{''.join(sites[:1])}"
        observed = Observed(blocked=[Blocked(kind="other", attempt=attempt)])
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
