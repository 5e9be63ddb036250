"""What routes are given."""

from typing import Annotated

from fastapi import Depends, Query, Request

from backtrail.console.access import Principal, authenticate
from backtrail.console.lists import Lists
from backtrail.console.reader import Reader


def _principal(request: Request) -> Principal:
    settings = request.app.state.deployment.settings
    request.state.who = who = authenticate(settings, request.headers.get("authorization", ""), settings.own_actor)
    return who


def _reader(request: Request) -> Reader:
    reader: Reader = request.app.state.reader
    return reader


def _lists(request: Request) -> Lists:
    lists: Lists = request.app.state.lists
    return lists


Who = Annotated[Principal, Depends(_principal)]
Read = Annotated[Reader, Depends(_reader)]
Listed = Annotated[Lists, Depends(_lists)]
Days = Annotated[int, Query(ge=0, le=36_500, description="Only the last so many days; 0 is all")]
Purpose = Annotated[str, Query(max_length=200, description="Why, for the access log")]
PageNumber = Annotated[int, Query(ge=1, le=10**7)]
Typed = Annotated[str, Query(max_length=1000)]
