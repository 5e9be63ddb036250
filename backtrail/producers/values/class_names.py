"""The names under which classes are recorded. They are stored for ever, so ours must not depend on where they live."""

import sys
from typing import Final

# The names that release 1.0.0 gave to the public classes that a value can hold.
_FIRST_NAMES: Final = {
    "Alias": "backtrail.producers.identity:Alias",
    "BrowserState": "backtrail.producers.snapshots:BrowserState",
    "DataState": "backtrail.producers.snapshots:DataState",
    "DevOpsState": "backtrail.producers.snapshots:DevOpsState",
    "Document": "backtrail.producers.knowledge:Document",
    "MemoryItem": "backtrail.producers.knowledge:MemoryItem",
    "Ref": "backtrail.producers.notes:Ref",
    "Release": "backtrail.producers.release:Release",
}


def _is_ours(cls: type) -> bool:
    return cls.__qualname__ in _FIRST_NAMES and cls.__module__.startswith("backtrail.producers.")


def type_name(cls: type) -> str:
    return f"backtrail:{cls.__qualname__}" if _is_ours(cls) else f"{cls.__module__}:{cls.__qualname__}"


def hashed_type_name(cls: type) -> str:
    """A candidate or a document is identified by the hash of its encoding, which must be the same in every release."""
    return _FIRST_NAMES[cls.__qualname__] if _is_ours(cls) else type_name(cls)


def own_class(name: str) -> type | None:
    """The public class that any release recorded under this name, if it is one."""
    short = name.partition(":")[2]
    is_ours = short in _FIRST_NAMES and name in (f"backtrail:{short}", _FIRST_NAMES[short])
    return getattr(sys.modules["backtrail"], short) if is_ours else None
