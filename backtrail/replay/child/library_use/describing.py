"""Puts a library's arguments into words that are the same in two replays of the same code, wherever that code lies."""

import inspect
import os
import re
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any, Final
from uuid import UUID

from backtrail.replay.child.library_use.owners import attributes_of, is_data, library_of, name_of_a_class

_MAX_DEPTH: Final = 6
_MAX_VALUES: Final = 2000  # in one argument
_MAX_LABELS: Final = 100_000
_PLAIN: Final = (bool, int, float, str, bytes, bytearray, Decimal, UUID, timedelta)
_CONTAINERS: Final = (dict, list, set)
_FOLDERS: Final = re.compile(r"""(?:(?<![\w.:/])|(?<=:///))/(?:[^/\s'"]++/)+""")  # of an absolute path
address_of: Final = object.__hash__  # as `id`, which would run every audit hook


def named_arguments(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """One whose name is not known is named by its place."""
    names: list[str] = []
    with suppress(Exception):  # it may have no signature
        parameters = inspect.signature(function).parameters.values() if args else ()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    yield from zip([*names, *map(str, range(len(names), len(args)))], args, strict=False)
    yield from options.items()


def _is_inherited(key: Any, item: Any) -> bool:
    """A copy of the environment holds variables, such as PYTHONPATH, that each replay is given anew."""
    return type(key) is type(item) is str and key.isupper() and os.environ.get(key) == item


class Labels:
    """Tells one of a library's objects from another, by where the code got it. It keeps none of them alive."""

    def __init__(self) -> None:
        self._labels: dict[int, tuple[weakref.ref[Any], str]] = {}
        self.containers: dict[int, tuple[object, str, str]] = {}  # that a library's object holds: with library and name

    def number(self, made: Any, counts: Counter[str]) -> None:
        if not self.of(made):
            counts[kind := name_of_a_class(type(made))] += 1
            self.give(made, f"{kind} {counts[kind]}")

    def give(self, value: Any, label: str) -> None:
        with suppress(TypeError):  # it allows no weak reference
            if len(self._labels) < _MAX_LABELS:
                self._labels[address_of(value)] = (weakref.ref(value), label)

    def note_attribute(self, owner: Any, library: str, name: str) -> None:
        held = attributes_of(owner).get(name)
        if type(held) in _CONTAINERS and len(self.containers) < _MAX_LABELS:
            self.containers[address_of(held)] = (held, library, name)
        elif library_of(held) and not self.of(held):
            self.give(held, f"{name} of {self.of(owner)}")

    def of(self, value: Any) -> str:
        reference, label = self._labels.get(address_of(value), (None, ""))
        return label if reference and reference() is value else ""


class Describer:
    def __init__(self, labels: Labels) -> None:
        self._labels, self._left = labels, 0
        self._own_folder = re.compile(rf"{re.escape(os.getcwd())}(?![\w./-])")

    def text_of(self, value: Any) -> str:
        """The stored source runs in another folder, so of an absolute path only the last name counts."""
        self._left = _MAX_VALUES
        with suppress(Exception):  # as when another thread changes it
            return _FOLDERS.sub("", self._own_folder.sub(".", self._described(value, _MAX_DEPTH)))
        return ""

    def _described(self, value: Any, depth: int) -> str:
        kind, self._left = type(value), self._left - 1
        if value is None or self._left < 0 or not depth:
            return "None"
        if issubclass(kind, Enum):
            return self._described(value._value_, depth - 1)
        if plain := next((each for each in _PLAIN if issubclass(kind, each)), None):
            return plain.__repr__(value)
        if issubclass(kind, date | time | PurePath):
            return repr(str(value))
        if issubclass(kind, dict):
            own = (pair for pair in islice(dict.items(value), _MAX_VALUES) if not _is_inherited(*pair))
            keyed = [(self._described(key, depth - 1), item) for key, item in own]
            keyed.sort(key=lambda pair: pair[0])
            return "{" + ", ".join(f"{key}: {self._described(item, depth - 1)}" for key, item in keyed) + "}"
        if issubclass(kind, list | tuple | set | frozenset):
            items = [self._described(item, depth - 1) for item in islice(value, _MAX_VALUES)]
            return "[" + ", ".join(sorted(items) if issubclass(kind, set | frozenset) else items) + "]"
        return self._object(value, depth)

    def _object(self, value: Any, depth: int) -> str:
        if issubclass(type(value), type):
            return f"class {name_of_a_class(value)}"
        if is_data(type(value)) and not library_of(value):
            return self._described(attributes_of(value), depth - 1)
        return "function" if callable(value) else self._labels.of(value) or name_of_a_class(type(value))
