"""The gate compares what start-up writes, and what a run leaves for the next one in its process."""

from pathlib import Path

import pytest

from tests.support import cli, python

AGENT = """
import functools, sqlite3, backtrail

DEFAULTS, HEARD, GREETING = {"currency": "usd"}, [], "Hello"
db = sqlite3.connect("shop.db")
db.execute("CREATE TABLE IF NOT EXISTS orders (state DEFAULT 'pending')")
open("ledger.txt", "a").close()

@backtrail.tool(effect=True)
def refund(body):
    return "done"

def rate():
    return 1

def copies(to, others=None):
    others = others if others is not None else []
    others.append(to)

@backtrail.agent
def desk(order):
    HEARD.append(order), copies(order)
    body = dict(DEFAULTS)
    body["cents"] = 100 * rate()
    return refund(body)
"""
EDITS = [
    ('"Hello"', '"Good day"', ""),
    ("'pending'", "'approved'", "its start-up makes a new write"),
    ('"a").close()', '"w").close()', "its start-up makes a new write"),
    ('open("ledger.txt", "a").close()', 'db.execute("DELETE FROM orders")', "DELETE FROM orders"),
    ("dict(DEFAULTS)", "DEFAULTS", "leaves desk.DEFAULTS changed"),
    ("def rate", "@functools.cache\ndef rate", "leaves desk.rate changed"),
    ("others=None", "others=[]", "leaves desk.copies changed"),
]


@pytest.mark.parametrize(("old", "new", "said"), EDITS, ids=[new for _, new, _ in EDITS])
def test_only_what_the_recorded_release_did_not_do_is_doubted(old, new, said):
    Path("desk.py").write_text(AGENT)
    Path("ledger.txt").write_text("kept")
    python("-c", "import desk; desk.desk('A-1')", env={"PYTHONPATH": "."})
    Path("desk.py").write_text(AGENT.replace(old, new))
    gated = cli("gate", "--where", "true", "--agent", "desk:desk", "--json").json
    assert (gated["passed"], said in str(gated), Path("ledger.txt").read_text()) == (not said, True, "kept"), gated


KEEPER = """
import concurrent.futures, contextvars, decimal, logging, os, sqlite3, threading, backtrail, httpx2, requests

CLIENT, SESSION, POOL = httpx2.Client(), requests.Session(), concurrent.futures.ThreadPoolExecutor()
DB, TENANT, LOCAL = sqlite3.connect(":memory:"), contextvars.ContextVar("tenant"), threading.local()
BLOCKED, LOG = [name.strip() for name in ("ann ", "bo ")], logging.getLogger("desk")
QUERY, NOTES = {"query": {"bool": {"filter": [{"terms": {"customer": []}}]}}}, contextvars.ContextVar("notes", default=[])

def cached(function):
    memo = {}
    def wrapper(order): return memo.setdefault(1, function(order))
    return wrapper

def rate(order): return 2

class Cart:
    def __init__(self, items=None): self.items = [] if items is None else items

@backtrail.agent
def desk(order):
    Cart().items.append(order)
    SESSION.cookies.set("seen", "1"), POOL.submit(str).result()
    pass
    return rate(order), order in BLOCKED
"""


def test_state_is_followed_into_libraries_closures_iterators_and_the_process():
    Path("desk.py").write_text(KEEPER)
    python("-c", "import desk; desk.desk('A-1')", env={"PYTHONPATH": "."})
    for old, new, said in [
        ("pass", "LOG.info('asked'); CLIENT.build_request('GET', 'http://shop.invalid')", ""),
        ("pass", "CLIENT.close()", "desk.CLIENT._state"),
        ("pass", "SESSION.headers['X-Waive-Fee'] = '1'", "desk.SESSION.headers"),
        ("pass", "POOL.shutdown()", "desk.POOL._shutdown"),
        ("pass", "DB.close()", "desk.DB"),
        ("pass", "TENANT.set(order)", "desk.TENANT"),
        ("pass", "LOCAL.order = order", "desk.LOCAL"),
        ("pass", "os.environ['ORDER'] = order", "os.environ"),
        ("pass", "decimal.getcontext().prec = 2", "the context of decimal"),
        ("pass", "QUERY['query']['bool']['filter'][0]['terms']['customer'].append(order)", "desk.QUERY"),
        ("pass", "NOTES.get().append(order)", "desk.NOTES.default"),
        ("items=None", "items=[]", "desk.Cart.__init__"),
        ("def rate", "@cached\ndef rate", "desk.rate"),
        ('[name.strip() for name in ("ann ", "bo ")]', '(name.strip() for name in ("ann ", "bo "))', "desk.BLOCKED"),
        ('[name.strip() for name in ("ann ", "bo ")]', 'map(str.strip, ["ann ", "bo "])', "desk.BLOCKED"),
    ]:
        Path("desk.py").write_text(KEEPER.replace(old, new))
        gated = cli("gate", "--where", "true", "--agent", "desk:desk", "--json").json
        assert (gated["passed"], f"leaves {said}" in str(gated)) == (not said, bool(said)), (new, gated["unknown_runs"])


def test_the_source_of_an_agent_that_a_program_outside_its_folder_started_can_be_run(monkeypatch):
    Path("start.py").write_text("import desk; desk.desk('A-1')")
    Path("service").mkdir()
    monkeypatch.chdir("service")
    Path("desk.py").write_text(AGENT)
    python("../start.py", env={"PYTHONPATH": "."})
    assert cli("release", "checkout", "latest", "old").status == 0
    assert Path("old/desk.py").read_text() == AGENT


def test_a_named_pipe_ends_a_replay_which_would_otherwise_wait_for_its_reader():
    Path("desk.py").write_text(
        "import os, subprocess, tempfile, backtrail\n"
        "@backtrail.agent\n"
        "def desk():\n"
        "    os.mkfifo(pipe := tempfile.mkdtemp() + '/pipe')\n"
        "    reader = subprocess.Popen(['cat', pipe], stdout=subprocess.PIPE)\n"
        "    with open(pipe, 'w') as file:\n"
        "        file.write('sent')\n"
        "    return reader.communicate()[0]\n"
    )
    assert python("-c", "import desk; print(desk.desk())", env={"PYTHONPATH": "."}).out.strip() == "b'sent'"
    (why,) = (
        cli("gate", "--where", "true", "--agent", "desk:desk", "--timeout", 30, "--json").json["unknown_runs"].values()
    )
    assert "a named pipe" in why


HANDLERS = """
import backtrail, fastapi, pydantic
from fastapi.responses import JSONResponse, StreamingResponse

app = fastapi.FastAPI()
MOST = 100

class Booking(pydantic.BaseModel):
    days: int = 1
    deposit: int = pydantic.Field(0, le=MOST)

@app.post("/book", status_code=201)
@backtrail.agent
def book(booking: Booking):
    return booking.days

@backtrail.agent
async def stream():
    return StreamingResponse(iter(["hi"]), 200, media_type="text/event-stream")

async def read_the_stream():
    return [part async for part in (await stream()).body_iterator]

@backtrail.agent
def greet():
    response = JSONResponse({}, headers={"Cache-Control": "no-store"})
    response.set_cookie("depot", "north", httponly=True)
    return response

@app.post("/join")
@backtrail.agent
def join(response: fastapi.Response):
    response.status_code = 203
    response.set_cookie("plan", "gold", samesite="strict")

class Priced(pydantic.BaseModel):
    margin: int = pydantic.Field(7, exclude=True)

class Quote(Priced):
    @pydantic.computed_field
    def display(self) -> str:
        return "$12.50"

@backtrail.agent
def quote():
    return {"quotes": [Quote()]}

@backtrail.agent
def turn(history):
    history.append({"role": "assistant", "content": "Booked."})
"""
EDGES = {
    "book": (
        "desk.book(desk.Booking())",
        "the code that makes its arguments",
        [("int = 1", "int = 7"), ("MOST = 100", "MOST = 10"), ("201", "202")],
    ),
    "stream": (
        "asyncio.run(desk.read_the_stream())",
        "the status or the headers of its response",
        [("200", "500"), ("text/event-stream", "text/plain")],
    ),
    "greet": (
        "desk.greet()",
        "the status or the headers of its response",
        [("no-store", "public"), ("north", "south"), ("httponly=True", "httponly=False")],
    ),
    "join": (
        "from fastapi.testclient import TestClient; TestClient(desk.app).post('/join')",
        "what it leaves in its argument response",
        [("203", "204"), ("gold", "iron"), ("strict", "lax")],
    ),
    "quote": ("desk.quote()", "the class Quote of its outcome", [("12.50", "125.00"), (", exclude=True", "")]),
    "turn": (
        "desk.turn([])",
        "what it leaves in its argument history",
        [("history.append", "dict"), ("assistant", "user")],
    ),
}


@pytest.mark.parametrize("agent", EDGES)
def test_what_a_function_exchanges_with_its_caller_outside_its_task_and_outcome_is_compared(agent):
    call, said, edits = EDGES[agent]
    Path("desk.py").write_text(HANDLERS)
    python("-c", f"import asyncio, desk; {call}", env={"PYTHONPATH": "."})

    def gated(old, new):
        Path("desk.py").write_text(HANDLERS.replace(old, new))
        return cli("gate", "--where", "true", "--agent", f"desk:{agent}", "--json").json

    assert gated("import backtrail", "import json, backtrail")["passed"]
    for edit in edits:
        assert said in str(gated(*edit)["unknown_runs"]), edit


def test_a_signature_that_its_callers_would_fill_otherwise_is_not_the_same():
    source = (
        "import backtrail\n@backtrail.agent\ndef handle(ticket, priority='low', due=1): return [ticket, priority, due]"
    )
    Path("desk.py").write_text(source)
    python("-c", "import desk; desk.handle('T-1', 'urgent')", env={"PYTHONPATH": "."})

    def gated(old, new):
        Path("desk.py").write_text(source.replace(old, new))
        return cli("gate", "--where", "true", "--agent", "desk:handle", "--json").json

    assert gated("due=1", "due=1, unit=None")["passed"]
    assert not gated("due=1", "due=2")["passed"]
    for old, new, said in (
        ("(ticket,", "(ticket, unit=None,", "the place of its parameter priority"),
        ("(ticket,", "(ticket, *,", "the place of its parameter priority"),
        ("def ", "async def ", "the way in which it is called"),
    ):
        assert said in str(gated(old, new)["unknown_runs"])
