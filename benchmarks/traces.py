"""Conversations as OpenInference traces, in which each model call's span repeats the history so far."""

from collections.abc import Iterator, Sequence

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from benchmarks.workload import Message

_KIND = "openinference.span.kind"


def _attributes_of(side: str, messages: Sequence[Message]) -> Iterator[tuple[str, str]]:
    for position, message in enumerate(messages):
        prefix = f"llm.{side}_messages.{position}.message"
        yield f"{prefix}.role", message["role"]
        yield f"{prefix}.content", message.get("content") or ""
        for number, call in enumerate(message.get("tool_calls") or ()):
            fields = {"id": call["id"]} | {f"function.{name}": text for name, text in call["function"].items()}
            yield from ((f"{prefix}.tool_calls.{number}.tool_call.{name}", text) for name, text in fields.items())


def _spans_of(messages: Sequence[Message]) -> Iterator[dict[str, str]]:
    for position, message in enumerate(messages):
        if message["role"] == "assistant":
            said = [*_attributes_of("input", messages[:position]), *_attributes_of("output", [message])]
            yield {_KIND: "LLM", "llm.model_name": "gpt-4o", **dict(said)}
        elif message["role"] == "tool":
            name, arguments = map(messages[position - 1]["tool_calls"][0]["function"].get, ("name", "arguments"))
            yield {_KIND: "TOOL", "tool.name": name, "input.value": arguments, "output.value": message["content"]}


def requests_of(conversations: Sequence[Sequence[Message]]) -> list[bytes]:
    """One OTLP request for each conversation."""
    provider, finished = TracerProvider(span_limits=SpanLimits(max_span_attributes=10_000)), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(finished))
    tracer, requests = provider.get_tracer("benchmark"), []
    for messages in conversations:
        with tracer.start_as_current_span("agent", attributes={_KIND: "AGENT"}):
            for attributes in _spans_of(messages):
                tracer.start_span(attributes.get("tool.name", "chat"), attributes=attributes).end()
        requests.append(encode_spans(finished.get_finished_spans()).SerializeToString())
        finished.clear()
    return requests
