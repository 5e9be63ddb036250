"""Notices what a run does outside any boundary, so that it can say what it saw but could not capture."""

import sys
from typing import Any, Final

from backtrail.producers.runtime.frames import is_users_frame
from backtrail.producers.runtime.process_recorder import changes
from backtrail.producers.runtime.scope import current

_WATCHED: Final = {
    "socket.connect": "socket",
    "socket.sendto": "socket",
    "subprocess.Popen": "subprocess",
    "os.system": "subprocess",
    "os.posix_spawn": "subprocess",
    "sqlite3.connect": "sqlite",
    "os.putenv": "",
    "os.unsetenv": "",
}
_SELF_DESCRIPTION: Final = ("platform", "uuid", "ctypes.util")


def is_self_description() -> bool:
    """Whether the standard library is asking a program such as `uname` about this machine, as SDKs have it do."""
    frame = sys._getframe(1).f_back
    while frame and not is_users_frame(frame):
        if frame.f_globals.get("__name__") in _SELF_DESCRIPTION:
            return True
        frame = frame.f_back
    return False


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _WATCHED:
        return
    if not (what := _WATCHED[event]):
        changes.environment += 1
    elif (scope := current()) and not scope.parent and not is_self_description():
        scope.gateway.uncaptured(what)


def install() -> None:
    sys.addaudithook(_hook)
