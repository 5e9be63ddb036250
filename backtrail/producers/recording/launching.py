"""Starts a program that is to be recorded as one run, and writes how it ended.

The program writes the run, from a start-up hook. Only its parent learns its exit status, so the parent writes the
outcome, as a second writer that the program declares. The program waits for the parent's imports, so those are few.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, NamedTuple

from backtrail.errors import InputError
from backtrail.producers.log.spool import Spool
from backtrail.producers.log.writer import Sink, Writer, value_content
from backtrail.producers.recording.signals import Forwarder
from backtrail.schemas.bodies import RAISED, RETURNED, Observation, Outcome, ToolAction
from backtrail.schemas.events import EdgeKind, link
from backtrail.schemas.keys import StreamKey
from backtrail.setting_sources import DEFAULT_MAX_SPOOL_MB, home_if_all_else_is_default

SIGNALLED: Final = "signal from outside"  # the name of the call that notes one
# Files in the folder through which the two processes speak.
OPTIONS, BEGUN, OBSTACLES = "options", "begun", "obstacles"
_PROGRAMS_SIDE: Final = "backtrail.producers.recording.command"


class Begun(NamedTuple):
    """What the program says once its run has begun."""

    tenant: str
    run_id: str
    tier: int
    writer: str  # that it declared for its parent
    command: list[str]  # without its secrets


class RecordedCommand(NamedTuple):
    begun: Begun | None  # None if no Python with Backtrail started
    exit_status: int
    obstacles: Sequence[str] = ()  # what will keep its replay from being full


def bootstrap_environment(module: str, folder: str | Path, variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Variables that make the next Python to start call `module.bootstrap(folder)` before the program."""
    path = [str(Path(__file__).with_name("bootstrap")), *filter(None, [variables.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), "_BACKTRAIL_BOOTSTRAP": f"{module}:{folder}"}


def exit_outcome(status: int) -> tuple[str, dict[str, int]]:
    """A program that fails ends as an agent that raises does, so that one filter finds both."""
    return RAISED if status else RETURNED, {"exit_status": status}


@contextmanager
def _home_and_sink() -> Iterator[tuple[Path, Sink]]:
    """With settings, those are checked before the program starts, and they may say to ship the events."""
    if home := home_if_all_else_is_default():
        yield home, Spool(home / "spool", DEFAULT_MAX_SPOOL_MB * 1024**2).append
        return
    from backtrail.producers.recording.process_recorder import Recorder
    from backtrail.settings import load_settings

    recorder = Recorder(load_settings())
    yield recorder.settings.home, recorder.append
    recorder.leave()


def _write_the_end(begun: Begun, sink: Sink, status: int, signals: Sequence[Mapping[str, int]]) -> None:
    writer = Writer(StreamKey(begun.tenant, begun.run_id), sink, None, tier=begun.tier, writer_id=begun.writer)
    for each in signals:
        noted = ToolAction(SIGNALLED, "program", incidental=True)
        action = writer.emit(noted, [value_content("arguments", each, None)])
        seen = Observation(SIGNALLED, RETURNED, source=SIGNALLED)
        writer.emit(seen, [value_content("result", None, None)], link(EdgeKind.OBSERVED_BY, action))
    ending, value = exit_outcome(status)
    writer.emit(Outcome(ending=ending), [value_content("error" if status else "result", value, None)])
    writer.close()


def record_command(command: Sequence[str], options: Mapping[str, Any], *, to_stderr: bool) -> RecordedCommand:
    with _home_and_sink() as (home, sink), tempfile.TemporaryDirectory(prefix="backtrail-") as name:
        folder = Path(name)
        (folder / OPTIONS).write_text(json.dumps([command, options]), encoding="ascii")
        # A known seed lets a replay iterate over sets of text in the same order.
        seed = os.environ.get("PYTHONHASHSEED") or str(int.from_bytes(os.urandom(4)))
        own = {"BACKTRAIL_HOME": str(home), "PYTHONHASHSEED": seed} | bootstrap_environment(_PROGRAMS_SIDE, folder)
        try:
            child = subprocess.Popen(command, env=os.environ | own, stdout=2 if to_stderr else None)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        with Forwarder(child) as signals:
            status = child.wait()
        if not (folder / BEGUN).exists():
            return RecordedCommand(None, status)
        begun = Begun(*json.loads((folder / BEGUN).read_bytes()))
        try:
            obstacles = json.loads((folder / OBSTACLES).read_bytes())
        except (OSError, ValueError):
            obstacles = ["the program was killed, so the recording has no end"]
        _write_the_end(begun, sink, status, signals.noted)
    return RecordedCommand(begun, status, obstacles)
