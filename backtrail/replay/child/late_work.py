"""Finds the threads and tasks that a run leaves running. In a server they would go on, and a replay ends without them."""

import asyncio
import inspect
import sys
import threading
import time
from collections.abc import Collection
from types import FrameType
from typing import Final

from backtrail.common.ownership import is_users
from backtrail.producers.port.origins import callers, is_users_frame

_LOOKS: Final = 50
_BETWEEN_LOOKS_S: Final = 0.02


def _runs_the_users_code(thread: threading.Thread, innermost: FrameType | None) -> bool:
    """A timer holds its function back, so that function is not yet on the thread's stack."""
    is_a_timer = isinstance(thread, threading.Timer) and not thread.finished.is_set()
    return is_a_timer or (innermost is not None and any(map(is_users_frame, callers(innermost))))


def _is_any_busy(before: Collection[threading.Thread]) -> bool:
    frames = sys._current_frames()
    started = (thread for thread in threading.enumerate() if thread not in before)
    return any(_runs_the_users_code(thread, frames.get(thread.ident or 0)) for thread in started)


def threads_under_way(before: Collection[threading.Thread]) -> list[str]:
    """Of the threads that were not there `before`. A pool's idle workers and a library's own threads do not count.

    One that has just handed over its result is given a moment to end. What it does meanwhile is still compared.
    """
    for _ in range(_LOOKS):
        if not _is_any_busy(before):
            return []
        time.sleep(_BETWEEN_LOOKS_S)
    return ["a thread"]


def tasks_under_way() -> list[str]:
    if not asyncio._get_running_loop():  # trio lets no task outlive the function that started it
        return []
    others = (task for task in asyncio.all_tasks() - {asyncio.current_task()} if not task.cancelling())
    codes = (getattr(task.get_coro(), "cr_code", None) for task in others)
    names = {f"the task {code.co_name}" for code in codes if code and is_users(code.co_filename)}
    timers = (timer for timer in getattr(asyncio.get_running_loop(), "_scheduled", ()) if not timer.cancelled())
    codes = (getattr(inspect.unwrap(getattr(t._callback, "func", t._callback)), "__code__", None) for t in timers)
    return sorted(names | {f"the timer for {code.co_name}" for code in codes if code and is_users(code.co_filename)})
