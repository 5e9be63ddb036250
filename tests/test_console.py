"""The console in a real browser, its access rules, and the OTLP intake with the real SDK."""

import contextlib
import gzip
import json
import os
import subprocess
import sys
from itertools import chain
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

import backtrail as bt
from backtrail.schemas.bodies import ModelOutput
from tests.support import cli, http_server, program, python, shell, sql, verified

HOSTILE = "<script>document.title='owned'</script><img src=x onerror=alert(1)>\"'"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@contextlib.contextmanager
def serving():
    with subprocess.Popen(
        [sys.executable, "-m", "backtrail", "serve", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            with httpx2.Client(base_url=server.stdout.readline().split()[-1], timeout=60) as client:
                yield client
        finally:
            server.kill()


@contextlib.contextmanager
def browsing():
    """Fails if a page logs an error, which a broken security policy or a blocked script would."""
    with sync_playwright() as playwright:
        browser, errors = (
            playwright.chromium.launch(
                executable_path=program("chromium", "chromium-browser", "google-chrome"), args=QUIET
            ),
            [],
        )
        page = browser.new_page()
        page.on("console", lambda message: errors.append(message.text))
        yield page
        browser.close()
    assert errors == []


def test_from_the_fleet_to_the_violation_to_its_evidence_to_a_divergence():
    with serving() as client:
        assert "No runs here yet" in client.get("/").text
        assert shell("demo").status == 0
        with browsing() as page:
            page.goto(str(client.base_url))
            page.get_by_role("link", name="VERIFICATION_EVIDENCE_DETACHED").click()
            expect(page.locator("tbody tr")).to_have_count(2)
            page.locator("td a").click()
            expect(page.locator(".lineage .edge.violated")).to_have_count(1)
            colours = {
                page.locator(f".lineage .node.{kind}").first.evaluate("e => getComputedStyle(e).stroke")
                for kind in ("observation", "inference")
            }
            assert len(colours) == 2
            page.get_by_role("link", name="Evidence", exact=True).click()
            expect(page.locator("h1")).to_contain_text("PASS from unit_tests")
            page.go_back()
            page.get_by_role("link", name="COUNTERFACTUAL_REPLAY").click()
            assert (page.locator("del").inner_text(), page.locator("ins").inner_text()) == ("Never", "Rarely")


def hostile_run(text, tenant="default"):
    answer = {
        "model": text,
        "choices": [{"message": {"content": text, "tool_calls": [{"id": text, "function": {"name": text}}]}}],
    }
    release = bt.Release(text, prompts={text: text}, models={text: text})
    with (
        http_server(lambda handler, _: handler.reply(answer)) as (url, _),
        bt.run(task=text, name=text, release=release, tenant=tenant) as run,
    ):
        httpx2.post(f"{url}/v1/chat/completions", json={"model": text, "messages": [{"role": text, "content": text}]})
        with bt.branch(text) as branch, bt.attempt(text, worker=text, idempotency_key=text):
            bt.tool(lambda value: value, name=text, effect=True)(text)
            bt.decide(text, text, alternatives=[text], sources=[bt.observe(text, source=text)])
            branch.score({text: 1})
        bt.verdict(text, True, verifier=text, evidence=text)
        bt.conclude(bt.Alias(text), passed=True)
        run.outcome = text
    Path("evidence").write_text(text)
    cli("release", "promote", run.id, "--to", text, "--reason", text, "--evidence", "evidence")
    return run.id


def routes_of(run_id, other, tenant="default"):
    run, replay = verified(run_id), cli("replay", run_id, "--json").json["replay_id"]
    shared = [
        f"/runs/{tenant}/{run_id}",
        f"/replays/{tenant}/{replay}",
        f"/releases/{tenant}/{run.graph.task.body.release}",
    ]
    pages = [
        *shared,
        f"/diff/{tenant}?run={run_id}&run={other}",
        *(f"{shared[0]}/events/{e.id}" for e in run.graph.events[:-1]),
    ]
    return pages, [
        f"/api{path}" for path in (*shared, f"{shared[0]}/scores", f"{shared[0]}/events/{run.graph.task.id}/task")
    ]


def test_script_tags_in_every_recorded_field_show_as_text():
    run_id = hostile_run(HOSTILE)
    pages, _ = routes_of(run_id, hostile_run("calm"))
    assert cli("export", run_id, "--html", "-o", "report.html").status == 0
    with serving() as client, browsing() as page:
        assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
        for url in [
            *(str(client.base_url.join(path)) for path in ("/", "/runs", *pages)),
            Path("report.html").absolute().as_uri(),
        ]:
            page.goto(url)
            assert page.locator("script, img").count() == 0, url
            assert "<script>" in page.locator("main").text_content(), url
        assert page.locator("a[href^='/'], link[href^='http']").count() == 0


def test_no_route_gives_one_tenants_token_another_tenants_data(monkeypatch):
    ours, theirs = (hostile_run(f"{tenant}-marker", tenant) for tenant in ("acme", "globex"))
    made = {
        role: cli("keys", "token", f"{role}-holder", "--tenant", "acme", "--role", role, "--json").json
        for role in ("metadata", "payloads", "ingest")
    }
    monkeypatch.setenv("BACKTRAIL_TOKENS", json.dumps([token["entry"] for token in made.values()]))
    own, foreign = ([*chain(*routes_of(run, run, name))] for run, name in ((ours, "acme"), (theirs, "globex")))
    lists = [
        "/",
        "/runs",
        "/api/report",
        "/api/runs",
        f"/api/runs?q={theirs}",
        "/api/runs?code=violation",
        "/api/search?words=marker",
        "/api/runs?q=%27+OR+1%3D1+--",
    ]
    with serving() as client:

        def get(path, role):
            return client.get(path, headers={"Authorization": f"Bearer {made[role]['token']}"})

        assert {get(path, "payloads").status_code for path in own + lists} == {200}
        assert {
            get(path, "payloads").status_code
            for path in [*foreign, f"/runs/acme/{theirs}", f"/diff/acme?run={ours}&run={theirs}"]
        } == {404}
        assert not any(mark in get(path, "payloads").text for path in lists for mark in ("globex", theirs))
        assert {client.get(path, auth=("", "wrong")).status_code for path in (own[0], own[-1], *lists)} == {401}
        assert {get(path, "ingest").status_code for path in (own[0], own[-1], *lists)} == {403}
        assert (get(own[-1], "metadata").status_code, get(own[1], "metadata").status_code) == (403, 403)
        assert 'class="soft said"></span>' in get(own[0], "metadata").text
        assert 'class="box">acme' not in get(own[0], "metadata").text
        assert client.get("/", auth=("anyone", made["metadata"]["token"])).status_code == 200
        documented = {path for path in client.get("/openapi.json").json()["paths"] if path.startswith("/api")}
        assert len(documented) == 8  # a new route belongs in this test
        for role, status in (("payloads", 403), ("ingest", 200)):
            headers = {"Authorization": f"Bearer {made[role]['token']}"}
            assert client.post("/v1/traces", json=request_of(span("01")), headers=headers).status_code == status
    assert sql("SELECT DISTINCT actor FROM access_log WHERE action = 'read'") == [{"actor": "payloads-holder"}]
    assert sql("SELECT tenant FROM runs WHERE source = 'otlp'") == [{"tenant": "acme"}]


def test_it_checks_the_host_and_will_not_leave_loopback_without_tokens():
    with serving() as client:
        assert client.get("/api/runs", headers={"Host": "rebound.example"}).status_code == 421
        assert client.get("/api/runs?state=nonsense").status_code == 400
    assert "needs tokens" in cli("serve", "--host", "0.0.0.0").err


def test_long_lists_and_long_runs_are_paged():
    for _ in range(60):
        bt.agent(lambda: None)()
    with bt.run() as long:
        for number in range(10_000):
            bt.observe(number, source="sensor")
    with serving() as client:
        first = client.get("/api/runs").json()
        second = client.get("/api/runs", params={"before": first["next"]}).json()
        assert (len({run["run_id"] for run in first["runs"] + second["runs"]}), second["next"]) == (61, None)
        last = client.get(f"/runs/default/{long.id}?page=51").text
        assert "10,002 events" in last
        assert ">9999<" in last
        assert len(client.get(f"/runs/default/{long.id}").text) < 200_000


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
