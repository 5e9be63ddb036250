"""The names that say that their value is a secret: of variables, headers, cookies, fields and flags."""

import re
from typing import Final

from backtrail.remembering import remembered

# In these patterns a name is in lower case, with `_` between its words.
_WORD_BREAK: Final = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z0-9])(?=[A-Z])")
_PASSWORD: Final = r"password|passwd|passphrase|_pwd"
_CREDENTIAL: Final = re.compile(
    rf"(?:{_PASSWORD}|(?:^|_)(?:secret|apikey|jwt)"
    r"|(?:^|_)(?:api|app|secret|access|private|auth|signing|subscription|licen[cs]e|master|account|encryption)_key"
    r"|(?:^|_)(?:api|app|secret|access|private|auth|refresh|id|session|security|bearer|bot|oauth)_token)$"
)
_PERHAPS_A_CREDENTIAL: Final = re.compile(
    r"(?:^|_)(?:key|token|pass|signature|sig|credentials?|auth|authorization)$|_key_id$"
)
_HARMLESS: Final = re.compile(
    r"(?:^|_)(?:page|next|cursor|continuation|sort|idempotency|cache|primary|foreign|partition|public|max|websocket)"
    r"_(?:key|token)$"
)
_SECRET_VARIABLE: Final = re.compile(r"(?:^|_)(?:secret|password|token|api_key)_|_dsn$")
_ABOUT_A_SECRET: Final = re.compile(
    r"_(?:file|path|dir|url|uri|sock|name|limit|type|model|endpoint|region|header|algorithm|budget|length"
    r"|ttl|timeout|expiry|lifetime|ms|seconds|minutes|hours|days)$"
)
_CREDENTIAL_HEADER: Final = re.compile(
    r"auth(?!enticate|or(?!i[sz]ation))|cookie|key(?!word)|token(?!s)|secret|password|signature|jwt"
)
_CREDENTIAL_COOKIE: Final = re.compile(r"(?i)sess|sid|auth|token|jwt|csrf|xsrf|key|secret|login|remember")


def _words(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower().strip("_")


@remembered(1024)
def is_password_name(name: str) -> bool:
    return bool(re.search(rf"(?:{_PASSWORD})$", _words(name))) or name in ("pwd", "Pwd")


@remembered(1024)
def is_credential_name(name: str) -> bool:
    """Such as `clientSecret`, which leaves no doubt. `key` and `token` also name ordinary things."""
    return bool(_CREDENTIAL.search(_words(name))) or is_password_name(name)


@remembered(1024)
def is_secret_name(name: str) -> bool:
    words = _words(name)
    return is_credential_name(name) or bool(_PERHAPS_A_CREDENTIAL.search(words) and not _HARMLESS.search(words))


def is_secret_variable(name: str) -> bool:
    words = _words(name)
    return is_secret_name(name) or bool(_SECRET_VARIABLE.search(words) and not _ABOUT_A_SECRET.search(words))


@remembered(1024)
def is_credential_header(name: str) -> bool:
    return bool(_CREDENTIAL_HEADER.search(name)) and not _HARMLESS.search(_words(name))


@remembered(1024)
def is_secret_header(name: str) -> bool:
    """A session's id may or may not be a credential, so its header is hidden too."""
    return is_credential_header(name) or "session" in name


def is_credential_cookie(name: str) -> bool:
    return bool(_CREDENTIAL_COOKIE.search(name))
