"""Undoes the escapes in a text, so that its words can be found as a person would type them."""

import html
import re
from typing import Final
from urllib.parse import unquote

_MAX_NESTING: Final = 3  # such as JSON, inside JSON, inside a URL
# With any number of backslashes, since each level of JSON doubles them.
_CODE_POINTS: Final = re.compile(r"(?:(?<!\\)\\++(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}))+")
_HEX_BYTES: Final = re.compile(r"(?:(?<!\\)\\++x[0-9a-fA-F]{2})+")
_CONTROL: Final = re.compile(r"""(?<!\\)\\++([nrtbf"'/])""")
_TERMINAL_STYLE: Final = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ENTITY: Final = re.compile(r"&(?:#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6}|\w{2,31});", re.ASCII)
may_be_escaped: Final = re.compile(r"[\\\x1b%&]").search


def _characters(escapes: re.Match[str]) -> str:
    """JSON writes a character past U+FFFF as a pair of escapes, which UTF-16 joins."""
    halves = "".join(chr(int(digits, 16)) for digits in re.findall(r"[uU](\w+)", escapes[0]))
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _decoded_bytes(escapes: re.Match[str]) -> str:
    """Python writes `ë` as `\\xc3\\xab` in bytes, and as `\\xeb` in an ASCII string."""
    data = bytes.fromhex(re.sub(r"[\\x]", "", escapes[0]))
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def without_code_points(text: str) -> str:
    """Reads escapes such as `\\u00eb`, which mean nothing else."""
    return _CODE_POINTS.sub(_characters, text) if "\\" in text else text


def _unescaped_once(text: str) -> str:
    text = _HEX_BYTES.sub(_decoded_bytes, without_code_points(text))
    text = _CONTROL.sub(lambda escape: "\n" if escape[1].isalpha() else escape[1], text)
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), unquote(_TERMINAL_STYLE.sub("", text)))


def readings_of(text: str) -> list[str]:
    """The text unescaped and, if that differs, also as it stands: the `\\n` of `C:\\new` is no line end."""
    if not may_be_escaped(text):
        return [text]
    literal = unescaped = without_code_points(text)
    for _ in range(_MAX_NESTING):
        unescaped, before = _unescaped_once(unescaped), unescaped
        if unescaped == before:
            break
    return list(dict.fromkeys((unescaped, literal)))
