"""The redaction rules of releases 1.0.0 and 2.0.0. Their runs are replayed under these, so they never change."""

import re
from functools import lru_cache, partial
from typing import Final

from backtrail.producers.redaction.rules import Rules, scan

# Every branch starts with a literal, which lets `re` skip ahead; and only the first two can hold a space.
_FORMATS: Final = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[\w+/=\s:,]|\\+[nrt/]|-(?!----))*+(?:-----END [A-Z ]{0,32}-----)?"
    rb"|Bearer [\w.~+/-]{16,}+=*"
    rb"|sk-[\w-]{20,}+|sk_(?:live|test)_\w{16,}+|rk_(?:live|test)_\w{16,}+|whsec_[\w+/]{20,}+=*"
    rb"|A(?:[KS]IA[0-9A-Z]{16}|Iza[\w-]{35})|ya29\.[\w-]{30,}+"
    rb"|g(?:h[pousr]_\w{30,}+|ithub_pat_\w{30,}+|lpat-[\w-]{20,}+|sk_\w{40,}+)"
    rb"|x(?:ox[abeprs]-[\w-]{10,}+|ai-\w{40,}+)|hf_[A-Za-z0-9]{30,}+"
    rb"|eyJ[\w-]{8,1024}+\.eyJ[\w-]{8,}+\.[\w-]{8,}+"
    rb"|://[^\s/@\"'\\]{3,512}+@"
    rb"|=(?:[^\s&\"'\\#=\[(;,<>]{1,4096}+=*+|(?:\\*+\"|')[^\s\"'\\\[]{8,4096}+)"
)
_WORDS: Final = r"(?:key|apikey|token|secret|password|passwd|pass|signature|sig|credentials?|auth|authorization|jwt)"
_HARMLESS: Final = re.compile(r"(?i)page|next|cursor|continuation|sort|idempotency|cache|primary|partition|public|max")
_SECRET_NAME: Final = re.compile(rf"(?i:(?:^|[_.-]){_WORDS}$)|[a-z](?:Key|Token|Secret|Password)$|PASSWORD$|_KEY_ID$")
_SECRET_VARIABLE: Final = re.compile(r"(?i)(?:^|_)(?:SECRET|PASSWORD|TOKEN|API_KEY)_|_DSN$")
_LOCATION: Final = re.compile(r"(?i)_(?:FILE|PATH|DIR|URL|URI|SOCK|NAME|LIMIT|TYPE|MODEL)$")
_SECRET_HEADER: Final = re.compile(
    r"auth(?!enticate|ority)|cookie|key|token(?!s)|secret|password|signature|session|jwt"
)
_ASSIGNED: Final = re.compile(rb"(?:([?&]|--)|(?<![\w.\\])|(?<=\\n))([A-Za-z][\w-]{0,63})$")
_NAMES_A_THING: Final = re.compile(
    rb"(?i)(?!.*(?:api|app|secret|access|private|auth|sign|subscription|licen|master)).+key"
)
_RANDOM_LOOKING: Final = re.compile(rb"(?=.*\d)[\w+/%~=-]{16,}")
_WORD_BEFORE: Final = re.compile(rb"(?<!\\)[A-Za-z0-9]$")


@lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS.search(name)


def _is_secret_variable(name: str) -> bool:
    return _is_secret_name(name) or bool(_SECRET_VARIABLE.search(name) and not _LOCATION.search(name))


@lru_cache(maxsize=1024)
def _is_secret_header(name: str) -> bool:
    return bool(_SECRET_HEADER.search(name)) and not _HARMLESS.search(name)


def _secret_in(data: bytes, match: re.Match[bytes]) -> tuple[int, int] | None:
    start, end = match.span()
    text = match[0]
    if text.startswith(b"="):
        named, value = _ASSIGNED.search(data[max(start - 66, 0) : start]), text[1:].lstrip(b"\\\"'")
        if not named or not _is_secret_name(named[2].decode()) or value.startswith(b"$"):
            return None
        # In source code, `token=self.token` is no secret. A parameter, a flag, a variable or a form's field is.
        is_setting = named[1] or named[2].isupper() or data[end : end + 1] == b"&"
        is_setting = is_setting and not _NAMES_A_THING.fullmatch(named[2])
        return (end - len(value), end) if is_setting or _RANDOM_LOOKING.fullmatch(value) else None
    if text.startswith(b"://"):
        user, colon, password = text[3:-1].partition(b":")
        if b"[REDACTED" in text or not (password or len(user) >= 20):
            return None
        return start + 3 + (len(user) + 1 if colon else 0), end - 1
    if text.startswith(b"Bearer "):
        return start + 7, end
    if not text.startswith(b"-") and _WORD_BEFORE.search(data, max(start - 2, 0), start):
        return None  # the tail of a word, as in "task-..."
    return start, end


def _secret_in_argument(flag: str, _word: str) -> int | None:
    return 0 if flag.startswith("--") and "=" not in flag and _is_secret_name(flag[2:]) else None


RULES_V1: Final = Rules(
    secrets_in_text=partial(scan, _FORMATS, _secret_in),
    is_secret_variable=lambda name, _value: _is_secret_variable(name),
    is_secret_header=_is_secret_header,
    is_credential=lambda *_: True,
    field_endings=(),
    may_have_secret_field=lambda *_: False,
    is_secret_field=lambda *_: False,
    is_worth_learning=lambda _: False,
    secret_in_argument=_secret_in_argument,
)
