"""Records what a program writes into the files that it was given as its output, so that a replay can put it there."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from backtrail.common.peeking import peeking
from backtrail.producers.capture.file_rules import MAX_STORED_BYTES
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.producers.port.scope import entered


def _files_in(options: Mapping[str, Any]) -> dict[int, int]:
    """The size of each regular file among the outputs, by its descriptor."""
    sizes = {}
    for given in filter(None, (options.get("stdout"), options.get("stderr"))):
        with suppress(OSError, ValueError, AttributeError):
            descriptor = given if isinstance(given, int) else given.fileno()
            if descriptor > 2 and stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                sizes[descriptor] = status.st_size
    return sizes


def _gained(descriptor: int, start: int) -> bytes | None:
    """None if it is too much, or cannot be read. The descriptor itself may be open only for writing."""
    with entered(None), suppress(OSError), peeking(f"/proc/self/fd/{descriptor}") as file:
        file.seek(start)
        gained = file.read(MAX_STORED_BYTES + 1)
        return gained if len(gained) <= MAX_STORED_BYTES else None
    return None


def note_unrecorded_output(scope: Scope, program: ToolCall, options: Mapping[str, Any]) -> None:
    if scope.gateway.replay and not scope.parent and _files_in(options):
        scope.gateway.replay.assume(f"what {program.name} wrote into a file is not in the recording", degrades=True)


@contextmanager
def output_into_files(scope: Scope, program: ToolCall, options: Mapping[str, Any]) -> Iterator[None]:
    """Around a program that is run to its end."""
    sizes = {} if scope.parent else _files_in(options)
    try:
        yield
    finally:
        with contained("a program's output"):
            for number, (descriptor, size) in enumerate(sizes.items()):
                call = ToolCall("output", {"of": program.arguments, "file": number}, role="file", incidental=True)
                output = cross(scope, call, partial(_gained, descriptor, size), lambda: None)
                has_really_run = os.fstat(descriptor).st_size != size
                if scope.gateway.replay and not has_really_run:
                    if output is None:
                        note_unrecorded_output(scope, program, options)
                    else:
                        os.write(descriptor, output)
