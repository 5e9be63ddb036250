"""Parses only the new turns of a conversation that is sent whole with each model call."""

from typing import Any, Final, NamedTuple

from backtrail.schemas.loose_json import parse
from backtrail.schemas.wire.difference import shared_ends

_MAX_KEPT_BYTES: Final = 4 * 1024**2


class _Parsed(NamedTuple):
    data: bytes = b""
    tree: Any = None
    grows_in: str = ""  # the member whose list has been seen to grow
    list_ends_at: int = 0
    added_bytes: int = 0  # just before that place, if they are all that is new in it


class GrowingJson:
    """Thread-safe. Its results share their parts with each other, so none may be changed."""

    def __init__(self) -> None:
        self._last = _Parsed()

    def parse(self, data: bytes) -> Any:
        """Gives what `loose_json.parse` does."""
        if len(data) > _MAX_KEPT_BYTES:
            return parse(data)
        last = self._last
        items = _inserted(last.data, data, last.list_ends_at) if last.grows_in else None
        if items:
            tree = last.tree | {last.grows_in: last.tree[last.grows_in] + items}
            added = len(data) - len(last.data)
            self._last = _Parsed(data, tree, last.grows_in, last.list_ends_at + added, added)
        else:
            self._last = _with_its_growth(last, data, tree := parse(data))
        return tree

    def new_part_of(self, data: bytes) -> bytes | None:
        """The items that it has beyond the text before it, if it was the last to be parsed and differs in nothing else."""
        last = self._last
        is_known = last.data is data and last.added_bytes
        return data[last.list_ends_at - last.added_bytes : last.list_ends_at] if is_known else None


def _inserted(old: bytes, new: bytes, at: int) -> list[Any] | None:
    """The items, if `new` is `old` with a comma and further items of a list at this place."""
    view, end = memoryview(old), at + len(new) - len(old)
    if end > at and new[at : at + 1] == b"," and new.startswith(view[:at]) and new.endswith(view[at:]):
        items = parse(b"[%s]" % new[at + 1 : end])
        return items if isinstance(items, list) else None
    return None


def _with_its_growth(last: _Parsed, data: bytes, tree: Any) -> _Parsed:
    """A place could lie in a string or an inner list. So it counts once a whole parse has shown which list it ends."""
    if isinstance(last.tree, dict) and isinstance(tree, dict):
        at = shared_ends(last.data, data)[0]
        items = _inserted(last.data, data, at) if last.data[at : at + 1] == b"]" else None
        for name, old in last.tree.items():
            if isinstance(old, list) and items and tree.get(name) == old + items:
                return _Parsed(data, tree, name, at + len(data) - len(last.data))
    return _Parsed(data, tree)
