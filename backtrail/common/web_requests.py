"""Posts JSON to an address that an operator gave."""

import urllib.request
from collections.abc import Mapping
from typing import Any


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
