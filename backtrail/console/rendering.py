"""Renders templates.

Recorded text is hostile: templates escape everything, and the content security policy admits only our own style sheet
and script, by their hashes.
"""

import base64
from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from typing import Any, Final, Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from backtrail.console import lineage_drawing, values
from backtrail.forensics.causes.exposure import names_a_fault
from backtrail.forensics.reports import explain
from backtrail.forensics.reports.replays import MAX_REPLAYS_READ
from backtrail.forensics.scores import NOTE
from backtrail.wording import brief_number, counted, dollars, duration, plain_number

T = TypeVar("T")

_STYLE, _SCRIPT = (files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("style.css", "script.js"))


def _admitted(source: str) -> str:
    return f"'sha256-{base64.b64encode(sha256(source.encode()).digest()).decode()}'"


POLICY: Final = (
    f"default-src 'none'; style-src {_admitted(_STYLE)}; script-src {_admitted(_SCRIPT)}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'self'"
)


class Page(NamedTuple, Generic[T]):
    items: Sequence[T]
    number: int
    pages: int
    start: int  # how many come before it
    total: int


def page_of(items: Sequence[T], number: int, size: int) -> Page[T]:
    pages = max(-(-len(items) // size), 1)
    start = (min(number, pages) - 1) * size
    return Page(items[start : start + size], min(number, pages), pages, start, len(items))


def address(*parts: object, **query: object) -> str:
    """Members of the query that are empty are left out."""
    asked = urlencode({name: value for name, value in query.items() if value}, doseq=True, errors="replace")
    return "/" + "/".join(quote(str(part), safe=":", errors="replace") for part in parts) + f"?{asked}" * bool(asked)


def _when(time_us: int) -> str:
    return f"{datetime.fromtimestamp(min(time_us, 9 * 10**15) / 1e6, UTC):%Y-%m-%d %H:%M:%S}" if time_us > 0 else ""


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (not text.endswith((".", "?", "!")))


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters.update(
    when=_when,
    sentence=_sentence,
    counted=counted,
    dollars=dollars,
    duration=duration,
    number="{:,}".format,
    plain_number=plain_number,
    brief_number=brief_number,
)
_templates.globals.update(
    style=Markup(_STYLE),
    script=Markup(_SCRIPT),
    policy=POLICY,
    standalone=False,
    address=address,
    show=values.show,
    payload=values.payload,
    short_members=values.short_members,
    who=None,
    tab="",
    may_score=False,
    GLANCE=values.GLANCE,
    DETAIL=values.DETAIL,
    WHOLE=values.WHOLE,
    NOTE=NOTE,
    names_a_fault=names_a_fault,
    MAX_REPLAYS_READ=MAX_REPLAYS_READ,
    ROW_PX=lineage_drawing.ROW_PX,
    node_position=lineage_drawing.node_position,
    headline=explain.headline,
    kind_in_words=explain.kind_in_words,
    nature=explain.nature,
    preview=explain.preview,
)


def render(template: str, /, **given: Any) -> str:
    return _templates.get_template(f"{template}.html").render(given).encode("utf-8", "replace").decode()
