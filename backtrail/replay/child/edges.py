"""What passes between an agent's function and its caller, and is neither its recorded task nor its outcome.

A framework makes the arguments before the run begins. The caller keeps them afterwards, sends the response's head, and
turns the outcome's objects into text.
No recording holds these, so a gate compares them with a replay on the run's own source.
"""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

import orjson

from backtrail.common.ownership import is_users_class
from backtrail.producers.port.functions import is_async
from backtrail.producers.redaction.secret_formats import RULES
from backtrail.producers.release.attachments import last_name, value_of
from backtrail.producers.release.helpers import reach_of_members, version_of_all, version_of_parts
from backtrail.replay.child.handed_results import digest_of
from backtrail.replay.child.module_state import SCALARS
from backtrail.replay.child.unmatched_parts import Part
from backtrail.schemas.keys import short_hash

_ROUTES: Final = (
    "get",
    "post",
    "put",
    "patch",
    "delete",
    "route",
    "api_route",
    "websocket",
    "command",
    "option",
    "argument",
)
_REGISTERS_CODE_AROUND: Final = re.compile(
    r"(?:add_)?(?:middleware|exception_handler)|(?:app_|register_)?error_?handler|(?:before|after|teardown)_(?:app_)?request"
    r"|teardown_appcontext"
)
_ROUTERS: Final = ("FastAPI", "Starlette", "APIRouter", "include_router")
_OF_ONE_RESPONSE: Final = re.compile(r"content-length|date|etag|last-modified|.*(?:-id|time|timing|nonce)|trace.*")
_CLASS: Final = re.compile(r'"\$":"(?:model|dataclass|object)","type":"([\w.]+):(\w+)"')
_EXPIRY: Final = re.compile(r"(?i); ?expires=[^;]*")


def _what_makes_the_arguments(
    function: ast.FunctionDef | ast.AsyncFunctionDef, members: Mapping[str, Any]
) -> list[ast.AST]:
    """Nothing, unless the function is a route or a command, or takes a pydantic model or a class of the user's."""
    calls = (each for each in function.decorator_list if isinstance(each, ast.Call))
    routes = [call for call in calls if isinstance(call.func, ast.Attribute) and last_name(call) in _ROUTES]
    types = (value_of(members, node) for node in ast.walk(function.args))
    takes_a_model = any(
        isinstance(each, type) and (hasattr(each, "__pydantic_fields_set__") or is_users_class(each)) for each in types
    )
    given = [part for route in routes for part in (*route.args, *route.keywords)]
    returned = [function.returns] if routes and function.returns else []  # which FastAPI filters the result by
    return [function.args, *given, *returned] if routes or takes_a_model else []


def _registers_code_around(node: ast.AST) -> bool:
    if last_name(node) == "register":
        return ast.unparse(node).startswith("atexit.")
    return bool(_REGISTERS_CODE_AROUND.fullmatch(last_name(node)))


def _what_runs_around_an_agent(node: ast.AST) -> list[ast.AST]:
    """Middleware, handlers of exceptions and of the process's exit, and a whole router's dependencies."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return [node] if any(map(_registers_code_around, node.decorator_list)) else []
    if isinstance(node, ast.Call) and last_name(node) in _ROUTERS:
        return [each for each in node.keywords if each.arg in ("dependencies", "middleware", "exception_handlers")]
    return [*node.args, *node.keywords] if isinstance(node, ast.Call) and _registers_code_around(node) else []


def _ways_to_call(function: Any) -> Iterator[tuple[str, str]]:
    """A replay passes each argument by its name, and awaits what it must. The real caller may do neither."""
    yield "the way in which it is called", "awaited" if is_async(function) else ""
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        digest = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place} {parameter.kind.name}"
        yield f"the place of its parameter {name}", digest


def _users_classes_in(outcome: Any) -> Iterator[type]:
    for module, name in sorted(set(_CLASS.findall(orjson.dumps(outcome).decode()))):
        cls = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(cls, type) and is_users_class(cls):
            yield cls


def _class_of_an_error(value: Any) -> list[type]:
    return [type(value)] if isinstance(value, BaseException) and is_users_class(type(value)) else []


def _cookie_as_compared(cookie: str) -> str:
    """Its expiry is counted from now, and a value that looks random is drawn anew."""
    pair, _, attributes = _EXPIRY.sub("; expires", cookie).partition(";")
    name, _, value = pair.partition("=")
    return f"{name}={'' if RULES.is_worth_learning(value) else value};{attributes}"


def _headers_of(response: Any) -> Iterator[tuple[str, str]]:
    for name, value in response.headers.items():
        if not _OF_ONE_RESPONSE.fullmatch(name.lower()):
            yield name.lower(), _cookie_as_compared(value) if name.lower() == "set-cookie" else str(value)
    cookies = vars(response).get("cookies")  # Django keeps them apart
    for cookie in cookies.values() if isinstance(cookies, dict) else ():
        yield "set-cookie", _cookie_as_compared(cookie.OutputString())


def _is_a_response(value: Any) -> bool:
    frameworks = ("starlette.responses", "werkzeug.", "django.http.response")
    return any(base.__module__.startswith(frameworks) and "Response" in base.__name__ for base in type(value).__mro__)


class Edges:
    def __init__(self, function: Any, arguments: Mapping[str, Any], encoded: Callable[[Any], bytes]) -> None:
        """Make this just before the function is called."""
        self._function, self._encoded = function, encoded
        self._arguments = {name: value for name, value in arguments.items() if type(value) not in SCALARS}
        self._before = {name: self._state_of(value) for name, value in self._arguments.items()}
        self._returned: Any = None

    def watching(self, result: Any) -> Any:
        """Returns what the function did, and keeps what that comes to."""

        async def awaited() -> Any:
            self._returned = await result
            return self._returned

        self._returned = result
        return awaited() if inspect.isawaitable(result) else result

    def _state_of(self, value: Any) -> str:
        if _is_a_response(value):  # whose encoding leaves out its cookies
            return short_hash(f"{digest_of(self._encoded(value))} {sorted(_headers_of(value))}")
        return digest_of(self._encoded(value))

    def fine_print(self, as_given: Any) -> Iterator[Part]:
        """What `at_the_end` must pass over, since it may be another in every replay."""
        for name, value in vars(as_given).items() if _class_of_an_error(as_given) else ():
            yield Part(f"the field {name} of its exception", digest_of(self._encoded(value)))
        for name, value in self._returned.headers.items() if _is_a_response(self._returned) else ():
            which = f"{name.lower()} {value.partition('=')[0]}" if name.lower() == "set-cookie" else name.lower()
            if which != "content-length":
                yield Part(f"the header {which} of its response", value, may_be_secret=True)

    def at_the_end(self, outcome: Any, as_given: Any) -> dict[str, str]:
        """A digest of each, by what it is in words. `outcome` is encoded, and `as_given` is what the function returned or raised."""
        found = dict(_ways_to_call(self._function))
        if version := version_of_parts(self._function, _what_makes_the_arguments):
            found["the code that makes its arguments from a request"] = version
        around = version_of_all(_what_runs_around_an_agent)
        found["the code that runs around it, as middleware or a handler,"] = around
        for name, value in self._arguments.items():
            state = self._state_of(value)
            found[f"what it leaves in its argument {name}"] = "" if state == self._before[name] else state
        if isinstance(as_given, BaseException):
            bases = " ".join(base.__name__ for base in type(as_given).__mro__)
            found["what its exception inherits from"] = bases
        for cls in (*_users_classes_in(outcome), *_class_of_an_error(as_given)):
            members = frozenset(name for base in cls.__mro__ for name in (*vars(base), *inspect.get_annotations(base)))
            if reach := reach_of_members(cls.__module__, cls.__name__, members):
                found[f"the class {cls.__name__} of its outcome"] = reach.version
        if _is_a_response(self._returned):
            status, headers = self._returned.status_code, sorted(_headers_of(self._returned))
            found["the status or the headers of its response"] = short_hash(f"{status} {headers}")
        return found
