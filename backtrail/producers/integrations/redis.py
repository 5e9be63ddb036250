"""Records redis-py's commands and pipelines, sync and async. In a replay no client connects."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Final

from backtrail.producers.capture.connection_settings import described as described_options
from backtrail.producers.capture.statements import connecting, stays_offline
from backtrail.producers.capture.uncaptured import report_use
from backtrail.producers.hooking.guard import for_the_agent, for_the_agent_async
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross, cross_async
from backtrail.producers.port.functions import is_async
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import current, current_replay, outside_run, outside_run_async
from backtrail.schemas.bodies import OBSERVED

_SYSTEM: Final = "redis"
_READS: Final = re.compile(
    r"GET(?:RANGE|BIT)?|MGET|STRLEN|EXISTS|TYPE|P?TTL|P?EXPIRETIME|KEYS|[HSZ]?SCAN|DBSIZE|RANDOMKEY|DUMP|PING|ECHO|INFO|TIME"
    r"|H(?:GET|GETALL|MGET|KEYS|VALS|LEN|EXISTS|STRLEN|RANDFIELD)|L(?:RANGE|INDEX|LEN|POS)|BIT(?:COUNT|POS)|PFCOUNT"
    r"|S(?:MEMBERS|M?ISMEMBER|CARD|RANDMEMBER|INTER|INTERCARD|UNION|DIFF)|X(?:RANGE|REVRANGE|LEN|READ|PENDING|INFO.*)"
    r"|Z(?:(?:REV)?RANGE(?:BYSCORE|BYLEX)?|M?SCORE|CARD|(?:LEX)?COUNT|(?:REV)?RANK)|GEO(?:POS|DIST|HASH|SEARCH)|(?:UN)?WATCH"
    r"|JSON\.(?:M?GET|TYPE|OBJKEYS|ARRLEN)|FT\.(?:SEARCH|AGGREGATE|INFO|_LIST)|\w+_RO|SCRIPT.*|MODULE LIST|CONFIG GET"
)


def _words(args: Sequence[Any]) -> list[Any]:
    """A hash's fields stand under their names, where redaction's field rules look."""
    command = os.fsdecode(args[0]).upper()
    if command in ("HSET", "HMSET", "HSETNX") and len(args) % 2 == 0:
        return [command, args[1], dict(zip(args[2::2], args[3::2], strict=True))]
    return [command, *([] if command == "AUTH" else args[1:])]


def _settings_of(client: Any, options: Mapping[str, Any]) -> list[str]:
    """Such as its server, its database's number, and how it reads its answers."""
    of_the_pool = getattr(getattr(client, "connection_pool", None), "connection_kwargs", {})
    return described_options({**of_the_pool, **options})


def _as_sent(client: Any, commands: Sequence[Sequence[Any]]) -> list[tuple[object, object]]:
    """The client's own encoder raises for what it cannot send."""
    encode = client.connection_pool.get_encoder().encode
    return [("", bytes(encode(word))) for command in commands for word in command]


def _call(client: Any, commands: Sequence[Sequence[Any]], options: Mapping[str, Any]) -> ToolCall:
    described = list(map(_words, commands))
    names = [words[0] for words in described]
    arguments = {"statement": " ".join(names), "parameters": [words[1:] for words in described]}
    effect = "" if all(map(_READS.fullmatch, names)) else OBSERVED
    return ToolCall(
        _SYSTEM,
        arguments,
        role="database",
        effect=effect,
        incidental=bool(origin().library),
        settings=partial(_settings_of, client, options),
        as_sent=partial(_as_sent, client, commands),
    )


def _stand_in(call: ToolCall, *, is_pipeline: bool) -> Any:
    """For a command at start-up, or one of a library's that the original had no need of."""
    names = call.arguments["statement"]
    if (replay := current_replay()) and not call.effect and names != "PING":
        report = replay.substituted if call.incidental else partial(replay.assume, degrades=True)
        report(f"the recording has no answer to {names[:60]}, so Redis was stood in for")
    one = True if call.effect or names == "PING" else None
    return [one] * len(call.arguments["parameters"]) if is_pipeline else one


Commands = Callable[..., Sequence[Sequence[Any]]]  # from a method's arguments, the commands that it will send


def _options_of_a_pipeline(pipeline: Any, raise_on_error: bool = True) -> dict[str, Any]:
    is_atomic = getattr(pipeline, "is_transaction", pipeline.transaction) or pipeline.explicit_transaction
    each = {str(number): options for number, (_, options) in enumerate(pipeline.command_stack)}
    return {"raises": raise_on_error, "atomic": bool(is_atomic), **each}


def _sending(commands: Commands, send: Function, *, is_pipeline: bool = False) -> Function:
    def described(
        self: Any, args: tuple[Any, ...], options: Mapping[str, Any]
    ) -> tuple[Scope | None, ToolCall, Callable[[], Any]]:
        if is_pipeline and current_replay():
            options = _options_of_a_pipeline(self, *args, **options)
        call = _call(self, commands(self, *args), options)
        return current(), call, partial(_stand_in, call, is_pipeline=is_pipeline)

    def captured(self: Any, *args: Any, **options: Any) -> Any:
        if not (current() or current_replay()):
            return send(self, *args, **options)
        scope, call, stand_in = described(self, args, options)
        try:
            return (
                cross(scope, call, lambda: outside_run(send, self, *args, **options), stand_in) if scope else stand_in()
            )
        finally:
            if is_pipeline and current_replay():
                for_the_agent(self.reset)

    async def captured_async(self: Any, *args: Any, **options: Any) -> Any:
        if not (current() or current_replay()):
            return await send(self, *args, **options)
        scope, call, stand_in = described(self, args, options)
        try:
            real = partial(outside_run_async, send, self, *args, **options)
            return await cross_async(scope, call, real, stand_in) if scope else stand_in()
        finally:
            if is_pipeline and current_replay():
                await for_the_agent_async(self.reset)

    return captured_async if is_async(send) else captured


def _watching(send: Function) -> Function:
    """The server's answer is what tells a pipeline that it is watching, and a replay gets none."""

    def watching(self: Any, *args: Any, **options: Any) -> Any:
        if current_replay() and args[0] in ("WATCH", "UNWATCH"):
            self.watching = args[0] == "WATCH"
        return send(self, *args, **options)

    return watching


def _making_a_client(make: Function) -> Function:
    """A client with one connection of its own opens it at once."""

    def captured(self: Any, *args: Any, **options: Any) -> Any:
        if not options.get("single_connection_client"):
            return make(self, *args, **options)
        made = []
        if attempt := connecting(_SYSTEM):
            cross(*attempt, lambda: made.append(outside_run(make, self, *args, **options)), lambda: None)
        return None if made else make(self, *args, **options | {"single_connection_client": not stays_offline()})

    return captured


def _initialising(initialise: Function) -> Function:
    """There an async client opens its own connection, if it has one."""

    async def captured(self: Any) -> Any:
        return self if stays_offline() else await outside_run_async(initialise, self)

    return captured


def _patch_client(module: Any) -> None:
    def one(_: Any, *args: Any) -> list[Sequence[Any]]:
        return [args]

    def queued(pipeline: Any, *_: Any) -> list[Sequence[Any]]:
        return [args for args, _ in pipeline.command_stack]

    if hasattr(module.Redis, "initialize"):
        replace(module.Redis, "initialize")(_initialising)
    else:
        replace(module.Redis, "__init__")(_making_a_client)
    replace(module.Redis, "execute_command")(partial(_sending, one))
    replace(module.Pipeline, "immediate_execute_command")(lambda send: _watching(_sending(one, send)))
    replace(module.Pipeline, "execute")(partial(_sending, queued, is_pipeline=True))
    report_use(module.PubSub, "execute_command", "a Redis subscription")


def _patch_cluster(module: Any) -> None:
    report_use(module.RedisCluster, "execute_command", "Redis Cluster")


INTEGRATION: Final = Integration(
    name="redis",
    versions="redis-py 5 or later",
    patches={
        "redis.client": _patch_client,
        "redis.asyncio.client": _patch_client,
        "redis.cluster": _patch_cluster,
        "redis.asyncio.cluster": _patch_cluster,
    },
    conduits=["redis"],
)
