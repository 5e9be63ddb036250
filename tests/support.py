"""Helpers that tests share."""

import contextlib
import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest
from websockets.sync.server import serve

from backtrail.cli.main import run
from backtrail.deployment import open_deployment
from backtrail.producers.log.writer import Writer
from backtrail.producers.redaction.redactor import Redactor
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire import codec
from backtrail.schemas.wire.bundle import unpack
from backtrail.sinks.store.run_store import folder_of

ROOT = Path(__file__).parents[1]
AGENTS = ROOT / "tests" / "agents"
DATA = Path(os.environ.get("BACKTRAIL_TEST_DATA") or ROOT.parent / "shared" / "data").absolute()
KEY = StreamKey("default", "run1")


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def shared_data():
    if not DATA.is_dir():
        unavailable(f"the public test data is not at {DATA}; set BACKTRAIL_TEST_DATA")
    return DATA


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or unavailable(f"{names[0]} is not installed")


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def codes(self):
        return {finding["code"] for finding in self.json["findings"] if finding["severity"] != "notice"}


def cli(*words):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = run([str(word) for word in words])
        except SystemExit as leaving:
            status = leaving.code
    return Done(status, out.getvalue(), err.getvalue())


def sql(query):
    return cli("sql", query, "--json").json


def python(*words, env=None, check=True, **options):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=400, **options)
    assert not check or done.returncode == 0, done.stderr + done.stdout
    return Done(done.returncode, done.stdout, done.stderr)


def shell(*words, env=None, **options):
    """The command line, in a process of its own."""
    return python("-m", "backtrail", *words, env=env, check=False, **options)


def verified(reference="latest"):
    deployment = open_deployment()
    deployment.catch_up()
    return deployment.reader.verify(deployment.reader.resolve(reference))


def codes(judged, notices=False):
    return {finding.code for finding in judged.findings if notices or finding.severity != "notice"}


def eventually(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return result


class Chain:
    """A writer whose events stay in memory, for evidence that the recorder would never make."""

    def __init__(self, key=KEY, writer_id="w", into=None, **options):
        self.raw = [] if into is None else into
        sink = lambda _key, value, _sync: self.raw.append(value)  # noqa: E731
        self.writer = Writer(key, sink, Redactor(b"k", {}), writer_id=writer_id, **options)
        self.emit, self.close = self.writer.emit, self.writer.close

    @property
    def events(self):
        return [codec.decode(raw) for raw in self.raw]


def reencoded(event, payloads=None, **changes):
    """An event with some fields changed, as a forger would write it."""
    head = {
        **event.key._asdict(),
        **{name: getattr(event, name) for name in codec.Head.__annotations__ if hasattr(event, name)},
        "edges": event.links,
        "refs": list(event.refs.values()),
        **changes,
    }
    return codec.encode(head, list(event.payloads.values()) if payloads is None else payloads)[0]


def spool(raws):
    with open_deployment().journal.spooling() as sink:
        for raw in raws:
            sink(str(codec.decode(raw).key).encode(), raw, False)


def objects_of(run_id, tenant="default"):
    return list(open_deployment().blobs.objects(folder_of(StreamKey(tenant, run_id))))


def rewrite_bundles(run_id, change, tenant="default"):
    """Replace a run's objects as someone with write access to the store could."""
    deployment = open_deployment()
    for name in objects_of(run_id, tenant):
        bundle = unpack(deployment.blobs.get(name, 2**30))
        deployment.blobs.delete(name)
        deployment.store.append([dataclasses.replace(bundle, **change(bundle))])


@contextlib.contextmanager
def http_server(respond, tls=None):
    """`respond(handler, body)` answers each request. Yields the base URL and the requests seen."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            while self.headers.get("Transfer-Encoding") == "chunked":
                size = int(self.rfile.readline(), 16)
                body += self.rfile.read(size + 2)[:-2]
                if not size:
                    break
            seen.append((self.path, dict(self.headers), body))
            with contextlib.suppress(ConnectionError):
                respond(self, body)

        do_GET = do_DELETE = do_PUT = do_PATCH = do_CONNECT = do_POST

        def reply(self, body, status=200, headers=None):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def stream(self, chunks, cut=False):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for chunk in chunks:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.close_connection = cut
            if not cut:
                self.wfile.write(b"0\r\n\r\n")

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *details):
            if not isinstance(sys.exception(), OSError):  # a client may leave early
                super().handle_error(*details)

    server = Server(("127.0.0.1", 0), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", seen
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def websocket_server(converse, tls=None):
    with serve(converse, "127.0.0.1", 0, ssl=tls) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{'wss' if tls else 'ws'}://127.0.0.1:{server.socket.getsockname()[1]}"
