"""HTTP exchanges that are not the agent's: renewals of credentials, tracers' uploads, and what a library fetches at import.

Whether one happens depends on what the process has cached, so a replay may make one that the original did not.
"""

import re
from typing import Any, Final

import orjson

from backtrail.producers.port.gateway import HttpReply, HttpRequest
from backtrail.producers.port.origins import origin

_CREDENTIAL_PATHS: Final = re.compile(
    r"/\.well-known/(?:openid-configuration|oauth-authorization-server)|/discovery/instance\b"
    r"|/metadata/identity/oauth2/token|/computeMetadata/v1/"
)
# The grants by which a program renews its own access. One that signs a person in is the agent's own doing.
_OWN_GRANTS: Final = re.compile(rb'grant_type(?:=|": ?")(?:client_credentials|refresh_token|urn[:%])')
_TOKEN: Final = "a-stand-in-for-a-token"


def is_for_credentials(request: HttpRequest) -> bool:
    return bool(_CREDENTIAL_PATHS.search(request.url) or _OWN_GRANTS.search((request.body or b"")[:16384]))


def is_housekeeping(request: HttpRequest) -> bool:
    return is_for_credentials(request) or origin().is_housekeeping


def made_up_reply(request: HttpRequest) -> HttpReply:
    """A token that is good for an hour, an upload that was accepted, or nothing found."""
    content: dict[str, Any] = {}
    issuer, discovery, _ = request.url.partition("/.well-known/")
    if discovery:
        content = {
            "issuer": issuer,
            "token_endpoint": f"{issuer}/token",
            "authorization_endpoint": f"{issuer}/authorize",
        }
    elif is_for_credentials(request):
        content = {"access_token": _TOKEN, "token_type": "Bearer", "expires_in": 3600}
    status, reason = (404, "Not Found") if request.method == "GET" and not content else (200, "OK")
    return HttpReply(status, reason, [("content-type", "application/json")], [orjson.dumps(content)])
