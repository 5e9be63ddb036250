"""Records an unmodified Python program as one run.

The program writes the run, from a start-up hook. Only its parent learns its exit status, so the parent writes the
outcome, as a second writer that the program declares.
"""

import atexit
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

import orjson

from backtrail.errors import InputError
from backtrail.evidence.integrity import REPLAY_TIER
from backtrail.producers.capture.places import record_places
from backtrail.producers.capture.uncaptured import audit_listeners
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.gateway import Lane, RunOptions, Scope, ToolCall
from backtrail.producers.port.handoff import Token
from backtrail.producers.port.scope import CURRENT, adopt_lane, entered, make_default, process
from backtrail.producers.recording.installation import prepare
from backtrail.producers.recording.late_modules import note_running
from backtrail.producers.recording.live_run import Recording
from backtrail.producers.recording.process_recorder import Recorder
from backtrail.producers.recording.signals import Forwarder, heed_the_warning
from backtrail.schemas.bodies import RAISED, RETURNED
from backtrail.schemas.keys import StreamKey

SIGNALLED: Final = "signal from outside"  # the name of the call that notes one
# Python's own options. Those without a value may stand in front, as in `-um`.
_OPTION_WITH_A_VALUE: Final = re.compile(r"-[bBdEiIOPqRsSuvx]*(?P<letter>[cmWX])(?P<value>.*)", re.DOTALL)


def bootstrap_environment(module: str, folder: str | Path, variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Variables that make the next Python to start call `module.bootstrap(folder)` before the program."""
    path = [str(Path(__file__).with_name("bootstrap")), *filter(None, [variables.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), "_BACKTRAIL_BOOTSTRAP": f"{module}:{folder}"}


def main_file() -> str:
    """The program's source, during start-up, when it has not been loaded yet."""
    if sys.argv[0] != "-m":
        return os.path.abspath(sys.argv[0]) if os.path.isfile(sys.argv[0]) else ""
    stem = sys.orig_argv[-len(sys.argv)].removeprefix("-m").replace(".", os.sep)
    names = [os.path.join(folder, stem + end) for folder in (os.getcwd(), *sys.path) for end in (".py", "/__main__.py")]
    return next(filter(os.path.isfile, names), "")


def program_arguments(words: Sequence[str]) -> list[str]:
    """What a program saw as `sys.argv[1:]`, given all the words that followed `python`."""
    rest = iter(words)
    for word in rest:
        if word == "-" or not word.startswith("-"):
            break
        if option := _OPTION_WITH_A_VALUE.fullmatch(word):
            if not option["value"]:
                next(rest, None)
            if option["letter"] in ("c", "m"):
                break
    return list(rest)


def exit_outcome(status: int) -> tuple[str, dict[str, int]]:
    """A program that fails ends as an agent that raises does, so that one filter finds both."""
    return RAISED if status else RETURNED, {"exit_status": status}


def _close(recording: Recording, report: Path, pid: int) -> None:
    recording.close()
    if os.getpid() == pid:
        lost = ["some events could not be written"] if recording.writer.has_lost_events else []
        with entered(None), suppress(OSError):
            report.write_bytes(orjson.dumps([*recording.obstacles, *lost]))


class RecordedCommand(NamedTuple):
    key: StreamKey | None  # None if no Python with Backtrail started
    exit_status: int
    obstacles: Sequence[str] = ()  # what will keep its replay from being full


def bootstrap(folder: str) -> None:
    options = json.loads(Path(folder, "options").read_bytes())
    process.is_the_agent, process.began_ns = True, time.time_ns()
    if (recorder := prepare()) is None:
        process.is_the_agent = False
        return
    file = main_file()
    described = RunOptions(os.path.basename(file) or "python", "command", file, **options)
    recording = recorder.start(described, {"argv": recorder.redactor().command(sys.orig_argv[1:])})
    Path(folder, "token").write_text(recording.hand_off(Scope(recording)), encoding="ascii")
    audit_listeners.update(exec=note_running, compile=note_running)
    record_places(Scope(recording))
    process.begin(Scope(recording))
    CURRENT.set(Scope(recording))
    if "concurrency" in process.integrations:  # which keeps Backtrail's own threads out of the run
        make_default(Scope(recording))
    heed_the_warning()
    atexit.register(_close, recording, Path(folder, "obstacles"), os.getpid())
    process.before_the_end += [partial(_close, recording, Path(folder, "obstacles"), os.getpid()), recorder.leave]


def join_as_a_worker(token: str, lane: str, began_ns: int) -> None:
    """In a process that a whole program has spawned. A pool's worker has no token, and gets one with each job."""
    process.is_the_agent, process.began_ns = True, began_ns
    with contained("work in another process"):
        if (recorder := prepare()) and token:
            carried = Token.decode(token)
            recording = recorder.recording(carried.key, carried.tier)
            recording.detach()
            make_default(scope := Scope(recording, carried.parent, carried.branch, lease=carried.lease))
            CURRENT.set(scope)
            adopt_lane(Lane(recording, lane))
            process.before_the_end += [recording.memo.end, recorder.leave]
            atexit.register(recording.memo.end)


def record_command(
    recorder: Recorder, command: Sequence[str], options: Mapping[str, Any], *, to_stderr: bool
) -> RecordedCommand:
    with tempfile.TemporaryDirectory(prefix="backtrail-") as folder:
        Path(folder, "options").write_text(json.dumps(options), encoding="ascii")
        # A known seed lets a replay iterate over sets of text in the same order.
        seed = os.environ.get("PYTHONHASHSEED") or str(int.from_bytes(os.urandom(4)))
        settings = {"BACKTRAIL_HOME": str(recorder.settings.home), "PYTHONHASHSEED": seed}
        try:
            variables = os.environ | settings | bootstrap_environment(__name__, folder)
            child = subprocess.Popen(command, env=variables, stdout=2 if to_stderr else None)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        with Forwarder(child) as signals:
            status = child.wait()
        if not Path(folder, "token").exists():
            return RecordedCommand(None, status)
        token = Token.decode(Path(folder, "token").read_text(encoding="ascii"))
        try:
            obstacles = orjson.loads(Path(folder, "obstacles").read_bytes())
        except (OSError, ValueError):
            obstacles = ["the program was killed, so the recording has no end"]
    if token.tier < REPLAY_TIER:
        obstacles.append(f"tier {token.tier} keeps no requests or results")
    ending = recorder.recording(token.key, token.tier, token.writer)
    for each in signals.noted:
        ending.call(Scope(ending), ToolCall(SIGNALLED, each, role="program", incidental=True)).end(RETURNED)
    ending.finish(*exit_outcome(status))
    return RecordedCommand(token.key, status, obstacles)
