"""Every client library, against real recorded exchanges and against servers that misbehave."""

import asyncio
import gzip
import hashlib
import json
import threading
import time
from urllib.parse import urlsplit

import pytest
import yaml

import backtrail
from backtrail.replay.matching.requests import http_request
from backtrail.schemas.bodies import ModelOutput
from infra.native import free_port
from tests.agents import http_agents
from tests.support import cli, codes, http_server, verified

clients = pytest.mark.parametrize("client", http_agents.CLIENTS)


def replayed(agent):
    done = cli("replay", "latest", "--agent", f"http_agents:{agent}", "--json")
    assert (done.status, done.json["diverged"]) == (0, False), done.json["divergence"]
    return done.json["outcome"]


def body_of(message):
    body = message.get("body", message.get("content"))
    body = (
        json.dumps(message["parsed_body"])
        if "parsed_body" in message
        else body.get("string")
        if isinstance(body, dict)
        else body
    )
    return body if isinstance(body, bytes) else (body or "").encode()


def exchanges(data, pattern="*/*.yaml"):
    return [
        exchange
        for path in sorted((data / "http").glob(pattern))
        for exchange in yaml.load(path.read_text(), yaml.CSafeLoader)["interactions"]
    ]


def serve_recorded(handler, response):
    body = body_of(response)
    if body.startswith((b"data:", b"event:")):
        handler.stream(body[start : start + 500] for start in range(0, len(body), 500))
    else:
        status = response["status"]["code"] if "status" in response else response["status_code"]
        handler.reply(body, status, {"Content-Encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {})


@clients
def test_every_recorded_model_exchange_replays_to_the_same_bytes(data, client):
    recorded = exchanges(data)
    responses = iter(exchange["response"] for exchange in recorded)
    with http_server(lambda handler, _: serve_recorded(handler, next(responses))) as (url, seen):
        outcome = http_agents.fetch_all(
            client, [(url + urlsplit(e["request"]["uri"]).path, body_of(e["request"])) for e in recorded]
        )
        assert replayed("fetch_all") == outcome
        assert len(seen) == len(recorded) >= 45
    bodies = [
        gzip.decompress(b) if b.startswith(b"\x1f\x8b") else b for b in (body_of(e["response"]) for e in recorded)
    ]
    assert [result[1] for result in outcome] == [hashlib.sha256(body).hexdigest() for body in bodies]
    answered = [event.body for event in verified().graph.of(ModelOutput) if event.body.status == 200]
    assert {body.api for body in answered} == {"chat", "responses", "messages", "generate"}
    assert all(body.name for body in answered)
    assert sum(bool(body.input_tokens) for body in answered) > 0.8 * len(answered)


def misbehave(handler, _):
    def slowly():
        yield b"data: first\n\n"
        time.sleep(0.2)
        yield b"data: second\n\n"
        time.sleep(0.2 + 1.5 * ("stall" in handler.path))

    time.sleep(1.5 * ("slow" in handler.path))
    if any(word in handler.path for word in ("cut", "long", "stall")):
        handler.stream(slowly(), cut="cut" in handler.path)
    else:
        handler.reply(b"plain", 429 if "busy" in handler.path else 200)


@clients
def test_errors_timeouts_and_cut_or_abandoned_streams_replay_as_they_happened(client):
    with http_server(misbehave) as (url, _):
        requests = [(f"{url}/{path}/v1/messages", b'{"model": "m"}') for path in ("busy", "cut", "slow", "stall")]
        requests += [(f"{url}/long", b"", 1), (f"http://127.0.0.1:{free_port()}/", b"")]
        outcome = http_agents.fetch_all(client, requests)
    assert [result[-1] == "ok" for result in outcome] == [True, False, False, False, True, False]
    assert outcome[0][0] == 429
    assert replayed("fetch_all") == outcome
    assert codes(verified()) == set()


@pytest.mark.parametrize("client", sorted(set(http_agents.CLIENTS) - {"urllib3"}))
def test_streams_pass_through_unbuffered(client):
    arrived, waited = threading.Event(), []

    def chunks():
        yield b"first"
        waited.append(arrived.wait(0.9))
        yield b"second"

    with http_server(lambda handler, _: handler.stream(chunks())) as (url, _), backtrail.run():
        assert http_agents.exchange(client, url, on_chunk=arrived.set)[2:] == [11, "ok"]
    assert waited == [True]


def test_a_cancelled_call_replays_as_cancelled():
    with http_server(misbehave) as (url, _):
        outcome = asyncio.run(http_agents.impatient(url))
    assert replayed("impatient") == outcome == "gave up, then plain"


def test_the_three_providers_sdks_stream_retry_and_replay(data):
    files = {
        "completions": "openai-chat/otel-chat_completion_streaming.yaml",
        "responses": "openai-responses/pai-openai_responses_stream.yaml",
        "messages": "anthropic/oll-anthropic_message_streaming_legacy.yaml",
        "gemini:streamGenerateContent": "gemini/pai-google_model_stream.yaml",
    }

    def respond(handler, _):
        if handler.headers.get("x-stainless-retry-count") == "0":
            handler.reply({"error": {"message": "slow down"}}, 429, {"retry-after-ms": "1"})
        else:
            serve_recorded(
                handler, exchanges(data, files[urlsplit(handler.path).path.rpartition("/")[2]])[-1]["response"]
            )

    with http_server(respond) as (url, _):
        outcome = http_agents.three_providers(url)
    assert all(outcome)
    assert replayed("three_providers") == outcome
    calls = [event.body for event in verified().graph.of(ModelOutput)]
    assert [(call.status, call.attempt) for call in calls] == [(429, 0), (200, 1)] * 3 + [(200, 0)]
    assert (calls[1].temperature, calls[1].seed, calls[1].max_output_tokens, calls[1].input_tokens) == (0.5, 7, 9, 12)
    assert calls[5].system_sha256 == hashlib.sha256(b"Be brief.").hexdigest()
    assert calls[5].output_tokens > 1
    assert (calls[6].provider, calls[6].name, calls[6].input_tokens, calls[6].output_tokens) == (
        "gemini",
        "gemini",
        13,
        8,
    )


@pytest.mark.parametrize(
    ("then", "now", "is_the_same"),
    [("a=1&b=2&a=3", "b=2&a=1&a=3", True), ("stop=b&stop=a", "stop=a&stop=b", False), ("a=x%26b=y", "a=x&b=y", False)],
)
def test_a_querys_names_may_come_in_any_order_and_the_values_of_one_may_not(then, now, is_the_same):
    old, new = (http_request("POST", f"https://shop.example/route?{query}", b"") for query in (then, now))
    assert (old.key == new.key) is is_the_same
