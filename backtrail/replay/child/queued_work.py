"""Notices work that a run puts on a queue for somebody else, such as a thread that the program started long before.

That work belongs to no run, so its side effects are not recorded and cannot be compared.
"""

import queue
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from backtrail.producers.hooking.guard import hooks_caller
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.port.origins import Party, callers, party_of


class QueuedWork:
    def __init__(self) -> None:
        self._others: set[threading.Thread] | None = None  # the threads that were there when the run began
        self._own_queues: set[int] = set()
        self._left: Counter[int] = Counter()  # by a queue's id, what the run has put there and not taken

    def begin_the_run(self) -> None:
        self._others = set(threading.enumerate()) - {threading.current_thread()}

    @property
    def is_any_left(self) -> bool:
        return any(count > 0 for count in self._left.values())

    def _is_in_the_run(self) -> bool:
        return self._others is not None and threading.current_thread() not in self._others

    def _making(self, init: Function) -> Function:
        def watched(made: Any, *args: Any, **kwargs: Any) -> None:
            init(made, *args, **kwargs)
            if self._is_in_the_run():
                self._own_queues.add(id(made))

        return watched

    def _counting(self, change: int, method: Function) -> Function:
        def watched(used: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(used, *args, **kwargs)
            if self._is_in_the_run() and id(used) not in self._own_queues:
                parties = (
                    party_of(frame) for frame in callers(hooks_caller()) if not _is_a_queues(frame.f_code.co_filename)
                )
                if next((party for party in parties if party is not Party.BACKTRAIL), None) is Party.USER:
                    self._left[id(used)] += change
            return result

        return watched

    def _watch(self, cls: type, put: str, get: str) -> None:
        hooks: dict[str, Callable[[Function], Function]] = {
            "__init__": self._making,
            put: partial(self._counting, 1),
            get: partial(self._counting, -1),
        }
        for name, hook in hooks.items():
            replace(cls, name)(hook)

    def install(self) -> None:
        vars(queue)["SimpleQueue"] = _SimpleQueue
        for cls in (queue.Queue, _SimpleQueue):
            self._watch(cls, "put", "get")
        wrapt.register_post_import_hook(lambda module: self._watch(module.Queue, "put_nowait", "get_nowait"), "asyncio")


def _is_a_queues(file: str) -> bool:
    return file.endswith(("/queue.py", "/asyncio/queues.py"))


class _SimpleQueue(queue.SimpleQueue[Any]):
    """The native class cannot be patched, and its `nowait` methods do not go through the others."""

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get_nowait(self) -> Any:
        return self.get(block=False)
