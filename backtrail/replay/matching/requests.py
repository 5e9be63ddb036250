"""Matches a request with the recorded call that answers it.

The key is derived at replay time and is no part of the evidence, so the rules can improve for runs already stored.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from operator import itemgetter
from typing import Any, Final, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import orjson

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, title_of
from backtrail.providers.reading import recognise, unmatched_fields
from backtrail.replay.matching.shared_reads import queries_in
from backtrail.schemas.bodies import BOUNDARY_ROLES
from backtrail.schemas.events import PLACEHOLDER
from backtrail.schemas.loose_json import kept_json, members, parse

RULES: Final = (
    "matching rules v2: headers, the order of JSON keys and of parameters' names, secrets, multipart boundaries, "
    "loopback ports, temporary files' names, a signed URL's times, and a model call's host and prompt_cache_key are ignored"
)
_SECRET: Final = b"[REDACTED]"
_MODULE: Final = re.compile(rb'("type":")[\w.]+:')  # a script's classes are in __main__ only until it is imported
_TEMPORARY: Final = re.compile(rb"(?:/[\w.-]{1,80}+){1,12}?/tmp[a-z0-9_]{8}\b")  # as `tempfile` names them
_BOUNDARY: Final = re.compile(rb"--([\w'()+,./:=?-]{16,70})\r\n")
_CREDENTIAL_PARAMETERS: Final = ("key", "api_key", "api-key", "apikey", "access_token", "x-amz-date")
_SIGNATURE: Final = re.compile(r"(?i)(?:x-amz-|x-goog-)?signature|sig")
_OF_A_SIGNATURE: Final = re.compile(
    r"(?i)x-(?:amz|goog)-.*|expires|awsaccesskeyid|googleaccessid|signature|s(?:ig|[et]|k[et])"
)
_IN_PLACE_OF_A_SECRET: Final = re.compile(rb'[^"\s]{0,4096}')
_MAX_NEAR_MISSES: Final = 16


class Request(NamedTuple):
    kind: str  # model, http or tool
    name: str
    tree: Any  # what is compared, and shown when it differs
    text: bytes  # the same, normalised
    role: str = ""  # where it says more than the kind

    @property
    def title(self) -> str:
        return title_of(self.role or self.kind, self.name)

    @property
    def key(self) -> bytes:
        return sha256(self.text).digest()

    @property
    def gist(self) -> bytes:
        """What is asked, without the values that it is asked with."""
        tree = members(self.tree)
        asked = tree.get("statement") or str(tree.get("url", "")).partition("?")[0]
        return f"{self.name} {asked}".encode() if asked else self.text


def normalised(tree: Any) -> bytes:
    text = kept_json(tree, orjson.OPT_SORT_KEYS)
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


def tool_request(name: str, arguments: bytes, role: str = "") -> Request:
    tree, kept_apart = parse(arguments), role if role in BOUNDARY_ROLES else ""
    return Request("tool", name, tree, f"{kept_apart} {name}\0".encode() + normalised(tree), role)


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
    if any(_SIGNATURE.fullmatch(name) for name, _ in query):
        query = [(name, value) for name, value in query if not _OF_A_SIGNATURE.fullmatch(name)]
    kept = [
        f"{n}={v.replace('&', '%26')}"
        for n, v in sorted(query, key=itemgetter(0))  # the values of one name are a list, whose order counts
        if n.lower() not in _CREDENTIAL_PARAMETERS or (n == "key" and not api and v and "[REDACTED" not in v)
    ]
    origin = "" if api else "localhost" if host in ("127.0.0.1", "::1", "localhost") else address.netloc
    target = f"{method} {origin}{address.path}" + "?" * bool(kept) + "&".join(kept)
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
            if arguments and step.part is not None:
                arguments = orjson.dumps(queries_in(step, parse(arguments))[step.part])
            return None if arguments is None else tool_request(step.name, arguments, step.role)
        # A body that was copied as it was sent is with the call's ending.
        holder = step.start if "request" in step.start.refs or step.end is None else step.end
        target, body = members(graph.payloads.json(step.start, "http")), graph.payloads.get(holder, "request")
        if body is None and holder.refs["request"]["withheld"] != "encoding":
            return None
        return http_request(target["method"], target["url"], body or b"")  # version 1 withheld such a body
    return None


class CallIndex:
    """Each recorded call is given out once. Among identical requests the lane decides, and then the order."""

    def __init__(self, graph: Lineage, steps: Sequence[Step]) -> None:
        self._graph = graph
        self.waiting = {step.number: step for step in steps}
        self.claim: Callable[[int], bool] = lambda number: True  # False if another process has taken that step
        self.unreadable: set[int] = set()
        self._targets: dict[
            int, tuple[str, str]
        ] = {}  # by today's rules, which know more model APIs than some runs did
        # Each entry is a step's number and, if the step holds many reads, which of them.
        self._queues: defaultdict[tuple[bytes, str | None], deque[tuple[int, int | None]]] = defaultdict(deque)
        self.parts_left: dict[int, set[int]] = {}  # of each such step, which waits until none is left
        for step in steps:
            if (request := recorded_request(graph, step)) is None:
                self.unreadable.add(step.number)
                continue
            self._targets[step.number] = (request.kind, request.name)
            queries = [tool_request(step.name, orjson.dumps(q), step.role) for q in queries_in(step, request.tree)]
            if queries:
                self.parts_left[step.number] = set(range(len(queries)))
            parts: Iterable[tuple[int | None, Request]] = enumerate(queries) if queries else [(None, request)]
            for part, asked in parts:
                for lane in (step.start.lane, None):
                    self._queues[asked.key, lane].append((step.number, part))

    def _is_waiting(self, number: int, part: int | None) -> bool:
        return number in self.waiting and (part is None or part in self.parts_left[number])

    def _give_out(self, number: int, part: int | None) -> Step | None:
        if part is None:
            step = self.waiting.pop(number)
            return step if self.claim(number) else None
        self.parts_left[number].remove(part)
        if self.parts_left[number]:
            return self.waiting[number]._replace(part=part)
        self.claim(number)
        return self.waiting.pop(number)._replace(part=part)

    def take(self, request: Request, lane: str) -> Step | None:
        key = request.key
        for queue in (self._queues.get((key, lane)), self._queues.get((key, None))):
            while queue:
                if self._is_waiting(*(entry := queue.popleft())) and (step := self._give_out(*entry)):
                    return step
        while step := self._with_other_secrets(request):
            if self._give_out(step.number, step.part):
                break
        return step

    def holds(self, request: Request) -> bool:
        """Whether `take` would find it."""
        queue = self._queues.get((request.key, None), deque())
        while queue and not self._is_waiting(*queue[0]):
            queue.popleft()
        return bool(queue) or self._with_other_secrets(request) is not None

    def holds_withheld(self, request: Request) -> bool:
        """Whether such a request waits whose body version 1 could not record."""
        steps = (self.waiting.get(number) for number, _ in self._queues.get((request.key, None), ()))
        return any(step and "request" in step.start.refs and step.start.refs["request"]["withheld"] for step in steps)

    def _with_other_secrets(self, request: Request) -> Step | None:
        for step in self.alike(request):
            recorded = recorded_request(self._graph, step)
            if recorded and _SECRET in recorded.text and same(recorded.text, request.text):
                return step
        return None

    def alike(self, request: Request) -> Iterator[Step]:
        """The next calls still waiting that go to the same tool or host, or to any model."""

        def is_alike(step: Step) -> bool:
            kind, name = self._targets.get(step.number, (step.kind, step.name))
            return kind == request.kind and (kind == "model" or name == request.name)

        near = islice(filter(is_alike, self.waiting.values()), _MAX_NEAR_MISSES)
        return (step._replace(part=min(self.parts_left.get(step.number, ()), default=None)) for step in near)


class IncidentalCalls:
    """Calls that a replay may make more often than the original did, or less. The last answer of each serves again.

    A thread or a worker gets its own answers first, so that two which poll one queue take the jobs that they took then.
    """

    def __init__(self, graph: Lineage, calls: Sequence[Step]) -> None:
        self._by_gist: defaultdict[bytes, dict[str, list[tuple[bytes, Step]]]] = defaultdict(dict)  # and by lane
        self._last: dict[tuple[bytes, str | None], Step] = {}
        for call in calls:
            if call.end and (request := recorded_request(graph, call)):
                self._by_gist[request.gist].setdefault(call.start.lane, []).append((request.text, call))

    def take(self, request: Request, lane: str) -> tuple[Step | None, bool]:
        """The call, and whether it was made with the same values. A library's own often hold the time."""
        lanes = self._by_gist.get(request.gist, {})
        own, has_polled = lanes.get(lane, []), lane in lanes and (request.text, lane) in self._last
        queues = [own] if has_polled else [own, *(queue for name, queue in lanes.items() if name != lane)]
        found = ((queue, at) for queue in queues for at, (text, _) in enumerate(queue) if same(text, request.text))
        exact = next(found, None)
        if chosen := exact or next(((queue, 0) for queue in queues if queue), None):
            step = self._last[request.text, lane] = self._last[request.text, None] = chosen[0].pop(chosen[1])[1]
            return step, exact is not None
        return self._last.get((request.text, lane)) or self._last.get((request.text, None)), True

    def never_made(self) -> list[Step]:
        return [call for lanes in self._by_gist.values() for waiting in lanes.values() for _, call in waiting]
