"""Today's redaction rules: what a secret looks like, alone or beside its name.

Hiding an ordinary value does harm too: a replay gets a placeholder for it, and no longer notices if it changes. So the
less a name says, the more its value must look like a secret.
"""

import re
from collections.abc import Iterator
from typing import Final

from backtrail.producers.redaction import secret_names as names
from backtrail.producers.redaction.rules import Rules, Stretch, scan

# Every branch starts with a literal, which lets `re` skip ahead.
_FORMATS: Final = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    rb"(?:[\w+/=\s:,]|\\+[nrt/]|-(?!----))*+(?:-----END [A-Z ]{0,32}-----)?"
    rb"|Bearer [\w.~+/-]{16,}+=*|Basic (?<=[:\"'\s]Basic )[A-Za-z0-9+/]{12,}+=*"
    rb"|sk-[\w-]{20,}+|sk_(?:live|test)_\w{16,}+|rk_(?:live|test)_\w{16,}+|whsec_[\w+/]{20,}+=*"
    rb"|A(?:[KS]IA[0-9A-Z]{16}(?![0-9A-Za-z])|Iza[\w-]{35})|ya29\.[\w-]{30,}+"
    rb"|g(?:h[pousr]_\w{30,}+|ithub_pat_\w{30,}+|lpat-[\w-]{20,}+|sk_\w{40,}+)"
    rb"|x(?:ox[abeprs]-[\w-]{10,}+|app-\d-[\w-]{20,}+|ai-\w{40,}+)|hf_[A-Za-z0-9]{30,}+"
    rb"|npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40,}+|pplx-\w{40,}+|pcsk_\w{40,}+|tvly-[\w-]{24,}+|r8_[A-Za-z0-9]{36,}+"
    rb"|lsv2_(?:pt|sk)_\w{30,}+|shpat_[0-9a-f]{32}|SG\.[\w-]{22}\.[\w-]{43}"
    rb"|hooks\.slack\.com/services/[\w/]{30,}+|/bot\d{6,12}:[\w-]{35}"
    rb"|eyJ[\w-]{8,1024}+\.eyJ[\w-]{8,}+\.[\w-]{8,}+"
    rb"|://[^\s/@\"'\\]{3,512}+@"
    rb"|=(?:[^\s&\"'\\#=\[(;,<>]{1,4096}+=*+|(?:\\*+\"|')[^\s\"'\\\[]{8,4096}+)"
    # As in YAML, a header, source code or a dictionary's repr: `api_key: ...`, `token = "..."`, `'secret': '...'`.
    rb"|:(?:(?<=(?i:key|ken|ret):)|(?<=(?i:key|ken|ret)':)) ?(?:\\*+\"|')?[\w+/.~-]{16,4096}+=*+"
    rb"|=(?<=(?i:key|ken|ret) =) (?:\\*+\"|')?[\w+/.~-]{16,4096}+=*+"
)
# For each of these formats, what comes before the secret itself.
_LEAD: Final = re.compile(rb"Bearer |Basic |hooks\.slack\.com/services/|/bot|")
# A password may be short and plain, so it gives the scan no sign, and is looked for by its name.
_PASSWORDS: Final = tuple(
    re.compile(name + rb"(?:'?: ?| ?= ?)(\\*+\"|')?((?(1)[^\s\"'\\]|[^\s\"'\\&;,<>()\[\]{}]){4,256}+)(?(1)[\"'\\])")
    for name in (b"assword", b"ASSWORD")
)
# A name and its value in a multipart form, in XML, and in a dictionary's repr. None of them need give the scan a sign.
_NAMED_VALUES: Final = tuple(
    (sign, re.compile(pattern))
    for sign, pattern in (
        (b"form-data;", rb'form-data; name="([\w.-]{1,80})"\r\n(?:[^\r\n]{1,200}\r\n){0,3}\r\n([^\r\n]{1,4096})\r\n--'),
        (b"</", rb"<(?:\w{1,20}:)?([\w.-]{1,80})(?: [^<>]{0,300})?>([^<>\s]{1,4096})</"),
        (b"': '", rb"'([\w.-]{1,80})': '([^'\s\\]{1,4096})'"),
    )
)
# Every match of the patterns above holds one of these. Each begins at a rare character, so that text without any is passed
# over several times as fast. A new format needs its sign here.
_ANY_SIGN: Final = re.compile(
    rb"=|B(?:earer |asic |EGIN )|A(?:[KS]IA|Iza)|J(?<=eyJ)|/bot|</|;(?<=form-data;)|w(?<=assw)|W(?<=ASSW)"
    rb"|_(?:(?<=[sr]k_|hf_|r8_)|(?<=sec_|pat_|gh[pousr]_|npm_|sv2_))"
    rb"|-(?:(?<=sk-)|(?<=pat-|ox.-|app-|xai-|ypi-|plx-|vly-))"
    rb"|\.(?:(?<=SG\.)|(?<=ya29\.|ooks\.))"
    rb"|:(?://|(?<=':)|(?<=(?i:key|ken|ret):))"
)
_NAME_BEFORE: Final = re.compile(rb"(?:([?&]|--)|(?<![\w.\\])|(?<=\\n))([A-Za-z][\w.-]{0,127})'? ?\Z")
_RANDOM_LOOKING: Final = re.compile(rb"(?=.*\d)(?=.*[A-Za-z])[\w+/%~=.-]{16,}")
_PATH_OR_ATTRIBUTE: Final = re.compile(rb"[a-z_]+\d{0,2}(?:\.[a-z_]+\d{0,2})+|.*\.[a-z]{2,5}|[a-z_-]+/[a-z\d/_-]*")
_SWITCH: Final = re.compile(rb"(?i)true|false|yes|no|on|off|none|null|auto|basic|bearer|\d{1,5}")
_SLUG: Final = re.compile(rb"sk(?:-(?:[a-z]{1,16}|\d{1,10}|[a-z]\d)){3,}")
_WORD_BEFORE: Final = re.compile(rb"(?<!\\)[A-Za-z0-9]\Z")
_LINE_BREAKS: Final = re.compile(rb"(?<!\\)\\++(?:[rn]|(?=/))|[\r\n]")
_BASE64: Final = re.compile(rb"[A-Za-z0-9+/]*|[\w-]*")
_BASE64_CONTEXT: Final = 64
_ADDRESS_OR_UUID: Final = re.compile(r"0x[0-9a-fA-F]+|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
# The closing quote of a JSON name that ends as a secret's name does, however deeply it is escaped.
_FIELD_ENDING: Final = re.compile(rb'["\\](?<=(?i:word|sswd|rase|cret|oken|.key|.jwt|_pwd).)\\*+"?(?:\s*:|\}?,)')
_ENDINGS: Final = (b"word", b"sswd", b"rase", b"cret", b'oken"', b"oken\\", b"key", b"jwt", b"_pwd")
_FIELD_BEFORE: Final = re.compile(rb'"([\w.-]{1,80})$')
# What local servers and examples come with. They are no secret, and they are ordinary words.
_WELL_KNOWN: Final = frozenset(
    [
        "password",
        "postgres",
        "changeme",
        "minioadmin",
        "placeholder",
        "anything",
        "not-needed",
        "lm-studio",
        "disabled",
        "required",
        "optional",
    ]
)


def _looks_random(value: bytes) -> bool:
    return bool(_RANDOM_LOOKING.fullmatch(value)) and not _PATH_OR_ATTRIBUTE.fullmatch(value)


def _secrets_in_text(data: bytes, start: int, end: int) -> Iterator[Stretch]:
    if not _ANY_SIGN.search(data, start, end):
        return
    yield from scan(_FORMATS, _secret_in, data, start, end)
    for pattern in _PASSWORDS:
        for match in pattern.finditer(data, start, end):
            quote, value = match.groups()
            # Unquoted, a word without a digit is more likely code or prose: `password: str`, `Password: required`.
            is_a_value = quote or (re.search(rb"\d", value) and not _PATH_OR_ATTRIBUTE.fullmatch(value))
            if is_a_value and not value.startswith((b"$", b"{", b"<", b"[", b"%", b"*")):
                yield match.span(2)
    for sign, pattern in _NAMED_VALUES:
        for match in pattern.finditer(data, start, end) if data.find(sign, start, end) >= 0 else ():
            if _is_secret_field(match[1].decode(), match[2].decode("utf-8", "replace")):
                yield match.span(2)


def _secret_in(data: bytes, match: re.Match[bytes]) -> Stretch | None:
    start, end = match.span()
    text = match[0]
    if text.startswith(b"://"):
        return _password_in_url(match)
    if text.startswith((b"=", b":")):
        return _named_value(data, match)
    if text.startswith(b"-"):
        return start, end
    if text.startswith(b"Basic ") and b"uthorization" not in data[max(start - 24, 0) : start]:
        return None
    if (lead := _LEAD.match(text)) and lead.end():
        return start + lead.end(), end
    is_tail_of_a_word = _WORD_BEFORE.search(data, max(start - 2, 0), start)  # as in "task-..."
    is_title_in_url = data[start - 1 : start] == b"/" and _SLUG.fullmatch(text)
    return None if is_tail_of_a_word or is_title_in_url or _is_within_base64(data, start, end) else (start, end)


def _password_in_url(match: re.Match[bytes]) -> Stretch | None:
    """A long user name with no password is a token."""
    user, colon, password = match[0][3:-1].partition(b":")
    if b"[REDACTED" in match[0] or not (password or len(user) >= 20):
        return None
    return match.start() + 3 + (len(user) + 1 if colon else 0), match.end() - 1


def _named_value(data: bytes, match: re.Match[bytes]) -> Stretch | None:
    start, end = match.span()
    named, value = _NAME_BEFORE.search(data[max(start - 132, 0) : start]), match[0][1:].lstrip(b" \\\"'")
    if not named or not names.is_secret_name(name := named[2].decode()) or value.startswith(b"$"):
        return None
    if _is_base64(data[max(start - _BASE64_CONTEXT, 0) : start]):  # the `=` is padding
        return None
    # In source code, `token=self.token` is no secret. A parameter, a flag, a variable or a form's field is.
    is_setting = match[0][:1] == b"=" and (named[1] or name.isupper() or data[end : end + 1] in (b"&", b";"))
    if match[0][:1] == b":" or match[0][1:2] == b" ":
        is_secret = _looks_random(value) and _is_secret_field(name, value.decode())
    else:
        is_secret = _is_secret_setting(name, value) if is_setting else _looks_random(value)
    return (end - len(value), end) if is_secret else None


def _is_secret_setting(name: str, value: bytes) -> bool:
    if names.is_password_name(name):
        return True
    names_a_thing = name.lower().endswith("key") and not names.is_credential_name(name)  # as in `?key=ORD-1007`
    return _looks_random(value) if names_a_thing else not _SWITCH.fullmatch(value)


def _is_base64(text: bytes) -> bool:
    """Whether `text` is long enough to tell, and is encoded data rather than a path or a row of words."""
    if len(text) < _BASE64_CONTEXT or not _BASE64.fullmatch(text):
        return False
    capitals, breaks = len(re.findall(rb"[A-Z]", text)), len(re.findall(rb"[/_-]", text))
    return capitals >= len(text) // 8 and (breaks <= len(text) // 8 or b"////" in text or b"____" in text)


def _is_within_base64(data: bytes, start: int, end: int) -> bool:
    """A picture of some megabytes is likely to hold the start of a key's format by chance."""
    before = _LINE_BREAKS.sub(b"", data[max(start - 2 * _BASE64_CONTEXT, 0) : start])[-_BASE64_CONTEXT:]
    is_on_its_own_line = re.search(rb"(?:\n|\\n)$", data[max(start - 2, 0) : start])
    return not is_on_its_own_line and _is_base64(before) and bool(_BASE64.fullmatch(before + data[start:end]))


def _may_have_secret_field(data: bytes, start: int, end: int) -> bool:
    for ending in _FIELD_ENDING.finditer(data, start, end):
        named = _FIELD_BEFORE.search(data[max(ending.start() - 81, 0) : ending.start()])
        if named and _is_secret_field(named[1].decode(), _text_after(data, ending.end())):
            return True
    return False


def _text_after(data: bytes, position: int) -> str:
    """The start of the JSON string that follows; or text that passes for a secret, if the value has another form."""
    found = re.match(rb'\s*\\*"([^"\\]{0,128})', data[position : position + 160])
    if found:
        return found[1].decode("utf-8", "replace")
    return "a1" * 10 if data[position : position + 6] == b'{"$":"' else ""


def _is_secret_field(name: str, text: str) -> bool:
    if not names.is_secret_name(name) or text.startswith("[REDACTED:"):
        return False
    if names.is_password_name(name):  # but not `"forgot_password": "Forgot your password?"`
        return len(text) >= 6 and " " not in text
    if names.is_credential_name(name):
        return len(text) >= 8 and " " not in text
    is_a_token = name.lower().endswith("token") or (name.isupper() and name.endswith("_KEY"))
    return is_a_token and _is_worth_learning(text)


def _is_worth_learning(text: str) -> bool:
    return _looks_random(text.encode("utf-8", "replace")) and not _ADDRESS_OR_UUID.fullmatch(text)


def _is_credential(header: str, cookie: str, value: str) -> bool:
    """A conversation's id, a time zone or an address also travels in such headers, and is needed where it recurs."""
    if cookie:
        return names.is_credential_cookie(cookie) or _is_worth_learning(value) or cookie == "id"
    return names.is_credential_header(header) or (not header.endswith("id") and _is_worth_learning(value))


def _secret_in_argument(flag: str, word: str) -> int | None:
    """On a command line every `name=value` is a setting, however the name is spelled."""
    value = word.encode("utf-8", "replace")
    is_a_flag = re.fullmatch(r"--?(?!-?no-)([A-Za-z][\w.-]*)", flag)
    if is_a_flag and not word.startswith("--") and names.is_secret_name(is_a_flag[1]):
        return 0 if _is_secret_setting(is_a_flag[1], value) else None
    if flag in ("-u", "--user") and (pair := re.fullmatch(r"[^\s:]+:(\S{6,})", word)):
        return pair.start(1)
    setting = re.fullmatch(r"(?s)[+-]{0,2}([A-Za-z][\w.-]*)=(?!\$)([^\s&;]+)", word)
    if (
        setting
        and names.is_secret_name(setting[1])
        and _is_secret_setting(setting[1], setting[2].encode("utf-8", "replace"))
    ):
        return setting.start(2)
    return None


RULES: Final = Rules(
    secrets_in_text=_secrets_in_text,
    is_secret_variable=lambda name, value: names.is_secret_variable(name) and value.lower() not in _WELL_KNOWN,
    is_secret_header=names.is_secret_header,
    is_credential=_is_credential,
    field_endings=_ENDINGS,
    may_have_secret_field=_may_have_secret_field,
    is_secret_field=_is_secret_field,
    is_worth_learning=_is_worth_learning,
    secret_in_argument=_secret_in_argument,
)
