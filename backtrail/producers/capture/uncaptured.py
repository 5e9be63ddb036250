"""Notices what a run does outside any boundary, so that it can say what it saw but could not capture."""

import sys
from collections.abc import Callable
from typing import Any, Final

from backtrail.producers.hooking.guard import callback
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import current, current_replay, process

WRAP_IT: Final = "Put the access in a function with `@backtrail.tool`, or name that function in the `tools` setting."
_WATCHED: Final = {
    "socket.connect": "socket",
    "socket.sendto": "socket",
    "subprocess.Popen": "subprocess",
    "os.system": "subprocess",
    "os.posix_spawn": "subprocess",
    "import": "",
    "os.putenv": "",
    "os.unsetenv": "",
    "sqlite3.connect": "sqlite",
    "sqlite3.connect/handle": "sqlite",
}
# By an audit event, the listener of the integration that captures it.
audit_listeners: dict[str, Callable[[str, tuple[Any, ...]], None]] = {}


def notice(what: str, remedy: str = WRAP_IT) -> None:
    """Inside a tool nothing is missed, since the tool's own result is what a replay needs."""
    if (scope := current()) and not scope.parent and not origin().is_housekeeping:
        scope.gateway.uncaptured(what, remedy)


def use_uncaptured(what: str, *, stops_a_replay: bool = True) -> None:
    """The code is about to reach the world in a way that is not captured. A recording says so, and so does a replay."""
    notice(what)
    if (replay := current_replay()) and (scope := current()) and not scope.parent:
        if stops_a_replay:
            replay.lack(f"{what}, which is not captured")
        replay.substituted(f"{what} is not captured, so it read today's data")


def report_use(owner: Any, name: str, what: str, *, stops_a_replay: bool = True) -> None:
    """Patch a function so that each call of it is a `use_uncaptured`."""

    @replace(owner, name)
    def _(function: Function) -> Function:
        def reported(*args: Any, **kwargs: Any) -> Any:
            use_uncaptured(what, stops_a_replay=stops_a_replay)
            return function(*args, **kwargs)

        return reported


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    """A boundary makes its own calls outside the run's scope, or inside a call, so those are not seen here."""
    if event in _WATCHED or event in audit_listeners:
        _saw(event, arguments)


@callback("Python's audit events")
def _saw(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "import":
        if prepare := process.before_import.get(arguments[0]):
            prepare()
    elif listener := audit_listeners.get(event):
        listener(event, arguments)
    elif not (what := _WATCHED[event]):
        process.environment_changes += 1
    elif what != "sqlite" or "sqlite" not in process.integrations:
        notice(what)


def install() -> None:
    sys.addaudithook(_hook)
