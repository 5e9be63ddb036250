"""Uploads, redirects, proxies, signatures and other parties' requests: none changes the agent, or breaks its replay."""

import base64
import gzip
import json
import time
import zlib

import brotlicffi
import pytest

from backtrail.evidence.steps import steps_of
from backtrail.schemas.bodies import SideEffect
from tests.replaying import assert_replays_in_full, edit_app, replay_app, run_app, spooled, write_app
from tests.support import codes, http_server, verified

COOKIE = "quince42" * 3
ACCOUNT = b'{"user": "ann", "password": "plumplumplum"}'


def respond(handler, body):
    path = handler.path.partition("?")[0]
    if handler.command == "CONNECT":
        handler.reply(b"", 407)
    elif path == "/moved":
        handler.reply(b"", 307, {"Location": "/echo"})
    elif path == "/login":
        handler.reply(b"welcome", headers={"Set-Cookie": f"session={COOKIE}; HttpOnly"})
    elif path.endswith("/zipped"):
        handler.reply(gzip.compress(b"squeezed"), headers={"Content-Encoding": "gzip"})
    elif path == "/brotli":
        handler.reply(brotlicffi.compress(b"squeezed"), headers={"Content-Encoding": "br"})
    elif path == "/line":
        handler.stream([b"k" * 400_000 + b"\n"])
    elif path == "/bucket/account":
        checksum = base64.b64encode(zlib.crc32(ACCOUNT).to_bytes(4, "big")).decode()
        handler.reply(ACCOUNT, headers={"x-amz-checksum-crc32": checksum})
    elif path == "/bucket/k":
        handler.reply(b"")
    elif "GetItem" in handler.headers.get("X-Amz-Target", ""):
        item = b'{"Item": {"user": {"S": "ann"}, "note": {"S": "sk-ant-api03-%s"}}}' % (b"plumplum7" * 10)
        handler.reply(item, headers={"x-amz-crc32": str(zlib.crc32(item))})
    elif path.endswith(("/token", "openid-configuration")):
        issuer = f"https://{handler.headers['Host']}/tenant"
        endpoints = {"token_endpoint": f"{issuer}/token", "authorization_endpoint": issuer, "issuer": issuer}
        handler.reply({"access_token": f"plumplum{time.time_ns()}", "expires_in": 3600, **endpoints})
    else:
        handler.reply({"received": len(body)} if path == "/echo" else b"{}")


HEAD = """
    import asyncio, base64, io, json, os, aiohttp, httpx2, requests
    url = os.environ["URL"]
    os.environ["REQUESTS_CA_BUNDLE"] = os.environ["SSL_CERT_FILE"] = "cert.pem"
    def aws(service):
        import boto3
        keys = {"aws_access_key_id": "mock", "aws_secret_access_key": "only-for-the-mock"}
        return boto3.client(service, "us-east-1", endpoint_url=url, verify="cert.pem", **keys)
    taken = []
    def parts():
        for part in (b"green ", b"kite"):
            taken.append(len(part))
            yield part
    async def with_aiohttp(path, **options):
        import ssl
        async with aiohttp.ClientSession(read_bufsize=2**20) as session:
            async with session.post(url + path, ssl=ssl.create_default_context(), **options) as response:
                return len(await response.content.readline())
    @backtrail.agent
    def main():
        """
UPLOADS = {
    "a generator, by requests": 'return [requests.post(url + "/echo", data=parts()).json(), taken]',
    "a generator, by httpx": 'return [httpx2.post(url + "/echo", content=parts()).json(), taken]',
    "a file, by requests": 'return requests.put(url + "/echo", data=io.BytesIO(b"green kite")).json()',
    "a form, by httpx": 'return httpx2.post(url + "/echo", files={"f": io.BytesIO(b"green kite")}).json()',
    "a file, by aiohttp": 'return asyncio.run(with_aiohttp("/echo", data=io.BytesIO(b"green kite")))',
    "redirected": 'return httpx2.post(url + "/moved", content=b"green kite", follow_redirects=True).json()',
    "to S3": 'return aws("s3").put_object(Bucket="bucket", Key="k", Body=b"green kite")["ResponseMetadata"]["HTTPStatusCode"]',
}
OTHERS = {
    "a redirected GET": 'return httpx2.get(url + "/moved", follow_redirects=True).json()',
    "a proxy that refuses": """try: requests.get(url, proxies={"https": url})
        except requests.exceptions.ProxyError: return "refused" """,
    "a presigned URL": 'return requests.get(aws("s3").generate_presigned_url("get_object", {"Bucket": "b", "Key": "k"})).text',
    "a redacted object with a checksum": 'return json.load(aws("s3").get_object(Bucket="bucket", Key="account")["Body"])["user"]',
    "a redacted item with a checksum": 'return aws("dynamodb").get_item(TableName="users", Key={})["Item"]["user"]',
    "a cookie that is sent back": """cookie = requests.get(url + "/login").cookies["session"]
        return [requests.post(url, **sent).text for sent in ({"data": {"csrf": cookie}}, {"params": {"c": cookie}})]""",
    "gzip, which one client undoes and another does not": """import gzip
        stored = aws("s3").get_object(Bucket="bucket", Key="zipped")["Body"].read()
        return [gzip.decompress(stored).decode(), requests.get(url + "/zipped").text]""",
    "brotli": 'return httpx2.get(url + "/brotli").text',
    "a long line": 'return asyncio.run(with_aiohttp("/line"))',
    "a raw stream": 'return b"".join(requests.get(url + "/login", stream=True).raw.stream()).decode()',
}


def record_and_replay(source, tls, runs=1):
    write_app(source, runs)
    with http_server(respond, tls) as (url, seen):
        unrecorded, requests = run_app(URL=url, BACKTRAIL_ENABLED="false"), len(seen)
        assert (run_app(URL=url), len(seen)) == (unrecorded, 2 * requests)
    assert [secret for secret in (b"plumplum", COOKIE.encode()) if secret in spooled()] == []
    assert codes(verified()) == set()
    assert_replays_in_full(unrecorded, URL=url)
    return url


@pytest.mark.parametrize("name", UPLOADS)
def test_an_upload_is_recorded_so_that_a_changed_one_is_seen(name, tls):
    url = record_and_replay(HEAD + UPLOADS[name], tls)
    edit_app("green", "amber")
    report = replay_app(URL=url)
    assert (report["exit_status"], "amber" in report["divergence"]["diff"]) == (1, True)


@pytest.mark.parametrize("name", OTHERS)
def test_it_goes_as_it_does_unrecorded_and_replays(name, tls):
    record_and_replay(HEAD + OTHERS[name], tls)


@pytest.mark.parametrize("runs", [1, 2], ids=["cold", "warm"])
def test_a_tokens_renewal_is_neither_a_step_nor_a_side_effect(runs, tls):
    source = """token = credential.get_token("api://shop/.default").token
        return requests.get(url + "/echo", headers={"Authorization": f"Bearer {token}"}).json()
    from azure.identity import ClientSecretCredential
    credential = ClientSecretCredential("tenant", "app", "only-for-the-mock", authority=url, disable_instance_discovery=True)
    """
    record_and_replay(HEAD + source, tls, runs)
    graph = verified().graph
    assert ([step.role for step in steps_of(graph)], list(graph.of(SideEffect))) == (["http"], [])


def test_another_tracers_uploads_are_no_part_of_the_run():
    source = """
    import langsmith
    @backtrail.agent
    def main():
        with langsmith.tracing_context(enabled=True, client=(client := langsmith.Client(auto_batch_tracing=False))):
            return langsmith.traceable(lambda: "traced")()
    """
    write_app(source)
    with http_server(respond) as (url, seen):
        env = {"LANGSMITH_ENDPOINT": url, "LANGSMITH_API_KEY": "only-for-the-mock"}
        assert run_app(**env) == "traced"
        uploads = len(seen)
        assert "traced" in json.dumps([body.decode() for _, _, body in seen])
        assert steps_of(verified().graph) == []
        assert_replays_in_full("traced", **env)
        assert len(seen) == uploads
