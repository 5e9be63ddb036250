"""Takes the patches of the clock out of the way while another library patches the same functions.

time-machine writes into the C structures of whatever it finds under `time.time` and `datetime.now`, and so crashes the
process if it finds a hook. freezegun looks for the real functions by their identity. Both look when they are imported,
and again each time that they set the clock. A run that overlaps such a time says that its clock was not captured.
"""

import datetime
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import BuiltinFunctionType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import users_modules
from backtrail.producers.hooking.interpreter import set_member
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.port.scope import current_replay, process

_UNKNOWN_LIBRARY: Final = "another library"


class Swap(NamedTuple):
    owner: Any  # a module, or a built-in class
    name: str
    real: Any
    hook: Any

    def exchange(self, old: Any, new: Any) -> None:
        """What someone else has put there meanwhile is left alone."""
        if vars(self.owner).get(self.name) is old:
            (set_member if isinstance(self.owner, type) else setattr)(self.owner, self.name, new)


def rebind(modules: Iterable[Any], pairs: Iterable[tuple[Any, Any]]) -> None:
    """Change the names that these modules took by `from time import time`, from the first of a pair to the second."""
    new_by_id = {id(old): new for old, new in pairs}
    for members in (getattr(module, "__dict__", None) for module in modules):
        if type(members) is dict:
            members.update({n: new_by_id[id(value)] for n, value in list(members.items()) if id(value) in new_by_id})


def _gap(library: str) -> str:
    return f"reads of the clock while {library} patches it"


class SharedClock:
    def __init__(self, make_swaps: Callable[[], Sequence[Swap]]) -> None:
        self._make_swaps = make_swaps
        self._swaps: Sequence[Swap] = ()
        self._holders: set[str] = set()  # the libraries that have the clock now
        self._are_aliases_patched = False
        self._mutex = threading.RLock()

    def patch(self, _: object = None) -> None:
        with self._mutex:
            for module in ("_time_machine", "freezegun.api"):
                process.before_import.setdefault(module, partial(self._step_aside, f"the import of {module}"))
            if self._holders:
                return
            if not self._swaps:
                if not isinstance(time.time, BuiltinFunctionType) or datetime.datetime.__module__ != "datetime":
                    process.left_to_others[_gap(_UNKNOWN_LIBRARY)] = math.inf
                    return
                self._swaps = self._make_swaps()
            for swap in self._swaps:
                swap.exchange(swap.real, swap.hook)
            if not self._are_aliases_patched:
                self._are_aliases_patched = True
                rebind(users_modules(), ((swap.real, swap.hook) for swap in self._swaps))

    def _step_aside(self, library: str) -> None:
        with self._mutex:
            self._holders.add(library)
            process.left_to_others[_gap(library)] = math.inf
            for swap in self._swaps:
                swap.exchange(swap.hook, swap.real)

    def _imported(self, module: str) -> None:
        """An import is over too soon to be worth a notice."""
        with self._mutex:
            self._holders.discard(f"the import of {module}")
            process.left_to_others.pop(_gap(f"the import of {module}"), None)
            self.patch()

    def _hand_over(self, library: str) -> None:
        self._step_aside(library)
        if replay := current_replay():
            replay.substituted(f"{library} set the clock, so reads of it were not replayed")

    def _take_back(self, library: str) -> None:
        with self._mutex:
            self._holders.discard(library)
            process.left_to_others[_gap(library)] = next(process.run_numbers)
            self.patch()

    def share_with_time_machine(self, module: Any) -> None:
        """If this raises, as for a version with other functions, the clock is never taken back."""

        def patching(patch: Function) -> Function:
            def stepping_aside() -> Any:
                self._hand_over("time-machine")
                return patch()

            return stepping_aside

        def unpatching(unpatch: Function) -> Function:
            def taking_back() -> None:
                self._step_aside("time-machine")
                unpatch()
                self._take_back("time-machine")

            return taking_back

        self._step_aside("the import of _time_machine")
        replace(module, "patch")(patching)
        replace(module, "unpatch")(unpatching)
        if getattr(sys.modules.get("time_machine"), "traveller_stack", None):
            self._hand_over("time-machine")
        self._imported("_time_machine")

    def share_with_freezegun(self, module: Any) -> None:
        def starting(start: Function) -> Function:
            def stepping_aside(freezer: Any) -> Any:
                self._hand_over("freezegun")
                if not module.freeze_factories:
                    self._are_aliases_patched = False
                    rebind(list(sys.modules.values()), ((swap.hook, swap.real) for swap in self._swaps))
                return start(freezer)

            return stepping_aside

        def stopping(stop: Function) -> Function:
            def taking_back(freezer: Any) -> None:
                stop(freezer)
                if not module.freeze_factories:
                    self._take_back("freezegun")

            return taking_back

        self._step_aside("the import of freezegun.api")
        replace(module._freeze_time, "start")(starting)
        replace(module._freeze_time, "stop")(stopping)
        if module.freeze_factories:
            self._hand_over("freezegun")
        self._imported("freezegun.api")
