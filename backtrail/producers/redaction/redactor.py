"""Replaces secrets with keyed fingerprints, before anything reaches the spool.

A payload without a secret comes back byte for byte. A placeholder holds no quote or backslash, so JSON stays JSON.
Not promised: a secret of no known format, under no telling name, that is in no environment variable or header.
"""

import base64
import hmac
import json
import re
import string
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final
from urllib.parse import quote, quote_plus

import orjson

from backtrail.producers.redaction.clean_pieces import CleanPieces
from backtrail.producers.redaction.rules import SECRET_FIELDS, Rules
from backtrail.producers.redaction.secret_formats import RULES
from backtrail.providers.deltas import Cut, is_a_stream, replace_across_deltas, with_cuts
from backtrail.schemas.events import MAX_LABEL_CHARS, PLACEHOLDER
from backtrail.schemas.loose_json import parse, text_of
from backtrail.schemas.values import plain

MIN_SECRET_CHARS: Final = 8  # shorter values match ordinary text
_MAX_LEARNED: Final = 1024  # credentials that were seen while running, counting each encoding of each
_MIN_LEARNED_CHARS: Final = 12
_BASE64: Final = "base64"
_BASE64_ALPHABET: Final = frozenset((string.ascii_letters + string.digits + "+/-_=").encode())
_MAX_BASE64_MARGIN: Final = 1024
_COOKIE: Final = re.compile(r"([\w.-]{1,80})=([^;]*)")
_COOKIE_SCOPE: Final = re.compile(r"(?i);\s*(?:path|domain)=[\w./-]{1,200}")

_MAPPING_FORMS: Final = ("dict", "ordered", "defaultdict", "counter")

Span = tuple[int, int, str]


class Redactor:
    def __init__(
        self,
        key: bytes,
        environ: Mapping[str, str],
        variables: Iterable[str] = (),
        fields: Iterable[str] = (),
        hook: Callable[[str], str] | None = None,
        rules: Rules = RULES,
    ) -> None:
        self._key, self._hook, self._rules = key, hook, rules
        self._variables, self._fields = frozenset(variables), frozenset(fields)
        names = [name.encode() for name in (*SECRET_FIELDS, *sorted(self._fields))]
        any_name = b"|".join(map(re.escape, names))
        self._field_name = re.compile(rb'"(?:%s)\\*"(?:\s*:|\}?,)(?!\s*\\*"\[REDACTED:)' % any_name)
        self._field_signs = _signs_of(names, rules.field_endings)
        self._from_environment: dict[bytes, str] = {}
        self._learned: dict[bytes, str] = {}
        self._literals: tuple[tuple[bytes, str], ...] = ()
        self._texts: tuple[bytes, ...] = ()  # of those
        self._margin = 0
        self._cache: dict[str | tuple[str, str], str] = {}  # by a label, or by a header's name and value
        self._clean_pieces = CleanPieces(self._is_suspect)
        self.read_environment(environ)

    def read_environment(self, environ: Mapping[str, str]) -> None:
        """Adds the values of secret variables. A value stays secret after its variable has changed."""
        for name, value in list(environ.items()):
            is_path = value.startswith(("/", "~/", "./")) and name not in self._variables and value.count("/") > 1
            if (self._rules.is_secret_variable(name, value) or name in self._variables) and not is_path:
                self._remember(self._from_environment, value, re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:80])
        self._index()

    def _remember(self, table: dict[bytes, str], value: str, label: str) -> None:
        value = value.strip()
        if len(value) >= MIN_SECRET_CHARS and "[REDACTED:" not in value:
            escaped = json.dumps(value)[1:-1]
            forms = (value, escaped, json.dumps(escaped)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1])
            in_urls = (quote(value, safe="", errors="replace"), quote(value, errors="replace"))
            for form in (*forms, escaped.replace("/", "\\/"), *in_urls, quote_plus(value, errors="replace")):
                table.setdefault(form.encode("utf-8", "replace"), label)
            for encoded in _in_base64(value.encode("utf-8", "replace")):
                table.setdefault(encoded, _BASE64)
            while len(table) > _MAX_LEARNED * (1 if table is self._learned else 8):
                table.pop(next(iter(table)), None)

    def _index(self) -> None:
        self._literals = tuple((self._learned | self._from_environment).items())
        self._texts = tuple(text for text, _ in self._literals)
        self._margin = 80 + max(map(len, [*self._fields, *self._texts]), default=0)
        self._cache = {}

    def fingerprint(self, value: bytes | str) -> str:
        data = value if isinstance(value, bytes) else value.encode("utf-8", "replace")
        return hmac.digest(self._key, data, "sha256").hex()

    def placeholder(self, value: bytes | str, label: str = "secret") -> str:
        return f"[REDACTED:{label}:{self.fingerprint(value)[:12]}]"

    def header(self, name: str, value: str) -> str:
        """A credential is also remembered, since servers echo it in their errors and agents send it back in forms."""
        if not self._rules.is_secret_header(name):
            return value
        if name == "set-cookie" and (cookie := _COOKIE.match(value.lstrip())):
            # A replay's client must still find the cookie by its name.
            if self._rules.is_credential(name, cookie[1], cookie[2].strip('"')):
                self._learn(cookie[2].strip('"'))
            scoping = "".join(match[0] for match in _COOKIE_SCOPE.finditer(value))
            return f"{cookie[1]}={self.placeholder(cookie[2], 'header')}{scoping}"
        if (known := self._cache.get((name, value))) is None:
            credential = value.rpartition(" ")[2]
            for cookie_name, secret in _COOKIE.findall(value) if "cookie" in name else [("", credential)]:
                if self._rules.is_credential(name, cookie_name, secret):
                    self._learn(secret)
            if value.startswith("Basic ") and self._rules.is_worth_learning(password := _basic_password(credential)):
                self._learn(password)
            known = self._keep((name, value), self.placeholder(credential, "header"))
        return known

    def _learn(self, credential: str, label: str = "header") -> None:
        is_new = credential.encode("utf-8", "replace") not in self._learned
        if is_new and len(credential) >= _MIN_LEARNED_CHARS and "[REDACTED:" not in credential:
            self._remember(self._learned, credential, label)
            self._index()

    def hide(self, secret: str, label: str) -> str:
        """A secret that is known only by its name is remembered, since it may come again without the name."""
        if self._rules.is_worth_learning(secret):
            self._learn(secret, label)
        return self.placeholder(secret, label)

    def label(self, text: str) -> str:
        """A user's name or id, made fit for an event's hashed part: valid Unicode, bounded and free of secrets."""
        if not text:
            return ""
        if (known := self._cache.get(text)) is None:
            known = self.scrub(text.encode("utf-8", "replace")).decode("utf-8", "replace")
            if len(known) > MAX_LABEL_CHARS:
                return f"{known[: MAX_LABEL_CHARS - 17]}~{self.fingerprint(known)[:16]}"
            self._keep(text, known)
        return known

    def _keep(self, slot: str | tuple[str, str], value: str) -> str:
        if len(self._cache) > 4096:
            self._cache = {}
        self._cache[slot] = value
        return value

    def command(self, argv: Sequence[str]) -> list[str]:
        def cleaned(flag: str, word: str) -> str:
            start = None if "[REDACTED:" in word else self._rules.secret_in_argument(flag, word)
            return word if start is None else word[:start] + self.hide(word[start:], "secret")

        return list(map(cleaned, ["", *argv], argv))

    def _has_secret_field(self, data: bytes, start: int, end: int) -> bool:
        # The patterns stop at every quotation mark, and most text holds no sign of such a field.
        if not _holds_any(data[max(start - 4, 0) : end].lower(), self._field_signs):
            return False
        return bool(self._field_name.search(data, start, end)) or self._rules.may_have_secret_field(data, start, end)

    def is_clean(self, data: bytes, start: int, end: int, earlier: bytes = b"") -> bool:
        """Whether `data` needs no redaction, given that all but `data[start:end]` was copied from redacted bytes."""
        if self._hook:
            return False
        if data == earlier:
            return True
        # The scan is widened by a margin and then to a space, so no secret can straddle the new text's edges unseen.
        start = data.rfind(b" ", 0, max(start - self._margin, 0)) + 1
        end = data.find(b" ", end + self._margin) % (len(data) + 1)
        return not self._spans(data, start, end) and not self._has_secret_field(data, start, end)

    def _is_suspect(self, data: bytes) -> bool:
        return self._has_secret_field(data, 0, len(data)) or any(self._rules.secrets_in_text(data, 0, len(data)))

    def redact(self, data: bytes) -> bytes:
        """Raises whatever the user's hook raises; the caller then withholds the payload."""
        if not self._hook and self._clean_pieces.cover(data) and not _holds_any(data, self._texts):
            return data
        if is_a_stream(data):
            data = replace_across_deltas(data, self._secrets_in)
        if self._hook or self._has_secret_field(data, 0, len(data)):
            data = self._apply_rules(data)
        return self.scrub(data)

    def scrub(self, data: bytes) -> bytes:
        cuts = self._secrets_in(data)
        return with_cuts(data, cuts) if cuts else data

    def _mark(self, secret: bytes, label: str) -> bytes:
        return self.placeholder(secret, label).encode()

    def _spans(self, data: bytes, start: int, end: int) -> list[Span]:
        found = []
        for text, label in self._literals:
            at = data.find(text, start, end)
            while at >= 0:
                found.append(
                    (*_whole_word(data, at, at + len(text)), label) if label == _BASE64 else (at, at + len(text), label)
                )
                at = data.find(text, at + len(text), end)
        found += [(a, b, "secret") for a, b in self._rules.secrets_in_text(data, start, end)]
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

    def _secrets_in(self, text: bytes) -> list[Cut]:
        return [(a, b, self._mark(text[a:b], label)) for a, b, label in self._spans(text, 0, len(text))]

    def _apply_rules(self, data: bytes) -> bytes:
        if (tree := parse(data)) is None:
            return self._apply_to_text(data)
        cleaned = self._walk(tree)
        return data if cleaned == tree else orjson.dumps(cleaned)

    def _apply_to_text(self, data: bytes) -> bytes:
        """Each event of a stream is JSON of its own. What lies between such lines is taken as one text."""
        parts = re.split(rb"(?m)(?<=^data:)( ?[{\[].*)", data)
        texts = (part.decode("utf-8", "surrogateescape") for part in parts)
        return b"".join(
            self._apply_to_event(part) if position % 2 else self._text(text).encode("utf-8", "surrogateescape")
            for position, (part, text) in enumerate(zip(parts, texts, strict=True))
        )

    def _apply_to_event(self, data: bytes) -> bytes:
        is_json = parse(data) is not None
        return self._apply_rules(data) if is_json else self._text(data.decode("utf-8", "replace")).encode()

    def _text(self, text: str) -> str:
        def hide(match: re.Match[str]) -> str:
            name, value = match[2], match[3]
            named = name in self._fields or name in SECRET_FIELDS or self._rules.is_secret_field(name, value)
            return f"{match[1]}{self._hide_field(name, value)}" if named else match[0]

        text = re.sub(r'("([\w-]{1,80})"\s*:\s*")(?!\[REDACTED)((?:[^"\\]++|\\.)++)', hide, text)
        if self._hook is None:
            return text
        return self._hook(text) + ""

    def _walk(self, tree: Any) -> Any:
        if isinstance(tree, dict) and "$" in tree:
            return {name: self._part_of_form(tree, name, item) for name, item in tree.items()}
        if isinstance(tree, dict):
            return {self._key_through_hook(name): self._member(name, item) for name, item in tree.items()}
        if isinstance(tree, list):
            return [self._walk(item) for item in tree]
        if not isinstance(tree, str):
            return tree
        if tree.startswith(("{", "[")):  # tool arguments and results travel as JSON inside JSON
            return self._apply_rules(tree.encode()).decode()
        return self._text(tree)

    def _key_through_hook(self, name: str) -> str:
        """A JSON key can be personal data too. A fingerprint keeps apart two keys that the hook makes alike."""
        cleaned = self._hook(name) if self._hook else name
        return name if cleaned == name else f"{cleaned}{self.placeholder(name, 'key')}"

    def _part_of_form(self, form: dict[str, Any], name: str, item: Any) -> Any:
        """Cleans one member of a `value.v1` object that has a `$`. A mapping whose keys are not all text is a list of pairs."""
        if name in ("$", "type", "bases", "set"):
            return item
        if name == "v" and form["$"] in _MAPPING_FORMS and isinstance(item, list):
            return [[self._walk(key), self._member(text_of(plain(key)), value)] for key, value in item]
        return self._member(name, item)

    def _member(self, name: str, item: Any) -> Any:
        is_named = name in self._fields or name in SECRET_FIELDS or self._rules.is_secret_field(name, _text_in(item))
        if is_named and isinstance(item, dict) and item.get("$") in ("bytes", "str"):
            hidden = self.placeholder(orjson.dumps(item), "field")
            return hidden if item["$"] == "str" else {"$": "bytes", "text": hidden}
        is_text = isinstance(item, str)
        is_column = isinstance(item, list) and bool(item) and all(isinstance(each, str) for each in item)
        is_hidden = name in self._fields or (is_named and (is_text or is_column))
        if not is_hidden or item in (None, "") or (is_text and item.startswith("[REDACTED:")):
            return self._walk(item)
        return self._hide_field(name, item) if is_text else self.placeholder(orjson.dumps(item), "field")

    def _hide_field(self, name: str, text: str) -> str:
        """The user's own fields hold personal data, which is hidden only where it has that name."""
        return self.placeholder(text, "field") if name in self._fields else self.hide(text, "field")


def _holds_any(data: bytes, texts: Iterable[bytes]) -> bool:
    """Not by `in`, which first tries each as a number, and so makes and discards an exception."""
    return any(map(data.count, texts))


def _signs_of(names: Iterable[bytes], endings: Sequence[bytes]) -> tuple[bytes, ...]:
    """The endings, and each name in which they would not be found, whether or not its closing quote is escaped."""

    def has_an_ending(name: bytes) -> bool:
        return all(any(ending in name + closing for ending in endings) for closing in (b'"', b"\\"))

    return (*endings, *{name for name in map(bytes.lower, names) if not has_an_ending(name)})


def _basic_password(credential: str) -> str:
    try:
        return base64.b64decode(credential).decode().partition(":")[2]
    except ValueError:
        return ""


def _text_in(item: Any) -> str:
    """Of a JSON string, or of bytes or a subclass of `str` in `value.v1`."""
    if isinstance(item, dict) and item.get("$") in ("bytes", "str"):
        item = item.get("text", item.get("v"))
    return item if isinstance(item, str) else ""


def _in_base64(secret: bytes) -> set[bytes]:
    """The characters that depend on the secret alone, at each of the three places where it can begin in a group."""
    groups = (secret[start:][: (len(secret) - start) // 3 * 3] for start in range(3))
    return {encode(whole) for whole in groups if len(whole) >= 9 for encode in (b64encode, urlsafe_b64encode)}


def _whole_word(data: bytes, start: int, end: int) -> tuple[int, int]:
    """Widens a secret to the base64 word around it: the rest of the word shifts with the secret's length, so a replay
    with another secret could not match it.
    """
    low, high = max(start - _MAX_BASE64_MARGIN, 0), min(end + _MAX_BASE64_MARGIN, len(data))
    while (
        start > low
        and data[start - 1] in _BASE64_ALPHABET
        and data[start - 1] != ord("=")
        and data[start - 2] != ord("\\")
    ):
        start -= 1
    while end < high and data[end] in _BASE64_ALPHABET:
        end += 1
    return start, end
