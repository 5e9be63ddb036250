"""Finds the user's own code on the stack."""

import os
import sys
from types import FrameType

from backtrail.common.ownership import is_users


def is_users_frame(frame: FrameType) -> bool:
    file = frame.f_globals.get("__file__")  # not the code's own, which is "<string>" in a dataclass's __init__
    return is_users(file) if isinstance(file, str) else frame.f_globals.get("__name__") == "__main__"


def call_site() -> str:
    """The innermost line of the user's code on the stack."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        code = frame.f_code
        if is_users(code.co_filename):
            return f"{code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno} in {code.co_name}"
        frame = frame.f_back
    return ""
