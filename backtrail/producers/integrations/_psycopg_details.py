"""What psycopg gives beside rows: its own kinds of value, an error's details, and facts about a connection."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from backtrail.producers.hooking.guard import hooks_caller
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Fields, Form
from backtrail.producers.integrations._psycopg_offline import query_text
from backtrail.producers.port.boundary import cross, outermost_scope
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.origins import module_of, origin
from backtrail.producers.port.scope import outside_run, process

SYSTEM: Final = "postgresql"
_FACTS: Final = (
    *("host", "hostaddr", "port", "dbname", "user", "options", "dsn", "vendor"),
    *("server_version", "full_protocol_version", "backend_pid", "encoding"),
)


def _unless_older(read: Callable[[Any], Fields | None]) -> Callable[[Any], Fields | None]:
    return lambda value: None if process.replays_an_older_run else read(value)


def _read_range(value: Any) -> Fields:
    return {"lower": value.lower, "upper": value.upper, "bounds": value.bounds, "empty": value.isempty}


def _make_range(_: Any, fields: Fields) -> Any:
    return importlib.import_module("psycopg.types.range").Range(**fields | {"bounds": fields["bounds"] or "[)"})


def _make_ranges(_: Any, fields: Fields) -> Any:
    return importlib.import_module("psycopg.types.multirange").Multirange(fields["ranges"])


def _read_details(result: Any) -> Fields | None:
    details = {field.name: result.error_field(field) for field in sys.modules["psycopg.pq"].DiagnosticField}
    return {name: value for name, value in details.items() if value is not None} or None


def _make_details(_: Any, fields: Fields) -> Any:
    """An error takes these in place of its result, as it does when it is unpickled."""
    known = importlib.import_module("psycopg.pq").DiagnosticField
    return {field: fields.get(field.name) for field in known}


FORMS: Final = {
    "psycopg.types.range:Range": Form(_unless_older(_read_range), _make_range),
    "psycopg.types.multirange:Multirange": Form(_unless_older(lambda value: {"ranges": list(value)}), _make_ranges),
    **{
        f"{module}:PGresult": Form(_unless_older(_read_details), _make_details)
        for module in ("psycopg_binary.pq", "psycopg_c.pq", "psycopg.pq.pq_ctypes")
    },
}


def _answering(question: Callable[..., Any], real: Function) -> Function:
    """A replay's connection is a stand-in, which would make up its answer."""

    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        scope = outermost_scope()
        if scope is None or module_of(hooks_caller()).startswith("psycopg"):
            return real(self, *args, **kwargs)
        really, asked = partial(outside_run, real, self, *args, **kwargs), question(*args, **kwargs)

        def made_up() -> Any:
            if scope.gateway.replay and not origin().library:
                scope.gateway.replay.assume(f"the connection's {real.__name__} was not recorded", degrades=True)
            return really()

        call = ToolCall(SYSTEM, {real.__name__: asked}, role="database", incidental=True)
        return cross(scope, call, really, made_up)

    return captured


def patch_details(module: Any, plain: Callable[[Any], Any]) -> None:
    """`plain` gives a statement's parameters as they are recorded."""
    if process.replays_an_older_run:
        return
    info = module.ConnectionInfo
    for name in (name for name in _FACTS if isinstance(getattr(info, name, None), property)):
        holder = type(info.__name__, (), {name: getattr(info, name).fget, "__module__": info.__module__})
        replace(holder, name)(partial(_answering, list))
        setattr(info, name, property(getattr(holder, name)))
    for name in ("parameter_status", "get_parameters"):
        replace(info, name)(partial(_answering, lambda *args, **kwargs: [*args, *kwargs.values()]))
    for cursor in (module.ClientCursor, module.AsyncClientCursor):
        replace(cursor, "mogrify")(partial(_answering, lambda query, params=None: [query_text(query), plain(params)]))
