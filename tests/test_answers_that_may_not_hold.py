"""The same calls with the same arguments can get other answers in earnest. The gate must not call such a run the same."""

import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from tests.replaying import assert_replays_in_full, doubts_of_the_gate, edit_app, record_app, write_app
from tests.support import cli, http_server

START = """
    import os, contextlib, pathlib, sqlite3, subprocess, tempfile, time, requests
    URL, LEDGER = os.environ["URL"], pathlib.Path("data/ledger.csv")
    def connect(): return sqlite3.connect("data/rent.db")
    @backtrail.tool(effect=True)
    def add_fee():
        with LEDGER.open("a") as file: file.write("fee")
    @backtrail.tool
    def ledger(): return LEDGER.read_text()
    @backtrail.tool
    def fetch(): return requests.get(URL + "/old")
    @backtrail.tool
    def charge():
        try: requests.get(URL + "/missing").raise_for_status()
        except requests.HTTPError as error: raise LookupError("no account") from error
    @backtrail.tool
    def price(order): order["cents"] += 499
    @backtrail.tool
    def draw(): return os.urandom(8).hex()
    @backtrail.tool
    def wait(): time.sleep(1.2)
    @backtrail.tool(effect=True)
    def deploy():
        for _ in range(3): yield not subprocess.run(["true"]).returncode
    @contextlib.contextmanager
    @backtrail.tool(effect=True)
    def maintenance():
        subprocess.run(["true"])
        try: yield
        finally: subprocess.run(["true"])
    @backtrail.tool
    def escalation(): requests.post(URL)
    @backtrail.tool
    def search_tickets(): requests.post(URL)
    async def lines():
        import aiohttp
        async with aiohttp.ClientSession() as session, session.get(URL) as response:
            found = []
            while not response.content.at_eof(): found.append(len(await response.content.readany()))
            return found
    @backtrail.agent
    def main():
        """
# For each, the agent's body, and edits with what the gate says of them. An empty text stands for a pass.
CASES = {
    "a file that a tool writes": (
        "add_fee(); text = LEDGER.read_text(); return text",
        [("add_fee(); text = LEDGER.read_text()", "text = LEDGER.read_text(); add_fee()", "data/ledger.csv")],
    ),
    "a file that nothing writes": (
        "add_fee(); text = open('data/note').read(); return text",
        [("add_fee(); text = open('data/note').read()", "text = open('data/note').read(); add_fee()", "")],
    ),
    "a file that a program writes": (
        "run = lambda: subprocess.run(['touch', 'data/done']); run(); found = os.path.exists('data/done'); return found",
        [("run(); found = os.path.exists('data/done')", "found = os.path.exists('data/done'); run()", "data/done")],
    ),
    "a listing": (
        "write = lambda: pathlib.Path('data/new').write_text('x'); write(); names = os.listdir('data'); return len(names)",
        [("write(); names = os.listdir('data')", "names = os.listdir('data'); write()", "looks at data ")],
    ),
    "a file that is open": (
        "new = not os.path.exists('data/fees'); file = open('data/fees', 'a'); file.write(str(new)); file.close()",
        [("str(new)", "str(not os.path.exists('data/fees'))", "data/fees")],
    ),
    "a file that is not yet flushed": (
        "file = LEDGER.open('a'); file.write('fee'); file.close(); text = ledger(); return text",
        [("file.close(); text = ledger()", "text = ledger(); file.close()", "data/ledger.csv")],
    ),
    "a folder": (
        "os.makedirs('data/out', exist_ok=True); os.makedirs('data/spare', exist_ok=True); open('data/out/a', 'w').close()",
        [
            ("os.makedirs('data/out', exist_ok=True); ", "", "no longer makes the folder data/out"),
            ("os.makedirs('data/spare', exist_ok=True); ", "", "no longer makes the folder data/spare"),
            ("os.makedirs('data/out', exist_ok=True)", "pathlib.Path('data/out').mkdir(0o777, True, True)", ""),
            ("os.makedirs('data/out', exist_ok=True)", "pathlib.Path('data/out').mkdir(exist_ok=True)", "the parents"),
            ("os.makedirs('data/out'", "os.makedirs('data/more', exist_ok=True); os.makedirs('data/out'", ""),
        ],
    ),
    "a folder for a database": (
        "make = lambda: os.makedirs('data/7', exist_ok=True); make(); db = sqlite3.connect('data/7/a.db'); draw()",
        [
            ("make(); ", "", "no longer makes the folder data/7"),
            ("make(); db = sqlite3.connect('data/7/a.db')", "db = sqlite3.connect('data/7/a.db'); make()", "later"),
        ],
    ),
    "a transaction": (
        "db = connect(); db.execute('INSERT INTO t VALUES (1)'); rows = db.execute('SELECT n FROM t').fetchall(); "
        "db.commit(); return rows + db.execute('SELECT 2').fetchall()",
        [
            ("rows = db.", "rows = connect().", "open transaction on another connection"),
            ("rows + db.", "rows + connect().", ""),
            ("db.commit()", "db.close(); del db; db = connect(); db.commit()", "COMMIT"),
            ("db.commit()", "db.in_transaction or db.commit()", "COMMIT"),
            ("db.commit()", "db.in_transaction and db.commit()", ""),
            ("db.commit()", "db.commit(); db.total_changes and add_fee()", "total_changes"),
        ],
    ),
    "a count of changes": (
        "db = connect(); db.execute('INSERT INTO t VALUES (1)'); db.commit(); return db.total_changes",
        [],
    ),
    "a program": (
        "job = subprocess.Popen(['sleep', '0.2']); requests.get(URL); job.wait()",
        [
            ("job.wait()", "job.terminate(); job.wait()", "sleep"),
            ("job.wait()", "os.kill(job.pid, 9); job.wait()", "sleep"),
            ("job.wait()", "job.poll() is None and add_fee(); job.wait()", "sleep"),
            ("job.wait()", "job.wait(); job.terminate()", "Popen.terminate"),
        ],
    ),
    "a streamed response": (
        "response = requests.get(URL, stream=True); text = response.text; response.close(); return text",
        [("text = response.text; response.close()", "response.close(); text = response.text", '"changed": 1')],
    ),
    "a signed body": (
        """requests.post(URL, data='{"a":1}', headers={'Content-Type': 'application/json', 'X-Signature': 'x'})""",
        [('"a":1', '"a": 1', "other bytes")],
    ),
    "a body of lines": (
        """requests.post(URL, data='{"a":1}' + chr(10), headers={'Content-Type': 'application/x-ndjson'})""",
        [(" + chr(10)", "", "other bytes")],
    ),
    "a body of JSON": (
        """requests.post(URL, data='{"a":1.000000000000000001,"b":2.50}', headers={'Content-Type': 'application/json'})""",
        [
            ('"a":', ' "a": ', ""),
            ("2.50", "2.5", ""),
            ("1.000000000000000001", "1.0", "other bytes"),
            ("{'Content-Type'", "{'Content-Encoding': 'gzip', 'Content-Type'", "header content-encoding"),
            ("{'Content-Type'", "{'Host': 'staging', 'Content-Type'", "header host"),
        ],
    ),
    "a file that is flushed": (
        "file = LEDGER.open('w'); file.write('fee'); file.flush(); text = ledger(); file.close(); return text",
        [("file.flush(); ", "", "bytes written so far to data/ledger.csv")],
    ),
    "a file that is replaced": (
        "file = LEDGER.open('w'); file.write('fee'); file.close()",
        [
            ("LEDGER.open('w')", "LEDGER.open('r+')", "way of opening"),
            ("LEDGER.open('w')", "open(os.open(LEDGER, os.O_WRONLY), 'w')", "way of opening"),
            ("LEDGER.open('w')", "open(LEDGER, 'wt')", ""),
        ],
    ),
    "a connection's options": (
        "db = sqlite3.connect('data/rent.db', detect_types=1); return db.execute('SELECT 2').fetchall()",
        [
            (", detect_types=1", "", "database options"),
            ("; return", "; db.text_factory = bytes; return", "database options"),
            ("'data/rent.db'", "'file:data/rent.db?mode=ro', uri=True", "database options"),
            (", detect_types=1", ", timeout=9, detect_types=1", ""),
        ],
    ),
    "a tool's argument, beside a tool that never gives the same": (
        "key = draw(); order = {'cents': 1000}; cents = order['cents']; price(order); return [key, cents]",
        [("key, cents]", "key, order['cents']]", "--rerun price")],
    ),
    "a stopwatch": (
        "wait(); began = time.monotonic(); add_fee(); seconds = time.monotonic() - began; return seconds > 1",
        [("wait(); began = time.monotonic()", "began = time.monotonic(); wait()", "reads the clock on the other side")],
    ),
    "a stopwatch that is read too late": (
        "began = time.time_ns(); took = time.time_ns() - began; wait(); return took > 10**9",
        [("took = time.time_ns() - began; wait()", "wait(); took = time.time_ns() - began", "reads the clock")],
    ),
    "a stopwatch that decides nothing": (
        "wait(); began = time.monotonic(); add_fee(); seconds = time.monotonic() - began; return seconds > 100",
        [("wait(); began = time.monotonic()", "began = time.monotonic(); wait()", "")],
    ),
    "a generator": ("return all(deploy())", [("all(", "any(", "deploy"), ("deploy()", "list(deploy())", "")]),
    "a generator that was left": (
        "steps = deploy(); next(steps); next(steps); steps.close()",
        [("next(steps); steps.close", "steps.close", "deploy")],
    ),
    "a block": (
        "with maintenance(): add_fee(); requests.post(URL)\n        requests.put(URL)",
        [
            ("; requests.post(URL)", "\n        requests.post(URL)", "maintenance"),
            ("\n        requests.put", "; requests.put", "maintenance"),
        ],
    ),
    "temporary files": (
        "folder = tempfile.mkdtemp(); draft = pathlib.Path(folder, 'a.txt'); draft.write_text('90'); "
        "subprocess.run(f'cat {folder}/*.txt >/dev/null', shell=True); subprocess.run(['touch', draft]); "
        "draft.write_text('70'); subprocess.run(['touch', draft])",
        [
            (
                "'90'); subprocess.run(f'cat {folder}/*.txt >/dev/null', shell=True); ",
                "'9'); subprocess.run(f'cat {folder}/*.txt >/dev/null', shell=True); draft.write_text('90'); ",
                "temporary files",
            ),
            ("'70'", "'7'", "temporary files"),
        ],
    ),
    "a client's name": (
        "requests.post(URL, headers={'User-Agent': 'acme-bot/1.0'})",
        [("acme-bot", "Mozilla", "header user-agent"), ("1.0", "1.1", "")],
    ),
    "the time as text": ("text = time.asctime(); wait(); return text", []),
    "a connection that commits by itself": (
        "db = connect(); db.isolation_level = None; db.execute('INSERT INTO t VALUES (1)')",
        [("db.execute", "db.execute('BEGIN IMMEDIATE'); db.execute", "autocommit")],
    ),
    "a dry run": (
        "db = connect(); db.isolation_level = None; db.execute('BEGIN'); db.execute('DELETE FROM t'); db.rollback()",
        [("db.execute('BEGIN'); ", "", "autocommit"), ("BEGIN", "BEGIN IMMEDIATE", "of the connection")],
    ),
    "a savepoint": (
        "db = connect(); db.execute('SAVEPOINT a'); db.execute('DELETE FROM t'); db.execute('RELEASE a'); db.close()",
        [("db.execute('RELEASE a'); ", "", "never commits")],
    ),
    "a transaction that begins by itself": (
        "db = connect(); db.execute('DELETE FROM t'); db.commit()",
        [
            ("db.commit()", "db.execute('BEGIN'); db.commit()", "BEGIN"),
            ("db.execute", "db.execute('BEGIN'); db.execute", ""),
        ],
    ),
    "a key that is worked out": (
        "import hashlib; requests.post(URL, headers={'Idempotency-Key': hashlib.sha256(b'B-17').hexdigest()})",
        [("B-17", "{id}", "idempotency-key"), ("b'B-17'", "os.urandom(9)", "idempotency-key")],
    ),
    "a key that is drawn": ("requests.post(URL, headers={'Idempotency-Key': os.urandom(16).hex()})", []),
    "tools that post": (
        "escalation(); search_tickets(); return 1",
        [("escalation(); ", "", "escalation is no longer called"), ("search_tickets(); ", "", "")],
    ),
    "a loop to the end of a body": (
        "import asyncio; found = asyncio.run(lines()); assert all(found); return found",
        [],
    ),
    "a tool's response": (
        "response = fetch(); return response.status_code",
        [
            ("return response", "return 301 if response.history else response", "fetch"),
            ("return response", "return 429 if response.headers.get('X-Left') else response", "fetch"),
        ],
    ),
    "a tool's exception": (
        "try: charge()\n        except LookupError as error: return 'escalated'",
        [("'escalated'", "'later' if error.__cause__ else 'escalated'", "charge")],
    ),
}


def respond(handler, _):
    if handler.path == "/old":
        handler.reply({}, 307, {"Location": "/new"})
    else:
        handler.reply({"rent": 1200}, 404 if handler.path == "/missing" else 200, {"X-Left": "0"})


@pytest.mark.parametrize("name", CASES)
def test_it_replays_and_only_a_harmless_edit_passes(name, monkeypatch):
    body, edits = CASES[name]
    Path("data").mkdir()
    for file in ("data/ledger.csv", "data/note"):
        Path(file).write_text("rent")
    with closing(sqlite3.connect("data/rent.db")) as database:
        database.execute("CREATE TABLE t (n)")
    with http_server(respond) as (url, _):
        monkeypatch.setenv("URL", url)
        outcome = record_app(START + body)
    assert_replays_in_full(outcome)
    for old, new, said in [("", "", ""), *edits]:
        assert old in body
        write_app(START.replace("import os", "import json, os") + body.replace(old, new))
        done = cli("gate", "--where", "true", "--agent", "app:main", "--json")
        assert (done.json["passed"], said in done.out) == (not said, True), (new, done.out)


def test_a_signal_to_another_process_that_is_no_longer_sent_is_not_the_same():
    with subprocess.Popen(["sleep", "60"]) as service:
        record_app(f"""
        import os, signal
        @backtrail.agent
        def main(): os.kill({service.pid}, signal.SIGTERM)
        """)
    edit_app("os.kill", "max")
    edit_app("SIGTERM)", "SIGTERM) and None")
    assert "a signal to another process" in doubts_of_the_gate()


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("awk -f due.awk /dev/null", "due.awk"),
        ("sed -n -f due.sed /dev/null", "due.sed"),
        ("python3 -c 'import fees'", "fees.py"),
    ],
)
def test_an_edit_to_a_script_that_a_program_is_given_is_not_the_same(command, script):
    Path(script).write_text("# five\n")
    record_app(f"import subprocess\n@backtrail.agent\ndef main(): subprocess.run({command!r}, shell=True, check=True)")
    assert doubts_of_the_gate() == ""
    Path(script).write_text("# fifty\n")
    assert f"{script} has changed" in doubts_of_the_gate()


@pytest.mark.parametrize("change", ["shutil.rmtree('reports')", "os.chmod('reports/old', 0o666)"])
def test_start_up_code_that_removes_a_tree_or_changes_a_mode_is_not_the_same(change):
    Path("reports").mkdir()
    Path("reports/old").touch()
    record_app("import os, shutil\n@backtrail.agent\ndef main(): return 1")
    edit_app("shutil\n", f"shutil\n{change}\n")
    assert "its start-up makes a new write" in doubts_of_the_gate()
    assert Path("reports/old").exists()
