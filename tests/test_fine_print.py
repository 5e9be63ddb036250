"""Matching ignores secrets, addresses and a connection's set-up. The gate compares them with the run's own source."""

import gzip
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from backtrail.replay.matching.acting_requests import is_sent_for_its_effect
from tests.replaying import edit_app, record_app, record_program, write_app
from tests.support import cli, http_server, python

START = """
    import atexit, os, pathlib, sqlite3, sys, time, requests
    URL = os.environ["URL"]
    USER_KEY, ADMIN_KEY = os.environ["USER_API_KEY"], os.environ["ADMIN_API_KEY"]
    @backtrail.tool(effect=True)
    def set_password(user, password): return user
    def flush(): return 1
    def stamp(request):
        import random
        request.headers["X-Signature"] = str(random.SystemRandom()._randbelow(10**30)) + str(os.getpid())
        return request
    @backtrail.agent
    def main():
        """
# For each, the agent's body, and edits with what the gate says of them. An empty text stands for a pass.
CASES = {
    "a credential": (
        "requests.post(URL, headers={'Authorization': 'Bearer ' + USER_KEY})",
        [("USER_KEY", "ADMIN_KEY", "the header authorization of http"), ("Bearer", "Token", "header authorization")],
    ),
    "a user": ("requests.get(URL, auth=('ann', USER_KEY))", [("ann", "root", "header authorization")]),
    "a key in the address": (
        "requests.get(URL, params={'api_key': USER_KEY})",
        [("USER_KEY", "ADMIN_KEY", "the parameter api_key"), ("{'api_key': USER_KEY}", "{}", "the parameter api_key")],
    ),
    "a cookie": (
        "web = requests.Session(); web.get(URL + '/login'); web.post(URL)",
        [("web.post", "requests.post", "the cookie sid"), ("web", "client", "")],
    ),
    "a token that the server gave": (
        "tokens = requests.get(URL + '/login').json(); requests.post(URL, json={'token': tokens['access_token']})",
        [("access_token", "refresh_token", "a redacted value")],
    ),
    "a token in the outcome": (
        "tokens = requests.get(URL + '/login').json(); return {'token': tokens['access_token']}",
        [("access_token", "refresh_token", "a redacted value in its outcome")],
    ),
    "a token in a file": (
        "tokens = requests.get(URL + '/login').json(); pathlib.Path('kept').write_text(tokens['access_token'])",
        [("access_token", "refresh_token", "a redacted value in a file")],
    ),
    "a token that is reshaped": (
        "reply = requests.get(URL + '/login'); card = reply.json()['access_token']; requests.post(URL, data=card)",
        [
            ("data=card", "data=card.removeprefix('aB3')", "tests or reshapes a secret"),
            ("requests.post", "reply.cookies.get('sid') == '8f3Kd92LmQ0xPz71' or requests.post", "reshapes a secret"),
            ("card", "paid_with", ""),
        ],
    ),
    "a tool's secret": ("set_password('ann', 'first' + 'one')", [("first", "other", "a redacted value of tool")]),
    "a signature that is never the same": ("requests.post(URL, auth=stamp)", []),
    "a signed address": (
        "requests.get(URL + '/a?X-Amz-Expires=60&X-Amz-Signature=ab')",
        [("=60", "=604800", "the parameter X-Amz-Expires")],
    ),
    "a signed token that is never the same": (
        "import base64, json; claims = json.dumps({'role': 'guest', 'jti': f'{os.getpid()}-{id(os)}'}).encode(); "
        "requests.get(URL, headers={'Authorization': 'Bearer ' + base64.urlsafe_b64encode(claims).decode()})",
        [("guest", "admin", "the header authorization")],
    ),
    "a token's scope": (
        "requests.post(URL + '/token', data={'grant_type': 'client_credentials', 'scope': 'read'})",
        [("read", "write", "as it gets a token")],
    ),
    "a compression that is asked for": (
        "import urllib.request as u; u.urlopen(u.Request(URL, headers={})).read()",
        [("{}", "{'Accept-Encoding': 'gzip'}", "accept-encoding")],
    ),
    "a length": (
        "import httpx2; httpx2.put(URL, content='Zoë'.encode(), headers={})",
        [("{}", "{'Content-Length': '3'}", "content-length"), ("{}", "{'Content-Length': '4'}", "")],
    ),
    "a compressed answer": (
        "import httpx2; reply = httpx2.get(URL + '/zipped'); return reply.json()",
        [("return", "assert len(reply.content) == int(reply.headers['content-length']); return", "AssertionError")],
    ),
    "a compressed answer to aiohttp": (
        "import aiohttp, asyncio\n        async def get():\n            async with aiohttp.ClientSession() as web:\n"
        "                return await (await web.get(URL + '/zipped')).json()\n        return asyncio.run(get())",
        [("Session()", "Session(auto_decompress=False)", "Error")],
    ),
    "a response that is left open": ("requests.get(URL)", [("URL", "URL, stream=True", "connections")]),
    "a date that is not the clock's": (
        "requests.post(URL, headers={'X-Effective-Date': '2024-05-01', 'X-Timestamp': '1714521600'})",
        [("05-01", "06-30", "x-effective-date"), ("600'", "600000'", "x-timestamp"), ("600'", "601'", "")],
    ),
    "a program's variables": (
        "import subprocess; subprocess.run(['true'], env={**os.environ, 'LC_ALL': 'C'})",
        [("**os.environ, ", "", "the inherited environment")],
    ),
    "a program's input": (
        "import subprocess; file = open('rent.db', 'rb', 0); file.seek(2); subprocess.run(['true'], stdin=file)",
        [("seek(2)", "seek(0)", "the place in the input file")],
    ),
    "draws from a seed": (
        "import random; random.seed(7); random.choice('ab'); return random.randint(5, 30)",
        [("random.choice('ab'); ", "", "draws from a seed")],
    ),
    "a function's closure": (
        "db, rate = sqlite3.connect('rent.db'), 10; db.create_function('fee', 0, lambda: rate); db.execute('SELECT fee()')",
        [("10", "20", "gives to SQLite")],
    ),
    "the last write": (
        "db, other = (sqlite3.connect('rent.db', isolation_level=None) for _ in 'ab'); "
        "db.execute('DELETE FROM t'); return db.execute('SELECT changes()').fetchone()",
        [("return db", "return other", "of the connection")],
    ),
    "the end of a body": (
        "import aiohttp, asyncio\n        async def get():\n            async with aiohttp.ClientSession() as web:\n"
        "                body = (await web.get(URL)).content; await body.wait_eof(); return len(body.read_nowait())\n"
        "        assert asyncio.run(asyncio.wait_for(get(), 20)) == 14",
        [],
    ),
    "a port": ("requests.post(URL)", [("URL", "'http://127.0.0.1:9'", "the address of http")]),
    "a model's header": (
        "requests.post(URL + '/v1/chat/completions', json={'model': 'm', 'messages': []}, headers={'OpenAI-Project': 'a'})",
        [("'a'", "'b'", "the header openai-project")],
    ),
    "a pragma": (
        "db = sqlite3.connect('rent.db'); db.execute('PRAGMA foreign_keys = ON'); db.execute('DELETE FROM t'); db.commit()",
        [
            ("= ON", "= OFF", "of the connection"),
            ("db.execute('DELETE", "db = sqlite3.connect('rent.db'); db.execute('DELETE", "of the connection"),
            ("db.commit()", "db.commit(); db.execute('PRAGMA user_version = 2')", "PRAGMA"),
            ("keys = ON')", "keys=on'); db.execute('PRAGMA busy_timeout = 900')", ""),
        ],
    ),
    "a script": (
        "db = sqlite3.connect('rent.db'); db.executescript('DELETE FROM t'); db.close()",
        [
            ("executescript", "execute", "of the connection"),
            ("'rent.db'", "'file:rent.db?mode=rw', uri=True", "database"),
        ],
    ),
    "a loop that writes": (
        "db, other = (sqlite3.connect('rent.db', isolation_level=None) for _ in 'ab'); "
        "[other.execute('DELETE FROM t WHERE n = ?', row) for row in db.execute('SELECT n FROM t').fetchall()]",
        [
            (".fetchall()", "", "of the connection"),
            ("db.execute('SELECT n FROM t').fetchall()", "list(db.execute('SELECT n FROM t'))", ""),
        ],
    ),
    "a temporary table": (
        "db, other = (sqlite3.connect('rent.db', isolation_level=None) for _ in 'ab'); "
        "db.execute('CREATE TEMP TABLE due (n)'); db.execute('SELECT n FROM due')",
        [("db.execute('SELECT", "other.execute('SELECT", "of the connection")],
    ),
    "a database in memory": (
        "db = sqlite3.connect(':memory:'); db.execute('CREATE TABLE due (n)'); db.execute('SELECT n FROM due')",
        [("db.execute('SELECT", "sqlite3.connect(':memory:').execute('SELECT", "of the connection")],
    ),
    "a function of SQLite's": (
        "db = sqlite3.connect('rent.db'); db.create_function('fee', 0, lambda: 5); db.execute('UPDATE t SET n = fee()')",
        [("lambda: 5", "lambda: 50", "driver")],
    ),
    "a folder's mode": (
        "os.makedirs('out', mode=0o700, exist_ok=True)",
        [
            ("mode=0o700, ", "", "a folder's mode"),
            ("True)", "True); os.umask(0)", "umask"),
        ],
    ),
    "a handler of the exit": ("atexit.register(flush)", [("atexit.register(flush)", "pass", "runs around it")]),
    "a request that only acts": (
        "requests.get(URL + '/cache/purge'); requests.get(URL + '/beat'); requests.get(URL + '/rents'); return 1",
        [
            ("requests.get(URL + '/cache/purge'); ", "", "leaves out GET localhost/cache/purge"),
            ("requests.get(URL + '/beat'); ", "", "leaves out GET localhost/beat"),
            ("requests.get(URL + '/rents'); ", "", ""),
        ],
    ),
    "a pause": (
        "requests.post(URL); time.sleep(0.02); requests.get(URL)",
        [("time.sleep(0.02); ", "", "drops the pause"), ("0.02", "0.01", "drops the pause"), ("0.02", "0.03", "")],
    ),
}
KEYS = {"USER_API_KEY": "kq81hs7Gd0wLp3Xz", "ADMIN_API_KEY": "Zm4n9vB2xQ7rT5yW"}


def respond(handler, _):
    if handler.path == "/login":
        tokens = {"access_token": "aB3dE5fG7hJ9kL1mN3pQ", "refresh_token": "zY8xW6vU4tS2rQ0pO8nM"}
        handler.reply(tokens, headers={"Set-Cookie": "sid=8f3Kd92LmQ0xPz71; Path=/"})
    elif handler.path == "/zipped":
        handler.reply(gzip.compress(b"[1200]"), headers={"Content-Encoding": "gzip"})
    else:
        handler.reply(b"OK" if handler.path == "/beat" else {"rent": 1200})


def gate(*options):
    return cli("gate", "--where", "true", "--agent", "app:main", "--json", *options)


@pytest.mark.parametrize("name", CASES)
def test_only_a_harmless_edit_passes(name, monkeypatch):
    body, edits = CASES[name]
    with closing(sqlite3.connect("rent.db")) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2), (3)")
    with http_server(respond) as (url, _):
        monkeypatch.setenv("URL", url)
        record_app(START + body, **KEYS)
    for old, new, said in [("", "", ""), *edits]:
        assert old in body
        write_app(START.replace("import atexit", "import json, atexit") + body.replace(old, new))
        done = gate()
        assert (done.json["passed"], said in done.out) == (not said, True), (new, done.out)


def test_a_credential_is_compared_in_every_run_and_is_never_shown(monkeypatch):
    source = """
    import itertools, os, requests
    @backtrail.agent
    def pay(cents):
        requests.post(os.environ["URL"], headers={"X-Api-Key": os.environ["ADMIN_API_KEY" if cents > 100 else "USER_API_KEY"]})
    def main(amounts=iter((5, 6, 5000))): pay(next(amounts))
    """
    with http_server(respond) as (url, _):
        for name, value in {"URL": url, **KEYS}.items():
            monkeypatch.setenv(name, value)
        record_app(source, runs=3)
    edit_app('"ADMIN_API_KEY" if cents > 100 else ', "")  # so that the last run looks just like the first
    done = cli("gate", "--where", "true", "--agent", "app:pay", "--json")
    assert (done.json["same"], done.json["unknown"]) == (2, 1)
    assert not any(key in done.out for key in KEYS.values())
    assert cli("gate", "--where", "true", "--agent", "app:pay", "--trust-tools").status == 0


def test_a_key_that_was_taken_out_of_the_stored_source_is_found_again_in_todays(monkeypatch):
    key = "sk-proj-" + "Zm4n9vB2xQ7rT5yW" * 3
    source = START + f"key = '{key}'\n        requests.post(URL, auth=(key, USER_KEY))"
    with http_server(respond) as (url, _):
        monkeypatch.setenv("URL", url)
        record_app(source, **KEYS)
    for old, new, said in [
        ("import atexit", "import json, atexit", ""),
        (", USER_KEY)", ", ADMIN_KEY)", "the header authorization"),
        ("sk-proj-Z", "sk-proj-Y", "a secret that is written in app.py"),
    ]:
        write_app(source.replace(old, new))
        done = gate()
        assert (done.json["passed"], said in done.out, key in done.out) == (not said, True, False), done.out


def test_an_exceptions_class_and_all_of_its_fields_are_compared():
    source = """
    import decimal
    class Retryable(Exception): pass
    class Declined(Exception):
        status = 402
        def __init__(self): self.amount = decimal.Decimal("120")
    @backtrail.agent
    def main(): raise Declined
    """
    write_app(source)
    python("-c", "import app, contextlib\nwith contextlib.suppress(app.Declined): app.main()")
    for old, new, said in [
        ("import decimal", "import json, decimal", ""),
        ("402", "500", "the class Declined"),
        ("Declined(Exception)", "Declined(Retryable)", "inherits from"),
        ("raise Declined", "error = Declined(); error.amount *= 100; raise error", "the field amount"),
    ]:
        write_app(source.replace(old, new))
        assert ((done := gate()).json["passed"], said in done.out) == (not said, True), done.out


def test_an_id_in_a_responses_header_is_compared_if_it_is_not_drawn():
    source = """
    import os, starlette.responses
    @backtrail.agent
    def main(): return starlette.responses.Response("", headers={"X-Account-Id": "A-1", "X-Trace-Id": str(os.getpid()) + str(id(os))})
    """
    write_app(source)
    python("-c", "import app; app.main()")
    edit_app("import os", "import json, os")
    assert gate().json["passed"]
    edit_app("A-1", "A-2")
    assert "the header x-account-id of its response" in gate().out


def test_an_edit_to_middleware_is_not_the_same():
    record_app("""
    import fastapi
    app = fastapi.FastAPI(title="Rents")
    LIMIT = 100
    @app.middleware("http")
    async def limit(request, go_on):
        return await go_on(request) if len(request.url.path) < LIMIT else fastapi.Response(status_code=414)
    @backtrail.agent
    def main(): return 1
    """)
    edit_app("Rents", "Leases")
    assert gate().json["unknown_runs"] == {}
    edit_app("100", "1")
    assert "middleware" in gate().out


@pytest.mark.parametrize(
    ("target", "status", "answer", "acts"),
    [
        ("GET h/users/7/unsubscribe", 200, b'{"id": 7}', True),
        ("GET h/api.php?action=deleteUser", 200, b"<p>Gone</p>", True),
        ("GET h/0b7c", 200, b'{"ok": true}', True),
        ("GET h/jobs/7", 202, None, True),
        ("GET h/healthz", 200, b"ok", False),
        ("GET h/orders?q=cancel", 200, b"[]", False),
        ("GET h/orders/7", 200, None, False),
        ("HEAD h/orders/7", 200, b"", False),
    ],
)
def test_a_get_that_acts_is_told_from_one_that_reads(target, status, answer, acts):
    assert is_sent_for_its_effect(target, status, answer) == acts


def test_a_program_that_no_longer_prints_the_models_answer_has_changed(monkeypatch):
    def answer(handler, _):
        handler.reply({"choices": [{"message": {"role": "assistant", "content": "The rent is 1200."}}]})

    with http_server(answer) as (url, _):
        monkeypatch.setenv("URL", url)
        record_program("""
        import os, requests
        reply = requests.post(os.environ["URL"] + "/v1/chat/completions", json={"model": "m", "messages": []}).json()
        print("Asked.", reply["choices"][0]["message"]["content"])
        """)

    def gated(*options):
        return cli("gate", "--where", "true", *options, "--", sys.executable, "app.py")

    edit_app("Asked.", "Answer:")
    assert gated().status == 0
    edit_app('["content"]', '["content"][:-2]')
    assert (gated().status, gated("--ignore-outcome").status) == (1, 0)
    assert "printing 'The rent is 1200.'" in gated().out


def test_a_whole_programs_own_file_is_searched_for_what_it_gives_a_driver():
    record_program("""
    import sqlite3
    db = sqlite3.connect("rent.db")
    db.create_function("fee", 0, lambda: 5)
    db.execute("SELECT fee()")
    """)
    edit_app("5", "50")
    assert "a database's driver" in cli("gate", "--where", "true", "--", sys.executable, "app.py").out


def test_a_folder_is_made_although_the_parent_that_the_original_found_is_gone():
    Path("archive").mkdir()
    record_app("""
    import os
    @backtrail.agent
    def main():
        os.makedirs("archive/7/scans", exist_ok=True)
        open("archive/7/note", "w").close()
    """)
    shutil.rmtree("archive")
    assert gate().json["same"] == 1


def test_what_a_paused_graph_saves_for_its_next_run_is_compared():
    source = """
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import StateGraph
    import typing
    class Claim(typing.TypedDict): payout: int
    @backtrail.agent
    def main():
        graph, saver = StateGraph(Claim), InMemorySaver()
        graph.add_node("assess", lambda _: {"payout": 1250}).add_node("pay", lambda _: {})
        graph.add_edge("__start__", "assess").add_edge("assess", "pay")
        graph.compile(saver, interrupt_before=["pay"]).invoke({"payout": 0}, {"configurable": {"thread_id": "a"}})
        return "submitted"
    """
    record_app(source)
    for old, new, said in [
        ("import typing", "import json, typing", ""),
        ("1250", "125000", "the last checkpoint"),
        ('"assess", "pay")', '"assess", "__end__")', "the last checkpoint"),
        ("return", "saver.delete_thread('a'); return", "LangGraph's tables"),
    ]:
        write_app(source.replace(old, new))
        assert ((done := gate()).json["passed"], said in done.out) == (not said, True), done.out
