"""Terminal output. Recorded text is hostile, so everything printed passes through `printable`."""

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, Final

_CONTROLS: Final = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_OUR_SIGNS: Final = str.maketrans(dict.fromkeys("…·│├└─", " "))  # each is one column wide
_MIN_LAST_COLUMN: Final = 48
_PIPED_LINE_CHARS: Final = 2000
_CODES: Final = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
SEVERITY_STYLES: Final = {"violation": "red", "incomplete": "yellow", "notice": "dim"}


class Styled(str):
    """Text that is already safe to print, and may hold our own colour codes."""

    visible: str


def printable(text: object) -> str:
    return text if isinstance(text, Styled) else _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def _visible(text: object) -> str:
    return text.visible if isinstance(text, Styled) else printable(text)


def styled(text: object, style: str) -> Styled:
    coloured = style and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    result = Styled(f"\x1b[{_CODES[style]}m{printable(text)}\x1b[0m" if coloured else printable(text))
    result.visible = _visible(text)
    return result


def joined(*parts: object, separator: str = " ") -> Styled:
    kept = [part for part in parts if _visible(part)]
    result = Styled(separator.join(map(printable, kept)))
    result.visible = separator.join(map(_visible, kept))
    return result


def marked(words: Sequence[tuple[str, str]]) -> Styled:
    """Brackets as well as colours, so that a log shows the change too."""
    forms = {"same": ("{}", ""), "removed": ("[-{}-]", "red"), "added": ("{{+{}+}}", "green")}
    return joined(*(styled(forms[change][0].format(text), forms[change][1]) for change, text in words), separator="")


def width_of(text: object) -> int:
    visible = _visible(text)
    if visible.translate(_OUR_SIGNS).isascii():
        return len(visible)
    from wcwidth import wcswidth  # its tables take longer to load than the rest of `--help`

    return max(wcswidth(visible), 0)


def columns() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def line_width() -> int:
    """For a line of recorded text. The reader of a pipe cannot widen a window, so there little is cut."""
    return columns() if sys.stdout.isatty() or "COLUMNS" in os.environ else _PIPED_LINE_CHARS


def clipped(text: str, room: int) -> str:
    text = printable(text[: max(room, 0) + 1])
    while text and width_of(text) > room:
        text = text[:-2] + "…" if len(text) > 1 else ""
    return text


def say(*parts: object) -> None:
    print(joined(*parts))


def say_wrapped(text: str, indent: str = "  ", style: str = "") -> None:
    """The text is wrapped only on a terminal, so that a log can be searched."""
    for line in textwrap.wrap(printable(text), columns() - len(indent) if sys.stdout.isatty() else 10_000):
        print(indent + styled(line, style))


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None, default=str))


def say_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "", *, fits_width: bool = False
) -> None:
    """Numbers are right-aligned. A table with no header is a list of labelled values.

    With `fits_width`, the last column is cut to the terminal, though never to nothing.
    """
    body = [list(row) for row in rows]
    numeric = (
        [all(type(row[i]) in (int, float) or row[i] == "" for row in body) for i in range(len(body[0]))] if body else []
    )
    lines: list[Sequence[object]] = [*([[styled(name, "bold") for name in header]] if header and body else []), *body]
    widths = [max(width_of(line[i]) for line in lines) for i in range(len(numeric))]
    room = max(columns() - sum(width + 2 for width in widths[:-1]) - len(indent), _MIN_LAST_COLUMN)
    for line in lines:
        if fits_width and width_of(line[-1]) > room:
            line = [*line[:-1], clipped(str(line[-1]), room)]
        pads = (" " * (width - width_of(cell)) for width, cell in zip(widths, line, strict=True))
        cells = (
            pad + printable(cell) if right else printable(cell) + pad
            for pad, cell, right in zip(pads, line, numeric, strict=True)
        )
        print((indent + "  ".join(cells)).rstrip())


def say_findings(findings: Sequence[dict[str, Any]], limit: int = 20) -> None:
    """A remedy is given once for each code."""
    advised = set()
    for finding in findings[:limit]:
        say(styled(f"{finding['severity']}: {finding['code']}", SEVERITY_STYLES[finding["severity"]]))
        advice = [] if finding["code"] in advised else [(finding["remedy"], "dim")]
        advised.add(finding["code"])
        for text, style in [(finding["detail"], ""), *advice]:
            say_wrapped(text, style=style)
    if len(findings) > limit:
        say(f"… and {len(findings) - limit:,} more; --json lists them all")
