"""The encoding `value.v1`, as a reader needs it.

JSON's own types stand for themselves. Every other value is an object whose `$` member names its form.
`producers/values` writes and restores them.
"""

import re
from typing import Any, Final

ENCODING: Final = "value.v1"
MAX_DEPTH: Final = 80
_LARGE_INTEGER: Final = re.compile(r"-?0x[0-9a-f]{1,3000}")


def plain(tree: Any, depth: int = 0, *, keeps_bytes: bool = False) -> Any:
    """An encoded value as ordinary JSON, for people and for `--json`. It forgets types, and takes any input.

    Bytes that are not text are only counted or, with `keeps_bytes`, given as base64.
    """
    if depth > 3 * MAX_DEPTH:
        return "<too deep>"
    if isinstance(tree, list):
        return [plain(item, depth + 1, keeps_bytes=keeps_bytes) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag, content = tree.get("$"), tree.get("v")
    if tag is None:
        return {key: plain(item, depth + 1, keeps_bytes=keeps_bytes) for key, item in tree.items()}
    short_type = str(tree.get("type", tag)).rpartition(":")[2]
    if tag == "opaque":
        return f"<{short_type}: not recorded>"
    if tag == "exception":
        return f"{short_type}: {plain(tree.get('message'), depth + 1)}"
    if tag in ("bytes", "bytearray") and ("text" in tree or not keeps_bytes):
        return tree["text"] if "text" in tree else f"<{len(str(content).rstrip('=')) * 3 // 4} bytes>"
    if tag == "int" and isinstance(content, str) and _LARGE_INTEGER.fullmatch(content):
        return str(int(content, 16))  # as text, since most readers of JSON would round it
    if tag == "str" and isinstance(content, list):
        return "".join(part if isinstance(part, str) else "\ufffd" for part in content)
    return plain(content, depth + 1, keeps_bytes=keeps_bytes)
