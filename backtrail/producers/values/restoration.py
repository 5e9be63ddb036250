"""Turns `value.v1` back into Python values.

Nothing that a recording names is imported or called. A class is used only if the program has already loaded it and it
is of the recorded family (dataclass, pydantic model, enum, named tuple, exception, or a plain class of the user's own),
and no `__init__` runs. An integration may give forms for a few more.
"""

import dataclasses
import importlib
import sys
from base64 import b64decode
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Final, NoReturn
from zoneinfo import ZoneInfo

from backtrail.common.ownership import is_users_plain_class
from backtrail.errors import FormatError
from backtrail.producers.integration import Fields, library_forms
from backtrail.producers.values.class_names import own_class
from backtrail.producers.values.encoding import FACTORIES, MAPPINGS, SEQUENCES, TEXTUAL, VALIDATION_ERROR, Unrestored
from backtrail.schemas.values import MAX_DEPTH

_BY_TAG: Final[dict[str, Any]] = {tag: cls for table in (SEQUENCES, TEXTUAL) for cls, tag in table.items()}
_MAPPING_BY_TAG: Final[dict[str, Any]] = {tag: cls for cls, tag in MAPPINGS.items()}
_FACTORY_BY_NAME: Final = {name: cls for cls, name in FACTORIES.items()}
_TIMES: Final[dict[str, Any]] = {"datetime": datetime, "date": date, "time": time}
_FAMILIES: Final[dict[str, Callable[[type], bool]]] = {
    "enum": lambda cls: issubclass(cls, Enum),
    "namedtuple": lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
    "model": lambda cls: hasattr(cls, "__pydantic_fields_set__"),
    "dataclass": dataclasses.is_dataclass,
    "object": is_users_plain_class,
    "namespace": lambda cls: cls is SimpleNamespace,
    "subclass": lambda cls: issubclass(cls, dict | list | str | int | float),
}


class Restorer:
    def __init__(self, on_use: Callable[[str], NoReturn]) -> None:
        self.substituted: set[str] = set()  # types that are not loaded, and came back as look-alikes
        self._on_use = on_use
        self._classes: dict[str, type] = {}

    def restore(self, tree: Any) -> Any:
        try:
            return self._value(tree, 0)
        except Exception as error:
            raise FormatError(f"a recorded value is malformed: {type(error).__name__}") from None

    def _value(self, tree: Any, depth: int) -> Any:
        if not isinstance(tree, list | dict):
            return tree
        if depth > 3 * MAX_DEPTH:
            raise ValueError("too deep")
        if isinstance(tree, list):
            return [self._value(item, depth + 1) for item in tree]
        tag = tree.get("$")
        if tag is None:
            return {key: self._value(item, depth + 1) for key, item in tree.items()}
        if tag == "opaque":
            return Unrestored(str(tree["type"]), str(tree.get("why")), self._on_use)
        content = self._value(tree.get("v"), depth + 1)
        if tag == "exception":
            return self._exception(tree, content, depth + 1)
        if tag == "library":
            made = _make_library_value(tree["type"], content)
            return Unrestored(tree["type"], "not installed", self._on_use) if made is None else made
        if tag in _FAMILIES:
            return self._instance(tag, tree, content, depth + 1)
        if tag == "defaultdict":
            factory = self._value(tree.get("factory"), depth + 1)  # a name, or a stand-in that is noticed if called
            return defaultdict(_FACTORY_BY_NAME.get(factory) if isinstance(factory, str) else factory, content)
        return _builtin(tag, tree, content)

    def _instance(self, tag: str, tree: dict[str, Any], content: Any, depth: int) -> Any:
        cls: Any = self._find(tree["type"], _FAMILIES[tag])
        if cls is None:
            self.substituted.add(tree["type"])
            return content if tag in ("enum", "subclass") else SimpleNamespace(**dict(content))
        if tag == "enum":
            return cls(content)
        if tag == "subclass":
            base: Any = type(content)
            instance = base.__new__(cls, content)
            if base in (dict, list):
                base.__init__(instance, content)
            return instance
        fields = dict(content)
        if tag == "namedtuple":
            return tuple.__new__(cls, fields.values())
        instance = SimpleNamespace() if tag == "namespace" else object.__new__(cls)
        if tag == "model":
            extra = {name: fields.pop(name) for name in list(fields) if name not in cls.model_fields}
            allowed = cls.model_config.get("extra") == "allow"
            fields = {
                "__dict__": fields if allowed else fields | extra,
                "__pydantic_extra__": extra if allowed else None,
                "__pydantic_fields_set__": set(tree["set"]),
                "__pydantic_private__": self._value(tree["private"], depth) if cls.__private_attributes__ else None,
            }
        elif any(name.startswith("__") for name in fields):
            raise ValueError("not a field")
        elif tag == "object":
            fields = {"__dict__": fields}  # past any property's setter
        for name, item in fields.items():
            object.__setattr__(instance, name, item)
        return instance

    def _exception(self, tree: dict[str, Any], state: dict[str, Any], depth: int) -> BaseException:
        if tree["type"] == VALIDATION_ERROR and (invalid := _make_validation_error(state)):
            return invalid
        names, message = [tree["type"], *tree["bases"]], str(self._value(tree["message"], depth))
        found = (self._find(name, lambda cls: issubclass(cls, BaseException)) for name in names)
        cls: Any = next(filter(None, found), Exception)
        args = tuple(self._value(tree.get("args", [message]), depth))
        module, _, qualname = tree["type"].partition(":")
        if cls.__qualname__ != qualname:
            self.substituted.add(tree["type"])
        else:
            try:
                whole = {name: item for name, item in state.items() if not isinstance(item, Unrestored)}
                if str(_raw_exception(cls, args, whole)) == message:
                    return _raw_exception(cls, args, state)
            except Exception:
                pass  # it needs state that was not recorded; a subclass supplies the message instead
        members = {"__module__": module, "__qualname__": qualname, "__str__": lambda _: message}
        for base in (cls, Exception):
            try:
                return _raw_exception(type(qualname.rpartition(".")[2], (base,), members), args, state)
            except TypeError:
                self.substituted.add(tree["type"])  # a final class, or one that only native code can make
        raise ValueError("not an exception")

    def _find(self, name: str, fits: Callable[[type], bool]) -> type | None:
        cls = self._classes.get(name) or own_class(name) or _loaded_class(name)
        if cls is None or not fits(cls):
            return None
        if "<locals>" not in name:
            self._classes[name] = cls
        return cls


def _builtin(tag: str, tree: dict[str, Any], content: Any) -> Any:
    if tag in _MAPPING_BY_TAG:
        return _MAPPING_BY_TAG[tag](dict(content))
    if tag in ("bytes", "bytearray"):
        data = tree["text"].encode() if "text" in tree else b64decode(content)
        return data if tag == "bytes" else bytearray(data)
    if tag in _TIMES:
        moment = _TIMES[tag].fromisoformat(content)
        moment = moment.replace(fold=1) if tree.get("fold") else moment
        return moment.astimezone(ZoneInfo(tree["zone"])) if tag == "datetime" and "zone" in tree else moment
    if tag == "fraction" and "e" in content.lower():
        raise ValueError("an exponent would expand without limit")
    if tag == "deque":
        return deque(list(content), tree.get("maxlen"))
    if tag in _BY_TAG:
        if not isinstance(content, list | str):
            raise ValueError("not a container or text")
        return _BY_TAG[tag](content)
    return _SIMPLE[tag](content)


_SIMPLE: Final[dict[str, Callable[[Any], Any]]] = {
    "str": lambda parts: "".join(part if isinstance(part, str) else chr(part) for part in parts),
    "int": lambda text: int(text, 16),
    "float": float,
    "timedelta": lambda parts: timedelta(*parts),
    "range": lambda parts: range(*parts),
    "path": Path,
}


def _raw_exception(cls: Any, args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException))
    error: BaseException = builtin.__new__(cls, *args)
    error.args = args
    for name, item in state.items():
        if not name.startswith("__"):
            try:
                object.__setattr__(error, name, item)
            except (AttributeError, TypeError):
                continue  # a read-only property
    return error


def _loaded_class(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # not getattr: a lazy module would import
    if isinstance(found, type):
        return found
    # Classes local to a function, and those of a script that is now imported under its own name.
    pending, seen, newest = [object], set(), None
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                if cls.__qualname__ == qualname and (cls.__module__ == module or _is_script(module, cls.__module__)):
                    newest = cls
    return newest


def _is_script(recorded: str, loaded: str) -> bool:
    file = getattr(sys.modules.get(loaded), "__file__", None) or "site-packages"
    return "__main__" in (recorded, loaded) and "site-packages" not in file and not file.startswith(sys.base_prefix)


def _make_validation_error(fields: Fields) -> BaseException | None:
    """pydantic's error can be neither subclassed nor given attributes, so it is built from its parts."""
    core: Any = sys.modules.get("pydantic_core")
    if core is None:
        return None
    lines = []
    for line in fields["errors"]:
        try:
            core.PydanticKnownError(line["type"], line.get("ctx"))
        except (KeyError, TypeError):
            line = {**line, "type": core.PydanticCustomError(line["type"], line["msg"])}
        lines.append(line)
    error: BaseException = core.ValidationError.from_exception_data(fields["title"], lines)
    return error


def _make_library_value(name: str, fields: Fields) -> Any:
    """None if that library is not installed. It may not be loaded, if only a tool imports it.

    The name is one of ours, from an integration's table, so a recording cannot choose what is imported.
    """
    form = library_forms()[name]
    try:
        module = importlib.import_module(name.partition(":")[0].partition(".")[0])
    except ImportError:
        return None
    return form.make(module, fields)
