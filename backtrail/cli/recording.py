"""`record` and `import`."""

import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Sequence

from backtrail.cli.opening import deployed
from backtrail.cli.terminal import printable, say, say_json
from backtrail.common.progress import tracked
from backtrail.errors import BacktrailError, InputError
from backtrail.producers.importers import read_runs
from backtrail.producers.importers.transcript import Target, write_reward
from backtrail.producers.recording.command import record_command
from backtrail.producers.recording.process_recorder import Recorder
from backtrail.replay.child import sandbox
from backtrail.schemas.keys import StreamKey, is_name
from backtrail.settings import Settings, load_settings
from backtrail.wording import counted


def _tenant(settings: Settings, given: str | None) -> str:
    if given is not None and not is_name(given):
        raise InputError(f"tenant {given!r} must be 1 to 128 letters, digits and _.@-")
    return given or settings.own_tenant


def _labels_in(pairs: Sequence[str]) -> dict[str, str]:
    if malformed := [pair for pair in pairs if not all(part.strip() for part in pair.partition("="))]:
        raise InputError(f"--label takes NAME=VALUE, not {malformed[0]!r}")
    return dict(pair.split("=", 1) for pair in pairs)


def _wants_a_trial(arguments: Namespace) -> bool:
    """A trial runs the program again, so it is made unasked only for a person, and where the kernel confines it."""
    if arguments.try_replay is not None:
        return bool(arguments.try_replay)
    return sys.stderr.isatty() and sandbox.is_available()


def _tried(key: StreamKey, command: Sequence[str], took_s: float) -> tuple[bool | None, Sequence[str]]:
    # A replay's modules are slow to load, and most recordings have no need of them.
    from backtrail.replay.host.trial import try_replay

    if sys.stderr.isatty():
        print("backtrail: trying a replay; --no-try leaves this out", file=sys.stderr)
    try:
        with deployed(catch_up=False) as deployment:
            return try_replay(deployment, key, command, took_s=took_s)
    except BacktrailError as error:
        return None, [str(error)]
    except KeyboardInterrupt:  # the run is recorded, and the program's own exit status still stands
        return None, ["it was interrupted"]


def _say_whether_it_replays(
    key: StreamKey, command: Sequence[str], replayable: bool | None, obstacles: Sequence[str]
) -> None:
    lines, replay = [f"recorded run {key.run_id}"], f"backtrail replay {key.run_id[:12]} -- {shlex.join(command)}"
    if replayable:
        lines.append(f"it can be replayed: {replay}")
    elif replayable is False:
        lines += ["it cannot be replayed in full:", *(f"- {obstacle}" for obstacle in obstacles)]
    else:
        lines += [f"the trial replay could not be made: {obstacle}" for obstacle in obstacles]
        lines.append(f"to see whether it replays: {replay}")
    print("\n".join(f"backtrail: {printable(line)}" for line in lines), file=sys.stderr)


def record(arguments: Namespace) -> int:
    """Exits as the program did, and keeps out of its standard output."""
    if not arguments.command:
        raise InputError("give the program after two dashes: backtrail record -- python agent.py")
    settings = load_settings()
    options = {"release": arguments.release, "tenant": _tenant(settings, arguments.tenant), "tier": arguments.tier}
    recorder = Recorder(settings)
    options |= {"subjects": arguments.subject, "session": arguments.session, "labels": _labels_in(arguments.label)}
    started_s = time.monotonic()
    key, status, obstacles = record_command(recorder, arguments.command, options, to_stderr=arguments.json)
    recorder.leave()
    if key is None:
        raise InputError(
            "nothing was recorded: the command must start a Python in which Backtrail is installed, without -I, -E or -S"
        )
    replayable = False if obstacles else None
    if not obstacles and _wants_a_trial(arguments):
        replayable, obstacles = _tried(key, arguments.command, time.monotonic() - started_s)
    if arguments.json:
        say_json(
            {
                "run_id": key.run_id,
                "tenant": key.tenant,
                "exit_status": status,
                "replayable": replayable,
                "obstacles": obstacles,
            }
        )
    else:
        redactor = recorder.redactor()
        shown = [
            redactor.scrub(os.fsencode(word)).decode(errors="replace") for word in redactor.command(arguments.command)
        ]
        _say_whether_it_replays(key, shown, replayable, obstacles)
    return status if status >= 0 else 128 - status


def import_files(arguments: Namespace) -> int:
    """Every file is checked before any is imported."""
    runs = [(path, run) for path in arguments.files for run in read_runs(path)]
    results = []
    with deployed() as deployment:
        tenant, seen = _tenant(deployment.settings, arguments.tenant), set()
        with deployment.journal.spooling() as sink:
            target = Target(tenant, sink, deployment.journal.redactor, deployment.settings.tier)
            for path, run in tracked(runs, "importing"):
                key = StreamKey(tenant, run.run_id)
                new = run.run_id not in seen and not deployment.store.holds(key)
                if new:
                    run.write(target)
                elif run.format == "otlp":  # another file may hold more spans of the same trace
                    run.write(target._replace(stored_spans={e.span_id for e in deployment.store.load(key).events}))
                if run.reward is not None:
                    write_reward(run.run_id, run.reward, target)
                seen.add(run.run_id)
                results.append({"file": str(path), "format": run.format, "run_id": run.run_id, "new": new})
        deployment.catch_up()
    if arguments.json:
        say_json(results)
    for path in () if arguments.json else dict.fromkeys(map(str, arguments.files)):
        own = [result for result in results if result["file"] == path]
        known = sum(not result["new"] for result in own)
        say(f"{path}: {counted(len(own), 'run')} ({own[0]['format']})" + (f", {known} already there" if known else ""))
    return 0
