"""Says, from the stack, on whose behalf a call is made: the user's own code, a library, or something that is not the agent."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum, auto
from itertools import takewhile
from types import FrameType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import is_users
from backtrail.producers.integration import integrations
from backtrail.remembering import remembered


def is_users_globals(names: Mapping[str, Any]) -> bool:
    file = names.get("__file__")
    return is_users(file) if isinstance(file, str) else names.get("__name__") == "__main__"


def is_users_frame(frame: FrameType) -> bool:
    """As `is_users_globals`, which would be one more call for every frame of every stack."""
    file = frame.f_globals.get("__file__")  # not the code's own file, which is "<string>" in a dataclass's __init__
    return is_users(file) if isinstance(file, str) else frame.f_globals.get("__name__") == "__main__"


def _within_the_application(launcher: FrameType, innermost: FrameType) -> FrameType:
    """An installed command only calls its package, so the innermost frame of that package says more."""
    frames = list(takewhile(lambda frame: frame is not launcher, callers(innermost)))
    packages = [module_of(frame).partition(".")[0] for frame in frames]
    is_an_application = frames and party_of(frames[-1]) is Party.LIBRARY
    return frames[packages.index(packages[-1])] if is_an_application else launcher


# Set where the user's code runs in another process, such as that of Node.js.
carried_site: ContextVar[str | None] = ContextVar("backtrail.site", default=None)


def call_site() -> str:
    """The innermost line of the user's code on the stack."""
    if (carried := carried_site.get()) is not None:
        return carried
    innermost = sys._getframe(2)
    frame: FrameType | None = innermost
    passed = None  # the variables of a module that is not the user's; most frames are of the same one as the last
    while frame:
        if frame.f_globals is passed or not is_users_frame(frame):
            passed = frame.f_globals
        elif is_users((code := frame.f_code).co_filename):  # `f_code` runs every audit hook
            if not code.co_filename.endswith(".py") and os.path.basename(os.path.dirname(code.co_filename)) == "bin":
                frame = _within_the_application(frame, innermost)
                code = frame.f_code
            return f"{code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno} in {code.co_name}"
        frame = frame.f_back
    return ""


class Party(Enum):
    USER = auto()
    BACKTRAIL = auto()
    PLUMBING = auto()  # the standard library, and the conduits that integrations name
    IMPORT = auto()
    BYSTANDER = auto()
    LIBRARY = auto()


_PASSING_ON: Final = (Party.PLUMBING, Party.BACKTRAIL)
_HOUSEKEEPING: Final = (Party.BYSTANDER, Party.IMPORT)
# SDKs have these ask a program such as `uname` about the machine.
SELF_DESCRIPTION: Final = ("platform", "uuid", "ctypes.util")


def _is_within(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


@remembered(8192)
def _party_of_module(module: str) -> Party:
    if module.startswith(("importlib._bootstrap", "_frozen_importlib")):
        return Party.IMPORT
    if module in SELF_DESCRIPTION or any(_is_within(module, each.bystanders) for each in integrations()):
        return Party.BYSTANDER
    if _is_within(module, ["backtrail"]):
        return Party.BACKTRAIL
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    if is_standard or not module or any(_is_within(module, each.conduits) for each in integrations()):
        return Party.PLUMBING
    return Party.LIBRARY


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if isinstance(name, str) else ""


def party_of(frame: FrameType) -> Party:
    """As `is_users_frame` and `module_of` would tell, in one call."""
    names = frame.f_globals
    file, module = names.get("__file__"), names.get("__name__")
    if is_users(file) if isinstance(file, str) else module == "__main__":
        return Party.USER
    return _party_of_module(module if isinstance(module, str) else "")


def callers(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


class Origin(NamedTuple):
    """What lies between a call and the innermost frame of the user's own code."""

    library: str = ""  # the innermost line of a library that is no mere conduit
    is_housekeeping: bool = False  # a bystander made it, or a library did while it was being imported


# Set where a call is carried out on another thread than the one that asked for it.
carried_origin: ContextVar[Origin | None] = ContextVar("backtrail.origin", default=None)


def origin(innermost: FrameType | None = None) -> Origin:
    if carried := carried_origin.get():
        return carried
    library, passed = "", None
    for frame in callers(innermost):
        if frame.f_globals is passed:  # of the same module as the last
            continue
        party, passed = party_of(frame), frame.f_globals
        if party is Party.USER:
            break
        if not library and party not in _PASSING_ON:
            library = f"{module_of(frame)}:{frame.f_lineno}"
        if party in _HOUSEKEEPING:
            return Origin(library, is_housekeeping=True)
    return Origin(library)


def is_importing() -> bool:
    """Whether any module is being imported, the user's own included."""
    return any(module_of(frame).startswith("importlib._bootstrap") for frame in callers())


def is_called_from(package: str, functions: Collection[str]) -> bool:
    return any(f.f_code.co_name in functions and _is_within(module_of(f), [package]) for f in callers())
