"""What routes are given."""

from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request

from backtrail.console.access import authenticate, require_own_page
from backtrail.console.sign_in import SignIn, to_sign_in
from backtrail.reading.asker import Asker
from backtrail.reading.browsing import Browsing


def _signed_in(request: Request, sign_in: SignIn) -> Asker:
    """A program is told that it needs a token, and a person is sent to the provider."""
    if who := sign_in.asker(request):
        if request.method != "GET":
            require_own_page(request.headers)
        return who
    if request.url.path.startswith(("/api/", "/v1/")) or request.headers.get("sec-fetch-dest") == "empty":
        raise HTTPException(401, "sign in, or give a token from `backtrail keys token`", {"WWW-Authenticate": "Bearer"})
    raise to_sign_in(request)


async def _asker(request: Request) -> Asker:
    sign_in, authorization = request.app.state.sign_in, request.headers.get("authorization", "")
    if sign_in and not authorization:
        who = _signed_in(request, sign_in)
    else:
        who = authenticate(request.app.state.deployment.settings, authorization)
    request.state.who = who
    return who


Who = Annotated[Asker, Depends(_asker)]


def _reading(request: Request, who: Who) -> Browsing:
    request.app.state.deployment.catch_up()
    return Browsing(request.app.state.deployment, who, "the console", _cache=request.app.state.opened_runs)


Read = Annotated[Browsing, Depends(_reading)]
Days = Annotated[int, Query(ge=0, le=36_500, description="Only the last so many days; 0 is all")]
Purpose = Annotated[str, Query(max_length=200, description="Why, for the access log")]
PageNumber = Annotated[int, Query(ge=1, le=10**7)]
Typed = Annotated[str, Query(max_length=1000)]
