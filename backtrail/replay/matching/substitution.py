"""Carries a change from one value into another that was made of it, as from a request into the task that it became."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from backtrail.evidence.contents import leaves
from backtrail.schemas.values import plain


class Swap(NamedTuple):
    key: str | None  # under which the old value stood
    old: Any
    new: Any
    least_quoted: int = 3  # an old value of fewer characters is not looked for inside texts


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
        are_scalars = all(type(each) in (str, int, float) for each in (swap.old, swap.new))
        if are_scalars and len(old := str(swap.old)) >= swap.least_quoted and old in node:
            node, count = re.subn(rf"(?<!\w){re.escape(old)}(?!\w)", str(swap.new).replace("\\", r"\\"), node)
            used.update([at] if count else [])
    return node


def under_their_keys_in(tree: Any, swaps: Iterable[Swap]) -> list[Swap]:
    """For a tree that is known to be made of the old values: one that stands in it just once is meant, however common."""

    def placed(swap: Swap) -> Swap:
        paths = [path for path, value in leaves(plain(tree)) if value == swap.old and type(value) is type(swap.old)]
        keys = [part for part in paths[0] if isinstance(part, str)] if len(paths) == 1 else []
        return swap._replace(key=keys[-1]) if keys else swap

    return list(map(placed, swaps))


def carried_into(tree: Any, swaps: list[Swap]) -> Carried:
    """`tree` may be in `value.v1`, whose forms are kept."""
    used: set[int] = set()
    return Carried(_swapped(tree, None, swaps, used) if swaps else tree, len(used) == len(swaps))
