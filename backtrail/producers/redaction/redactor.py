"""Replaces secrets with keyed fingerprints, before anything reaches the spool.

A payload without a secret comes back byte for byte. A placeholder holds no quote or backslash, so JSON stays JSON.
Not promised: a secret of no known format, under no telling name, that is in no environment variable or header.
"""

import hmac
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Final
from urllib.parse import quote

import orjson

from backtrail.producers.redaction.secret_formats import (
    SECRET_FIELDS,
    is_secret_header,
    is_secret_name,
    is_secret_variable,
    known_formats,
)
from backtrail.schemas.events import MAX_LABEL_CHARS, PLACEHOLDER

MIN_SECRET_CHARS: Final = 8  # shorter values match ordinary text
_MAX_LEARNED: Final = 256
_DELTA: Final = re.compile(
    rb'"(content|text|delta|arguments|partial_json|thinking|reasoning_content)":\s?"((?:[^"\\]++|\\.)*+)"'
)
_COOKIE: Final = re.compile(r"\s*([\w.-]{1,80})=([^;]*)")
_COOKIE_SCOPE: Final = re.compile(r"(?i);\s*(?:path|domain)=[\w./-]{1,200}")

Span = tuple[int, int, str]


class Redactor:
    def __init__(
        self,
        key: bytes,
        environ: Mapping[str, str],
        variables: Iterable[str] = (),
        fields: Iterable[str] = (),
        hook: Callable[[str], str] | None = None,
    ) -> None:
        self._key, self._hook = key, hook
        self._variables, self._fields = frozenset(variables), frozenset(fields)
        names = b"|".join(re.escape(name.encode()) for name in (*SECRET_FIELDS, *sorted(self._fields)))
        self._field_name = re.compile(rb'"(?:%s)\\*"\s*:(?!\s*\\*"\[REDACTED:)' % names)
        self._from_environment: dict[bytes, str] = {}
        self._learned: dict[bytes, str] = {}
        self._literals: tuple[tuple[bytes, str], ...] = ()
        self._margin = 0
        self._cache: dict[tuple[str, str], str] = {}
        self.read_environment(environ)

    def read_environment(self, environ: Mapping[str, str]) -> None:
        """Values that were once secret stay so."""
        for name, value in list(environ.items()):
            is_path = value.startswith(("/", "~/", "./")) and name not in self._variables and value.count("/") > 1
            if (is_secret_variable(name) or name in self._variables) and not is_path:
                self._remember(self._from_environment, value, re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:80])
        self._index()

    def _remember(self, table: dict[bytes, str], value: str, label: str) -> None:
        value = value.strip()
        if len(value) >= MIN_SECRET_CHARS and "[REDACTED:" not in value:
            escaped = json.dumps(value)[1:-1]
            forms = (value, escaped, json.dumps(escaped)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1])
            for form in (*forms, quote(value, safe="", errors="replace")):
                table.setdefault(form.encode("utf-8", "replace"), label)
            while len(table) > _MAX_LEARNED * (1 if table is self._learned else 16):
                table.pop(next(iter(table)), None)

    def _index(self) -> None:
        self._literals = tuple((self._learned | self._from_environment).items())
        self._margin = 80 + max(map(len, [*self._fields, *(text for text, _ in self._literals)]), default=0)
        self._cache = {}

    def fingerprint(self, value: bytes | str) -> str:
        data = value if isinstance(value, bytes) else value.encode("utf-8", "replace")
        return hmac.digest(self._key, data, "sha256").hex()

    def placeholder(self, value: bytes | str, label: str = "secret") -> str:
        return f"[REDACTED:{label}:{self.fingerprint(value)[:12]}]"

    def header(self, name: str, value: str) -> str:
        """A credential is also remembered, since servers echo it in their errors."""
        if not is_secret_header(name):
            return value
        if name == "set-cookie" and (cookie := _COOKIE.match(value)):  # a replay's client must still find it by name
            scoping = "".join(match[0] for match in _COOKIE_SCOPE.finditer(value))
            return f"{cookie[1]}={self.placeholder(cookie[2], 'header')}{scoping}"
        if (known := self._cache.get((name, value))) is None:
            credential = value.rpartition(" ")[2]
            if "cookie" not in name and len(credential) >= 12 and credential.encode() not in self._learned:
                self._remember(self._learned, credential, "header")
                self._index()
            known = self._keep((name, value), self.placeholder(credential, "header"))
        return known

    def label(self, text: str) -> str:
        """A user's name or id, made fit for an event's hashed part: valid Unicode, bounded and free of secrets."""
        if (known := self._cache.get(("", text))) is None:
            known = self.scrub(text.encode("utf-8", "replace")).decode("utf-8", "replace")
            if len(known) > MAX_LABEL_CHARS:
                return f"{known[: MAX_LABEL_CHARS - 17]}~{self.fingerprint(known)[:16]}"
            self._keep(("", text), known)
        return known

    def _keep(self, slot: tuple[str, str], value: str) -> str:
        if len(self._cache) > 4096:
            self._cache = {}
        self._cache[slot] = value
        return value

    def command(self, argv: Sequence[str]) -> list[str]:
        flags = ["", *argv]
        return [
            self.placeholder(word) if flag.startswith("--") and "=" not in flag and is_secret_name(flag[2:]) else word
            for flag, word in zip(flags, argv, strict=False)
        ]

    def is_clean(self, data: bytes, start: int, end: int) -> bool:
        """Whether `data` needs no redaction, given that all but `data[start:end]` was copied from redacted bytes."""
        if self._hook:
            return False
        # No format that can be longer than the margin holds a space, so none can straddle these edges unseen.
        start = data.rfind(b" ", 0, max(start - self._margin, 0)) + 1
        end = data.find(b" ", end + self._margin) % (len(data) + 1)
        return not self._spans(data, start, end) and not self._field_name.search(data, start, end)

    def redact(self, data: bytes) -> bytes:
        """Raises whatever the user's hook raises; the caller then withholds the payload."""
        if data.startswith((b"data:", b"event:", b":")) or (data.startswith(b"[{") and b'"candidates"' in data):
            data = self._scrub_deltas(data)
        if self._hook or self._field_name.search(data):
            data = self._apply_rules(data)
        return self.scrub(data)

    def scrub(self, data: bytes) -> bytes:
        spans = self._spans(data, 0, len(data))
        return _replace(data, [(a, b, self._mark(data[a:b], label)) for a, b, label in spans]) if spans else data

    def _mark(self, secret: bytes, label: str) -> bytes:
        return self.placeholder(secret, label).encode()

    def _spans(self, data: bytes, start: int, end: int) -> list[Span]:
        found = []
        for text, label in self._literals:
            at = data.find(text, start, end)
            while at >= 0:
                found.append((at, at + len(text), label))
                at = data.find(text, at + len(text), end)
        found += [(a, b, "secret") for a, b in known_formats(data, start, end)]
        if not found:
            return found
        marked = {at for match in PLACEHOLDER.finditer(data, start, end) for at in range(*match.span())}
        merged: list[Span] = []
        for a, b, label in sorted((span for span in found if span[0] not in marked), key=lambda span: span[0]):
            if merged and a < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(b, merged[-1][1]), merged[-1][2])
            else:
                merged.append((a, b, label))
        return merged

    def _scrub_deltas(self, data: bytes) -> bytes:
        """A streamed secret arrives a token at a time, so look in the joined text and cut it out of each piece."""
        pieces: dict[bytes, list[tuple[int, int]]] = {}
        for match in _DELTA.finditer(data):
            pieces.setdefault(match[1], []).append(match.span(2))
        cuts = []
        for spans in pieces.values():
            joined = b"".join(data[a:b] for a, b in spans)
            starts = [0, *accumulate(b - a for a, b in spans)]
            for low, high, label in self._spans(joined, 0, len(joined)):
                mark, index = self._mark(joined[low:high], label), bisect_right(starts, low) - 1
                while index < len(spans) and starts[index] < high:
                    shift = spans[index][0] - starts[index]
                    cuts.append((max(low, starts[index]) + shift, min(high, starts[index + 1]) + shift, mark))
                    mark, index = b"", index + 1
        return _replace(data, sorted(cuts))

    def _apply_rules(self, data: bytes) -> bytes:
        try:
            tree = orjson.loads(data)
        except orjson.JSONDecodeError:
            return self._apply_to_text(data)
        cleaned = self._walk(tree)
        return data if cleaned == tree else orjson.dumps(cleaned)

    def _apply_to_text(self, data: bytes) -> bytes:
        lines = data.split(b"\n")
        if any(line.startswith(b"data:") for line in lines):
            return b"\n".join(b"data:" + self._apply_rules(x[5:]) if x.startswith(b"data:") else x for x in lines)
        return self._text(data.decode("utf-8", "surrogateescape")).encode("utf-8", "surrogateescape")

    def _text(self, text: str) -> str:
        def hide(match: re.Match[str]) -> str:
            named = match[2] in self._fields or match[2] in SECRET_FIELDS
            return f"{match[1]}{self.placeholder(match[3], 'field')}" if named else match[0]

        text = re.sub(r'("([\w-]{1,80})"\s*:\s*")(?!\[REDACTED)((?:[^"\\]++|\\.)++)', hide, text)
        if self._hook is None:
            return text
        return self._hook(text) + ""

    def _walk(self, tree: Any) -> Any:
        if isinstance(tree, dict):
            structural = ("$", "type", "bases", "set") if "$" in tree else ()
            return {name: item if name in structural else self._member(name, item) for name, item in tree.items()}
        if isinstance(tree, list):
            return [self._walk(item) for item in tree]
        if not isinstance(tree, str):
            return tree
        if tree.startswith(("{", "[")):  # tool arguments and results travel as JSON inside JSON
            return self._apply_rules(tree.encode()).decode()
        return self._text(tree)

    def _member(self, name: str, item: Any) -> Any:
        is_text = isinstance(item, str)
        hidden = name in self._fields or (is_text and name in SECRET_FIELDS)
        if not hidden or item in (None, "") or (is_text and item.startswith("[REDACTED:")):
            return self._walk(item)
        return self.placeholder(item if is_text else orjson.dumps(item), "field")


def _replace(data: bytes, cuts: Iterable[tuple[int, int, bytes]]) -> bytes:
    chunks: list[bytes] = []
    position = 0
    for start, end, mark in cuts:
        chunks += (data[position:start], mark)
        position = end
    return b"".join((*chunks, data[position:])) if chunks else data
