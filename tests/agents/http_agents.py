"""Agents that do little but HTTP, through each client library."""

import asyncio
import hashlib
import importlib

import backtrail


def _sync_httpx(name, url, body, stop_after):
    with (
        importlib.import_module(name).Client(timeout=1) as client,
        client.stream("POST", url, content=body) as response,
    ):
        yield response.status_code
        yield from _first(response.iter_bytes(), stop_after)


def _requests(_, url, body, stop_after):
    with importlib.import_module("requests").post(url, data=body, stream=True, timeout=1) as response:
        yield response.status_code
        yield from _first(response.iter_content(None), stop_after)


def _urllib3(_, url, body, stop_after):
    response = importlib.import_module("urllib3").request("POST", url, body=body, retries=False, timeout=1)
    yield from (response.status, response.data)


def _first(chunks, count):
    for number, chunk in enumerate(chunks, 1):
        yield chunk
        if number == count:
            return


async def _async_httpx(name, url, body, stop_after):
    async with (
        importlib.import_module(name).AsyncClient(timeout=1) as client,
        client.stream("POST", url, content=body) as response,
    ):
        yield response.status_code
        async for chunk in response.aiter_bytes():
            yield chunk
            if stop_after:
                return


async def _aiohttp(_, url, body, stop_after):
    aiohttp = importlib.import_module("aiohttp")
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=1)) as session,
        session.post(url, data=body) as response,
    ):
        yield response.status
        async for chunk in response.content.iter_any():
            yield chunk
            if stop_after:
                return


CLIENTS = {
    "httpx2": _sync_httpx,
    "httpx": _sync_httpx,
    "requests": _requests,
    "urllib3": _urllib3,
    "httpx2-async": _async_httpx,
    "httpx-async": _async_httpx,
    "aiohttp": _aiohttp,
}


def exchange(client, url, body=b"", stop_after=None, on_chunk=lambda: None):
    """The status, the hash and length of what was read, and how it ended."""
    read, ending = [], "ok"
    steps = CLIENTS[client](client.removesuffix("-async"), url, body, stop_after)

    def take(item):
        read.append(item)
        if isinstance(item, bytes):
            on_chunk()

    async def drain():
        async for item in steps:
            take(item)

    try:
        asyncio.run(drain()) if hasattr(steps, "asend") else list(map(take, steps))
    except Exception as error:
        ending = type(error).__name__
    content = b"".join(read[1:])
    return [*read[:1], hashlib.sha256(content).hexdigest(), len(content), ending]


@backtrail.agent
def fetch_all(client, requests):
    return [exchange(client, *request) for request in requests]


@backtrail.agent
def three_providers(url):
    import anthropic
    import openai
    from google import genai

    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="first-key-of-three")
    claude = anthropic.Anthropic(base_url=url, api_key="second-key-of-three")
    gemini = genai.Client(api_key="third-key-of-three", http_options={"base_url": url})
    turns = [{"role": "user", "content": "Hello"}]
    chat = gpt.chat.completions.create(
        model="gpt-4o", messages=turns, stream=True, temperature=0.5, seed=7, max_tokens=9
    )
    said = ["".join(chunk.choices[0].delta.content or "" for chunk in chat if chunk.choices)]
    said.append(
        "".join(
            e.delta
            for e in gpt.responses.create(model="gpt-4o", input="Hello", stream=True)
            if e.type.endswith("text.delta")
        )
    )
    with claude.messages.stream(model="claude", system="Be brief.", messages=turns, max_tokens=9) as stream:
        said.append("".join(stream.text_stream))
    said.append(
        "".join(chunk.text for chunk in gemini.models.generate_content_stream(model="gemini", contents="Hello"))
    )
    return said


@backtrail.agent
async def impatient(url):
    import httpx2

    async with httpx2.AsyncClient() as client:
        try:
            return (await asyncio.wait_for(client.get(f"{url}/slow"), 0.5)).text
        except TimeoutError:
            return "gave up, then " + (await client.get(f"{url}/plain")).text
