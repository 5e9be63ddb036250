"""What the rewritten code calls. It keeps each use of a library as a set of small facts, of which only keyed hashes leave.

A drawn id makes only the facts that hold it differ between replays, and so hides nothing else.
"""

import builtins
import operator
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import _GeneratorContextManagerBase
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from types import ModuleType
from typing import Any, Final

from backtrail.producers.port.origins import callers, is_users_frame
from backtrail.producers.port.scope import current, current_lane
from backtrail.replay.child.library_use.describing import Describer, Labels, address_of, named_arguments
from backtrail.replay.child.library_use.durations import note_an_assigned_limit, note_durations
from backtrail.replay.child.library_use.known import (
    COMPARED,
    MAY_BE_LEFT_OUT,
    OF_CONCURRENCY,
    Compared,
    is_passed_over,
)
from backtrail.replay.child.library_use.loading import Loading
from backtrail.replay.child.library_use.owners import (
    Callee,
    attributes_of,
    callee_of,
    is_data,
    library_of,
    library_of_a_class,
    name_of_a_class,
)
from backtrail.replay.child.library_use.rewriting import TRACER
from backtrail.replay.child.pieces import pieces_of
from backtrail.replay.plan import Durations, Plan, Use

_MAX_FACTS: Final = 20_000  # of one function or attribute; any more are folded into one
_MAX_PIECES: Final = 200  # of one argument
_FREE_NAME: Final = "a way to make a file or a folder that fails if it is there already"
_NOTHING: Final = Compared(frozenset())
_CHANGE_A_CONTAINER: Final = frozenset(("update", "setdefault", "pop", "clear", "append", "extend", "add", "remove"))
# These call a function that they are given, with the arguments that follow it.
_PASS_A_CALL_ON: Final = frozenset(("partial", "submit", "to_thread", "run_in_executor", "run_sync", "map", "add_task"))

Arguments = Iterable[tuple[str, Any]]


@dataclass
class _Lane:
    """What one thread or task has done so far."""

    effects: int = 0
    last_use: object = None
    effects_at_last_use: int = 0
    made: Counter[str] = field(default_factory=Counter)  # libraries' objects, by their classes
    blocks: dict[str, tuple[Callee, int]] = field(default_factory=dict)  # that are open, with the effects before each


@dataclass
class _Facts:
    library: str
    site: str
    may_be_left_out: bool
    of_form: set[str] = field(default_factory=set)
    of_data: set[str] = field(default_factory=set)
    overflow: int = 0


def _site() -> str:
    frame = next(filter(is_users_frame, callers(sys._getframe(1))), None)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def _needs_a_free_name(callee: Callee, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """A recording does not say whether what the run wrote was there before."""
    if callee.library not in ("io", "os", "pathlib") or callee.name not in ("open", "mkdir", "makedirs"):
        return False
    given = dict(named_arguments(function, args, options))
    return "x" in str(given.get("mode", "")) if callee.name == "open" else not given.get("exist_ok")


def _kind_of(owner: Any) -> str:
    return name_of_a_class(owner if issubclass(type(owner), type) else type(owner))


class Tracer:
    def __init__(self, plan: Plan) -> None:
        self._key, self._trusted = plan.fingerprint_key.encode()[:64], frozenset(plan.trusted_libraries)
        self._labels, self._lanes = Labels(), defaultdict[str, _Lane](_Lane)
        self._describer = Describer(self._labels)
        self._facts: dict[str, _Facts] = {}
        self.durations = Durations()
        self.loading = Loading(plan.function.partition(":")[0])

    def install(self) -> None:
        setattr(builtins, TRACER, self)
        self.loading.install()

    # What the rewritten code calls.

    def call(self, function: Any, /, *args: Any, **options: Any) -> Callable[[], Any]:
        self._note_call(function, args, options)
        return partial(operator.call, function, *args, **options)

    def made(self, result: Any) -> Any:
        if library_of_a_class(type(result)):
            self._labels.number(result, self._lane().made)
        return result

    def reading(self, owner: Any, name: str) -> Any:
        if (library := library_of_a_class(type(owner))) and not is_data(type(owner)):
            self._labels.note_attribute(owner, library, name)
            if self._is_watched(callee := Callee(library, name, owner)):
                self._add(callee, f"{self._title(callee)}, as it is read,", form=[""], data=(), is_optional=True)
        return owner

    def changing(self, owner: Any, name: str) -> Any:
        self._note_change(owner, name, ())
        return owner

    def setting(self, value: Any, owner: Any, name: str) -> Callable[[], None]:
        self._note_change(owner, name, [("value", value)])
        note_an_assigned_limit(self.durations, owner, name, value)
        return partial(setattr, owner, name, value)

    def putting(self, value: Any, owner: Any, key: Any) -> Callable[[], None]:
        self._note_change(owner, "__setitem__", [("key", key), ("value", value)])
        return partial(operator.setitem, owner, key, value)

    def entering(self, manager: Any, block: str) -> Any:
        is_a_generators = issubclass(type(manager), _GeneratorContextManagerBase)
        library = callee_of(attributes_of(manager).get("func")).library if is_a_generators else library_of(manager)
        if self._is_watched(callee := Callee(library, "with", manager)):
            self._note(callee, ())
            lane = self._lane()
            lane.blocks[block] = (callee._replace(receiver=type(manager)), lane.effects)
        return manager

    def leaving(self, block: str) -> None:
        if found := (lane := self._lane()).blocks.pop(block, None):
            self._note(found[0], [("side effects inside", lane.effects - found[1])])

    # What the replay calls.

    def note_effect(self) -> None:
        self._lane().effects += 1

    def so_far(self) -> dict[str, Use]:
        return {
            title: Use(
                library=facts.library,
                site=facts.site,
                of_form=" ".join(facts.of_form.copy()),
                of_data=" ".join([*facts.of_data.copy(), *([f"{facts.overflow:x}"] if facts.overflow else [])]),
                may_be_left_out=facts.may_be_left_out,
            )
            for title, facts in list(self._facts.items())
        }

    def _lane(self) -> _Lane:
        scope = current()
        return self._lanes[current_lane(scope).name if scope else ""]

    def _is_trusted(self, library: str) -> bool:
        return not library or library in self._trusted

    def _is_watched(self, callee: Callee) -> bool:
        return not (self._is_trusted(callee.library) or callee.name in COMPARED.get(callee.library, _NOTHING).members)

    @staticmethod
    def _may_be_left_out(callee: Callee) -> bool:
        return callee.name in MAY_BE_LEFT_OUT.get(callee.library, ())

    def _note_change(self, owner: Any, name: str, arguments: Arguments) -> None:
        if self._labels.containers and (held := self._labels.containers.get(address_of(owner))):
            callee = Callee(held[1], held[2])
        else:
            callee = Callee(library_of(owner), name, owner)
        if self._is_watched(callee):
            self._note(callee, arguments)

    def _note_call(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        callee = callee_of(function)
        note_durations(self.durations, function, callee, args, options)
        if function is setattr and len(args) == 3:
            self._note_change(args[0], str(args[1]), [("value", args[2])])
        elif function is getattr and len(args) > 1 and type(args[1]) is str:
            self.reading(args[0], args[1])
        elif type(callee.receiver) in (dict, list, set) and function.__name__ in _CHANGE_A_CONTAINER:
            self._note_change(callee.receiver, function.__name__, [("given", (args, options))])
        elif function is partial or callee.name in _PASS_A_CALL_ON:
            for place in [place for place, each in enumerate(args[:2]) if callable(each)][:1]:
                self._note_call(args[place], args[place + 1 :], options)
        if not self._is_trusted(callee.library) and _needs_a_free_name(callee, function, args, options):
            self._add(callee, _FREE_NAME, form=[callee.name == "open"], data=(), is_optional=True)
        if self._is_watched(callee):
            self._note(callee, named_arguments(function, args, options))
        elif not self._is_trusted(callee.library) and (options or len(args) > 1):
            self._note_rare_options(callee, named_arguments(function, args, options))

    def _note_rare_options(self, callee: Callee, arguments: Arguments) -> None:
        """Of a call that is otherwise compared whole. Its place among other uses does not count."""
        usual = COMPARED[callee.library].options
        for name, value in arguments:
            if not (name in usual or name in ("0", "1") or is_passed_over(callee.library, name)):
                title = f"the option {name} of {callee.library}"
                self._add(callee, title, form=[self._flag(value)], data=self._data_of(name, value, ""))

    @staticmethod
    def _title(callee: Callee) -> str:
        owner = callee.receiver
        if owner is None or issubclass(type(owner), ModuleType):
            return f"{callee.library}.{callee.name}"
        kind = _kind_of(owner)
        return (
            f"a `with` block of {callee.library}"
            if callee.name == "with"
            else f"{callee.library}'s {kind}.{callee.name}"
        )

    @staticmethod
    def _flag(value: Any) -> str:
        return repr(value) if value is None or type(value) is bool else ""

    def _data_of(self, name: str, value: Any, place: object) -> Iterator[object]:
        text = self._describer.text_of(value)
        yield name, text, place
        yield from ((name, piece) for piece in pieces_of(text)[:_MAX_PIECES])

    def _note(self, callee: Callee, arguments: Arguments) -> None:
        given = sorted(
            (each for each in arguments if not is_passed_over(callee.library, each[0])), key=operator.itemgetter(0)
        )
        title = self._title(callee)
        if callee.library in OF_CONCURRENCY:
            numbers = [
                (name, value) for name, value in given if type(value) in (bool, int) and _is_a_setting(callee, name)
            ]
            self._add(callee, title, form=[numbers], data=())
            return
        lane = self._lane()
        place = (lane.last_use, lane.effects - lane.effects_at_last_use, self._labels.of(callee.receiver))
        options = [(name, self._flag(value)) for name, value in given]
        if not self._may_be_left_out(callee):
            lane.last_use, lane.effects_at_last_use = (title, _kind_of(callee.receiver), options), lane.effects
        self._add(
            callee,
            title,
            [(place, options)],
            [fact for name, value in given for fact in self._data_of(name, value, place)],
        )

    def _add(
        self, callee: Callee, title: str, form: Iterable[object], data: Iterable[object], *, is_optional: bool = False
    ) -> None:
        """New code may leave out an optional use, but may not add one."""
        if (facts := self._facts.get(title)) is None:
            first = _Facts(callee.library, _site(), is_optional or self._may_be_left_out(callee))
            facts = self._facts.setdefault(title, first)  # another thread may have come first
        for kept, new in ((facts.of_form, form), (facts.of_data, data)):
            for fact in new:
                digest = blake2b(ascii(fact).encode(), digest_size=5, key=self._key).hexdigest()
                if len(kept) < _MAX_FACTS:
                    kept.add(digest)
                elif digest not in kept:
                    facts.overflow += int(digest, 16)


def _is_a_setting(callee: Callee, name: str) -> bool:
    """As a pool's size is, and an item that is put on a queue is not."""
    return callee.name[:1].isupper() or not (name.isdigit() or name == "item")


def tracer() -> Tracer | None:
    """This process's, if it traces."""
    return getattr(builtins, TRACER, None)
