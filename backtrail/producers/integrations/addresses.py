"""How the values of `ipaddress` are recorded. Database drivers return them."""

from functools import partial
from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.port.scope import process

_CLASSES: Final = [f"IPv{version}{kind}" for version in (4, 6) for kind in ("Address", "Network", "Interface")]


def _read(value: Any) -> Fields | None:
    return None if process.replays_an_older_run else {"text": str(value)}


def _make(name: str, ipaddress: Any, fields: Fields) -> Any:
    return getattr(ipaddress, name)(fields["text"])


INTEGRATION: Final = Integration(
    name="addresses",
    versions="the standard library",
    forms={f"ipaddress:{name}": Form(_read, partial(_make, name)) for name in _CLASSES},
)
