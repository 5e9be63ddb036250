"""Tells the user's own code from libraries."""

import os
import sys
import sysconfig
from functools import lru_cache
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_PACKAGE, "demo", "")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen")

installed_agents: set[str] = set()  # folders of agents that were themselves installed as packages


@lru_cache(maxsize=8192)
def is_users(file: str) -> bool:
    if file.startswith((_DEMO, *installed_agents)):
        return True
    return not (file.startswith((_PACKAGE, *_STANDARD)) or "site-packages" in file or "dist-packages" in file)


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
