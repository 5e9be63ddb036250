"""Notes which of the user's code a replay loads and enters, for the gate."""

import os
import sys
import threading
from types import FrameType

from backtrail.common.ownership import file_of_module, users_modules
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
    files = (file_of_module(vars(module)) for module in users_modules())
    return sorted({os.path.abspath(file) for file in files if isinstance(file, str)})
