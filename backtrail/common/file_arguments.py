"""Reads the arguments of `os`'s file functions, which the recorder's hooks and a replay's overlay must take alike."""

import os
from collections.abc import Mapping
from typing import Any, Final

WRITING_FLAGS: Final = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def is_relative_to_a_descriptor(kwargs: Mapping[str, Any]) -> bool:
    return any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd"))
