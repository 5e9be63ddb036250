"""A call from one run to another recorded service links the two."""

import asyncio
import json
import threading
import urllib.request
from contextlib import ExitStack, contextmanager

import aiohttp
import aiohttp.web
import fastapi
import flask
import httpx
import pytest
import requests
import uvicorn
from werkzeug.serving import make_server

import backtrail
from backtrail.producers.capture.links import Links
from backtrail.producers.port.gateway import HttpRequest
from infra.native import free_port
from tests.browser import serving
from tests.parcel_desk import parcel_desk
from tests.replaying import assert_replays_in_full, record_app
from tests.support import cli, eventually, http_server, sql
from tests.test_intake import request_of, span


def served(name, **options):
    with backtrail.run(name=name, **options) as run:
        return run.id


@contextmanager
def in_a_thread(serve, stop):
    (thread := threading.Thread(target=serve)).start()
    try:
        yield
    finally:
        stop()
        thread.join()


@contextmanager
def servers():
    """Yields a URL for each way to serve a request. Each answers with the id of the run that it began."""
    backtrail.agent(lambda: None)  # as any service has done by now, which puts the patches in place
    api, site, web = fastapi.FastAPI(), flask.Flask("site"), aiohttp.web.Application()

    async def awaited():
        return served("async")

    async def with_a_request(_):
        return aiohttp.web.json_response(served("aiohttp"))

    api.get("/plain")(lambda: served("plain"))
    api.get("/async")(awaited)
    site.get("/")(lambda: flask.jsonify(served("flask")))
    web.router.add_get("/", with_a_request)
    port, other_port, wsgi, loop = free_port(), free_port(), make_server("127.0.0.1", 0, site), asyncio.new_event_loop()
    asgi, runner = uvicorn.Server(uvicorn.Config(api, port=port, log_level="error")), aiohttp.web.AppRunner(web)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(aiohttp.web.TCPSite(runner, "127.0.0.1", other_port).start())
    with ExitStack() as stack:
        stack.callback(lambda: (loop.run_until_complete(runner.cleanup()), loop.close(), wsgi.server_close()))
        stack.enter_context(in_a_thread(asgi.run, lambda: setattr(asgi, "should_exit", True)))
        stack.enter_context(in_a_thread(wsgi.serve_forever, wsgi.shutdown))
        stack.enter_context(in_a_thread(loop.run_forever, lambda: loop.call_soon_threadsafe(loop.stop)))
        standard, _ = stack.enter_context(http_server(lambda handler, _: handler.reply(served("standard"))))
        eventually(lambda: asgi.started)
        paths = (f"{port}/plain", f"{port}/async", f"{wsgi.port}/", f"{other_port}/")
        yield [standard, *(f"http://127.0.0.1:{path}" for path in paths)]


async def by_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        assert "baggage" not in response.request_info.headers
        return await response.json()


def by_urllib(url):
    with urllib.request.urlopen(url) as response:
        return json.load(response)


def test_every_client_links_to_every_server_at_its_step():
    clients = [lambda url: httpx.get(url).json(), lambda url: requests.get(url).json(), by_urllib]
    clients.append(lambda url: asyncio.run(by_aiohttp(url)))
    with servers() as urls:
        with backtrail.run(name="front", session="s") as front:
            called = [get(url) for get in clients for url in urls]
        alone = [httpx.get(url).json() for url in urls]
    expected = {run: (front.id, step, "s") for step, run in enumerate(called, 1)}
    expected |= dict.fromkeys(alone, ("", None, "")) | {front.id: ("", None, "s")}
    for rows in (sql("SELECT * FROM runs"), cli("runs", "--json").json):
        assert {row["run_id"]: (row["caller_run"], row["caller_step"], row["session"]) for row in rows} == expected


@pytest.mark.parametrize(
    ("url", "hosts", "is_linked"),
    [
        ("http://policy:8000/ask", None, True),
        ("http://policy.agents.svc.cluster.local/ask", None, True),
        ("http://[::1]/ask", None, True),
        ("https://api.example.com/ask", None, False),
        ("http://127.0.0.1.example.com/ask", None, False),
        ("http://localhost/v1/chat/completions", None, False),
        ("https://Policy.corp.example/ask", ["*.corp.example"], True),
        ("http://localhost/ask", [], False),
    ],
)
def test_a_link_goes_only_to_the_hosts_that_are_named(url, hosts, is_linked):
    links = Links(("loopback", "cluster") if hosts is None else hosts)
    assert bool(links.headers_for(HttpRequest("POST", url, [], b'{"messages": []}'))) == is_linked


def test_the_agents_own_headers_are_kept_and_it_never_sees_the_link():
    own = {"baggage": "team=a", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    signed = {"baggage": "team=a", "authorization": "AWS4 SignedHeaders=baggage;host"}
    with http_server(lambda handler, _: handler.reply({})) as (url, seen), backtrail.run():
        responses = [get(url, headers=own) for get in (httpx.get, requests.get)]
        httpx.get(url, headers=signed)
    sent = [{name.lower(): value for name, value in headers.items()} for _, headers, _ in seen]
    assert [response.request.headers["baggage"] for response in responses] == ["team=a"] * 2
    assert [(each["baggage"][:17], each.get("traceparent")) for each in sent] == [
        *[("team=a,backtrail=", own["traceparent"])] * 2,
        ("team=a", None),
    ]


def test_a_request_from_outside_or_another_tenant_joins_no_session():
    with http_server(lambda handler, body: handler.reply(served("back", tenant=body.decode()))) as (url, seen):
        with backtrail.run(tenant="acme", session="private", labels={"plan": "gold"}) as front:
            inside = httpx.post(url, content="acme").json()
        stolen = {name: value for name, value in seen[0][1].items() if name in ("baggage", "traceparent")}
        guessed = {"baggage": f"backtrail={front.id[:16]}", "traceparent": f"00-{front.id}-{front.id[:16]}-01"}
        strangers = [httpx.post(url, content=t, headers=h).json() for t, h in (("globex", stolen), ("acme", guessed))]
    assert front.id not in str(stolen)
    assert "private" not in str(stolen)
    for rows in (sql("SELECT * FROM runs"), cli("runs", "--json").json):
        found = {row["run_id"]: (row["caller_run"], row["session"], row["labels"]) for row in rows}
        assert [found[run] for run in (inside, *strangers)] == [
            (front.id, "private", {"plan": "gold"}),
            *[("", "", {})] * 2,
        ]


def test_a_called_run_counts_under_its_callers_session_and_is_erased_with_it():
    with parcel_desk() as desk:
        runs = {name: desk.send(name, f"cust-{number}", 12.5) for number, name in enumerate(("subject", "run", "held"))}
    called = {name: cli("show", run, "--json").json["called"][0]["run_id"] for name, run in runs.items()}
    assert f"called the tariff run {called['run'][:12]}" in cli("show", runs["run"]).out
    step = next(each["step"] for each in backtrail.Client().run(runs["run"]).steps if each["name"] == "quote")
    assert f"called by run {runs['run'][:12]}, at step {step}" in cli("show", called["run"]).out
    assert [turn.id for turn in backtrail.Client().session("run")] == desk.turns["run"]
    (session,) = sql("SELECT runs, run_ids, model_calls, cost_usd FROM sessions WHERE session = 'run'")
    assert session == {
        "runs": 2,
        "run_ids": desk.turns["run"],
        "model_calls": 7,
        "cost_usd": pytest.approx(7 * 0.00021),
    }
    for words in (("--label", "customer=cust-1"), ("--subject", "CUST-1"), ("--session", "run")):
        assert [row["run_id"] for row in cli("runs", "--agent", "tariff", *words, "--json").json] == [called["run"]]

    cli("hold", runs["held"], "--purpose", "a dispute")
    for words in (("--subject", "cust-0"), (runs["run"],), ("--subject", "cust-2")):
        cli("erase", *words, "--purpose", "a request")
    assert {row["run_id"] for row in sql("SELECT run_id FROM runs WHERE NOT erased")} == {
        desk.turns["run"][0],
        runs["held"],
        called["held"],
    }


def test_a_third_service_counts_under_the_first_and_a_traced_one_is_linked_both_ways():
    def middle(handler, _):
        with backtrail.run(name="middle", labels={"tier": "middle"}) as run:
            handler.reply([run.id, httpx.get(last).json()])

    def traced(handler, _):
        """As a service that only sends OTLP, and whose tool calls the last one."""
        _, trace, parent, _ = handler.headers["traceparent"].split("-")
        root = span("01") | {"traceId": trace, "parentSpanId": parent, "kind": 2}
        tool = span("02", "01", openinference__span__kind="TOOL") | {"traceId": trace}
        spans.extend([root, tool, span("03", "02") | {"traceId": trace}])
        handler.reply([trace, httpx.get(last, headers={"traceparent": f"00-{trace}-{'03' * 8}-01"}).json()])

    spans = []
    with (
        http_server(lambda handler, _: handler.reply(served("last"))) as (last, _),
        http_server(middle) as (native_url, _),
        http_server(traced) as (traced_url, _),
        backtrail.run(session="s", labels={"tier": "front", "plan": "gold"}) as front,
    ):
        (second, third), (trace, after_the_trace) = (httpx.get(url).json() for url in (native_url, traced_url))
    with serving() as intake:
        assert intake.post("/v1/traces", json=request_of(*spans)).json() == {}
    for rows in (sql("SELECT * FROM runs"), cli("runs", "--json").json):
        found = {row["run_id"]: row for row in rows}
        links = [
            (found[run]["caller_run"], found[run]["caller_step"]) for run in (second, third, trace, after_the_trace)
        ]
        assert links == [(front.id, 1), (second, 1), (front.id, 2), (trace, 1)]
        assert (found[third]["session"], found[third]["labels"]) == ("s", {"tier": "middle", "plan": "gold"})
        assert found[trace]["session"] == "s"


def test_a_run_that_sent_links_replays_alone(monkeypatch):
    source = """
    import os, httpx, requests, urllib.request
    @backtrail.agent
    def main():
        url = os.environ["URL"]
        return httpx.post(url).text, requests.post(url).text, urllib.request.urlopen(url, b"{}").status
    """
    with http_server(lambda handler, _: handler.reply("answer")) as (url, seen):
        monkeypatch.setenv("URL", url)
        outcome = record_app(source)
    assert all("backtrail=" in headers["baggage"] for _, headers, _ in seen)
    assert_replays_in_full(outcome)
    assert cli("gate", "--where", "true", "--agent", "app:main", "--json").json["same"] == 1
