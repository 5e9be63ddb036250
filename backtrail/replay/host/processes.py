"""What a replay's process is given, however it is started."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from backtrail.errors import InputError
from backtrail.replay.host.witness import KernelWitness
from backtrail.replay.plan import Plan
from backtrail.schemas.wire.bundle import Bundle, pack


def prepare_folder(folder: Path, plan: Plan, bundle: Bundle) -> Path:
    """The process reads `plan` and `bundle`, and may write only within `out`."""
    (folder / "out" / "scratch").mkdir(parents=True)
    (folder / "plan").write_text(plan.model_dump_json(), encoding="utf-8")
    (folder / "bundle").write_bytes(pack(bundle))
    return folder


def start(
    command: Sequence[str],
    folder: Path,
    plan: Plan,
    variables: Mapping[str, str],
    witness: KernelWitness,
    *,
    stdin: int | None = subprocess.DEVNULL,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    output = subprocess.DEVNULL if plan.quiet else 2  # the agent's own output must stay out of --json
    child = subprocess.Popen(
        command,
        env={**variables, **witness.variables, "TMPDIR": str(folder / "out" / "scratch")},
        cwd=plan.release.folder if plan.release else None,
        stdin=stdin,
        stdout=output,
        stderr=output,
        start_new_session=True,
        pass_fds=[witness.descriptor, *pass_fds],
    )
    witness.begin()
    return child


def end_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def too_slow(timeout_s: float) -> InputError:
    return InputError(f"the replay did not end within {timeout_s:g} s; raise --timeout if it needs longer")
