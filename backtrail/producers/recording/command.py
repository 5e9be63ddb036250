"""Begins a whole program's run, from inside the program and before its own code. `launching` is its parent's side."""

import atexit
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

import orjson

from backtrail.evidence.integrity import REPLAY_TIER
from backtrail.producers.capture.places import record_places
from backtrail.producers.capture.uncaptured import audit_listeners
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.gateway import Lane, RunOptions, Scope
from backtrail.producers.port.handoff import Token
from backtrail.producers.port.scope import CURRENT, adopt_lane, entered, make_default, process
from backtrail.producers.recording.installation import prepare
from backtrail.producers.recording.late_modules import note_running
from backtrail.producers.recording.launching import BEGUN, OBSTACLES, OPTIONS, Begun
from backtrail.producers.recording.live_run import Recording
from backtrail.producers.recording.signals import heed_the_warning

# Python's own options. Those without a value may stand in front, as in `-um`.
_OPTION_WITH_A_VALUE: Final = re.compile(r"-[bBdEiIOPqRsSuvx]*(?P<letter>[cmWX])(?P<value>.*)", re.DOTALL)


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


def _close(recording: Recording, report: Path, pid: int) -> None:
    recording.close()
    if os.getpid() == pid:
        lost = ["some events could not be written"] if recording.writer.has_lost_events else []
        with entered(None), suppress(OSError):
            report.write_bytes(orjson.dumps([*recording.obstacles, *lost]))


def bootstrap(folder: str) -> None:
    command, options = json.loads(Path(folder, OPTIONS).read_bytes())
    process.is_the_agent, process.began_ns = True, time.time_ns()
    if (recorder := prepare()) is None:
        process.is_the_agent = False
        return
    file = main_file()
    described = RunOptions(os.path.basename(file) or "python", "command", file, **options)
    recording = recorder.start(described, {"argv": recorder.redactor().command(sys.orig_argv[1:])})
    redactor, parent = recorder.redactor(), Token.decode(recording.hand_off(Scope(recording)))
    shown = [redactor.scrub(os.fsencode(word)).decode(errors="replace") for word in redactor.command(command)]
    if parent.tier < REPLAY_TIER:
        recording.note_obstacle(f"tier {parent.tier} keeps no requests or results")
    Path(folder, BEGUN).write_text(json.dumps(Begun(*parent.key, parent.tier, parent.writer, shown)), encoding="ascii")
    audit_listeners.update(exec=note_running, compile=note_running)
    record_places(Scope(recording))
    process.begin(Scope(recording))
    CURRENT.set(Scope(recording))
    if "concurrency" in process.integrations:  # which keeps Backtrail's own threads out of the run
        make_default(Scope(recording))
    heed_the_warning(process.end)
    atexit.register(_close, recording, Path(folder, OBSTACLES), os.getpid())
    process.before_the_end += [partial(_close, recording, Path(folder, OBSTACLES), os.getpid()), recorder.leave]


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
