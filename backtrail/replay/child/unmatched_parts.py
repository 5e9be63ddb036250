"""Lists what matching ignores in a call: credentials, cookies, exact addresses, and what a database's driver would send."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Final, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import orjson

from backtrail.common.ownership import is_users_class
from backtrail.producers.capture.circumstances import is_chosen_header
from backtrail.producers.capture.connection_settings import opened_so_far, settings_of
from backtrail.producers.port.gateway import HttpRequest, ToolCall
from backtrail.producers.redaction.secret_names import is_secret_header
from backtrail.replay.matching.requests import Request
from backtrail.schemas.events import PLACEHOLDER
from backtrail.schemas.loose_json import kept_json

_MAX_PARAMETERS: Final = 30  # of one statement, that are compared one by one
_MAX_VALUES: Final = 100_000  # in one statement's parameters
_TIMES_OF_SENDING: Final = ("x-date", "x-amz-date", "x-goog-date", "x-ms-date")
_IS_A_CHECKSUM: Final = re.compile(r"checksum|sha256|md5|digest")


class Part(NamedTuple):
    what: str
    value: object
    may_be_secret: bool = False


Parts = Iterator[Part]


def _of_a_credential(name: str, value: str) -> Parts:
    scheme, _, secret = value.rpartition(" ")
    yield Part(f"the form of the header {name}", scheme.partition(" ")[0])
    yield Part(f"the header {name}", value, may_be_secret=True)
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield Part(f"the user in the header {name}", base64.b64decode(secret).partition(b":")[0])


def _of_the_headers(request: HttpRequest, *, is_for_a_model: bool) -> Parts:
    """A recording holds the other headers of any request but a model's, as its circumstances."""
    for name, value in request.headers:
        if name == "cookie":
            cookies = (each.strip().partition("=") for each in value.split(";"))
            yield from (Part(f"the cookie {cookie}", content, may_be_secret=True) for cookie, _, content in cookies)
        elif is_secret_header(name) and not name.endswith(("timestamp", "nonce", "date")):
            yield from _of_a_credential(name, value)
        elif (
            _IS_A_CHECKSUM.search(name)
            or (is_for_a_model and is_chosen_header(name))
            or (name.endswith("-date") and name not in _TIMES_OF_SENDING)
        ):
            yield Part(f"the header {name}", value)
        elif name.endswith("timestamp"):  # whose length tells seconds from milliseconds
            yield Part(f"the form of the header {name}", len(value.partition(".")[0]))


def _of_the_address(request: HttpRequest, asked: Request) -> Parts:
    with suppress(ValueError):
        address = urlsplit(request.url)
        yield Part("the address", (address.scheme, address.hostname, address.port, address.username))
        if address.password:
            yield Part("the password in the address", address.password, may_be_secret=True)
        for name, value in parse_qsl(address.query):
            if f"{name}={value}".encode() not in asked.text:
                yield Part(f"the parameter {name}", value, may_be_secret=not value.isdecimal())


def placeholders_in(tree: Any) -> list[bytes]:
    """Each holds a keyed hash, and both replays have the same key."""
    return PLACEHOLDER.findall(kept_json(tree, orjson.OPT_SORT_KEYS))


def _of_what_is_redacted(asked: Request) -> Parts:
    if b"[REDACTED]" in asked.text:
        yield Part("a redacted value", placeholders_in(asked.tree), may_be_secret=True)


def _of_the_settings(settings: list[str]) -> Parts:
    may_be_secret = [each for each in settings if re.search("password|dsn", each.partition("=")[0])]
    yield Part("the set-up or the state of the connection", [each for each in settings if each not in may_be_secret])
    yield Part("the address or the password of the connection", may_be_secret, may_be_secret=True)


def _types_in(parameters: Any, *, with_texts: bool) -> list[tuple[object, object]]:
    """For a driver whose encoder cannot be asked: the first class of each that is not the user's own, and any text."""
    pending, found = [parameters], list[tuple[object, object]]()
    for value in islice(pending, _MAX_VALUES):  # the list grows, and a parameter may contain itself
        if type(value) in (list, tuple, dict):
            pending += value.values() if isinstance(value, dict) else value
        else:
            kind = next(kind for kind in type(value).__mro__ if not is_users_class(kind))
            found.append((kind.__name__, value if with_texts and kind is str else None))
    return found


def _of_the_parameters(call: ToolCall, asked: Request) -> Parts:
    """Values that a recording holds as equal may be sent otherwise, or be refused."""
    is_a_librarys = call.incidental and bool(call.effect)  # and a write, which is not matched by its values
    try:
        sent = call.as_sent() if call.as_sent else _types_in(call.arguments.get("parameters"), with_texts=is_a_librarys)
    except Exception as error:
        sent = [(type(error).__name__, None)]
    may_be_secret = b"[REDACTED]" in asked.text
    yield Part("the form of the parameters", sent, may_be_secret)
    if is_a_librarys:  # a library's time or new id must not hide its other values
        for number, each in enumerate(sent[:_MAX_PARAMETERS], 1):
            yield Part(f"a library's parameter {number}", each, may_be_secret)


def parts_of_a_request(request: HttpRequest, asked: Request) -> Parts:
    yield from _of_the_headers(request, is_for_a_model=asked.kind == "model")
    yield from _of_the_address(request, asked)
    yield from _of_what_is_redacted(asked)


def parts_of_the_framing(request: HttpRequest) -> Parts:
    """A replay's request reaches no parser and no server, which would act on these."""
    headers = dict(request.headers)
    yield from (Part(f"the header {name}", headers.get(name)) for name in ("accept-encoding", "transfer-encoding"))
    is_wrong = request.body is not None and headers.get("content-length") not in (None, str(len(request.body)))
    yield Part("the truth of the header content-length", is_wrong)


def parts_of_the_connections() -> Parts:
    """Of all that were opened to a server, even those on which only a library's own statements would have run."""
    yield Part("which connections it opens to PostgreSQL", opened_so_far(), may_be_secret=True)


def parts_of_a_call(call: ToolCall, asked: Request) -> Parts:
    yield from _of_what_is_redacted(asked)
    if call.settings and call.role == "program":
        yield Part("the inherited environment, or the place in the input file,", call.settings())
    elif call.settings or call.role == "database":
        yield from _of_the_settings(call.settings() if call.settings else settings_of(call.connection))
    if call.role == "database":
        yield from _of_the_parameters(call, asked)
