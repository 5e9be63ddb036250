"""Keeps, in a replay, how each connection to a database was opened and set up.

None of that is a step, since whether it happens depends on what a pool has ready. But it decides which data a statement
reaches and which rules hold for it, so a gate compares it between two replays.
"""

import re
from collections.abc import Mapping
from typing import Any, Final

from backtrail.producers.port.scope import current_replay

_MAX_CONNECTIONS: Final = 10_000
_MAX_SETTINGS: Final = 2000  # different statements, in the whole process
_MAX_CHARS: Final = 2000  # of one statement
_ONLY_FOR_SPEED: Final = re.compile(
    r"(?i)timeout|keepalive|cache_size|cache_spill|mmap_size|temp_store|application_name|client_name|lib_(?:name|version)"
    r"|health_check|read_size|prepare_threshold|retry"
)
_SETS_SOMETHING: Final = re.compile(
    r"(?:re)?set |pragma .*=|(?:begin|start) .*(?:immediate|exclusive|isolation|read only)"
    r"|create temp|attach |prepare |select (?:set_config|pg_(?:try_)?advisory_lock)"
)
_PLAIN: Final = (bool, int, float, str)

# By the id of a connection, to which there may be no weak reference, and then by what is set.
_settings: dict[int, dict[str, str]] = {}
_last_writes: dict[int, str] = {}
_statements: set[str] = set()
_opened: set[str] = set()  # the options of each connection to a server


def is_only_for_speed(option: str) -> bool:
    return bool(_ONLY_FOR_SPEED.search(option))


def described(options: Mapping[str, Any]) -> list[str]:
    """Those of a client's options that may change what it does. A class or a function counts by its name."""
    found: list[str] = []
    for name, value in options.items():
        if type(value) is dict:
            found += (f"{name}.{each}" for each in described(value))
        elif value is not None and value is not False and not is_only_for_speed(name):
            shown = value if type(value) in _PLAIN else getattr(value, "__name__", type(value).__name__)
            found.append(f"{name}={shown}")
    return sorted(found)


def note_opened(connection: object, options: Mapping[str, Any], *, is_to_a_server: bool = True) -> None:
    """It may have the id of one that is gone."""
    if current_replay():
        _settings.pop(id(connection), None)
        _last_writes.pop(id(connection), None)
        settings = described(options)
        _settings[id(connection)] = {each: each for each in settings}
        if is_to_a_server and len(_opened) < _MAX_SETTINGS:
            _opened.add(" ".join(settings))
        if len(_settings) > _MAX_CONNECTIONS:
            _settings.pop(next(iter(_settings)), None)


def note_statement(connection: object, sql: str, parameters: Any = None) -> None:
    """It counts if it sets something, as PRAGMA and SET do, or makes something that only this connection has."""
    words = re.sub(" ?= ?", "=", " ".join(sql[:_MAX_CHARS].lower().split())).strip("; ")
    name = re.split("=| to ", words, maxsplit=1)[0]
    if _SETS_SOMETHING.match(words) and not is_only_for_speed(name) and len(_statements) < _MAX_SETTINGS:
        _statements.add(words)
        _settings.setdefault(id(connection), {})[name] = f"{words} {parameters or ''}"


def note_state(connection: object, name: str, value: object) -> None:
    """Something else that decides what the connection's next statement does."""
    _settings.setdefault(id(connection), {})[name] = f"{name}={value}" if value else ""


def note_write(connection: object, sql: str) -> None:
    _last_writes[id(connection)] = sql


def last_write_of(connection: object) -> str:
    return _last_writes.get(id(connection), "")


def settings_of(connection: object) -> list[str]:
    return sorted(filter(None, _settings.get(id(connection), {}).values()))


def statements_so_far() -> list[str]:
    """On any connection. Some outlast it, as `PRAGMA user_version` does."""
    return sorted(_statements.copy())


def opened_so_far() -> list[str]:
    return sorted(_opened.copy())
