"""Python values to `value.v1`.

What has no form (a socket, a cycle, a value past the limits) is `opaque`: only its type is kept, and the encoding is
marked lossy. No method of an unknown object is called, not even `repr`, which on a lazy query would run it.
"""

import dataclasses
import inspect
import math
import re
from base64 import b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, NoReturn
from uuid import UUID

import orjson

from backtrail.common.interruptions import pass_on_interruption
from backtrail.common.ownership import is_users_plain_class
from backtrail.producers.integration import library_forms
from backtrail.producers.values.class_names import hashed_type_name, type_name
from backtrail.schemas.values import MAX_DEPTH

MAX_NODES: Final = 10_000_000
SEQUENCES: Final[dict[type, str]] = {tuple: "tuple", set: "set", frozenset: "frozenset", deque: "deque"}
MAPPINGS: Final[dict[type, str]] = {
    dict: "dict",
    OrderedDict: "ordered",
    defaultdict: "defaultdict",
    Counter: "counter",
}

TEXTUAL: Final[dict[type, str]] = {Decimal: "decimal", UUID: "uuid", Fraction: "fraction", complex: "complex"}
FACTORIES: Final[dict[Any, str]] = {
    kind: kind.__name__
    for kind in (list, dict, set, int, float, str, bool, tuple, Counter, OrderedDict, deque, Decimal)
}

VALIDATION_ERROR: Final = "pydantic_core._pydantic_core:ValidationError"
_FEW: Final = 20
_ONLY_TEXT: Final = frozenset([str])
_SURROGATE: Final = re.compile("([\ud800-\udfff])")


class Encoded(NamedTuple):
    """It can stand inside another value, for something as it was at an earlier moment."""

    data: bytes
    lossy: bool


class Unrestored:
    """Stands for a value that was not recorded. It can be passed along; using it calls `on_use`."""

    def __init__(self, name: str, why: str, on_use: Callable[[str], NoReturn]) -> None:
        vars(self).update(recorded_type=name, recorded_why=why, _on_use=on_use)

    def __repr__(self) -> str:
        return f"<{self.recorded_type}: not recorded>"

    def _use(self, *_: object, **__: object) -> Any:
        self._on_use(self.recorded_type)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._use()

    __call__ = __iter__ = __len__ = __getitem__ = __bool__ = __contains__ = __enter__ = __str__ = _use


def encode_value(
    value: object, scrub: Callable[[bytes], bytes] = bytes, *, for_hashing: bool = False, max_nodes: int = MAX_NODES
) -> Encoded:
    """Never raises. `scrub` redacts binary data, which base64 would hide from a later scan."""
    if not for_hashing and max_nodes == MAX_NODES and _is_its_own_form(value):
        return Encoded(orjson.dumps(value), False)
    encoder = _Encoder(scrub, hashed_type_name if for_hashing else type_name, max_nodes)
    try:
        data = orjson.dumps(encoder.tree(value, 0), option=orjson.OPT_SORT_KEYS if for_hashing else 0)
    except (Exception, _TooLarge) as error:
        if not isinstance(error, _TooLarge):
            pass_on_interruption(error)
        data = orjson.dumps(encoder.opaque(value, "too large"))
    return Encoded(data, encoder.lossy)


def _is_its_own_form(value: Any) -> bool:
    """A quick look at plain text, and at a few names for text and numbers: most results and arguments are such."""
    if type(value) is not dict or len(value) > _FEW or "$" in value:
        return type(value) is str and value.isascii()
    for name, item in list(value.items()):
        is_plain = item.isascii() if type(item) is str else type(item) is int and -(2**63) <= item < 2**63
        if not (is_plain and type(name) is str and name.isascii()):
            return False
    return True


def _is_well_formed(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


class _TooLarge(BaseException):
    pass


class _NotLoaded:
    """Stands for a field that only the object's own code could give, as an ORM's row would by a query."""


def _field_of(value: object, name: str) -> Any:
    stored = getattr(value, "__dict__", {})
    found = stored[name] if name in stored else inspect.getattr_static(value, name)
    if name in stored or not hasattr(type(found), "__get__"):
        return found
    # A descriptor of the user's own, such as a validator, keeps its value under some other name.
    is_harmless = inspect.ismemberdescriptor(found) or is_users_plain_class(type(found))
    return getattr(value, name) if is_harmless else _NotLoaded()


class _Encoder:
    def __init__(self, scrub: Callable[[bytes], bytes], name_of: Callable[[type], str], max_nodes: int) -> None:
        self.lossy = False
        self._scrub, self._name_of = scrub, name_of
        self._open: set[int] = set()
        self._nodes_left = max_nodes

    def opaque(self, value: object, why: str) -> dict[str, Any]:
        self.lossy = True
        return {"$": "opaque", "type": type_name(type(value)), "why": why}

    def tree(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            if _is_well_formed(value):
                return value
            return {"$": "str", "v": [ord(s) if i % 2 else s for i, s in enumerate(_SURROGATE.split(value))]}
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**63 else {"$": "int", "v": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "v": repr(value)}
        if depth >= MAX_DEPTH:
            return self.opaque(value, "too deep")
        if id(value) in self._open:
            return self.opaque(value, "cycle")
        self._nodes_left -= 1 + (len(value) if kind is list or kind is dict else 0)
        if self._nodes_left < 0:
            raise _TooLarge
        self._open.add(id(value))
        try:
            return self._container(value, kind, depth + 1)
        except Exception as error:
            pass_on_interruption(error)
            return self.opaque(value, "unreadable")
        finally:
            self._open.discard(id(value))

    def _container(self, value: Any, kind: type, depth: int) -> Any:
        if kind is Encoded:
            self.lossy |= value.lossy
            return orjson.loads(value.data)
        if kind is Unrestored:
            return self.opaque(value, value.recorded_why) | {"type": value.recorded_type}
        if kind is list:
            return [self.tree(item, depth) for item in value]
        if kind in MAPPINGS:
            items = self._items(value, depth)
            if kind is dict and isinstance(items, dict):
                return items
            factory = getattr(value, "default_factory", None)
            if factory is None:
                return {"$": MAPPINGS[kind], "v": items}
            return {"$": MAPPINGS[kind], "v": items, "factory": FACTORIES.get(factory) or self.opaque(factory, "code")}
        if kind is deque and value.maxlen is not None:
            return {"$": "deque", "v": [self.tree(item, depth) for item in value], "maxlen": value.maxlen}
        if kind in SEQUENCES:
            members = [self.tree(item, depth) for item in value]
            return {"$": SEQUENCES[kind], "v": members if kind in (tuple, deque) else sorted(members, key=orjson.dumps)}
        if kind is memoryview and value.format == "B":  # which is how database drivers take bytes
            value, kind = value.tobytes(), bytes
        if kind in (bytes, bytearray):
            try:
                return {"$": kind.__name__, "text": value.decode()}
            except UnicodeDecodeError:
                return {"$": kind.__name__, "v": b64encode(self._scrub(bytes(value))).decode()}
        return self._scalar(value, kind, depth) or self._instance(value, kind, depth)

    def _items(self, mapping: Any, depth: int) -> Any:
        items = list(mapping.items())
        keys = [key for key, _ in items]
        if _ONLY_TEXT.issuperset(map(type, keys)) and "$" not in keys and _is_well_formed("".join(keys)):
            return {k: item if type(item) is str and item.isascii() else self.tree(item, depth) for k, item in items}
        return [[self.tree(key, depth), self.tree(item, depth)] for key, item in items]

    def _scalar(self, value: Any, kind: type, depth: int) -> dict[str, Any] | None:
        if kind in TEXTUAL:
            return {"$": TEXTUAL[kind], "v": str(value)}
        if kind in (datetime, date, time):
            zone = getattr(getattr(value, "tzinfo", None), "key", None)
            extras = {"zone": zone, "fold": getattr(value, "fold", 0)}
            return {"$": kind.__name__, "v": value.isoformat(), **{n: extra for n, extra in extras.items() if extra}}
        if kind is timedelta:
            return {"$": "timedelta", "v": [value.days, value.seconds, value.microseconds]}
        if kind is range:
            return {"$": "range", "v": self.tree([value.start, value.stop, value.step], depth)}
        if issubclass(kind, PurePath):
            return {"$": "path", "v": self.tree(str(value), depth)}
        return None

    def _instance(self, value: Any, kind: type, depth: int) -> dict[str, Any]:
        def form(tag: str, content: Any, **more: Any) -> dict[str, Any]:
            return {"$": tag, "type": self._name_of(kind), "v": content, **more}

        if issubclass(kind, Enum):
            return form("enum", self.tree(value.value, depth))
        if issubclass(kind, BaseException):
            return self._exception(value, kind, depth)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return form("namedtuple", self._items(value._asdict(), depth))
        if hasattr(kind, "__pydantic_fields_set__"):
            fields = {**vars(value), **(value.__pydantic_extra__ or {})}
            private = self._optional(value.__pydantic_private__ or {}, depth)
            return form("model", self._items(fields, depth), set=sorted(value.model_fields_set), private=private)
        if dataclasses.is_dataclass(kind):
            fields = {field.name: _field_of(value, field.name) for field in dataclasses.fields(kind)}
            return form("dataclass", self._items(fields, depth))
        if (known := library_forms().get(type_name(kind))) and (read := known.read(value)):
            return form("library", self._items(read, depth))
        if kind is SimpleNamespace:
            return form("namespace", self._items(vars(value), depth))
        for base in (dict, list, str, int, float):
            if issubclass(kind, base):
                return form("subclass", self.tree(str.__str__(value) if base is str else base(value), depth))
        if is_users_plain_class(kind):  # one that holds a connection or a client is a handle, whose state is no input
            fields = dict(vars(value))
            if len(kept := self._optional(fields, depth)) == len(fields) and "$" not in kept:
                return form("object", kept)
        return self.opaque(value, "no encoding")

    def _exception(self, error: BaseException, kind: type, depth: int) -> dict[str, Any]:
        """Exceptions carry live objects (requests, pools) that a handler rarely needs; the message stands for them."""
        state = {name: getattr(error, name, None) for name in ("errno", "strerror", "filename", "code", "name")}
        state = {name: item for name, item in state.items() if item is not None} | vars(error)
        if type_name(kind) == VALIDATION_ERROR:
            invalid: Any = error
            state = {"title": invalid.title, "errors": invalid.errors(include_url=False)}
        return {
            "$": "exception",
            "type": type_name(kind),
            "bases": [type_name(base) for base in kind.__mro__[1:] if issubclass(base, BaseException)],
            "message": self.tree(str(error), depth),
            **self._optional({"args": list(error.args)}, depth),
            "v": self._optional(state, depth, stand_ins=True),
        }

    def _optional(self, fields: dict[str, Any], depth: int, stand_ins: bool = False) -> dict[str, Any]:
        """The fields that encode whole. With `stand_ins` the others are kept too, so that using one is noticed."""
        kept, was_lossy = {}, self.lossy
        for name, item in fields.items():
            self.lossy = False
            tree = self.tree(item, depth + 1)
            if stand_ins or not self.lossy:
                kept[name] = tree
        self.lossy = was_lossy
        return kept
