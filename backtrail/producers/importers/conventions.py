"""Maps a span to events, under the GenAI conventions (old and new names), OpenInference and OpenLLMetry."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from backtrail.producers.importers.dialects import in_common_terms
from backtrail.producers.importers.transcript import Target, Transcript, chat_response, content_id_of_json, parsed
from backtrail.producers.log.writer import Place
from backtrail.providers.messages import as_chat, read_turns
from backtrail.providers.traced_usage import read_traced_usage, span_totals, traced_error_type, traced_host
from backtrail.providers.usage import billing_fields
from backtrail.schemas import bodies
from backtrail.schemas.loose_json import members, text_of

_KIND_KEYS: Final = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind", "llm.request.type")
_ROLES: Final = {
    **dict.fromkeys(
        ("chat", "text_completion", "generate_content", "embeddings", "embedding", "call_llm", "llm", "completion"),
        "model",
    ),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("retrieval", "retriever"), "retriever"),
    **dict.fromkeys(("invoke_agent", "create_agent", "agent", "invoke_workflow", "workflow"), "agent"),
}
_INPUTS: Final = (
    "gen_ai.tool.call.arguments", "gen_ai.tool.args", "gcp.vertex.agent.tool_call_args", "gen_ai.input.messages",
    "gen_ai.retrieval.query.text", "input.value", "traceloop.entity.input", "gen_ai.prompt", "gcp.vertex.agent.llm_request",
)  # fmt: skip
_OUTPUTS: Final = (
    "gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "gen_ai.output.messages", "gen_ai.output",
    "gen_ai.retrieval.documents",
    "output.value", "traceloop.entity.output", "gen_ai.completion", "gcp.vertex.agent.llm_response",
)  # fmt: skip
_SESSIONS: Final = ("session.id", "gen_ai.conversation.id", "langfuse.session.id", "gcp.vertex.agent.session_id")
_USERS: Final = ("user.id", "user.email", "enduser.id", "langfuse.user.id")
_PROPERTIES: Final = "traceloop.association.properties."
_LABEL_PREFIXES: Final = ("backtrail.label.", "langfuse.trace.metadata.", _PROPERTIES)
_MAX_PATH: Final = 12
_MAX_REMEMBERED_CHARS: Final = 32_000
_INPUT_LISTS: Final = ("gen_ai.prompt", "llm.input_messages")

_Item = tuple[tuple[str, Any], ...]


class Span(NamedTuple):
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_us: int
    end_us: int
    error: Any
    attributes: dict[str, Any]
    events: list[dict[str, Any]]
    resource: dict[str, Any]
    has_remote_parent: bool = False  # its parent is in another service, which may export its spans elsewhere

    def get(self, *names: str) -> Any:
        for name in names:
            if (value := self.attributes.get(name)) not in (None, ""):
                return value
        return None

    def text(self, *names: str) -> str:
        return text_of(self.get(*names))

    def items_under(self, *prefixes: str) -> list[_Item]:
        """Attributes such as `prefix.0.role`, in the order of their numbers. Each item has the rest of their names."""
        items: defaultdict[str, list[tuple[str, Any]]] = defaultdict(list)
        for start in (f"{prefix}." for prefix in prefixes):
            for name in [name for name in self.attributes if name.startswith(start)]:
                number, _, rest = name.removeprefix(start).partition(".")
                items[number].append((rest, self.attributes[name]))
        numbers = sorted((number for number in items if number.isdecimal() and len(number) < 9), key=int)
        return [tuple(items[number]) for number in numbers]

    def indexed(self, *prefixes: str) -> list[Any]:
        """Those attributes, folded back into a list of objects."""
        return list(map(_folded, self.items_under(*prefixes)))

    @property
    def role(self) -> str:
        kinds = [self.text(name).lower() for name in _KIND_KEYS if self.get(name)]
        unnamed = "model" if not kinds and self.get("gen_ai.request.model") else ""
        unnamed = "retriever" if self.get("gen_ai.retrieval.query.text", "gen_ai.retrieval.documents") else unnamed
        return next((_ROLES[kind] for kind in kinds if kind in _ROLES), unnamed)


class _Said(NamedTuple):
    """The messages that a span lists one attribute at a time."""

    given: Sequence[_Item]
    output: list[Any]


def _folded(item: _Item) -> Any:
    tree: dict[str, Any] = {}
    for name, value in item:
        *path, leaf = ("", *name.split(".", _MAX_PATH - 1)) if name else ("",)
        node = tree
        for part in path:
            node[part] = members(node.get(part))
            node = node[part]
        node[leaf] = value
    return _listed(tree[""])


def _as_messages(item: _Item) -> list[dict[str, Any]]:
    return list(map(as_chat, read_turns(_folded(item), depth=1)))


_as_known_messages: Final = lru_cache(maxsize=1024)(_as_messages)


def _messages_in(items: Sequence[_Item]) -> list[dict[str, Any]]:
    """Each span of a conversation repeats all its earlier messages, so those that are small enough are remembered."""
    messages = []
    for item in items:
        values = [value for _, value in item]
        is_small = set(map(type, values)) == {str} and sum(map(len, values)) <= _MAX_REMEMBERED_CHARS
        messages += _as_known_messages(item) if is_small else _as_messages(item)
    return messages


def _listed(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(name.isdecimal() and len(name) < 9 for name in node):
        return [_listed(node[name]) for name in sorted(node, key=int)]
    if len(node) == 1 and next(iter(node)) in ("message", "tool_call", "message_content", "document"):
        return _listed(next(iter(node.values())))  # OpenInference's wrappers
    return {"content" if name == "contents" else name: _listed(item) for name, item in node.items()}


def write_span(span: Span, target: Target, *, is_root: bool, source: str = "otlp") -> None:
    place, seed = Place(trace_id=span.trace_id, span_id=span.span_id), content_id_of_json(list(span))
    kept = {"name": span.name, "attributes": span.attributes, "events": span.events, "resource": span.resource}
    span = span._replace(attributes=in_common_terms(span.name, span.attributes, span.events))
    if is_root:
        whole = Transcript(target, span.trace_id, f"root {seed}", place)
        agent = span.text("gen_ai.agent.name") or text_of(span.resource.get("service.name")) or span.name
        whole.begin(
            agent,
            source,
            parsed(_own(span.get(*_INPUTS))),
            span.start_us,
            text_of(span.resource.get("service.version")),
        )
        whole.end(span.error or parsed(_own(span.get(*_OUTPUTS))), span.end_us, failed=bool(span.error))
    transcript, role, name = Transcript(target, span.trace_id, seed, place), span.role, ""
    latency_us = max(span.end_us - span.start_us, 0)
    said = _Said(span.items_under(*_INPUT_LISTS), _output_messages(span))
    if role == "model":
        _write_model_call(span, said, transcript, target, latency_us)
    elif role in ("tool", "retriever"):
        name = span.text("gen_ai.tool.name", "tool.name", "traceloop.entity.name", "gen_ai.data_source.id") or span.name
        call_id = span.text("gen_ai.tool.call.id", "tool.id", "tool_call.id")
        action = transcript.action(name, _own(span.get(*_INPUTS)), call_id, span.start_us, role)
        result = span.error or span.indexed("retrieval.documents") or _own(span.get(*_OUTPUTS))
        transcript.result(action, name, result, span.end_us, latency_us, failed=bool(span.error))
    if role in ("model", "tool") and not span.error and (lacking := _what_is_lacking(span, said)):
        transcript.emit(bodies.Gap(f"{role} {lacking}", "source"), {}, span.end_us)
    _write_labels(span, transcript)
    tokens, cost_usd = (None, None) if role == "model" else span_totals(span.attributes)
    body = bodies.Span(target.redactor.label(name), role, span.parent_id, tokens, cost_usd)
    transcript.emit(body, {"attributes": kept}, span.end_us, tier=3)
    transcript.writer.close(span.end_us)


def _own(value: Any) -> Any:
    """OpenLLMetry wraps what a LangChain tool or chain was given, and gave, in the options of its callback."""
    fields = members(parsed(value))
    names = ("inputs", "outputs", "output", "input_str") if "kwargs" in fields and "args" not in fields else ()
    return next((fields[name] for name in names if fields.get(name) is not None), value)


def _what_is_lacking(span: Span, said: _Said) -> str:
    has_input = bool(said.given) or span.get(*_INPUTS) is not None or bool(_from_events(span, ".message", ".prompt"))
    has_output = span.get(*_OUTPUTS) is not None or bool(said.output)
    return {(False, False): "content", (False, True): "input", (True, False): "output"}.get((has_input, has_output), "")


def _write_labels(span: Span, transcript: Transcript) -> None:
    """A user is a subject, which is fingerprinted, and never a label, which anyone with SQL can read."""
    given = span._replace(attributes=span.resource | span.attributes)
    sessions, users = (*_SESSIONS, f"{_PROPERTIES}session_id"), (*_USERS, f"{_PROPERTIES}user_id")
    labels = {"environment": given.get("deployment.environment.name", "deployment.environment")}
    for name in [name for name in given.attributes if name.startswith(_LABEL_PREFIXES)]:
        for prefix in _LABEL_PREFIXES if name not in (*sessions, *users) else ():
            if name.startswith(prefix):
                labels[name.removeprefix(prefix)] = text_of(given.attributes[name])
    subjects = [given.text(name) for name in users if given.text(name)]
    transcript.label(span.end_us, session=given.text(*sessions), labels=labels, subjects=subjects)


def _from_events(span: Span, *suffixes: str) -> list[Any]:
    """The conventions once put messages in span events."""
    found: list[Any] = []
    for event in span.events:
        if event["name"].startswith("gen_ai.") and event["name"].endswith(suffixes):
            fields = {name: parsed(value) for name, value in event["attributes"].items()}
            content = next(
                (fields[n] for n in ("gen_ai.prompt", "gen_ai.completion", "gen_ai.event.content") if n in fields), None
            )
            role = {"role": event["name"].split(".")[1]} if event["name"].endswith(".message") else {}
            found += content if isinstance(content, list) else [role | (members(content) or fields)]
    return found


def _output_messages(span: Span) -> list[Any]:
    return span.indexed("gen_ai.completion", "llm.output_messages") or _from_events(span, ".choice", ".completion")


def _answer_in(span: Span, said: _Said) -> tuple[str, list[tuple[str, str, Any]]]:
    """The text, and the tool calls. JSON that is no message is the text itself: a model was asked to answer in it."""
    turns = read_turns(said.output or parsed(span.get(*_OUTPUTS)), "assistant")
    parts = [part for turn in turns for part in turn.parts]
    text = "\n".join(text_of(part.value) for part in parts if part.kind in ("text", "other"))
    return text, [(part.call_id, part.name, part.value) for part in parts if part.kind == "call"]


def _write_model_call(span: Span, said: _Said, transcript: Transcript, target: Target, latency_us: int) -> None:
    given = _from_events(span, ".message", ".prompt") or parsed(span.get(*_INPUTS))
    request = members(parsed(span.get(*_INPUTS)))
    system = parsed(span.get("gen_ai.system_instructions")) or members(request.get("config")).get("system_instruction")
    asked = {
        **members(parsed(span.get("llm.invocation_parameters"))),
        **{
            n: span.get(f"gen_ai.request.{n}")
            for n in ("temperature", "top_p", "seed", "max_tokens")
            if span.get(f"gen_ai.request.{n}") is not None
        },
        "model": span.text("gen_ai.request.model", "llm.model_name", "embedding.model_name", "gen_ai.response.model"),
        "system": "\n".join(text_of(p.value) for turn in read_turns(system) for p in turn.parts) or None,
        "tools": parsed(span.get("gen_ai.tool.definitions")) or span.indexed("llm.request.functions", "llm.tools"),
        "messages": _messages_in(said.given) if said.given else list(map(as_chat, read_turns(given))),
    }
    billed = read_traced_usage(span.attributes)
    usage = {
        "prompt_tokens": billed.input_tokens,
        "completion_tokens": billed.output_tokens,
        "cache_read_input_tokens": billed.cached_tokens,
    }
    response = chat_response(*_answer_in(span, said), span.text("gen_ai.response.model", "llm.model_name"), usage)
    reasons = span.get("gen_ai.response.finish_reasons")
    response["choices"][0]["finish_reason"] = reasons[0] if isinstance(reasons, list) and reasons else None
    transcript.model(
        asked,
        {**response, "id": span.text("gen_ai.response.id")},
        span.end_us,
        latency_us=latency_us,
        provider=target.redactor.label(
            span.text("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")
        ),
        ending=bodies.RAISED if span.error else bodies.RETURNED,
        host=target.redactor.label(traced_host(span.attributes)),
        **billing_fields(billed, error_type=traced_error_type(span.attributes, span.events) if span.error else ""),
    )
