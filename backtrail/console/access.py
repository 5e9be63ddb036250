"""Works out from a request who is asking, and refuses requests that another site has made."""

import base64
import hmac
import ipaddress
from collections.abc import Mapping
from hashlib import sha256
from urllib.parse import urlsplit

from fastapi import HTTPException

from backtrail.reading.asker import Asker
from backtrail.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _host_in(address: str) -> str:
    """In lower case, without a port or the final dot of a full name. Empty if the address cannot be read."""
    try:
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def admits_host(settings: Settings, headers: Mapping[str, str]) -> bool:
    """Stops a web page that has pointed its own name at this server from reading it.

    Such a page has no token, and a browser adds no bearer token by itself. So a program that sends one may use any name
    that leads here, such as a Kubernetes Service's or a pod's address. `authenticate` then checks the token.
    """
    if settings.tokens and headers.get("authorization", "").lower().startswith("bearer "):
        return True
    host, named = _host_in(headers.get("host", "")), [*settings.console_hosts, settings.console_url or ""]
    return bool(host) and (is_loopback(host) or host in map(_host_in, named) or host in named)


def authenticate(settings: Settings, authorization: str) -> Asker:
    """A token goes as a bearer token or, from a browser, as the password of HTTP Basic."""
    if not settings.needs_signing_in:
        return Asker.operator(settings)
    scheme, _, credential = authorization.partition(" ")
    secret = credential.strip().encode()
    if scheme.lower() == "basic":
        try:
            secret = base64.b64decode(secret).partition(b":")[2]
        except ValueError:
            secret = b""
    for token in settings.tokens:
        if (
            secret
            and hmac.compare_digest(sha256(secret).hexdigest(), token.sha256)
            and settings.tenant in (None, token.tenant)
        ):
            return Asker(name=token.name, roles=token.roles, tenants=frozenset([token.tenant]))
    message = (
        "that token is not known here; it may be mistyped, withdrawn, or for another tenant's console"
        if secret
        else "give a token from `backtrail keys token`, as a bearer token or as the password"
    )
    raise HTTPException(401, message, {"WWW-Authenticate": 'Basic realm="Backtrail"'})


def require_own_page(headers: Mapping[str, str]) -> None:
    """A browser sends its password with a form that another site posts here, but also says where the form was."""
    if site := headers.get("sec-fetch-site"):
        is_ours = site == "same-origin"
    else:  # a browser sends that header only to loopback and over TLS
        is_ours = headers.get("origin", "").partition("://")[2] == headers.get("host")
    if not is_ours:
        raise HTTPException(403, "this form can be sent only from the console's own pages; programs can use /api")
