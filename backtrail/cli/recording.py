"""`record`."""

import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence

from backtrail.cli.terminal import printable, say_json
from backtrail.errors import BacktrailError, InputError
from backtrail.producers.recording.launching import RecordedCommand, record_command
from backtrail.schemas.keys import StreamKey, is_name


def checked_tenant(given: str | None) -> str | None:
    if given is not None and not is_name(given):
        raise InputError(f"tenant {given!r} must be 1 to 128 letters, digits and _.@-")
    return given


def _labels_in(pairs: Sequence[str]) -> dict[str, str]:
    if malformed := [pair for pair in pairs if not all(part.strip() for part in pair.partition("="))]:
        raise InputError(f"--label takes NAME=VALUE, not {malformed[0]!r}")
    return dict(pair.split("=", 1) for pair in pairs)


def _wants_a_trial(arguments: Namespace) -> bool:
    """A trial runs the program again, so it is made unasked only for a person, and where the kernel confines it."""
    if arguments.try_replay is not None:
        return bool(arguments.try_replay)
    if not sys.stderr.isatty():
        return False
    from backtrail.replay.child import sandbox

    return sandbox.is_available()


def _tried(key: StreamKey, command: Sequence[str], took_s: float) -> tuple[bool | None, Sequence[str]]:
    # A replay's modules are slow to load, and most recordings have no need of them.
    from backtrail.cli.opening import deployed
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


def _launcher_for(command: Sequence[str]) -> Callable[..., RecordedCommand]:
    program = os.path.basename(command[0])
    if program in ("npm", "npx", "pnpm", "yarn", "tsx", "ts-node", "bun", "deno"):
        raise InputError(f"{program} cannot be recorded; give the command for Node.js itself, such as `node agent.ts`")
    if program not in ("node", "nodejs"):
        return record_command
    from backtrail.producers.node.launching import record_node  # which a Python program need not wait for

    return record_node


def record(arguments: Namespace) -> int:
    """Exits as the program did, and keeps out of its standard output."""
    if not arguments.command:
        raise InputError("give the program after two dashes: backtrail record -- python agent.py")
    options = {"release": arguments.release, "tenant": checked_tenant(arguments.tenant), "tier": arguments.tier}
    options |= {"subjects": arguments.subject, "session": arguments.session, "labels": _labels_in(arguments.label)}
    started_s = time.monotonic()
    begun, status, obstacles = _launcher_for(arguments.command)(arguments.command, options, to_stderr=arguments.json)
    if begun is None:
        raise InputError(
            "nothing was recorded: the command must start a Python in which Backtrail is installed, without -I, -E or -S"
        )
    key, replayable = StreamKey(begun.tenant, begun.run_id), False if obstacles else None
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
        _say_whether_it_replays(key, begun.command, replayable, obstacles)
    return status if status >= 0 else 128 - status
