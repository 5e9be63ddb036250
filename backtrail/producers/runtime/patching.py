"""The one way in which hooks are put in place."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def replace(owner: Any, name: str) -> Callable[[Callable[[Function], Function]], None]:
    """Decorates a function that takes the original and returns its replacement. Raises if there is no original."""

    def apply(make: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        if not getattr(original, "_backtrail", False):  # one library may be imported under two names
            replacement: Any = functools.wraps(original)(make(original))
            replacement._backtrail = True
            setattr(owner, name, replacement)

    return apply
