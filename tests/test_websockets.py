"""WebSockets, of each client library, and the Realtime API's turns as model calls."""

import json

import pytest

from backtrail.schemas.bodies import ModelOutput
from tests.replaying import assert_replays_in_full, edit_app, record_app, replay_app, spooled
from tests.support import cli, sql, verified, websocket_server


def quote(client):
    client.send("welcome")
    for message in client:
        client.ping()
        client.send([f"{message} ", "costs 12"] if isinstance(message, str) else message * 50_000)


EVERY_CLIENT = """
import asyncio, os, ssl
import aiohttp, uvloop, websocket, websockets
from websockets.sync.client import connect

URL, HEADERS = os.environ["URL"] + "/quotes?token=" + os.environ["PASS"], {"authorization": os.environ["PASS"]}
TLS = {"ssl": ssl.create_default_context(cafile="cert.pem")} if URL.startswith("wss") else {}

async def on_a_loop():
    async with websockets.connect(URL, additional_headers=HEADERS, proxy=None, **TLS) as socket:
        seen = [await socket.recv(), await socket.send("a teapot"), await socket.recv()]
        await (await socket.ping())
        return [*seen, await socket.send(b"\\xff"), len(await socket.recv())]

async def with_aiohttp():
    async with aiohttp.ClientSession() as session, session.ws_connect(URL, compress=15, **TLS) as socket:
        return [await socket.receive_str(), await socket.send_str("a cup"), await socket.receive_str()]

@backtrail.agent
def main():
    seen = [asyncio.run(on_a_loop()), uvloop.run(on_a_loop()), asyncio.run(with_aiohttp())]
    with connect(URL, proxy=None, **TLS) as socket:
        seen.append([socket.recv(), socket.send("a jug"), socket.recv()])
    plain = websocket.create_connection(URL, sslopt={"context": TLS.get("ssl")})
    seen.append([plain.recv(), bool(plain.send("a bowl")), plain.recv(), plain.close()])
    return seen
"""


@pytest.mark.parametrize("is_secure", [False, True])
def test_each_client_replays_with_the_server_gone_and_another_message_fails_the_gate(tls, is_secure):
    with websocket_server(quote, tls if is_secure else None) as url:
        env = {"URL": url, "PASS": "words-that-open-the-door"}
        outcome = record_app(EVERY_CLIENT, **env)
    assert outcome[0] == outcome[1] == ["welcome", None, "a teapot costs 12", None, 50_000]
    assert [each[2] for each in outcome[2:]] == ["a cup costs 12", "a jug costs 12", "a bowl costs 12"]
    assert b"words-that-open-the-door" not in spooled()
    assert_replays_in_full(outcome, **env)
    edit_app("a cup", "a mug")
    report = replay_app(**env)
    assert (report["divergence"]["step"], report["divergence"]["diff"]) == (3, "a [-cup-]{+mug+}")
    assert [effect["arguments"] for effect in report["proposed_effects"]] == [{"send": "a mug"}]


USAGE = {
    "input_tokens": 1000,
    "output_tokens": 200,
    "total_tokens": 1200,
    "input_token_details": {"text_tokens": 400, "audio_tokens": 600, "cached_tokens": 0},
    "output_token_details": {"text_tokens": 50, "audio_tokens": 150},
}


def realtime(client):
    turns = 0
    for event in map(json.loads, client):
        if event["type"] == "response.create":
            turns += 1
            said = {"type": "message", "role": "assistant", "content": [{"transcript": f"Answer {turns}"}]}
            response = {"id": f"r{turns}", "status": "completed", "output": [said], "usage": USAGE}
            client.send(json.dumps({"type": "response.created", "response": {"id": f"r{turns}"}}))
            client.send(json.dumps({"type": "response.done", "response": response}))
        elif event["type"] == "input_audio_buffer.commit":
            client.send(json.dumps({"type": "conversation.item.input_audio_transcription.completed"}))


VOICE = """
import os, openai

@backtrail.agent
def main():
    client = openai.OpenAI(api_key="only-for-the-mock", websocket_base_url=os.environ["URL"] + "/v1")
    with client.realtime.connect(model="gpt-realtime") as call:
        call.session.update(session={"type": "realtime", "instructions": "Be brief."})
        for words in ("Hello", "Goodbye"):
            call.conversation.item.create(item={"role": "user", "content": [{"type": "input_text", "text": words}]})
            call.response.create()
            status = [call.recv(), call.recv()][1].response.status
        return status
"""


def test_each_realtime_turn_is_a_model_call_with_its_conversation_and_cost():
    with websocket_server(realtime) as url:
        outcome = record_app(VOICE, URL=url)
    graph = verified().graph
    first, second = graph.of(ModelOutput)
    assert (first.body.name, first.body.input_tokens, first.body.output_tokens) == ("gpt-realtime", 1000, 200)
    request = graph.value(second, "request")
    assert (request["instructions"], len(request["input"])) == ("Be brief.", 3)
    assert "MODEL_OUTPUT gpt-realtime Answer 2" in cli("show", "latest").out
    # Dollars for a million tokens: text costs 4 in and 16 out, and audio 32 and 64.
    one_turn = (400 * 4 + 600 * 32 + 50 * 16 + 150 * 64) / 1e6
    assert sql("SELECT cost_usd FROM runs") == [{"cost_usd": pytest.approx(2 * one_turn)}]
    assert_replays_in_full(outcome, URL=url)


def test_a_transcription_is_billed_apart_so_the_cost_is_not_known():
    with websocket_server(realtime) as url:
        record_app(VOICE.replace("return status", "call.input_audio_buffer.commit(); call.recv()"), URL=url)
    assert sql("SELECT cost_usd FROM runs") == [{"cost_usd": None}]
