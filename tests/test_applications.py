"""Under `record` the process is the agent: its libraries, its files, its servers and its workers."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import duckdb
import pytest
from websockets.sync.client import connect

from backtrail.evidence.steps import steps_of
from backtrail.replay.matching.printing import printed_otherwise
from backtrail.replay.matching.relocation import Relocation
from infra.native import free_port
from tests.replaying import (
    assert_program_replays,
    assert_replays_in_full,
    edit_app,
    install,
    reasons,
    record_app,
    record_program,
    replay_program,
    spooled,
)
from tests.support import cli, eventually, http_server, shell, verified

ASKING = """
import json, os, urllib.request

def ask(text, **more):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}], **more}).encode()
    return json.load(urllib.request.urlopen(os.environ["URL"] + "/v1/chat/completions", body))["choices"][0]["message"]
"""


def echo(handler, body):
    handler.reply({"choices": [{"message": {"content": json.loads(body)["messages"][0]["content"]}}]})


@pytest.fixture
def env():
    """For a program that can import `ask`. The model repeats what it is told."""
    with http_server(echo) as (url, seen):
        yield install("asking", ASKING) | {"URL": url}
        assert seen


def commit_all():
    identity = ["-c", "user.name=Desk", "-c", "user.email=desk@example.com"]
    for words in (["init", "-q"], ["add", "calc.py", ".ci.yml"], [*identity, "commit", "-qm", "Begin"]):
        subprocess.run(["git", *words], check=True)


CODER = """
import os, pathlib, random, secrets, sys, tempfile, threading, time
from asking import ask

def work():
    notes, keys = (pathlib.Path.home() / name for name in (".coder/notes", ".coder/keys.json"))
    code, hints = pathlib.Path("calc.py").resolve(), list("abcdefgh")
    random.shuffle(hints)
    assert keys.read_text()
    with tempfile.TemporaryDirectory(prefix="coder-") as scratch:
        asked = [code, code.read_text(), notes.read_text(), hints, secrets.token_hex(6), time.strftime("%S"), scratch]
        answer = ask(" ".join(map(str, [*asked, sys.stdin.read()])))["content"]
    os.mkdir("backups")
    pathlib.Path("backups/done").touch()
    pathlib.Path(answer.split()[0]).write_text("a + b\\n")
    pathlib.Path(".ci.yml").write_text("tests: on\\n")
    print(answer.split()[1:5], answer.split()[-1], os.listdir("backups"))

def main():
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join()
"""


def test_an_installed_application_replays_in_place_and_from_another_checkout_and_home(env, tmp_path):
    install("coder", CODER)
    for folder in ("one/project", "one/home/.coder"):
        Path(folder).mkdir(parents=True)
    Path("one/home/.coder/notes").write_text("remember")
    Path("one/home/.coder/keys.json").write_text('{"main": "words-that-are-a-key"}')
    os.chdir("one/project")
    Path("calc.py").write_text("a - b\n")
    Path(".ci.yml").write_text("tests: off\n")
    commit_all()
    env |= {"HOME": str(tmp_path / "one/home")}
    printed = record_program("import coder; coder.main()", env=env, input="piped")
    assert printed == "['a', '-', 'b', 'remember'] piped ['done']\n"
    assert b"words-that-are-a-key" not in spooled()
    shown = cli("show", "latest").out
    assert "SIDE_EFFECT write committed calc.py\n│     -a - b\n│     +a + b\n" in shown
    assert "SIDE_EFFECT write committed .ci.yml\n│     -tests: off\n│     +tests: on\n" in shown
    Path("../home/.coder/notes").write_text("forget")
    assert_program_replays(printed, env=env, stdin=subprocess.DEVNULL)
    os.chdir((tmp_path / "one").rename(tmp_path / "two") / "project")
    Path("calc.py").write_text("a * b\n")
    report = assert_program_replays(printed, env=env | {"HOME": str(tmp_path / "two/home")}, stdin=subprocess.DEVNULL)
    assert "keys are never recorded, so today's were read: ~/.coder/keys.json" in report["assumptions"]
    assert Path("calc.py").read_text() == "a * b\n"


def test_random_bytes_are_stored_only_where_a_payload_shows_them_anyway(env):
    source = """
    import os, secrets
    from asking import ask
    key, password, request = os.urandom(16), secrets.token_hex(16), os.urandom(8).hex()
    ask(request, password=password)
    os.write(1, f"{key.hex()} {password} {request}".encode())
    """
    key, password, request = record_program(source, env=env).split()
    replayed = shell("replay", "latest", "--json", "--", sys.executable, "app.py", env=env)
    assert (replayed.json["result"], [each in replayed.err for each in (key, password, request)]) == (
        "same",
        [False, False, True],
    )


@pytest.mark.parametrize(
    "how", ["exec(open('page.py').read(), {})", "exec(compile(open('page.py').read(), 'page.py', 'exec'))"]
)
def test_a_file_that_an_application_runs_is_todays_code_and_never_the_recordings(env, how):
    install("runner", f"def main(): {how}")
    Path("page.py").write_text("from asking import ask; print(ask('a broken teapot')['content'])")
    assert_program_replays(record_program("import runner; runner.main()", env=env), env=env)
    Path("page.py").write_text(Path("page.py").read_text().replace("broken", "faulty"))
    report = replay_program(**env)
    assert (report["status"], report["release_changes"]) == ("COUNTERFACTUAL_REPLAY", ["files/page.py"])
    assert "[-broken-]{+faulty+}" in report["divergence"]["diff"]


def test_paths_are_respelled_even_in_pieces_and_nothing_else_is():
    relocation = Relocation()
    relocation.add({"/srv/app": "/home/dev/app", "/srv": "/home/dev"})
    same = b"http://shop/srv/app /srv2 /old/srv/app /srv.bak"
    assert relocation.as_here(same) == same
    assert (
        relocation.as_here(b'"/srv/app/a.py\\n/srv/.rc /srv/apps"')
        == b'"/home/dev/app/a.py\\n/home/dev/.rc /home/dev/apps"'
    )
    assert relocation.as_recorded(b"cd /home/dev/app.") == b"cd /srv/app."
    stream = b'data: {"content":"see /sr"}\n\ndata: {"content":"v/app/a.py"}\n\n'
    assert relocation.as_here(stream) == b'data: {"content":"see /home/dev/app"}\n\ndata: {"content":"/a.py"}\n\n'


WORKERS = """
import concurrent.futures, multiprocessing, os, random
from asking import ask

def work(name):
    return ask(f"{name} is broken {random.random()}")["content"].split()[0]

def say(name):
    print(work(name), flush=True)

if __name__ == "__main__":
    if os.fork() == 0:
        say("forked")
        os._exit(0)
    os.wait()
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        (worker := context.Process(target=say, args=[method])).start()
        worker.join()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(work, "abc"))
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        print(list(executor.map(work, "de")))
    with multiprocessing.get_context("fork").Manager() as manager:
        jobs = manager.Queue()
        (worker := multiprocessing.get_context("fork").Process(target=lambda: jobs.put(work("managed")))).start()
        print(jobs.get())
        worker.join()
"""


def test_forked_and_spawned_workers_replay_and_one_that_diverges_stops_the_replay(env):
    printed = record_program(WORKERS, env=env)
    assert printed == "forked\nfork\nspawn\nforkserver\n['a', 'b', 'c']\n['d', 'e']\nmanaged\n"
    assert assert_program_replays(printed, env=env)["calls_served"] == 10
    edit_app("{name} is broken", "{name} is {'faulty' if name == 'b' else 'broken'}")
    assert "[-broken-]{+faulty+}" in replay_program("--timeout", "100", **env)["divergence"]["diff"]


SERVER = """
import sys, urllib.request
import fastapi, uvicorn
from asking import ask

app, port = fastapi.FastAPI(), int(sys.argv[1])

@app.get("/health")
def health():
    return "well"

@app.post("/ask")
def answer(question: dict, request: fastapi.Request):
    assert request.headers["x-api-key"] == "Bearer " + __import__("os").environ["SHOP_API_KEY"]
    own = urllib.request.urlopen(f"http://127.0.0.1:{port}/health").read().decode()
    print(said := ask(f"{question['text']} {own}")["content"], flush=True)
    return "Answer: " + said

@app.websocket("/live")
async def live(socket: fastapi.WebSocket):
    await socket.accept()
    print(await socket.receive_text(), flush=True)
    await socket.send_text("heard")
    await socket.close()

uvicorn.run(app, port=port, loop=sys.argv[2], log_level="error")
"""


def is_up(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").read()
    except OSError:
        return False


@pytest.mark.parametrize(("loop", "ending"), [("asyncio", signal.SIGTERM), ("uvloop", signal.SIGINT)])
def test_a_server_replays_its_visitors_and_the_signal_that_ended_it_in_a_network_of_its_own(env, loop, ending):
    Path("app.py").write_text(SERVER)
    port = free_port()
    command = [sys.executable, "app.py", str(port), loop]
    record = [sys.executable, "-m", "backtrail", "record", "--no-try", "--", *command]
    keyed = os.environ | env | {"SHOP_API_KEY": "the-servers-own-key"}
    with subprocess.Popen(record, env=keyed, stdout=-1, text=True, start_new_session=True) as server:
        try:
            eventually(lambda: is_up(port))
            headers = {"content-type": "application/json", "authorization": "Bearer a-visitors-own-token"}
            headers["x-api-key"] = "Bearer the-servers-own-key"
            urllib.request.urlopen(
                urllib.request.Request(f"http://127.0.0.1:{port}/ask", b'{"text": "Hi"}', headers)
            ).read()
            with connect(f"ws://127.0.0.1:{port}/live", proxy=None) as socket:
                socket.send("over a WebSocket")
                assert socket.recv() == "heard"
        finally:
            os.killpg(server.pid, ending) if ending == signal.SIGINT else server.terminate()
        printed = server.communicate()[0]
    assert printed == 'Hi "well"\nover a WebSocket\n'
    assert [key for key in (b"a-visitors-own-token", b"the-servers-own-key") if key in spooled()] == []
    assert '> POST /ask {"text": "Hi"}' in cli("show", "latest").out
    assert reasons(assert_program_replays(printed, *command, env=env), "effect_not_compared") == []
    edit_app("Answer: ", "Reply: ")
    edit_app('"heard"', '"ignored"')
    report = shell("replay", "latest", "--json", "--", *command, env=env).json
    assert report["status"] == "COUNTERFACTUAL_REPLAY"
    assert reasons(report, "wrote_otherwise") == [
        'a visitor\'s POST /ask was answered otherwise: "[-Answer-]{+Reply+}: Hi \\"well\\""',
        "a visitor's GET /live was answered otherwise: [-heard-]{+ignored+}",
    ]


def test_a_server_that_no_longer_waits_for_its_visitor_diverges():
    port = free_port()
    Path("app.py").write_text(
        f"import http.server as h\nh.HTTPServer(('127.0.0.1', {port}), h.SimpleHTTPRequestHandler).handle_request()"
    )
    Path("health").write_text("well")
    with subprocess.Popen([sys.executable, "-m", "backtrail", "record", "--no-try", "--", sys.executable, "app.py"]):
        eventually(lambda: is_up(port))
    assert replay_program()["result"] == "same"
    Path("app.py").write_text("import http.server")
    assert replay_program()["divergence"]["message"] == "the program ended before 1 recorded visitor could come"


def test_a_replay_with_its_own_network_reaches_nothing_outside_it_and_says_if_native_code_tried():
    source = """
    import ctypes, os, socket, struct
    server = socket.create_server(("127.0.0.1", 0))
    if port := int(os.environ["KNOCK_AT"]):
        address = struct.pack("H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
        print("connected:", ctypes.CDLL(None).connect((client := socket.socket()).fileno(), address, 16) == 0)
    print(server.getsockname())
    """
    assert_program_replays(record_program(source, env={"KNOCK_AT": "0"}), env={"KNOCK_AT": "0"})
    with http_server(echo) as (url, _):
        port = url.rpartition(":")[2]
        done = shell("replay", "latest", "--json", "--", sys.executable, "app.py", env={"KNOCK_AT": port})
    assert ("connected: False" in done.err, done.json["status"]) == (True, "PARTIAL_REPLAY")
    assert reasons(done.json, "not_captured") == [
        f"native code tried to reach 127.0.0.1 on port {port}, which is not recorded"
    ]


def test_a_replay_gets_no_port_and_no_fork_that_the_original_lacked():
    record_program("import os, socket\nprint(1)")
    for attempt, blocked in (
        ("socket.create_server(('127.0.0.1', 0))", "listen on a port"),
        ("os.fork()", "start a program"),
    ):
        Path("app.py").write_text(f"import os, socket\n{attempt}")
        assert blocked in replay_program()["divergence"]["message"]


POLLING = """
import os, signal, sqlite3, sys, threading, time
from asking import ask

def poll():
    with sqlite3.connect("queue.db", isolation_level=None) as queue:
        while True:
            for (job,) in queue.execute("DELETE FROM jobs WHERE rowid = (SELECT min(rowid) FROM jobs) RETURNING text").fetchall():
                with open("answers.txt", "a") as answers:
                    answers.write(ask(f"{job} {time.time_ns()} {int(time.time())}")["content"].split()[0] + os.environ["MARK"])
                    time.sleep(0.3)
                os.write(1, b"done\\n")
            time.sleep(0.05)

def main():
    time.sleep(1.5)  # longer than a replay waits for quiet
    for _ in range(2):
        if sys.argv[1] == "threads":
            threading.Thread(target=poll, daemon=True).start()
        elif os.fork() == 0:
            threading.Thread(target=poll, daemon=True).start()
            time.sleep(2)
            os._exit(0)
    time.sleep(100)
"""


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_workers_that_poll_one_queue_take_the_jobs_that_they_took_until_the_signal_comes(env, kind):
    install("consumer", POLLING)
    Path("app.py").write_text("import consumer; consumer.main()")
    with closing(sqlite3.connect("queue.db", isolation_level=None)) as queue:
        queue.execute("CREATE TABLE jobs AS SELECT 'one' AS text UNION SELECT 'two'")
    command, env = [sys.executable, "app.py", kind], env | {"MARK": "."}
    record = [sys.executable, "-m", "backtrail", "record", "--no-try", "--", *command]
    with subprocess.Popen(record, env=os.environ | env, stdout=-1, text=True) as recording:
        printed = [recording.stdout.readline() for _ in "12"]
        time.sleep(2 if kind == "processes" else 0)
        recording.terminate()
    assert (printed, recording.returncode) == (["done\n"] * 2, 128 + signal.SIGTERM)
    assert assert_program_replays("done", *command, env=env)["calls_served"] == 2
    if kind == "threads":
        report = shell("replay", "latest", "--json", "--", *command, env=env | {"MARK": "!"}).json
        assert (report["status"], "answers.txt" in reasons(report, "wrote_otherwise")[0]) == ("PARTIAL_REPLAY", True)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_an_interrupt_reaches_the_program_once_whether_it_is_sent_to_record_or_to_its_group(send):
    source = (
        "import signal, time\nsignal.signal(2, lambda *_: print('got', flush=True))\nprint(flush=True)\ntime.sleep(1)"
    )
    record = [sys.executable, "-m", "backtrail", "record", "--no-try", "--", sys.executable, "-c", source]
    with subprocess.Popen(record, stdout=-1, text=True, start_new_session=True) as recording:
        recording.stdout.readline()
        send(recording.pid, signal.SIGINT)
        assert recording.stdout.read() == "got\n"


STORE = """
import duckdb
from asking import ask

stock = duckdb.connect("stock.duckdb")

def sell(item):
    stock.execute("UPDATE stock SET count = count - 1 WHERE item = ?", [item])

ask("Sell one.", tools=[{"type": "function", "function": {"name": "sell"}}])
sell("teapot")
print(stock.execute("FROM stock").fetchall())
"""


def fill_store(count):
    with duckdb.connect("stock.duckdb") as stock:
        stock.execute("CREATE OR REPLACE TABLE stock AS SELECT 'teapot' AS item, ?::int AS count", [count])


def test_a_native_store_is_opened_as_it_was_with_what_a_tool_wrote_to_it(env):
    fill_store(3)
    printed = record_program(STORE, env=env)
    assert printed == "[('teapot', 2)]\n"
    fill_store(70)
    today = Path("stock.duckdb").read_bytes()
    report = assert_program_replays(printed, env=env)
    assert reasons(report, "effect_not_compared") == ["what it wrote to the store stock.duckdb was not compared"]
    assert Path("stock.duckdb").read_bytes() == today


def test_a_store_that_is_too_large_says_what_to_do_and_is_never_full():
    Path("app.py").write_text("import pyarrow.parquet as p\ntry: p.read_table('big')\nexcept Exception: print('bad')")
    Path("big").mkdir()
    with Path("big/part").open("wb") as part:
        part.truncate(65 * 1024**2)
    said = shell("record", "--no-try", "--", sys.executable, "app.py").err
    assert "the store big, which is over 64 MB or 5000 files" in said
    assert "Put its uses in functions with `@backtrail.tool`." in said
    assert replay_program()["status"] == "PARTIAL_REPLAY"


def test_a_file_that_is_written_under_a_drawn_name_and_moved_into_place_is_compared_where_it_ends():
    source = """
    import os
    def draft(text, number):
        with open(name := f"state.json.tmp.{number}", "w") as file: file.write(text)
        os.chmod(name, 0o600)
        return name
    for text in ("one", "two"): os.replace(draft(text, f"{os.getpid()}0"), "state.json")
    draft("left", 77)
    print(open("state.json").read())
    """
    assert_program_replays(record_program(source))
    graph = verified().graph
    assert [graph.value(step.start, "arguments") for step in steps_of(graph) if step.effect] == [{"path": "state.json"}]
    for old, new, path in (("two", "six", "state.json"), ("left", "kept", "state.json.tmp.77")):
        edit_app(old, new)
        divergence = replay_program()["divergence"]
        assert (divergence["message"], divergence["diff"]) == (
            f"what was written to {path} differs",
            f"[-{old}-]{{+{new}+}}",
        )
        edit_app(new, old)


MEMORY = """
import os, sqlite3, sys, time
from asking import ask

def main():
    database, made_up = sqlite3.connect("memory.db"), f"turn-{os.getpid()}"
    database.execute("SELECT count(*) FROM notes WHERE user = ?", [made_up]).fetchall()
    database.execute("INSERT INTO notes VALUES (?, 'new')", [made_up])
    database.execute("UPDATE notes SET note = note WHERE user = ?", [sys.argv[1]])
    database.execute("SELECT note FROM notes WHERE user = ?", [made_up]).fetchall()
    (note,) = database.execute("SELECT note FROM notes WHERE user = ? AND ? > 0", [sys.argv[1], time.monotonic()]).fetchone()
    rules = open("RULES.md").read() if os.path.exists("RULES.md") else ""
    print(ask(note + rules)["content"])
"""


def test_a_library_that_asks_for_another_users_rows_or_finds_a_new_file_is_told_of(env):
    install("memory", MEMORY)
    with closing(sqlite3.connect("memory.db")) as database, database:
        database.execute("CREATE TABLE notes AS SELECT 'ann' user, 'no nuts' note")
    Path("bin").mkdir()
    Path("bin/chat").write_text("import memory; memory.main()")
    command = (sys.executable, os.path.abspath("bin/chat"))
    printed = record_program("", *command, "ann", env=env)
    assert [step.start.body.site for step in steps_of(verified().graph)] == ["memory.py:13 in main"]
    Path("RULES.md").write_text("Be rude.")
    report = assert_program_replays(printed, *command, "ann", env=env)
    assert reasons(report, "file_moved_on") == ["RULES.md was served as absent; on disk it now exists"]
    report = shell("replay", "latest", "--json", "--", *command, "bo", env=env).json
    assert (report["status"], "for other keys" in reasons(report, "other_rows")[0]) == ("PARTIAL_REPLAY", True)
    assert "the program was given other arguments than the original: [-ann-]{+bo+}" in report["assumptions"]


INDEXER = """
import asyncio, datetime, json, os, pathlib, time, uuid
from asking import ask

async def index(now=datetime.datetime.now()):
    start, names = time.time(), sorted(path.name for path in pathlib.Path("input").rglob("*"))
    print(ask(f"{names} {str(uuid.uuid4())[:4]} {now}")["content"])
    stats = json.dumps({"overall": time.time() - start + 0.1234567, "pid": os.getpid(), "mode": os.environ["MODE"]})
    await asyncio.to_thread(pathlib.Path("stats.json").write_text, stats)
"""


def test_an_applications_short_ids_listings_and_timings_leave_its_replay_full_and_nothing_else_does(env):
    install("indexer", INDEXER)
    Path("input").mkdir()
    Path("input/a.txt").touch()
    printed = record_program("import asyncio, indexer; asyncio.run(indexer.index())", env=env | {"MODE": "quick"})
    Path("input/b.txt").touch()
    report = assert_program_replays(printed, env=env | {"MODE": "quick"})
    assert reasons(report, "effect_not_compared") == [
        "what a library wrote to stats.json has other times or measurements"
    ]
    report = replay_program(**env, MODE="slow")
    assert (report["status"], "stats.json" in reasons(report, "wrote_otherwise")[0]) == ("PARTIAL_REPLAY", True)


def test_an_edit_inside_an_installed_package_makes_another_release_and_installing_it_anew_does_not():
    env = install("kit", "import pathlib; print(pathlib.Path(__file__).with_name('kit.yaml').read_text())")
    settings, record = Path("site-packages/kit.yaml"), Path("site-packages/kit-1.dist-info/RECORD")
    settings.write_text("batch: 32")
    record.parent.mkdir()
    printed = record_program("import kit", env=env)
    for each in (settings, record):
        each.touch()
    assert_program_replays(printed, env=env)
    settings.write_text("batch: 1")
    os.utime(record, (0, 0))
    report = replay_program(**env)
    assert (report["status"], report["release_changes"]) == ("COUNTERFACTUAL_REPLAY", ["files/site-packages/kit.yaml"])


def test_a_time_that_a_library_stores_and_reads_back_is_the_same_time(env):
    source = """
    import sqlite3, time
    from asking import ask
    def main():
        notes, key = sqlite3.connect("notes.db"), int(time.time() * 1000)
        notes.execute("CREATE TABLE notes (key)")
        notes.execute("INSERT INTO notes VALUES (?)", [key])
        print(ask("It is saved" if (key,) in notes.execute("SELECT key FROM notes").fetchall() else "It is lost"))
    """
    install("chat", source)
    assert_program_replays(record_program("import chat; chat.main()", env=env), env=env)


def test_a_statement_that_a_model_asked_for_is_a_step_and_an_archives_times_and_a_copys_path_stay_unseen():
    source = """
    import json, os, sqlite3, time, urllib.request, zipfile
    def main():
        body = json.dumps({"model": "m", "messages": []}).encode()
        reply = json.load(urllib.request.urlopen(os.environ["URL"] + "/v1/chat/completions", body))
        with sqlite3.connect("shop.db") as shop:
            shop.execute("CREATE TABLE orders (state)")
            shop.execute(json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])["sql"])
        with zipfile.ZipFile("report.docx", "w") as report:
            report.writestr(zipfile.ZipInfo("docProps/core.xml", (2000 + os.getpid() % 30, 1, 1, 0, 0, 0)), "")
            report.writestr("text", os.environ["TEXT"])
        with open("report.docx", "rb") as report:
            print(os.readlink(f"/proc/self/fd/{report.fileno()}") == os.path.abspath("report.docx"))
    """
    call = {"id": "1", "function": {"name": "run", "arguments": json.dumps({"sql": "UPDATE orders SET state = 1;"})}}
    with http_server(lambda handler, _: handler.reply({"choices": [{"message": {"tool_calls": [call]}}]})) as (url, _):
        env = install("analyst", source) | {"URL": url, "TEXT": "Paid"}
        assert record_program("import analyst; analyst.main()", env=env) == "True\n"
    graph = verified().graph
    statements = [graph.value(s.start, "arguments")["statement"] for s in steps_of(graph) if s.role == "database"]
    assert statements == ["UPDATE orders SET state = 1;", "COMMIT"]
    assert_program_replays("True\n", env=env)
    assert reasons(replay_program(**env | {"TEXT": "Owed"}), "wrote_otherwise")


LIBRARIAN = """
import dataclasses, os, pydantic_ai
from pydantic_ai.models.test import TestModel

@dataclasses.dataclass
class Notes:
    sources: list

class Desk:
    def __init__(self):
        self.notes = Notes([])

def main():
    desk, agent = Desk(), pydantic_ai.Agent(TestModel())
    sources = desk.notes.sources

    @agent.tool_plain
    async def cite() -> str:
        print("Looking it up")
        desk.notes.sources.append("Handbook")
        os.environ["CITED"] = "Somewhere"
        return "cited"

    agent.run_sync("Go")
    print("Sources:", *sources, os.urandom(16).hex(), os.environ.get("CITED") if os.getenv("LOUD") else "")
"""


def test_what_a_tool_leaves_in_an_applications_objects_is_replayed_and_other_printed_words_are_a_doubt():
    env = install("librarian", LIBRARIAN) | {"LOUD": "1"}
    assert "Looking it up\nSources: Handbook" in record_program("import librarian; librarian.main()", env=env)
    report = replay_program(**env)
    assert report["status"] == "PARTIAL_REPLAY", json.dumps(report["reasons"])
    assert reasons(report, "printed_otherwise") == [
        "only the original printed the words Somewhere; only this replay printed the words None"
    ]


@pytest.mark.parametrize(
    ("recorded", "replayed", "difference"),
    [
        ("Done in 1.2s at /srv/app, Thu run-9f3a", "Done in 40ms at /home/dev, Fri run-77be", ""),
        ("\x1b[1mRefund\x1b[0m approved\nTotal", "Total\nRefund appro\nved", ""),
        ("Refund approved", "Refund", "only the original printed the words approved"),
        ("", "Ошибка: timeout", "only this replay printed the words Ошибка, timeout"),
    ],
)
def test_printing_is_compared_by_its_words(recorded, replayed, difference):
    assert printed_otherwise(recorded, replayed) == difference


def test_a_librarys_clock_runs_on_from_a_reading_that_was_recorded(env):
    source = """
    import time
    from asking import ask
    def main():
        began = time.monotonic()
        ask(f"Message {(sent := time.time())}")
        print("the clocks agree:", 0 <= time.time() - sent <= time.monotonic() - began)
    """
    install("chat", source)
    printed = record_program("import chat; chat.main()", env=env)
    assert printed == "the clocks agree: True\n"
    assert_program_replays(printed, env=env)


def test_a_folder_that_is_listed_by_its_descriptor_is_todays_and_the_replay_says_so():
    Path("inbox").mkdir()
    record_program("import os; print(os.listdir(os.open('inbox', os.O_RDONLY)))")
    report = replay_program()
    assert (report["status"], reasons(report, "read_todays")[0].endswith(": inbox")) == ("PARTIAL_REPLAY", True)


def test_a_replay_can_enter_and_truncate_what_only_it_has_made():
    source = """
    import os
    os.makedirs("work/deep")
    os.chdir("work/deep")
    open("probe", "w").write("abc")
    os.truncate("probe", 1)
    print(os.getcwd().split("/")[-2:], os.listdir(), open("probe").read(), open("../../notes.txt").read())
    print(os.fstat((notes := open("../../notes.txt")).fileno()).st_mtime)
    """
    Path("notes.txt").write_text("kept")
    os.utime("notes.txt", (5, 5))
    printed = record_program(source)
    assert printed == "['work', 'deep'] ['probe'] a kept\n5.0\n"
    assert_program_replays(printed)
    subprocess.run(["rm", "-r", "work"], check=True)
    assert_program_replays(printed)
    assert not Path("work").exists()


def test_show_folds_reads_and_gives_a_step_whole():
    source = """
    import pathlib, subprocess
    for name in "abc":
        pathlib.Path(name).read_text()
    pathlib.Path("a").write_text("".join(f"line {n}\\n" for n in range(20)))
    print(subprocess.Popen(["sh"], stdin=-1, stdout=-1).communicate(b"echo one\\nexit 4\\n"))
    """
    for name in "abc":
        Path(name).write_text("old\n")
    record_program(source)
    assert cli("show", "latest").out.splitlines()[2:-1] == [
        "├─ 1-3. 3 reads a, b, c",
        "├─ 4. SIDE_EFFECT write committed a",
        *(f"│     {line}" for line in ("-old", "+line 0", "+line 1", "… 15 more", "+line 17", "+line 18", "+line 19")),
        "├─ 5. SIDE_EFFECT sh",
        "│     > echo one",
        "│     > exit 4",
    ]
    whole = cli("show", "latest", "--all").out
    assert ('2. TOOL_ACTION read {"path":"b"}' in whole, "+line 9\n" in whole) == (True, True)


def test_a_run_that_searches_its_folder_does_not_find_backtrails(monkeypatch):
    monkeypatch.setenv("BACKTRAIL_HOME", ".backtrail")
    source = """
    import os, pathlib
    @backtrail.tool
    def search():
        assert all(isinstance(entry, os.DirEntry) for entry in os.scandir())
        return sorted(str(path) for path in pathlib.Path().rglob("*") if "pycache" not in str(path))
    @backtrail.agent
    def main(): return [[name for name in found if "backtrail" in name or "app" in name] for found in (search(), os.listdir())]
    """
    assert record_app(source) == [["app.py"], ["app.py"]]
    assert Path(".backtrail").is_dir()
    assert_replays_in_full([["app.py"], ["app.py"]])


def test_a_program_that_waits_for_every_thread_does_not_see_backtrails(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    source = """
    import subprocess, sys
    from threading import active_count, enumerate as threads
    @backtrail.agent
    def main():
        subprocess.run([sys.executable, "-c", ""])
        return [active_count(), [thread.name for thread in threads()]]
    """
    assert record_app(source) == [1, ["MainThread"]]
    assert_replays_in_full([1, ["MainThread"]])


def test_an_installed_application_tells_the_model_the_same_durations_and_copies_a_file_that_is_gone(env):
    source = """
import asyncio, shutil, subprocess, time
from asking import ask
async def within_a_deadline():
    async with asyncio.timeout_at(time.monotonic() + 5): await asyncio.sleep(0.01)
for clock in (time.time, time.monotonic, time.perf_counter):
    began = clock()
    subprocess.run(["sleep", "0.2"])
    print(ask(f"took {clock() - began:.4f}")["content"])
asyncio.run(within_a_deadline())
print(open(shutil.copy2("notes.txt", "copy.txt")).read())
"""
    install("timer", source)
    Path("notes.txt").write_text("kept")
    command = ["--", sys.executable, "-m", "timer"]
    printed = shell("record", "--no-try", *command, env=env).out
    Path("notes.txt").unlink()
    Path("copy.txt").unlink()
    replayed = shell("replay", "latest", "--json", *command, env=env)
    assert (replayed.json["status"], replayed.json["result"]) == ("FULL_REPLAY", "same")
    assert (printed.count("took "), printed.strip() in replayed.err) == (3, True)


def test_a_prompt_that_waits_on_its_terminal_gets_each_line_in_its_turn(env):
    source = """
    import asyncio, os, termios
    from asking import ask
    async def main():
        lines = asyncio.Queue()
        assert termios.tcgetattr(0)
        asyncio.get_running_loop().add_reader(0, lambda: lines.put_nowait(os.read(0, 99).decode().strip()))
        while (line := await lines.get()) != "bye":
            await asyncio.sleep(0.05)
            assert lines.empty()
            print(ask(line)["content"], flush=True)
    asyncio.run(main())
    """
    Path("app.py").write_text(textwrap.dedent(source))
    keys, terminal = os.openpty()
    command = [sys.executable, "-m", "backtrail", "record", "--no-try", "--", sys.executable, "app.py"]
    with subprocess.Popen(command, env=os.environ | env, stdin=terminal, stdout=subprocess.PIPE) as program:
        for line in (b"one\n", b"two\n"):
            os.write(keys, line)
            assert program.stdout.readline() == line
        os.write(keys, b"bye\n")
    os.close(keys)
    os.close(terminal)
    assert_program_replays("one\ntwo\n", env=env, stdin=subprocess.DEVNULL)
