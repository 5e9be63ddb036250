"""Writes a run whose source is a list of messages: each of the assistant's is a model call that was sent the rest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Final

from backtrail.producers.importers.scores import GivenScore
from backtrail.producers.importers.transcript import Importable, Target, Transcript, chat_response, content_id
from backtrail.providers.base import Answer
from backtrail.providers.reading import content_text
from backtrail.providers.traced_usage import read_traced_usage
from backtrail.providers.usage import billing_fields
from backtrail.schemas.bodies import Span
from backtrail.schemas.loose_json import members, objects, text_of

INSTRUCTING: Final = ("system", "developer")
Call = tuple[str, str, Any]  # its id, name and arguments


@dataclass
class Said:
    """A message in the shape of OpenAI's chat API, and what else the source knows of it."""

    message: dict[str, Any]
    time_us: int = 0
    model: str = ""
    provider: str = ""
    usage: Answer | None = None
    has_failed: bool = False  # of a tool's result

    @property
    def role(self) -> str:
        return text_of(self.message["role"]).strip().lower()


def chat_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calls_in(message: Mapping[str, Any]) -> list[Call]:
    listed = objects(message.get("tool_calls")) + [{"function": c} for c in objects([message.get("function_call")])]
    functions = ((call, members(call.get("function")) or call) for call in listed)
    return [
        (text_of(call.get("id")), text_of(f.get("name")), f.get("arguments", f.get("args"))) for call, f in functions
    ]


def _without_reasoning(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [
        block for block in content if members(block).get("type") not in ("thinking", "redacted_thinking", "reasoning")
    ]


def usage_with_cache_apart(usage: Mapping[str, Any], read: str, written: str) -> dict[str, Any]:
    """For a source whose `input_tokens` leave out the cache's, which it counts under the names `read` and `written`."""
    fresh, cached, stored = (usage.get(name) for name in ("input_tokens", read, written))
    counts = [count for count in (fresh, cached, stored) if type(count) is int]
    return {
        "input_tokens": sum(counts) if type(fresh) is int else None,
        "output_tokens": usage.get("output_tokens"),
        "cached_tokens": cached,
        "cache_write_tokens": stored,
    }


def turns_in(said: Sequence[Said]) -> Iterator[list[Said]]:
    """A session's turns. One ends when the user speaks after the assistant, unless a call still waits for its result."""
    answered_at = {text_of(each.message.get("tool_call_id")): at for at, each in enumerate(said) if each.role == "tool"}
    start, busy_until = 0, len(said)
    for at, each in enumerate(said):
        if each.role == "user" and at > busy_until:
            yield list(said[start:at])
            start, busy_until = at, len(said)
        elif each.role == "assistant":
            results = (answered_at.get(call_id, at) for call_id, _, _ in calls_in(each.message))
            busy_until = max(at, *results, busy_until if busy_until < len(said) else 0)
    yield from [list(said[start:])] if said else ()


@dataclass(frozen=True, kw_only=True)
class Dialogue:
    source: str
    agent: str
    said: Sequence[Said]
    about: Mapping[str, Any] = field(default_factory=dict)  # the source's notes on the run, which are kept as its task
    session: str = ""
    release: str = ""
    labels: Mapping[str, Any] = field(default_factory=dict)
    error: str = ""  # that ended the run
    tokens: int | None = None  # of all the run's model calls, if some may be missing from the messages

    def importable(self, run_id: str = "", scores: Sequence[GivenScore] = ()) -> Importable:
        run_id = run_id or content_id([self.source, self.session, [(each.message, each.time_us) for each in self.said]])
        return Importable(run_id, self.source, lambda target: self._write(run_id, target), scores)

    def _write(self, run_id: str, target: Target) -> None:
        transcript, messages = Transcript(target, run_id, ""), [each.message for each in self.said]
        times = [each.time_us for each in self.said if each.time_us] or [0]
        opening = next((at for at, each in enumerate(self.said) if each.role not in INSTRUCTING), 0)
        task = {"messages": messages[:opening], **self.about}
        transcript.begin(self.agent, self.source, task, times[0], self.release)
        transcript.label(times[0], session=self.session, labels=self.labels)
        asked, answer, now_us = list[Call](), None, times[0]
        answered = {text_of(message.get("tool_call_id")) for message in messages}
        for at, each in list(enumerate(self.said))[opening:]:
            content, now_us = each.message.get("content"), each.time_us or now_us
            if each.role == "assistant":
                for call_id, name, arguments in asked:  # asked for, with no result in the source
                    transcript.action(name, arguments, call_id, now_us)
                asked, text = calls_in(each.message), content_text(_without_reasoning(content))
                request, billed = {"model": each.model, "messages": messages[:at]}, _billed(each, target)
                transcript.model(request, chat_response(text, asked), now_us, **billed)
                answer = text or answer
            elif each.role in ("tool", "function"):
                named = [call for call in asked if call[0] == each.message.get("tool_call_id")]
                call = (named or asked or [("", text_of(each.message.get("name")), None)])[0]
                # A call that was asked for before this one, and that gets no result, keeps its place.
                passed = [other for other in takewhile(call.__ne__, asked) if named and other[0] not in answered]
                for call_id, name, arguments in passed:
                    transcript.action(name, arguments, call_id, now_us)
                asked = [other for other in asked if other is not call and other not in passed]
                action = transcript.action(call[1], call[2], call[0], now_us)
                transcript.result(action, call[1], content, now_us, failed=each.has_failed)
            else:
                transcript.heard(each.role or "user", content, now_us)
        for call_id, name, arguments in asked:
            transcript.action(name, arguments, call_id, now_us)
        if self.tokens:
            transcript.emit(Span(role="agent", tokens=self.tokens), {}, now_us)
        transcript.end(self.error or answer, now_us, failed=bool(self.error))
        if not now_us:
            transcript.stamp()


def usage_of(counts: Mapping[str, Any]) -> Answer:
    """`counts` has names such as `input_tokens` and `cached_tokens`."""
    return read_traced_usage({f"gen_ai.usage.{name}": count for name, count in counts.items()})


def _billed(said: Said, target: Target) -> dict[str, Any]:
    return {"provider": target.redactor.label(said.provider), **billing_fields(said.usage or Answer())}
