"""A child program that has Backtrail records its own model calls, so it must not send them through its parent's relay."""

import os
from typing import Final

ORIGINALS: Final = "_BACKTRAIL_RELAYED"  # what the relay's address took the place of, as NAME=VALUE between spaces


def restore_relayed_variables() -> None:
    for name, _, value in (pair.partition("=") for pair in os.environ.pop(ORIGINALS, "").split()):
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)
