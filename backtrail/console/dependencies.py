"""What routes are given."""

from typing import Annotated

from fastapi import Depends, Query, Request

from backtrail.console.access import authenticate
from backtrail.reading.asker import Asker
from backtrail.reading.browsing import Browsing


def _asker(request: Request) -> Asker:
    request.state.who = who = authenticate(
        request.app.state.deployment.settings, request.headers.get("authorization", "")
    )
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
