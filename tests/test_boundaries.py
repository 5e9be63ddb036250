"""Programs, files, raw sockets, clocks and other ways of running, outside any tool."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from backtrail.evidence.steps import steps_of
from backtrail.schemas.bodies import Ambient, ModelOutput
from infra.native import free_port
from tests.replaying import (
    assert_replays_in_full,
    edit_app,
    record_app,
    replay_app,
    replay_program,
    run_app,
    spooled,
    write_app,
)
from tests.support import cli, http_server, program, shell, verified

PROGRAMS = {
    "run": """
        done = run(["sh", "-c", "cat; cat stock; echo x >> ledger; exit 3"], input=b"in ", capture_output=True)
        return [done.stdout.decode(), done.returncode, os.system("echo x >> ledger; exit 1")]
    """,
    "errors": """
        errors = []
        for command, options in ((["sh", "-c", "cat stock; exit 2"], {}), (["sleep", "9"], {"timeout": 0.1}), (["nowhere"], {})):
            try: subprocess.check_output(command, text=True, **options)
            except Exception as error: errors.append([type(error).__name__, getattr(error, "output", None)])
        return errors
    """,
    "talked to": """
        with subprocess.Popen("read a; echo $a; cat stock; echo x >> ledger", shell=True, text=True, stdin=-1, stdout=-1) as child:
            child.stdin.write("hello\\n"); child.stdin.flush()
            lines = list(child.stdout)
        other = subprocess.Popen(["cat", "-", "stock"], stdin=-1, stdout=-1)
        return [lines, child.returncode, other.communicate(b"in ")[0].decode(), other.poll()]
    """,
    "asyncio": """
        async def talk():
            child = await asyncio.create_subprocess_shell("cat stock; echo x >> ledger", stdout=-1)
            lines = [line.decode() async for line in child.stdout]
            other = await asyncio.create_subprocess_exec("cat", "-", "stock", stdin=-1, stdout=-1)
            return [lines, await child.wait(), (await other.communicate(b"in "))[0].decode(), other.returncode]
        return asyncio.run(talk())
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_are_replayed_and_never_started(name):
    Path("stock").write_text("3 kites")
    head = "\n    import asyncio, os, subprocess\n    from subprocess import run\n    @backtrail.agent\n    def main():"
    write_app(head + PROGRAMS[name])
    unrecorded = run_app(BACKTRAIL_ENABLED="false")
    assert run_app() == unrecorded
    assert "3 kites" in str(unrecorded)
    Path("stock").write_text("none")
    Path("ledger").write_text("")
    assert_replays_in_full(unrecorded)
    assert Path("ledger").read_text() == ""
    edit_app("stock", "prices")
    assert "[-stock-]{+prices+}" in replay_app()["divergence"]["diff"]


READER = """
    import glob, os, pathlib, pandas
    from os import listdir
    @backtrail.agent
    def main():
        with open("data/a.txt") as file: first = [file.read(), file.name]
        try: open("data/late.txt")
        except FileNotFoundError as error: missing = str(error)
        walked = sorted(name for _, _, names in os.walk("data") for name in names)
        listed = [sorted(listdir("data")), sorted(glob.glob("data/*.csv")), walked]
        facts = [os.path.exists("data/late.txt"), pathlib.Path("data/a.txt").stat().st_size]
        return [first, missing, listed, facts, int(pandas.read_csv("data/b.csv").cents.sum())]
"""


def test_files_and_listings_are_served_as_they_were_and_the_report_says_what_differs_now():
    Path("data/deep").mkdir(parents=True)
    for name, text in {"a.txt": "kites", "b.csv": "cents\n1\n2\n", "deep/c": ""}.items():
        Path("data", name).write_text(text)
    outcome = record_app(READER)
    assert outcome == run_app(BACKTRAIL_ENABLED="false")
    shutil.rmtree("data")
    Path("data").mkdir()
    for name in ("a.txt", "late.txt"):
        Path("data", name).write_text("something else")
    assumptions = assert_replays_in_full(outcome)["assumptions"]
    assert "data/a.txt was served as it was; on disk it is now different" in assumptions
    assert "data/b.csv was served as it was; on disk it is now absent" in assumptions
    edit_app('"data/a.txt") as', '"data/late.txt") as')
    assert replay_app()["diverged"]


@pytest.mark.parametrize("how", ["git", "release_files"])
def test_a_file_of_the_release_is_read_from_todays_disk_and_its_edit_shows(how, monkeypatch):
    Path("policy.txt").write_text("Be gracious.")
    if how == "git":
        for words in (["init", "-q"], ["add", "policy.txt"]):
            subprocess.run([program("git"), *words], check=True)
    else:
        monkeypatch.setenv("BACKTRAIL_RELEASE_FILES", "*.txt")
    record_app("@backtrail.agent\ndef main(): return len(open('policy.txt').read())")
    assert spooled().count(b"gracious") == (how == "release_files")  # a listed file is kept with the release's source
    assert_replays_in_full(12)
    Path("policy.txt").write_text("Be rude.")
    report = replay_app()
    assert (report["status"], report["release_changes"], report["outcome"]) == (
        "COUNTERFACTUAL_REPLAY",
        ["files/policy.txt"],
        8,
    )


def test_keys_are_never_stored_and_a_large_file_is_kept_by_its_hash():
    for name in (".env", "server.pem", "api_key.txt"):
        Path(name).write_text("plumplum")
    Path("settings.yaml").write_text("user: ann\ndb_password: plumplum\n")
    Path("large.bin").write_bytes(b"plumplum" * 1_100_000)
    source = """
    import yaml
    @backtrail.agent
    def main():
        sizes = [len(open(name, "rb").read()) for name in (".env", "server.pem", "api_key.txt", "large.bin")]
        return [sizes, yaml.safe_load(open("settings.yaml"))["user"]]
    """
    outcome = record_app(source)
    assert b"plumplum" not in spooled()
    assert_replays_in_full(outcome)
    Path("large.bin").write_bytes(b"pearpear" * 1_100_000)
    report = replay_app()
    assert (report["status"], "too large to record" in report["assumptions"][-1]) == ("PARTIAL_REPLAY", True)


WRITER = """
    import logging, os, pathlib, shutil, tempfile
    logging.basicConfig(filename="agent.log", level="INFO")
    @backtrail.agent
    def main():
        logging.info("working")
        os.makedirs("out/deep", exist_ok=True)
        pathlib.Path("out/draft").write_text("kites")
        os.replace("out/draft", "out/report")
        with tempfile.NamedTemporaryFile("w") as file: file.write("scratch")
        with open("out/report", "a") as file: file.write(" and lines")
        pathlib.Path("out/note").write_text("short")
        return [open("out/report").read(), open("out/note").read(), sorted(os.listdir("out"))]
"""


def test_writes_go_to_a_scratch_copy_and_a_write_to_a_new_path_is_a_divergence():
    outcome = record_app(WRITER)
    assert outcome == ["kites and lines", "short", ["deep", "note", "report"]]
    shutil.rmtree("out")
    Path("agent.log").unlink()
    assert {"agent.log", "out/report"} <= set(assert_replays_in_full(outcome)["absorbed_writes"])
    assert not Path("out").exists()
    assert not Path("agent.log").exists()
    edit_app('"short"', '"longer"')
    assert replay_app()["outcome"][1] == "longer"
    edit_app("out/note", "out/memo")
    assert "write to out/memo at app.py:" in replay_app()["divergence"]["message"]
    Path("out").mkdir()
    assert "out/memo" in replay_app("--allow-write", "out")["real_writes"]
    assert Path("out/memo").read_text() == "longer"


CLIENTS = {
    "urllib": """
        def ask(path, body=None):
            try: return urllib.request.urlopen(url + path, body, timeout=1, context=trust).read().decode()
            except urllib.error.HTTPError as error: return error.code
            except Exception as error: return type(error).__name__
        return [ask("/v1/chat/completions", b'{"model": "m"}'), *map(ask, ("/stream", "/gone", "/cut", "/slow"))]
    """,
    "http.client, kept alive": """
        warm.request("POST", "/v1/chat/completions", b'{"model": "m"}')
        first = warm.getresponse().read().decode()
        warm.request("GET", "/stream")
        return [first, warm.getresponse().read().decode()]
    """,
    "asyncio streams": """
        async def ask():
            reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=trust if "https" in url else None)
            writer.write(b"POST /v1/chat/completions HTTP/1.1\\r\\nHost: localhost\\r\\nContent-Length: 14\\r\\n\\r\\n")
            writer.write(b'{"model": "m"}')
            await reader.readuntil(b"\\r\\n\\r\\n")
            answer = await reader.readuntil(b"}")
            writer.close()
            return [answer.decode()]
        return asyncio.run(ask())
    """,
}
RAW = """
    import asyncio, http.client, os, ssl, urllib.request
    url, trust = os.environ["URL"], ssl.create_default_context(cafile="cert.pem")
    port = int(url.rpartition(":")[2])
    warm = http.client.HTTPSConnection("127.0.0.1", port, context=trust) if "https" in url else http.client.HTTPConnection("127.0.0.1", port)
    @backtrail.agent
    def main():"""


def respond(handler, _):
    if handler.path == "/slow":
        time.sleep(1.5)
    if handler.path in ("/stream", "/cut"):
        handler.stream([b"one ", b"two"], cut=handler.path == "/cut")
    else:
        handler.reply({"model": f"m-{time.time_ns()}"}, 404 if handler.path == "/gone" else 200)


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("client", CLIENTS)
def test_http_over_a_clients_own_sockets_is_a_call_like_any_other(client, scheme, tls):
    with http_server(respond, tls if scheme == "https" else None) as (url, seen):
        outcome = record_app(RAW + CLIENTS[client], runs=2, URL=url)
        assert outcome[1:] == {"urllib": ["one two", 404, "IncompleteRead", "TimeoutError"]}.get(client, outcome[1:])
        assert [call.body.ending for call in verified().graph.of(ModelOutput)] == ["returned"]
        requests = len(seen)
        assert_replays_in_full(outcome, URL=url)
        assert len(seen) == requests
        live = replay_app("--live", "model", URL=url)
        assert (live["live_called"], len(seen), live["outcome"][1:]) == (["model"], requests + 1, outcome[1:])
        assert live["outcome"][0] != outcome[0]


def test_a_refused_connection_is_refused_in_the_replay_too():
    source = f"""
    import urllib.request
    @backtrail.agent
    def main():
        try: urllib.request.urlopen("http://localhost:{free_port()}")
        except OSError as error: return type(error.reason).__name__
    """
    assert record_app(source) == "ConnectionRefusedError"
    assert_replays_in_full("ConnectionRefusedError")


def test_what_is_not_captured_is_named_with_its_place_and_a_remedy_as_it_is_recorded():
    with http_server(respond) as (url, _):
        Path("app.py").write_text(f"import socket\nsocket.create_connection(('127.0.0.1', {url[17:]})).send(b'\\0')\n")
        recorded = shell("record", "--", sys.executable, "app.py")
    assert recorded.err.splitlines()[-2:] == [
        "backtrail: it cannot be replayed in full:",
        "backtrail: - not captured: a socket that does not speak HTTP/1.1 at app.py:2 in <module>. Put the access in a "
        "function with `@backtrail.tool`, or name that function in the `tools` setting.",
    ]
    (finding,) = cli("verify", "latest", "--json").json["findings"]
    assert (finding["code"], "app.py:2" in finding["detail"]) == ("UNCAPTURED_INPUT", True)
    assert replay_program()["status"] == "PARTIAL_REPLAY"


def test_a_patch_that_does_not_fit_is_stored_with_the_run():
    Path("aiohttp.py").write_text("")
    Path("app.py").write_text("import aiohttp\n")
    assert "calls through aiohttp" in shell("record", "--", sys.executable, "app.py").err.splitlines()[-1]
    (finding,) = cli("verify", "latest", "--json").json["findings"]
    assert (finding["code"], finding["remedy"]) == ("UNCAPTURED_INPUT", "Backtrail supports aiohttp 3.12 or later.")


def test_a_librarys_clock_and_the_ids_that_reach_a_request_replay_in_the_recorded_time_zone():
    Path("site-packages").mkdir()
    Path("site-packages/framework.py").write_text(
        "import datetime, uuid\n"
        "def prompt(): return [str(datetime.datetime.now().astimezone()), [uuid.uuid4().hex for _ in range(3)][1]]\n"
    )
    source = """
    import sys, time; sys.path.append("site-packages"); import framework
    @backtrail.agent
    def main(): return [backtrail.tool(len, version="1")(prompt := framework.prompt()), prompt, time.strftime("%H %Z")]
    """
    outcome = record_app(source, TZ="JST-9")
    assert outcome[1][0].endswith("+09:00")
    assert [read.body.name for read in verified().graph.of(Ambient) if read.body.reader] == [
        "datetime.now#1",
        "uuid.uuid4#2",
    ]
    assert_replays_in_full(outcome, TZ="UTC0")


OTHER_LOOPS = {
    "gevent": """
    from gevent import monkey; monkey.patch_all()
    import gevent, gevent.pool, os, urllib.request
    def ask(_): return urllib.request.urlopen(os.environ["URL"]).read().decode()
    @backtrail.agent
    def main(): return [gevent.spawn(ask, 0).get(), *gevent.pool.Pool(3).map(ask, range(3))]
    """,
    "trio": """
    import os, httpx2, trio
    async def ask(answers, place):
        async with httpx2.AsyncClient() as client: answers[place] = (await client.get(os.environ["URL"])).text
    @backtrail.agent
    async def main():
        answers = [None] * 4
        async with trio.open_nursery() as nursery:
            for place in range(4): nursery.start_soon(ask, answers, place)
        return answers
    if __name__ == "__main__": print(__import__("json").dumps(trio.run(main))); raise SystemExit
    """,
}


@pytest.mark.parametrize("name", OTHER_LOOPS)
def test_identical_requests_from_greenlets_and_trio_tasks_each_get_their_own_answer(name):
    with http_server(respond) as (url, _):
        outcome = record_app(OTHER_LOOPS[name], URL=url)
    assert len(set(outcome)) == len({step.start.lane for step in steps_of(verified().graph)}) == 4
    assert_replays_in_full(outcome, URL=url)


def test_greenlets_are_followed_when_gevent_is_imported_after_the_hooks():
    Path("app.py").write_text("import gevent, time\ngevent.spawn(lambda: time.time()).get()\n")
    assert shell("record", "--", sys.executable, "app.py").status == 0
    assert [bool(read.lane) for read in verified().graph.of(Ambient) if read.body.name == "time.time"] == [True]


def test_a_program_can_ask_whether_it_is_being_replayed():
    assert record_app("@backtrail.agent\ndef main(): return backtrail.is_replaying()") is False
    assert replay_app()["outcome"] is True
