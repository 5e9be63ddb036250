"""Notes which of the user's code a replay loads and enters, for the gate."""

import os
import sys
import threading
from types import FrameType

from backtrail.common.ownership import users_modules
from backtrail.producers.port.origins import is_users_frame

functions_entered: set[str] = set()  # by name


def _note(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and is_users_frame(frame):
        functions_entered.add(frame.f_code.co_name)


def note_functions() -> None:
    """This makes the replay several times slower."""
    threading.setprofile(_note)
    sys.setprofile(_note)


def users_files() -> list[str]:
    """Python takes `__file__` from the main module as the program ends, but leaves its loader."""
    modules = list(map(vars, users_modules()))
    files = (each.get("__file__") or getattr(each.get("__loader__"), "path", None) for each in modules)
    return sorted({os.path.abspath(file) for file in files if isinstance(file, str)})
