"""Reads the arguments of `os`'s file functions, which the recorder's hooks and a replay's overlay must take alike."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Final

WRITING_FLAGS: Final = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def is_relative_to_a_descriptor(kwargs: Mapping[str, Any]) -> bool:
    return any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd"))


def has_an_opener(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """`args` are those of `open` that follow the mode."""
    return bool(kwargs.get("opener") or any(args[5:6]))
