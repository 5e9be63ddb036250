"""The variables that the agent's own code gives to a program: in `env`, or by changing `os.environ` beforehand."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Final

from backtrail.producers.redaction.secret_names import is_secret_variable
from backtrail.schemas.keys import short_hash

VARIABLE: Final = "variable "  # begins the name of a circumstance
_MAX_VARIABLES: Final = 200
_SET_BY_US_OR_PYTHON: Final = ("BACKTRAIL_", "_BACKTRAIL_", "PYTHONPATH", "LC_CTYPE")


@cache
def _at_the_start() -> Mapping[str, str] | None:
    """As the kernel has them, since code may have changed `os.environ` before Backtrail was loaded.

    None where it does not say, or where the process has written its title over them.
    """
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        found = {name: value for name, sign, value in pairs if sign}
        return found if "PATH" in found else None
    return None


def is_compared(name: str, value: str) -> bool:
    """Secrets and paths differ from one machine to the next."""
    is_a_path = "/" in value and "://" not in value and (value.startswith(("/", "~")) or ":/" in value)
    return not (is_a_path or is_secret_variable(name) or name.startswith(_SET_BY_US_OR_PYTHON))


def hash_of_variable(name: str) -> str:
    return short_hash(os.environ[name]) if name in os.environ else "(unset)"


def variables_given(env: Mapping[Any, Any] | None) -> dict[str, str]:
    """As circumstances, by their hashes. `env` is `Popen`'s."""
    given = {
        os.fsdecode(name): os.fsdecode(value) for name, value in (env or {}).items() if isinstance(value, str | bytes)
    }
    own = sorted(
        f"{name}={value}" for name, value in given.items() if os.environ.get(name) != value and is_compared(name, value)
    )
    found = {"variables": short_hash("\0".join(own))} if own else {}
    start, now = _at_the_start(), dict(os.environ)
    names = sorted(given if env is not None else {*now, *(start or ())})
    changed = [name for name in names if start is not None and start.get(name) != now.get(name)]
    kept = [name for name in changed if is_compared(name, now.get(name, ""))][:_MAX_VARIABLES]
    return found | {f"{VARIABLE}{name}": hash_of_variable(name) for name in kept}
