"""The code that plays each agent: the candidate's, or the control's."""

import os
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError, InputError
from backtrail.evidence.verification import Verification
from backtrail.forensics.gating.rehearsing.scripts import agent_of
from backtrail.producers.recording.late_modules import recorded_modules
from backtrail.replay.host.released import stored_source, within, write_source
from backtrail.replay.host.written_secrets import put_secrets_back
from backtrail.replay.plan import Restored


def functions_in(flag: str, given: Sequence[str]) -> dict[str, str]:
    """By the agent's name, which is empty for a MODULE:FUNCTION alone."""
    functions = {name: function for name, _, function in (item.rpartition("=") for item in given)}
    if len(functions) < len(given):
        raise InputError(f"{flag} gives code for one agent twice; with several agents, each is NAME=MODULE:FUNCTION")
    return functions


def _fill_in(folder: Path, today: Path) -> None:
    """Links to today's data and settings, such as `.env`, which are no part of a stored release."""
    for entry in today.iterdir():
        own = folder / entry.name
        if own.is_dir() and not own.is_symlink() and entry.is_dir():
            _fill_in(own, entry)
        elif (
            not os.path.lexists(own)
            and entry.suffix not in (".py", ".pyc")
            and entry.name not in (".git", "__pycache__")
        ):
            own.symlink_to(entry)


class ReleasedCode:
    """Puts back each run's own source, once for each release. It runs with today's packages."""

    def __init__(self, deployment: Deployment, scratch: Path) -> None:
        self._deployment, self._scratch = deployment, scratch
        self._restored: dict[object, Restored] = {}
        self._lock = threading.Lock()

    def of(self, run: Verification) -> Restored:
        identity: tuple[object, ...] = (run.evidence.key.tenant, run.graph.task and run.graph.task.body.source_files)
        identity += tuple(recorded_modules(run.graph).items())
        with self._lock:
            if identity not in self._restored or not run.signed:
                try:
                    source = stored_source(self._deployment, run)
                except BacktrailError as error:
                    raise InputError(
                        f"name the unchanged code with --control, since it cannot be restored: {error}"
                    ) from None
                folder = Path(tempfile.mkdtemp(dir=self._scratch)).resolve()
                hashes, places = (
                    write_source(source, run, folder),
                    [str(within(folder, name)) for name in source.import_path],
                )
                put_back = put_secrets_back(source, folder, Path.cwd())
                hashes = {now: original for now, original in hashes.items() if original not in put_back.whole}
                _fill_in(folder, Path.cwd())
                self._restored[identity] = Restored(
                    python=sys.executable,
                    folder=str(folder),
                    import_path=places,
                    original_hashes=hashes,
                    with_other_secrets=put_back.changed,
                )
            return self._restored[identity]


@dataclass(frozen=True, eq=False)
class Side:
    name: str  # candidate or control
    functions: Mapping[str, str]
    command: Sequence[str] = ()
    released: ReleasedCode | None = None  # if so, the functions are looked for in each run's own source
    models: Mapping[str, str] = field(default_factory=dict)  # to ask, by the one that the code asks for, or "" for any

    def function_for(self, run: Verification, *, is_called: bool = False) -> str:
        """Code that names no agent is for the turns alone."""
        return self.functions.get(agent_of(run)) or ("" if is_called else self.functions.get("", ""))
