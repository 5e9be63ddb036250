"""How much memory this process may take, and how it comes by it."""

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import Final

_CGROUP_LIMITS: Final = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_M_ARENA_MAX: Final = -8  # from malloc.h


def limit_bytes() -> int:
    """The least of the machine's memory, its container's and `ulimit`'s."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def share_one_heap() -> None:
    """For a process whose threads take turns with large buffers. Call it before they start.

    glibc gives each thread a heap of its own, and what one has freed another cannot use, so their peaks would add up.
    """
    import ctypes

    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
