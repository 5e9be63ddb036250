"""Writes an imported conversation as events, and says what its source could not supply."""

import ast
import dataclasses
import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, Final, NamedTuple

import orjson

from backtrail.errors import InputError
from backtrail.producers.importers.scores import GivenScore
from backtrail.producers.log.labels import Labeller
from backtrail.producers.log.model_outputs import describe_model_call
from backtrail.producers.log.scores import checked_score
from backtrail.producers.log.writer import NOWHERE, Place, Sink, Writer, json_content, value_content
from backtrail.producers.redaction.redactor import Redactor
from backtrail.providers.base import Api
from backtrail.providers.reading import read_answer, read_prompt
from backtrail.schemas.bodies import RAISED, RETURNED, Body, Gap, Observation, Outcome, Task, ToolAction
from backtrail.schemas.events import EdgeKind, link
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import parse
from backtrail.schemas.wire.codec import SCHEMA_FILES
from backtrail.schemas.wire.growing_json import GrowingJson

# Raise this whenever the same source would give other events. A span that is sent again after an upgrade then gets a
# writer of its own, and counts as a repeat. Under its old writer's id it would look like a forged chain.
MAPPING_VERSION: Final = 3
_MAX_PRINTED_CHARS: Final = 100_000
UNSUPPLIED: Final = ("exact requests and responses", "which calls had side effects")


class Target(NamedTuple):
    tenant: str
    sink: Sink
    redactor: Redactor
    tier: int = 3
    stored_spans: Collection[str] = ()  # the ids of those that the run already holds


class Importable(NamedTuple):
    run_id: str
    format: str
    write: Callable[[Target], None]
    scores: Sequence[GivenScore] = ()
    is_a_trace: bool = False  # so another file may hold more of its spans


def content_id(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def content_id_of_json(value: Any) -> str:
    """Faster, for a value that is `storable`. A run's own id stays with `content_id`, so that it is never imported twice."""
    return sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def parsed(value: Any) -> Any:
    """Sources often hold JSON inside a string."""
    inner = parse(value.encode()) if isinstance(value, str) and value.startswith(("{", "[")) else None
    return value if inner is None else inner


def printed_arguments(given: Any) -> Any:
    """LangChain gives a tool's arguments as Python prints them. Those become JSON, and anything else stays."""
    if isinstance(given, str) and given.startswith("{") and len(given) <= _MAX_PRINTED_CHARS:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return orjson.dumps(ast.literal_eval(given)).decode()
    return given


class Transcript:
    """Writer id and salt are derived from `seed`, and times come from the source, so a repeat gives the same bytes."""

    def __init__(self, target: Target, run_id: str, seed: str, place: Place = NOWHERE) -> None:
        identity = ("import", str(MAPPING_VERSION), SCHEMA_FILES[-1], target.tenant, run_id, seed)
        secret = bytes.fromhex(target.redactor.fingerprint("\0".join(identity)))
        self._target, self._place, self._label = target, place, target.redactor.label
        key, self._requests = StreamKey(target.tenant, run_id), GrowingJson()
        self.writer = Writer(
            key, target.sink, target.redactor, tier=target.tier, writer_id=secret[:8].hex(), salt=secret[16:]
        )

    def emit(self, body: Body, values: Mapping[str, Any], time_us: int = 0, *, tier: int = 1, action: str = "") -> str:
        contents = [value_content(name, value, self._target.redactor, tier) for name, value in values.items()]
        return self.writer.emit(body, contents, link(EdgeKind.OBSERVED_BY, action), self._place, time_us=time_us)

    def begin(self, agent: str, source: str, task: Any, time_us: int = 0, release: str = "") -> None:
        alias = self._label(f"alias:{release}") if release else ""
        self.emit(Task(self._label(agent), "import", source, alias, tier=self._target.tier), {"task": task}, time_us)
        for what in UNSUPPLIED:
            self.emit(Gap(what, "source"), {}, time_us)

    def heard(self, source: str, content: Any, time_us: int = 0) -> None:
        self.emit(Observation(self._label(source), source=self._label(source)), {"result": content}, time_us)

    def label(self, time_us: int = 0, *, session: str = "", labels: Any = None, subjects: Sequence[str] = ()) -> None:
        labeller = Labeller(self._target.tenant, self._target.redactor)
        if news := labeller.news(session=session, labels=labels, subjects=subjects):
            self.emit(news, {}, time_us)

    def model(self, request: Mapping[str, Any], response: Mapping[str, Any], time_us: int = 0, **known: Any) -> None:
        """`request` and `response` are rebuilt in the shape of OpenAI's chat API, whatever the provider."""

        def describe(stored: Mapping[str, bytes]) -> Body:
            asked = self._requests.parse(stored["request"])
            prompt, answer = read_prompt("chat", asked), read_answer("chat", stored["response"])
            output = describe_model_call(Api("", "chat", ""), prompt, answer, self.writer.salt, self._label)
            return dataclasses.replace(output, started_seq=self.writer.seq, **known)

        contents = [json_content("request", request), json_content("response", response)]
        self.writer.emit(describe, contents, place=self._place, time_us=time_us)

    def action(self, name: str, arguments: Any, call_id: str = "", time_us: int = 0, role: str = "tool") -> str:
        body = ToolAction(self._label(name or "unknown"), role, call_id=self._label(call_id))
        return self.emit(body, {"arguments": parsed(arguments)}, time_us)

    def result(
        self, action: str, name: str, value: Any, time_us: int = 0, latency_us: int = 0, failed: bool = False
    ) -> None:
        name = self._label(name or "unknown")
        body = Observation(name, RAISED if failed else RETURNED, latency_us, name)
        self.emit(body, {"error" if failed else "result": value}, time_us, action=action)

    def end(self, outcome: Any, time_us: int = 0, failed: bool = False) -> None:
        self.emit(Outcome(ending=RAISED if failed else RETURNED), {"error" if failed else "result": outcome}, time_us)
        self.writer.close(time_us)

    def stamp(self) -> None:
        """A source with no times is dated by its import, in a writer of its own so that the rest stays the same."""
        writer = Writer(self.writer.key, self._target.sink, None)
        writer.emit(Gap("times", "source"))
        writer.close()


def chat_response(
    text: Any, calls: Sequence[tuple[str, str, Any]], model: str = "", usage: Any = None
) -> dict[str, Any]:
    """`calls` holds the id, name and arguments of each tool call."""
    listed = [{"id": call_id, "function": {"name": name, "arguments": arguments}} for call_id, name, arguments in calls]
    return {
        "model": model,
        "choices": [{"message": {"role": "assistant", "content": text, "tool_calls": listed}}],
        "usage": usage,
    }


def time_us_of(moment: Any) -> int:
    """Of a time in ISO 8601, which is in UTC unless it says otherwise. 0 if it is none."""
    try:
        read = datetime.fromisoformat(moment)
        return max(round(read.replace(tzinfo=read.tzinfo or UTC).timestamp() * 1e6), 0)
    except (TypeError, ValueError, OverflowError):
        return 0


def start_us_of(moment: Any) -> int:
    """Of a span. Spans are put in order by it, so one that cannot be read is refused."""
    if not (time_us := time_us_of(moment)) and isinstance(moment, str) and moment:
        raise InputError(f"the time {moment[:40]!r} is not in ISO 8601, such as 2026-03-31T09:00:00Z")
    return time_us


def key_of_score(tenant: str, run_id: str, score: GivenScore) -> StreamKey:
    """A second import of the same score has the same key."""
    is_a_reward = (score.name, score.author) == ("reward", "import")
    return StreamKey.of(tenant, StreamKind.SCORE, run_id, "reward" if is_a_reward else content_id(score)[:16])


def write_given_score(run_id: str, score: GivenScore, target: Target) -> None:
    """A score that its source does not date is dated by its import."""
    time_us, label = score.time_us or time.time_ns() // 1000, target.redactor.label
    transcript = Transcript(target, key_of_score(target.tenant, run_id, score).run_id, str(time_us))
    body = checked_score(run_id, score.name, score.value, author=label(score.author))
    values = {"comment": score.comment} if score.comment else {}
    transcript.emit(dataclasses.replace(body, score=label(body.score)), values, time_us)
    transcript.writer.close(time_us)
