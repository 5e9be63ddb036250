"""Finds where two values differ, and which words changed there, however long they are."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from typing import Any, Final, NamedTuple

import orjson

from backtrail.replay.matching.requests import normalised, same
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.values import MAX_DEPTH, plain

MAX_PLACES: Final = 20
_CONTEXT_WORDS: Final = 8
_MAX_ALIGNED: Final = 1500  # tokens; aligning is quadratic, so only the start of a long changed stretch is
_MAX_SHOWN_CHARS: Final = 300
_MAX_SEGMENTS: Final = 24
_TOKEN: Final = re.compile(r"\w+|\s+|[^\w\s]")
_STAMP: Final = re.compile(r"_?(?:id|run_id|conversation_id|trace_id|duration|\w*timestamp)")
ABSENT: Final = object()
_MEASUREMENT: Final = re.compile(
    rb"(?i)(?<![\d.])\d{1,20}\.\d{5,20}(?:e-\d+)?|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,]?\d*"
    rb'|(?:time|duration|elapsed|latency|memory|overhead|_[mn]s|_at|\bpid)\w{0,30}\\{0,7}": ?(?:\\{0,7}")?[\d.e-]+'
)


class Difference(NamedTuple):
    path: str
    words: list[tuple[str, str]]  # each is same, removed or added, with its text
    later: Sequence["Difference"] = ()  # the other places that differ
    has_more: bool = False  # even than those

    def marked(self) -> str:
        marks = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}
        return "".join(marks[change].format(text) for change, text in self.words)


def difference(recorded: Any, replayed: Any) -> Difference | None:
    """Both are parsed JSON. Secrets, and the order of keys, make no difference."""
    if _equal(recorded, replayed):
        return None
    places = list(islice(_places_that_differ(recorded, replayed), MAX_PLACES + 1))
    first, *later = (_described(*place) for place in places[:MAX_PLACES])
    return first._replace(later=later, has_more=len(places) > MAX_PLACES)


def _places_that_differ(recorded: Any, replayed: Any) -> Iterator[tuple[str, Any, Any]]:
    pending = [("$", recorded, replayed)]
    while pending:
        path, old, new = pending.pop()
        inner = list(islice(_members_that_differ(old, new), MAX_PLACES + 1))
        pending += [(path + suffix, a, b) for suffix, a, b in reversed(inner)]
        if not inner:
            yield path, old, new


def _described(path: str, old: Any, new: Any) -> Difference:
    texts = ["" if value is ABSENT else "null" if value is None else text_of(plain(value)) for value in (old, new)]
    if texts[0] == texts[1]:  # they differ only in type
        texts = ["" if value is ABSENT else orjson.dumps(value).decode() for value in (old, new)]
    return Difference(path, changed_words(*texts))


def without_stamps(tree: Any, stamped_types: tuple[str, ...], depth: int = 0) -> Any:
    """An encoded value, less the ids and times that frameworks give their messages anew on every run."""
    if depth > 3 * MAX_DEPTH or not isinstance(tree, list | dict):
        return tree
    if isinstance(tree, list):
        return [without_stamps(item, stamped_types, depth + 1) for item in tree]
    if "$" in tree and str(tree.get("type")).startswith(stamped_types) and isinstance(tree.get("v"), dict):
        tree = tree | {"v": {name: item for name, item in tree["v"].items() if not _STAMP.fullmatch(name)}}
    return {name: without_stamps(item, stamped_types, depth + 1) for name, item in tree.items()}


def _is_a_plain_field(value: Any) -> bool:
    """A duration, a live object and a whole response can all differ between two runs that fail alike."""
    items = value.values() if isinstance(value, dict) and "$" not in value else [value]
    return all(item is None or isinstance(item, str | int) for item in items)


def difference_in_fields(recorded: Any, replayed: Any) -> Difference | None:
    """Of two encoded exceptions. A handler turns fields such as a status into its answer."""
    old, new = (members(members(each).get("v")) for each in (recorded, replayed))
    chosen = (name for name in old if not (name.startswith("_") or name.endswith("_id") or _STAMP.fullmatch(name)))
    names = [name for name in chosen if _is_a_plain_field(old[name])]
    return difference({name: old[name] for name in names}, {name: new[name] for name in names if name in new})


def _equal(recorded: Any, replayed: Any) -> bool:
    return recorded is not ABSENT and replayed is not ABSENT and same(normalised(recorded), normalised(replayed))


def _members_that_differ(old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    pairs: list[tuple[str, Any, Any]] = []
    if isinstance(old, dict) and isinstance(new, dict) and old.get("$") == new.get("$"):
        names = [name for name in {**old, **new} if not (name == "type" and "$" in old)]
        pairs = [(_member(name, old), old.get(name, ABSENT), new.get(name, ABSENT)) for name in names]
    elif isinstance(old, list) and isinstance(new, list):
        pairs = [(f"[{index}]", a, b) for index, (a, b) in enumerate(zip_longest(old, new, fillvalue=ABSENT))]
    elif isinstance(old, str) and isinstance(new, str) and old.startswith(("{", "[")):
        inner = parse(old.encode()), parse(new.encode())
        pairs = [("", *inner)] if all(isinstance(value, dict | list) for value in inner) else []
    return (member for member in pairs if not _equal(member[1], member[2]))


def _member(name: str, owner: dict[str, Any]) -> str:
    if name == "v" and "$" in owner:
        return ""
    return f".{name}" if re.fullmatch(r"[\w()-]+", name) else f"[{orjson.dumps(name).decode()}]"


def changed_words(old: str, new: str) -> list[tuple[str, str]]:
    start = _common_length(old, new)
    end = _common_length(old[start:][::-1], new[start:][::-1])
    # Tokenise only the changed stretch with a margin, so that the cost does not grow with what is the same.
    left = max(start - 200, 0)
    a, b = (
        _TOKEN.findall(text[left : min(len(text) - end + 200, left + 20 * _MAX_ALIGNED)])[:_MAX_ALIGNED]
        for text in (old, new)
    )
    codes = SequenceMatcher(None, a, b, autojunk=False).get_opcodes()
    words: list[tuple[str, str]] = []
    for position, (tag, i, j, k, m) in enumerate(codes):
        if tag != "equal":
            words += [
                (change, _clip("".join(part))) for change, part in (("removed", a[i:j]), ("added", b[k:m])) if part
            ]
            continue
        head = a[i:j][: 2 * _CONTEXT_WORDS] if position else []
        tail = a[i + len(head) : j][-2 * _CONTEXT_WORDS :] if position < len(codes) - 1 else []
        cut = len(head) + len(tail) < j - i or (position == 0 and left > 0)
        words.append(("same", _clip("".join(head)) + "…" * cut + "".join(tail)[-_MAX_SHOWN_CHARS:]))
    return words[:_MAX_SEGMENTS] + [("same", "…")] * (len(words) > _MAX_SEGMENTS)


def _common_length(a: str, b: str) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def _clip(text: str) -> str:
    half = _MAX_SHOWN_CHARS // 2
    return text if len(text) <= _MAX_SHOWN_CHARS else f"{text[:half]}…{text[-half:]}"


def differ_only_in_measurements(old: bytes, new: bytes) -> bool:
    """In times, durations and the like, which a library reads from clocks that are not recorded."""
    return _MEASUREMENT.sub(b"", old) == _MEASUREMENT.sub(b"", new)
