"""Records where a whole program ran, so that its paths still match when it is replayed somewhere else."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.schemas.bodies import PLACES

_TEMPORARY: Final = "temporary place"
PLACE_CALLS: Final = (PLACES, _TEMPORARY)


def _note(scope: Scope, call: ToolCall, places: Mapping[str, str]) -> None:
    recorded = cross(scope, call, lambda: dict(places), dict)
    if replay := scope.gateway.replay:
        for name in (name for name in places if isinstance(recorded.get(name), str)):
            # The system's temporary folder is too common a word to be respelled in answers.
            replay.relocate({recorded[name]: places[name]}, in_answers=name != "temporary")


def record_places(scope: Scope) -> None:
    places = {}
    with suppress(OSError):  # the current folder is gone
        places["folder"] = os.getcwd()
        places |= {"home": os.path.expanduser("~"), "python": sys.prefix}
        places["temporary"] = os.environ.get("TMPDIR", "").rstrip("/") or "/tmp"
    _note(scope, ToolCall(PLACES, {}, role="file", incidental=True), places)


def record_temporary(scope: Scope, path: str) -> None:
    """`tempfile` has just made this file or folder, under a name that no replay will draw again."""
    _note(
        scope, ToolCall(_TEMPORARY, {"suffix": os.path.splitext(path)[1]}, role="file", incidental=True), {"path": path}
    )
