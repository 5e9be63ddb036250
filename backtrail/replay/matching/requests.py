"""Matches a request with the recorded call that answers it.

The key is derived at replay time and is no part of the evidence, so the rules can improve for runs already stored.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Final, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import orjson

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.providers.reading import recognise, unmatched_fields
from backtrail.schemas.events import PLACEHOLDER
from backtrail.schemas.loose_json import members, parse

RULES: Final = (
    "matching rules v1: headers, the order of JSON keys, secrets, multipart boundaries, loopback ports, temporary "
    "files' names, and a model call's host and prompt_cache_key are ignored"
)
_SECRET: Final = b"[REDACTED]"
_MODULE: Final = re.compile(rb'("type":")[\w.]+:')  # a script's classes are in __main__ only until it is imported
_TEMPORARY: Final = re.compile(rb"(?:/[\w.-]{1,80}+){1,12}?/tmp[a-z0-9_]{8}\b")  # as `tempfile` names them
_BOUNDARY: Final = re.compile(rb"--([\w'()+,./:=?-]{16,70})\r\n")
_CREDENTIAL_PARAMETERS: Final = ("key", "api_key", "api-key", "apikey", "access_token", "x-amz-date")
_IN_PLACE_OF_A_SECRET: Final = re.compile(rb'[^"\s]{0,4096}')
_MAX_NEAR_MISSES: Final = 16


class Request(NamedTuple):
    kind: str  # model, http or tool
    name: str
    tree: Any  # what is compared, and shown when it differs
    text: bytes  # the same, normalised

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def key(self) -> bytes:
        return sha256(self.text).digest()


def normalised(tree: Any) -> bytes:
    text = orjson.dumps(tree, option=orjson.OPT_SORT_KEYS)
    text = PLACEHOLDER.sub(_SECRET, text) if b"[REDACTED:" in text else text
    text = _TEMPORARY.sub(b"(temporary)", text) if b"/tmp" in text else text
    return _MODULE.sub(rb"\1", text) if b'"$":' in text else text


def same(recorded: bytes, live: bytes) -> bool:
    """Equal, but for whatever stands where the recording has a secret: another key, or none."""
    first, *rest = recorded.split(_SECRET)
    position = len(first) if live.startswith(first) else -1
    for part in rest if position >= 0 else ():
        found = len(live) - len(part) if part is rest[-1] else live.find(part, position)
        if (
            found < position
            or not live.startswith(part, found)
            or not _IN_PLACE_OF_A_SECRET.fullmatch(live, position, found)
        ):
            return False
        position = found + len(part)
    return position == len(live)


def tool_request(name: str, arguments: bytes) -> Request:
    tree = parse(arguments)
    return Request("tool", name, tree, name.encode() + b"\0" + normalised(tree))


def http_request(method: str, url: str, body: bytes) -> Request:
    api, tree = recognise(method, url, body), parse(body) if body else None
    if tree is None and body:
        boundary = _BOUNDARY.match(body)
        tree = (body.replace(boundary[1], b"boundary") if boundary else body).decode("utf-8", "backslashreplace")
    try:
        address = urlsplit(re.sub(r"(?<=://)[^/@]*@", "", url))
        host, query = address.hostname or "http", parse_qsl(address.query, keep_blank_values=True)
    except ValueError:
        address, host, query = urlsplit(""), "http", [("url", url)]
    kept = [
        f"{n}={v}"
        for n, v in query
        if n.lower() not in _CREDENTIAL_PARAMETERS or (n == "key" and not api and v and "[REDACTED" not in v)
    ]
    origin = "" if api else "localhost" if host in ("127.0.0.1", "::1", "localhost") else address.netloc
    target = f"{method} {origin}{address.path}" + "?" * bool(kept) + "&".join(sorted(kept))
    if api and isinstance(tree, dict):
        ignored = unmatched_fields(api.name)
        request = {name: value for name, value in tree.items() if name not in ignored} | {"(url)": target}
        return Request("model", str(tree.get("model") or api.model), request, normalised(request))
    request = {"url": target, "body": tree}
    return Request("model" if api else "http", api.model if api else host, request, normalised(request))


def recorded_request(graph: Lineage, step: Step) -> Request | None:
    """None if the evidence of what was asked is missing."""
    with suppress(TypeError, KeyError, AttributeError):
        if step.kind == "tool":
            arguments = graph.payloads.get(step.start, "arguments")
            return None if arguments is None else tool_request(step.name, arguments)
        target, body = members(graph.payloads.json(step.start, "http")), graph.payloads.get(step.start, "request")
        if body is None and step.start.refs["request"]["withheld"] != "encoding":
            return None
        return http_request(target["method"], target["url"], body or b"")  # an unreadable upload is matched without it
    return None


class CallIndex:
    """Each recorded call is given out once. Among identical requests the lane decides, and then the order."""

    def __init__(self, graph: Lineage, steps: Sequence[Step]) -> None:
        self._graph = graph
        self.waiting = {step.number: step for step in steps}
        self.unreadable: set[int] = set()
        self._queues: defaultdict[tuple[bytes, str | None], deque[int]] = defaultdict(deque)
        for step in steps:
            if request := recorded_request(graph, step):
                for lane in (step.start.lane, None):
                    self._queues[request.key, lane].append(step.number)
            else:
                self.unreadable.add(step.number)

    def take(self, request: Request, lane: str) -> Step | None:
        key = request.key
        for queue in (self._queues.get((key, lane)), self._queues.get((key, None))):
            while queue:
                if step := self.waiting.pop(queue.popleft(), None):
                    return step
        for step in self.alike(request):
            recorded = recorded_request(self._graph, step)
            if recorded and _SECRET in recorded.text and same(recorded.text, request.text):
                return self.waiting.pop(step.number)
        return None

    def alike(self, request: Request) -> Iterator[Step]:
        """The next calls still waiting that go to the same tool or host, or to any model."""
        found = (
            s for s in self.waiting.values() if s.kind == request.kind and (s.kind == "model" or s.name == request.name)
        )
        return (step for step, _ in zip(found, range(_MAX_NEAR_MISSES), strict=False))
