"""Sends a request to an address that an operator, or an operator's code, gave."""

import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

_MAX_EXCHANGED_BYTES = 256 * 1024**2


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        """A redirected POST would turn into a GET, seem to succeed, and take its key to another host."""


def post_json(
    url: str, body: bytes, headers: Mapping[str, str], timeout_s: float, max_bytes: int = 4 * 1024**2
) -> bytes:
    """The start of the answer. Raises what urllib raises."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", **headers})
    with urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout_s) as response:
        return bytes(response.read(max_bytes))


def exchange(
    method: str, url: str, body: bytes, headers: Mapping[str, str], timeout_s: float
) -> tuple[int, list[tuple[str, str]], bytes]:
    """The status, the headers in lower case and the body, whatever the status. Raises if there is no answer."""
    if not url.startswith(("http://", "https://")):
        raise ValueError("no web address")
    request = urllib.request.Request(url, body or None, dict(headers), method=method)
    try:
        response = urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout_s)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        named = [(name.lower(), value) for name, value in response.headers.items()]
        return response.status, named, response.read(_MAX_EXCHANGED_BYTES)
