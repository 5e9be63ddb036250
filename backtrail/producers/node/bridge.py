"""Passes what one Node.js process tells to the gateways of its runs. A recording and a replay each complete this class."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from cachetools import LRUCache
from tree_sitter import Node

from backtrail.errors import InputError
from backtrail.producers.capture import file_rules
from backtrail.producers.capture.commands import line_only_reads, only_reads
from backtrail.producers.capture.statements import is_a_write
from backtrail.producers.node.protocol import VERSION, Message
from backtrail.producers.node.sources import Sources
from backtrail.producers.node.syntax import holders_of, instrumented, text
from backtrail.producers.node.values import arguments_of, error_of, value_of
from backtrail.producers.port.gateway import HttpRequest, Live, LiveHttp, Scope, Served, ToolCall
from backtrail.producers.port.origins import carried_site
from backtrail.providers.reading import model_routes, read_answer, read_prompt, recognise
from backtrail.schemas.bodies import ASSUMED, DECLARED, RAISED
from backtrail.schemas.loose_json import members, parse, text_of

_HOSTS: Final = {"loopback": r"localhost|127(\.\d+){3}|\[::1\]", "cluster": r"[a-z][\w-]*|.*\.svc|.*\.cluster\.local"}
_MAX_ENDED: Final = 100
_MAX_SOURCES: Final = 1000


@dataclass
class OpenCall:
    run: str
    ticket: Live | Served
    began_us: int


@dataclass
class _Answering:
    """A model's answer, as far as it has come."""

    api: str
    chunks: list[bytes] = field(default_factory=list)
    told: set[int] = field(default_factory=set)  # the places of the tool calls that Node.js has been told of
    has_ended: bool = False


def _pattern_of(hosts: Sequence[str]) -> str:
    """The `link_hosts` setting, for JavaScript."""
    return (
        "^(" + "|".join(_HOSTS.get(host) or re.escape(host).replace(r"\*", ".*") for host in hosts) + ")$"
        if hosts
        else "(?!)"
    )


def _program_call(given: Message, arguments: dict[str, Any]) -> ToolCall:
    command = given.get("command")
    words = list(map(text_of, command)) if isinstance(command, list) else ["sh", "-c", text_of(command)]
    line = words[2] if len(words) == 3 and words[1] == "-c" and words[0].endswith("sh") else ""
    is_harmless = line_only_reads(line) if line else only_reads(words)
    name = os.path.basename((line.split() or words)[0])
    return ToolCall(name, arguments, role="program", effect="" if is_harmless else ASSUMED)


class Bridge(ABC):
    """Each `on_` method takes the message of that name, and may return a reply."""

    finds_tools = False
    link_hosts: Sequence[str] = ()
    named_tools: Sequence[str] = ()  # the `tools` setting

    def __init__(self) -> None:
        self.hello: Message = {}
        self.sources: dict[str, Sources] = {}  # by the file that each begins at
        self.calls: dict[int, OpenCall] = {}
        self._ended: LRUCache[int, Scope] = LRUCache(_MAX_ENDED)  # the scope inside each of the latest calls
        self._functions: list[tuple[str, Node]] = []
        self._answering: dict[int, _Answering] = {}

    @abstractmethod
    def scope_of_the_run(self, run: str) -> Scope | None:
        """None if it is not being recorded."""

    @abstractmethod
    def used(self, scope: Scope, what: str, message: Message, *, writes: bool) -> None:
        """The code is about to use something that is not captured."""

    def opened(self, message: Message, ticket: Live | Served) -> Message:
        self.calls[message["call"]] = OpenCall(message["run"], ticket, message["at"])
        return {}

    def take(self, message: Message) -> Message:
        """What a later version of the package adds is passed over."""
        if not self.hello and message["op"] != "hello":
            raise InputError("the first message must be `hello`")
        handler: Callable[[Message], Message | None] | None = getattr(
            self, "on_" + message["op"].replace("-", "_"), None
        )
        carried_site.set(text_of(message.get("site")))
        return (handler(message) if handler else None) or {}

    def scope_of(self, message: Message) -> Scope | None:
        """Work may outlive the call that began it, and is then still no step of the run."""
        scope, parent = self.scope_of_the_run(message["run"]), message.get("parent")
        if scope is None or parent is None:
            return scope
        holder = self.calls[parent].ticket if parent in self.calls else None
        return holder.inner if isinstance(holder, Live) else self._ended.get(parent) or scope._replace(parent="lost")

    def on_hello(self, message: Message) -> Message:
        if message.get("version") != VERSION:
            raise InputError(
                f"this Backtrail speaks version {VERSION} of the protocol, and the package {message.get('version')}"
            )
        self.hello = message
        tools = [spec.rpartition(":")[2].rpartition(".")[2] for spec in self.named_tools]
        return {
            "op": "welcome",
            "linkHosts": _pattern_of(self.link_hosts),
            "modelRoutes": model_routes(),
            "tools": tools,
        }

    def on_sources(self, message: Message) -> None:
        if len(self.sources) < _MAX_SOURCES:
            self.sources[message["entry"]] = Sources(message)

    def on_load(self, message: Message) -> Message:
        first = len(self._functions)
        source, functions = instrumented(message["body"], message["file"], first)
        self._functions += [(message["file"], each.node) for each in functions]
        named = [[first + at, each.names] for at, each in enumerate(functions)] if self.finds_tools else []
        return {"body": source, "functions": named}

    def _version_of(self, message: Message) -> str:
        function = None
        if "function" in message:
            (file, function), line = self._functions[message["function"]], 0
        else:
            file, line = message["declaredAt"]
        sources = next((each for each in self.sources.values() if each.holds(file)), None)
        if sources is None and function:  # it was imported by a name that was worked out
            alone = {file: {"text": _text_of_the_file(function), "imports": {}}}
            sources = Sources({"entry": file, "root": "", "packages": {}, "files": alone})
        return sources.version_of(file, line, function) if sources else ""

    def on_call(self, message: Message) -> Message | None:
        if (scope := self.scope_of(message)) is None:
            return None
        arguments = arguments_of(message.get("arguments"))
        if message["role"] == "program":
            call = _program_call(members(members(message.get("arguments")).get("tree")), arguments)
        else:
            call = ToolCall(
                text_of(message["name"]),
                arguments,
                version=self._version_of(message),
                effect=DECLARED if message.get("effect") else "",
                call_id=text_of(message.get("callId")),
                is_found="function" in message,
            )
        return self.opened(message, scope.gateway.call(scope, call))

    def on_http(self, message: Message) -> Message | None:
        if (scope := self.scope_of(message)) is None:
            return None
        request = HttpRequest(message["method"], message["url"], list(map(tuple, message["headers"])), message["body"])
        reply = self.opened(message, ticket := scope.gateway.http(scope, request))
        if self.finds_tools and not scope.parent and (api := recognise(request.method, request.url, request.body)):
            is_served = isinstance(ticket, Served)
            chunks = list(ticket.reply().chunks) if isinstance(ticket, Served) else []
            self._answering[message["call"]] = _Answering(api.name, chunks, has_ended=is_served)
            reply["offered"] = [name for name in read_prompt(api.name, parse(message["body"])).tool_names if name]
        return reply

    def on_asked(self, _: Message) -> Message:
        """The tool calls that models have asked for since this was last asked. A stream may be acted on before it ends."""
        calls = []
        for number, answering in list(self._answering.items()):
            for at, call in enumerate(read_answer(answering.api, b"".join(answering.chunks)).tool_calls):
                arguments = parse(call.arguments.encode("utf-8", "replace"))
                if at not in answering.told and (isinstance(arguments, dict) or answering.has_ended):
                    answering.told.add(at)
                    calls.append({"id": call.id, "name": call.name, "arguments": members(arguments)})
            if answering.has_ended:
                del self._answering[number]
        return {"calls": calls}

    def _live_http(self, message: Message) -> LiveHttp | None:
        ticket = self.calls[message["call"]].ticket if message["call"] in self.calls else None
        return ticket if isinstance(ticket, LiveHttp) else None

    def on_respond(self, message: Message) -> None:
        if ticket := self._live_http(message):
            headers = list(map(tuple, message["headers"]))
            ticket.respond(
                message["status"], text_of(message.get("reason")), headers, decoded=bool(message.get("decoded"))
            )

    def on_chunk(self, message: Message) -> None:
        if ticket := self._live_http(message):
            ticket.receive(message["body"])
        if answering := self._answering.get(message["call"]):
            answering.chunks.append(message["body"])

    def on_end(self, message: Message) -> None:
        if answering := self._answering.get(message["call"]):
            answering.has_ended = True
            if not answering.told and not read_answer(answering.api, b"".join(answering.chunks)).tool_calls:
                del self._answering[message["call"]]
        if (call := self.calls.pop(message["call"], None)) is None:
            return
        if isinstance(ticket := call.ticket, Served):
            ticket.skip_turn()
            return
        if ticket.inner and not isinstance(ticket, LiveHttp):
            self._ended[message["call"]] = ticket.inner
        ticket.awaited, ticket.latency_us = bool(message.get("awaited")), max(message["at"] - call.began_us, 0)
        ticket.end(message["ending"], (error_of if message["ending"] == RAISED else value_of)(message.get("value")))

    def on_read(self, message: Message) -> Message | None:
        if (scope := self.scope_of(message)) is None:
            return None
        name, reader, gateway = message["name"], message["reader"], scope.gateway
        if reader:
            return {"value": gateway.library_read(scope, name, reader, lambda: message["value"])}
        return {"value": gateway.ambient(scope, name, lambda: message["value"])}

    def on_touch(self, message: Message) -> None:
        what, writes, path = message["what"], bool(message.get("writes")), message.get("path")
        if "statement" in message:
            writes = is_a_write(message["statement"])
        if path:
            is_the_releases = (
                any(each.holds(path) for each in self.sources.values()) or os.path.basename(path) == "package.json"
            )
            if file_rules.is_no_input(path) or (not writes and (is_the_releases or file_rules.holds_keys(path))):
                return
            within = os.path.relpath(path, self.hello["folder"])
            what = f"{'a write to' if writes else 'a read of'} {path if within.startswith('..') else within}"
        if scope := self.scope_of(message):
            self.used(scope, what, message, writes=writes)

    def on_failed(self, message: Message) -> None:
        if scope := self.scope_of_the_run(message["run"]):
            scope.gateway.hook_failed(f"the Node.js package ({message.get('error')})", RuntimeError())


def _text_of_the_file(node: Node) -> str:
    *_, root = holders_of(node)
    return " " * root.start_byte + text(root)
