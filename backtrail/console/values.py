"""Turns recorded values into HTML: text as text, JSON as a tree that folds, and raster images as images.

Whatever is left out for its size is counted where it would have stood.
"""

import base64
import re
from itertools import cycle
from typing import Any, Final, NamedTuple

from markupsafe import Markup

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import parse, text_of
from backtrail.schemas.values import ENCODING, plain
from backtrail.schemas.wire.payloads import Absent

# By their first bytes, and never by what they claim to be: an SVG can hold script.
_RASTERS: Final = {
    "png": re.compile(rb"\x89PNG\r\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "gif": re.compile(rb"GIF8[79]a"),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_ENCODED: Final = re.compile(r"(?:data:[\w/+.;=-]{0,100};base64,)?([A-Za-z0-9+/_-]{16,}={0,2})")
_WITHIN_TEXT: Final = re.compile(r"data:image/\w{3,4};base64,[A-Za-z0-9+/]{16,}={0,2}")
_RESPELLED: Final = re.compile(
    r"\d{19}|[:\[,] *-?\d+(\.\d+0 *[,\]}]|(\.\d+)?[eE][-+]?\d|\.\d{16})"
)  # parsing would change such a number
# Fenced code, or several lines in a row that are indented or have cells.
_IN_COLUMNS: Final = re.compile(
    r"(^```.*\n(?:(?!```).*\n)*+```|(?:^(?=.*(?:\||\t|\S  +\S)| {4}).*(?:\n|\Z)){2,})", re.MULTILINE
)
_URL_SAFE: Final = str.maketrans("-_", "+/")
_ONE_LINE_CHARS: Final = 120
_CHARS_A_NODE: Final = 20  # what the markup around a value is charged
_MAX_DEPTH: Final = 40
_MAX_LINKED_MEMBERS: Final = 12


class Room(NamedTuple):
    chars: int
    image_bytes: int
    open_depth: int = 0  # the levels of a tree that begin unfolded
    unfolded_chars: int = 2**62  # a longer text begins folded


GLANCE: Final = Room(chars=8000, image_bytes=2 * 1024**2, unfolded_chars=1500)
DETAIL: Final = Room(chars=300_000, image_bytes=20 * 1024**2, open_depth=1)
WHOLE: Final = Room(chars=2**62, image_bytes=2**62, open_depth=1)


class Binary(NamedTuple):
    data: bytes


def _raster_format(start: bytes) -> str | None:
    return next((name for name, magic in _RASTERS.items() if magic.match(start)), None)


def _image_in(text: str) -> str | None:
    """As a data URL of our own making."""
    encoded = _ENCODED.fullmatch(text)
    digits = encoded[1].translate(_URL_SAFE) if encoded else ""
    kind = _raster_format(base64.b64decode(digits[:16]))
    return kind and f"data:image/{kind};base64,{digits}"


def payload(graph: Lineage, event: Event[Body], name: str) -> Any:
    """Ready for `show`. Unlike `Lineage.value`, it keeps bytes, and says why a payload is absent."""
    data = graph.payloads.read(event, name)
    if isinstance(data, Absent):
        return data
    if (tree := parse(data)) is not None or data == b"null":
        return plain(tree, keeps_bytes=True) if event.refs[name]["encoding"] == ENCODING else tree
    if _raster_format(data):
        return base64.b64encode(data).decode()
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Binary(data)


class _Drawing:
    def __init__(self, room: Room) -> None:
        self._room, self._chars, self._image_bytes = room, room.chars, room.image_bytes
        self.images: list[Markup] = []

    def value(self, value: Any, depth: int) -> Markup:
        self._chars -= _CHARS_A_NODE
        if isinstance(value, str) and value.startswith(("{", "[")) and not _RESPELLED.search(value):
            value = parse(value.encode("utf-8", "replace")) or value
        if isinstance(value, str):
            image = _image_in(value)
            return self._image(image, depth) if image else self._text(_WITHIN_TEXT.sub(self._taken_out, value))
        line = text_of(value) or "null"
        if not isinstance(value, dict | list) or (len(line) <= _ONE_LINE_CHARS and not self._holds_an_image(line)):
            self._chars -= len(line)
            return Markup("<code>{}</code>").format(line)
        return self._text(line) if depth >= _MAX_DEPTH else self._tree(value, line, depth)

    @staticmethod
    def _holds_an_image(line: str) -> bool:
        return any(_image_in(found[0]) for found in _ENCODED.finditer(line))

    def _taken_out(self, found: re.Match[str]) -> str:
        """An image within text, as Markdown has them, is drawn below it."""
        image = _image_in(found[0])
        return self._image(image, depth=1).striptags() if image else found[0]

    def _text(self, text: str) -> Markup:
        shown = text[: max(self._chars, _ONE_LINE_CHARS)]
        self._chars -= len(shown)
        whole = Markup().join(map(_stretch, _IN_COLUMNS.split(shown), cycle((False, True))))
        whole += _left_out(len(text) - len(shown), "characters")
        if len(shown) <= self._room.unfolded_chars:
            return whole
        folded = Markup(
            '<details class="tree"><summary>{}… <span class="soft">{:,} characters</span></summary>{}</details>'
        )
        return folded.format(text[:_ONE_LINE_CHARS], len(text), whole)

    def _image(self, url: str, depth: int) -> Markup:
        size = len(url) * 3 // 4
        if size > self._image_bytes:
            return Markup('<span class="cut">an image of {:,} bytes, too large to show here</span>').format(size)
        self._image_bytes -= size
        self.images.append(Markup('<img src="{}" alt="Recorded image {}">').format(url, len(self.images) + 1))
        return Markup('<span class="soft">image {}, below</span>').format(len(self.images)) if depth else Markup()

    def _tree(self, value: dict[str, Any] | list[Any], line: str, depth: int) -> Markup:
        rows = []
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if self._chars <= 0:
                break
            rows.append(Markup("<dt>{}</dt><dd>{}</dd>").format(self._text(str(name)), self.value(item, depth + 1)))
        return Markup('<details class="tree"{}><summary><code>{}</code></summary><dl>{}</dl>{}</details>').format(
            " open" * (depth < self._room.open_depth),
            line[:_ONE_LINE_CHARS] + "…" * (len(line) > _ONE_LINE_CHARS),
            Markup().join(rows),
            _left_out(len(value) - len(rows), "members"),
        )


def _stretch(text: str, is_in_columns: bool) -> Markup:
    if is_in_columns:
        return Markup('<div class="text columns" tabindex="0">{}</div>').format(text)
    return Markup('<div class="text">{}</div>').format(text) if text else Markup()


def _left_out(count: int, things: str) -> Markup:
    return Markup(' <span class="cut">… and {:,} more {}</span>').format(count, things) if count else Markup()


def show(value: Any, room: Room = GLANCE) -> Markup:
    if isinstance(value, Absent):
        return Markup('<span class="tag incomplete">not kept: {}</span>').format(value.reason)
    if isinstance(value, Binary):
        link = Markup(' <a download href="data:application/octet-stream;base64,{}">Save them</a>')
        saving = link.format(base64.b64encode(value.data).decode()) if room is WHOLE else ""
        return Markup('<span class="soft">{:,} bytes that are not text.</span>{}').format(len(value.data), saving)
    drawing = _Drawing(room)
    return drawing.value(value, 0) + Markup().join(drawing.images)


def short_members(value: Any) -> list[tuple[str, str]]:
    """The members of a call's arguments, if all are few and short enough to be links. Else none."""
    members = value.items() if isinstance(value, dict) and len(value) <= _MAX_LINKED_MEMBERS else ()
    pairs = [(str(name), text_of(item)) for name, item in members if isinstance(item, str | int | float)]
    is_short = all(0 < len(text.strip()) <= _ONE_LINE_CHARS and not _image_in(text) for _, text in pairs)
    return pairs if is_short and len(pairs) == len(members) else []
