"""Each HTTP client, each model API, and secrets in headers, URLs, bodies and arguments."""

import asyncio
import base64
import http.client
import os
import socket
import urllib.parse
import urllib.request

import aiohttp
import httpx2
import requests

import backtrail

URL = os.environ["SHOP_URL"]
HELLO = [{"role": "user", "content": "Hello"}]
MODEL_CALLS = {
    "/v1/messages": {"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": HELLO},
    "/v1/responses": {"model": "gpt-4o", "input": "Hello"},
    "/v1/embeddings": {"model": "text-embedding-3-small", "input": "Hello"},
    "/v1beta/models/gemini-2.5-flash:generateContent": {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]},
    "/model/amazon.nova-lite-v1:0/converse": {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]},
    "/api/chat": {"model": "llama3", "messages": HELLO, "stream": False},
}


def connect():
    return socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(URL).port))


async def asynchronously():
    async with aiohttp.ClientSession() as session, httpx2.AsyncClient() as client:
        first = await (await session.get(f"{URL}/stock?by=aiohttp")).json()
        return [first, (await client.get(f"{URL}/stock?by=httpx")).json()]


@backtrail.agent
def clients():
    with urllib.request.urlopen(f"{URL}/stock?by=urllib") as response:
        seen = [response.read().decode()]
    with connect() as raw:
        raw.sendall(b"GET /stock?by=socket HTTP/1.1\r\nHost: shop\r\n\r\n")
        with http.client.HTTPResponse(raw) as response:
            response.begin()
            seen.append(response.read().decode())
    seen += [requests.get(f"{URL}/broken").status_code, requests.post(f"{URL}/ship", files={"label": b"\xff\0"}).json()]
    seen += [httpx2.post(URL + path, json=request).json() for path, request in MODEL_CALLS.items()]
    return [*seen, *asyncio.run(asynchronously())]


@backtrail.tool(version="1")
def configure(options):
    print("ran for real")
    return {"password": "plumplumplum", "user": "ann"}


@backtrail.agent
def secrets():
    """Release 2.0.0 hid some of these values and kept others. A replay must match both kinds."""
    token, conversation = os.environ["SHOP_TOKEN"], "0b0e5a52-6a4f-4c5e-9d53-1f0c1c7a2b9e"
    headers = {"Authorization": f"Bearer {token}", "X-Chat-Session-Id": conversation}
    picture = "data:image/png;base64,iVBORw0KGgoA" + "Zm9v" * 80 + "xy/AKIA" + "QWERTYUIOPASDFGH/" + "YmFy" * 80
    body = {
        "conversation": conversation,
        "basic": base64.b64encode(f"ann:{token}".encode()).decode(),
        "picture": picture,
        "clientSecret": "made4up5for6the7shop8",
    }
    sent = requests.post(f"{URL}/ship?api_key=made0up1for2the3shop", headers=headers, json=body).json()
    return [sent, configure(["-c", "model.api_key=made9up8for7the6shop", "--token=made5up5for5the5shop"])["user"]]


@backtrail.agent
def uncaptured():
    with connect() as raw:
        raw.sendall(b"HELO shop\r\n\r\n")
        return len(raw.recv(1))
