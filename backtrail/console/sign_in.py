"""Single sign-on by OpenID Connect. Authlib does the protocol, and a signed cookie remembers the person and their groups.

Roles are looked up from the groups on every request. A person reads one tenant at a time, with that tenant's roles.
"""

import hmac
import logging
import secrets
import time
from typing import Any, Final

from cachetools import TTLCache
from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from backtrail.console.access import require_own_page
from backtrail.console.rendering import address, render
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.reading.asker import Asker
from backtrail.settings import Oidc, Role, Settings

_TIMEOUT_S: Final = 10
_MAX_SIGNED_OUT: Final = 100_000
_MAX_ADDRESS_CHARS: Final = 1500  # of the page to return to, which the cookie holds

routes = APIRouter()


class SignIn:
    def __init__(self, app: FastAPI, settings: Settings, oidc: Oidc) -> None:
        try:
            from authlib.integrations.starlette_client import OAuth
            from starlette.middleware.sessions import SessionMiddleware
        except ImportError:
            raise MissingExtraError("oidc", "single sign-on") from None
        from backtrail.common.tls import tls_context

        self.oidc, self._only_tenant, self.home = oidc, settings.tenant, (settings.console_url or "").rstrip("/")
        self.lasts_s, secret = int(oidc.session_hours * 3600), oidc.client_secret.get_secret_value()
        self.signed_out: TTLCache[str, bool] = TTLCache(_MAX_SIGNED_OUT, self.lasts_s)
        options = {"scope": " ".join(oidc.scopes), "code_challenge_method": "S256", "timeout": _TIMEOUT_S}
        self.provider: Any = OAuth().register(
            "provider",
            client_id=oidc.client_id,
            client_secret=secret,
            server_metadata_url=f"{oidc.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs=options | ({"verify": tls_context(settings.ca_file)} if settings.ca_file else {}),
        )
        app.add_middleware(
            SessionMiddleware,
            secret_key=hmac.digest(secret.encode(), b"the console's cookie", "sha256").hex(),
            session_cookie="backtrail",
            max_age=self.lasts_s,
            https_only=self.home.startswith("https:"),
        )
        app.include_router(routes, include_in_schema=False)

    def roles_by_tenant(self, groups: list[str]) -> dict[str, set[Role]]:
        roles: dict[str, set[Role]] = {}
        for grant in self.oidc.groups:
            if grant.name in groups and self._only_tenant in (None, grant.tenant):
                roles.setdefault(grant.tenant, set()).update(grant.roles)
        return roles

    def asker(self, request: Request) -> Asker | None:
        """The tenant is the one that the address names, or else the one that the person read last."""
        person = request.session.get("person")
        if not person or person["until"] < time.time() or person["id"] in self.signed_out:
            return None
        if not (roles := self.roles_by_tenant(person["groups"])):
            return None
        named = (request.path_params.get("tenant"), request.query_params.get("tenant"), request.session.get("tenant"))
        tenant = next((each for each in named if each in roles), min(roles))
        if request.session.get("tenant") != tenant:
            request.session["tenant"] = tenant
        return Asker(name=person["name"], roles=roles[tenant], tenants=frozenset([tenant]), may_switch_to=sorted(roles))


def to_sign_in(request: Request) -> HTTPException:
    here = request.url.path + f"?{request.url.query}" * bool(request.url.query)
    return HTTPException(
        303, "sign in first", {"Location": address("sign-in", next=here if request.method == "GET" else "")}
    )


@routes.get("/sign-in")
async def begin(request: Request, next: str = "/") -> Response:
    """After signing out, the provider is told to ask who this is, and not to let the same person straight back in."""
    own: SignIn = request.app.state.sign_in
    if (
        own.home.partition("://")[2].lower() != request.headers.get("host", "").lower()
        and "moved" not in request.query_params
    ):
        return RedirectResponse(own.home + address("sign-in", next=next, moved=1), 303)  # the cookie is for one host
    again = {"prompt": "login"} if request.session.get("signed_out") else {}
    request.session["next"] = next if next.startswith("/") and len(next) <= _MAX_ADDRESS_CHARS else "/"
    for abandoned in [name for name in request.session if name.startswith("_state_")][:-2]:
        del request.session[abandoned]
    try:
        response: Response = await own.provider.authorize_redirect(request, f"{own.home}/sign-in/done", **again)
    except Exception as error:  # its HTTP client's, or whatever a wrong document leads to
        raise ServiceError(
            f"the sign-in provider at {own.oidc.issuer} cannot be used ({type(error).__name__})"
        ) from None
    return response


async def _claims(request: Request, own: SignIn) -> dict[str, Any]:
    """Authlib checks the state, the nonce, and the signature, issuer, audience and expiry of the ID token."""
    try:
        token = await own.provider.authorize_access_token(request)
        claims = dict(token["userinfo"])
        if own.oidc.groups_claim not in claims and own.provider.server_metadata.get("userinfo_endpoint"):
            more = await own.provider.userinfo(token=token)
            claims = {**more, **claims} if more.get("sub") == claims["sub"] else claims
    except Exception as error:
        reason = str(getattr(error, "error", "") or type(error).__name__)[:100]
        logging.getLogger("backtrail").warning("a sign-in failed: %r", reason)
        raise HTTPException(401, f"signing in did not work ({reason})") from None
    return claims


@routes.get("/sign-in/done")
async def finish(request: Request) -> Response:
    own: SignIn = request.app.state.sign_in
    claims = await _claims(request, own)
    given = claims.get(own.oidc.groups_claim)
    groups = sorted(
        {each.name for each in own.oidc.groups if each.name in (given if isinstance(given, list) else [given])}
    )
    email = claims.get("email") if claims.get("email_verified") is not False else None
    name, back = str(email or claims.get("preferred_username") or claims["sub"])[:200], request.session.get("next", "/")
    request.session.clear()
    if not own.roles_by_tenant(groups):
        request.session["signed_out"] = True
        raise HTTPException(
            403, f"{name} is in no group that `oidc.groups` gives a role, by the claim `{own.oidc.groups_claim}`"
        )
    person = {"name": name, "groups": groups, "until": time.time() + own.lasts_s, "id": secrets.token_hex(16)}
    request.session["person"] = person
    return RedirectResponse(own.home + back, 303)


@routes.post("/sign-out")
async def sign_out(request: Request) -> Response:
    require_own_page(request.headers)
    own: SignIn = request.app.state.sign_in
    if person := request.session.get("person"):
        own.signed_out[person["id"]] = True
    request.session.clear()
    request.session["signed_out"] = True
    ending = own.provider.server_metadata.get("end_session_endpoint", "")
    return HTMLResponse(render("signed_out", at_provider=ending if ending.startswith("http") else ""))
