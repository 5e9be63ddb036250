"""The OTLP intake, over HTTP and gRPC, with the real SDK."""

import gzip
import json
import os

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from backtrail.schemas.bodies import ModelOutput
from tests.browser import serving
from tests.support import cli, python, shell, sql, verified


def span(number, parent="", **attributes):
    listed = [{"key": name.replace("__", "."), "value": {"stringValue": value}} for name, value in attributes.items()]
    times = {"startTimeUnixNano": "1790000000000000000", "endTimeUnixNano": "1790000001000000000"}
    return {
        "traceId": "ab" * 16,
        "spanId": number * 8,
        "parentSpanId": parent * 8,
        "name": "span",
        "attributes": listed,
        **times,
    }


def request_of(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}


def test_spans_may_come_late_twice_and_children_first_and_a_bad_one_costs_only_itself(home):
    secret = "sk-" + os.urandom(16).hex()
    inner = span("03", "02", gen_ai__operation__name="chat", gen_ai__usage__prompt_tokens="7", gen_ai__prompt=secret)
    outer = span("02", "01", openinference__span__kind="LLM", llm__token_count__prompt="7")
    with serving() as client:
        answer = client.post("/v1/traces", json=request_of(inner, {"traceId": "bad"}, 7)).json()
        assert answer["partialSuccess"]["rejectedSpans"] == "2"
        assert cli("runs", "--json").json[0]["state"] == "open"
        for spans in ([span("01")], [outer, inner], [outer]):
            packed = gzip.compress(json.dumps(request_of(*spans)).encode())
            assert (
                client.post(
                    "/v1/traces",
                    content=packed,
                    headers={"Content-Type": "application/json", "Content-Encoding": "gzip"},
                ).json()
                == {}
            )
        assert not any(secret.encode() in path.read_bytes() for path in home.glob("spool/*.spool"))
    assert sql("SELECT state, model_calls, input_tokens, violations FROM runs") == [
        {"state": "sealed", "model_calls": 1, "input_tokens": 7, "violations": 0}
    ]
    assert cli("replay", "latest", "--json").json["status"] == "PARTIAL_REPLAY"
    assert "[REDACTED:" in cli("show", "latest", "--event", "1").out


def test_a_request_that_is_too_large_or_malformed_is_refused_with_its_cause():
    in_text = ExportTraceServiceRequest()
    in_text.resource_spans.add().scope_spans.add().spans.add().attributes.add().value.string_value = "{}," * 2_000_000
    under_a_large_resource = request_of(*[span("01")] * 200)
    under_a_large_resource["resourceSpans"][0]["resource"] = span("01", big="x" * 200_000)
    with serving() as client:

        def post(content, kind="application/json", encoding="identity"):
            response = client.post(
                "/v1/traces", content=content, headers={"Content-Type": kind, "Content-Encoding": encoding}
            )
            return response.status_code, response.text

        cases = [
            (post(b"{"), 400, "line 1"),
            (post(b"[1]"), 400, "resourceSpans"),
            (post(b"\xff\xff", "application/x-protobuf"), 400, "protobuf"),
            (post(b"{}", encoding="gzip"), 400, "decompressed"),
            (post(b"{}", "text/plain"), 415, "content type"),
            (post(gzip.compress(bytes(65 * 2**20)), encoding="gzip"), 413, "64 MB"),
            (post(iter([bytes(2**20)] * 65)), 413, "64 MB"),
            (post(in_text.SerializeToString(), "application/x-protobuf"), 413, "1,000,000 values"),
            (post(json.dumps(under_a_large_resource).encode()), 413, "resource's attributes"),
        ]
        assert [(status, cause in text) for (status, text), _, cause in cases] == [
            (status, True) for _, status, _ in cases
        ]


TRACED = """
import json, sys, airline, openai
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(sys.argv[1]), max_export_batch_size=4))
trace.set_tracer_provider(provider)
OpenAIInstrumentor().instrument()
usage = []
def note(response):
    response.read()
    usage.append(response.json()["usage"])
client = openai.OpenAI(base_url=airline.serve()[1], api_key="none", http_client=openai.DefaultHttpxClient(event_hooks={"response": [note]}))
with trace.get_tracer("agent").start_as_current_span("support"):
    airline.converse(airline.task(0), client)
provider.shutdown()
print(json.dumps([[each["prompt_tokens"], each["completion_tokens"]] for each in usage]))
"""


@pytest.mark.parametrize("conventions", ["", "gen_ai_latest_experimental"])
def test_the_real_sdk_and_instrumentor_send_in_an_airline_conversation(data, conventions):
    options = {"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip", "OTEL_SEMCONV_STABILITY_OPT_IN": conventions}
    options["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "span_only" if conventions else "false"
    with serving() as client:
        usage = python("-c", TRACED, client.base_url.join("/v1/traces"), env=options).json
    calls = [event.body for event in verified().graph.of(ModelOutput)]
    assert [[call.input_tokens, call.output_tokens] for call in calls] == usage
    assert len(usage) == 15
    assert {(call.name, call.revision) for call in calls} == {("gpt-4o", "gpt-4o-2024-05-13")}
    assert ("get_user_details" in cli("show", "latest").out) == bool(conventions)


def test_grpc_takes_the_real_exporters_spans_under_the_same_tokens(monkeypatch):
    made = cli("keys", "token", "sender", "--tenant", "acme", "--role", "ingest", "--json").json
    monkeypatch.setenv("BACKTRAIL_TOKENS", json.dumps([made["entry"]]))
    with serving("--grpc-port", "0") as client:
        address, headers = client.announced.readline().split()[-1], (("authorization", f"Bearer {made['token']}"),)
        provider = TracerProvider(shutdown_on_exit=False)
        exporter = OTLPSpanExporter(address, insecure=True, headers=headers, compression=grpc.Compression.Gzip)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 7}
        provider.get_tracer("agent").start_span("chat", attributes=attributes).end()
        provider.shutdown()
        with grpc.insecure_channel(address) as channel:
            export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
            for body, sent, cause in ((b"", (), "UNAUTHENTICATED"), (b"\xff\xff", headers, "not a protobuf")):
                with pytest.raises(grpc.RpcError, match=cause):
                    export(body, metadata=sent, timeout=30)
        assert "--grpc-port" in shell("serve", "--port", "0", "--grpc-port", address.split(":")[1]).err
    assert sql("SELECT tenant, state, input_tokens FROM runs") == [
        {"tenant": "acme", "state": "sealed", "input_tokens": 7}
    ]


def test_a_span_whose_parent_is_remote_ends_its_run():
    child = span("02", "01", gen_ai__operation__name="chat") | {"flags": 0x300}
    with serving() as client:
        assert client.post("/v1/traces", json=request_of(child)).json() == {}
    assert sql("SELECT state, model_calls FROM runs") == [{"state": "sealed", "model_calls": 1}]
