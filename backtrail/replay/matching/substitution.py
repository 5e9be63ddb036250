"""Carries a change from one value into another that was made of it, as from a request into the task that it became."""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from backtrail.schemas.values import plain

_MIN_QUOTED_CHARS: Final = 6  # a shorter text turns up inside others by chance


class Swap(NamedTuple):
    key: str | None  # under which the old value stood
    old: Any
    new: Any


class Carried(NamedTuple):
    tree: Any
    is_whole: bool  # every change found its place


def swaps_between(old: Any, new: Any, key: str | None = None) -> Iterator[Swap]:
    """Of two plain values."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for name in old:
            yield from swaps_between(old[name], new[name], name)
    elif old != new:
        yield Swap(key, old, new)


def _is_telling(value: Any) -> bool:
    """Whether it is unlikely to stand elsewhere by chance."""
    if isinstance(value, bool) or value is None:
        return False
    return len(value) > 0 if isinstance(value, list | dict) else len(str(value)) >= 4


def _in_its_form(node: Any, new: Any) -> Any:
    is_wrapped = isinstance(node, dict) and "$" in node and type(node.get("v")) is type(new)
    return node | {"v": new} if is_wrapped else new


def _swapped(node: Any, key: str | None, swaps: list[Swap], used: set[int]) -> Any:
    value = plain(node)
    equal = [
        at
        for at, swap in enumerate(swaps)
        if swap.old == value and isinstance(swap.old, bool) == isinstance(value, bool)
    ]
    fitting = [at for at in equal if swaps[at].key == key] or [at for at in equal if _is_telling(value)]
    if fitting:
        used.add(fitting[0])
        return _in_its_form(node, swaps[fitting[0]].new)
    if isinstance(node, list):
        return [_swapped(item, key, swaps, used) for item in node]
    if isinstance(node, dict):
        is_a_form = "$" in node
        return {
            name: item
            if is_a_form and name in ("$", "type")
            else _swapped(item, key if is_a_form else name, swaps, used)
            for name, item in node.items()
        }
    for at, swap in enumerate(swaps if isinstance(node, str) else ()):
        if (
            isinstance(swap.old, str)
            and isinstance(swap.new, str)
            and len(swap.old) >= _MIN_QUOTED_CHARS
            and swap.old in node
        ):
            used.add(at)
            node = node.replace(swap.old, swap.new)
    return node


def carried_into(tree: Any, swaps: list[Swap]) -> Carried:
    """`tree` may be in `value.v1`, whose forms are kept."""
    used: set[int] = set()
    return Carried(_swapped(tree, None, swaps, used) if swaps else tree, len(used) == len(swaps))
