"""A replay hides much of what a library does. The gate passes an edit to its use only where the effect is compared."""

import ast
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from backtrail.replay.child.library_use.rewriting import rewritten
from tests.replaying import edit_app, record_app, record_program, write_app
from tests.support import cli, http_server, python

START = """
    import asyncio, fcntl, json, logging, os, pathlib, sqlite3, subprocess, threading, uuid, httpx, requests
    from concurrent.futures import ThreadPoolExecutor
    URL, HERE, LOCK = os.environ["URL"], pathlib.Path(__file__).parent, threading.Lock()
    @backtrail.agent
    def main():
        """
# For each, the agent's body, and edits with what the gate says of them. An empty text stands for a pass.
CASES = {
    "a request's options": (
        "requests.post(URL, json={'cents': 5})",
        [
            ("5})", "5}, verify=False)", "the option verify of requests (see app.py:"),
            ("requests.post(URL, json={'cents': 5})", "requests.Session().request('POST', URL, json={'cents': 5})", ""),
            ("requests.post", "logging.getLogger('a').info(json.dumps([1])); requests.post", ""),
        ],
    ),
    "a session's set-up": (
        """web = requests.Session(); web.trust_env = False; web.proxies['ftp'] = 'http://one:3128'
        web.mount('https://', requests.adapters.HTTPAdapter(max_retries=0)); web.post(URL)""",
        [
            ("max_retries=0", "max_retries=3", "its use of requests.HTTPAdapter is not as"),
            ("web.trust_env = False; ", "", "no longer uses requests's Session.trust_env"),
            ("one:3128", "two:3128", "requests.proxies"),
            ("web.post", "setattr(web, 'cert', None); web.post", "now uses requests's Session.cert"),
            ("web", "client", ""),
        ],
    ),
    "a call that is passed on": (
        "ThreadPoolExecutor(1).submit(requests.post, URL).result()",
        [("post, URL", "post, URL, allow_redirects=False", "allow_redirects"), ("(1)", "(8)", "ThreadPoolExecutor")],
    ),
    "what a response does not keep": (
        "reply = httpx.get(URL); late = False; return late",
        [("= False", "= reply.http_version == 2", "Response.http_version"), ("= False", "= reply.is_error", "")],
    ),
    "a file's lock and its sync": (
        """with open(HERE / 'ledger', 'w') as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX); requests.post(URL); ledger.write('5'); os.fsync(ledger.fileno())""",
        [
            ("LOCK_EX", "LOCK_SH", "fcntl.flock"),
            ("; os.fsync(ledger.fileno())", "", "no longer uses"),
            (
                "fcntl.flock(ledger, fcntl.LOCK_EX); requests.post(URL)",
                "requests.post(URL); fcntl.flock(ledger, 2)",
                "flock",
            ),
        ],
    ),
    "a file that is written in another way": (
        "with open('note', 'w') as note: note.write('paid')",
        [("with open('note', 'w') as note: note.write('paid')", "pathlib.Path('note').write_text('paid')", "")],
    ),
    "a name that must be free": (
        "os.makedirs('out', exist_ok=True); open('out/note', 'w').close()",
        [("'w'", "'x'", "fails if it is there"), (", exist_ok=True", "", "fails if it is there")],
    ),
    "a clock that is not recorded": (
        """async def late(): loop = asyncio.get_running_loop(); start = loop.time(); return loop.time() - start > 50
        return asyncio.run(late()), requests.get(URL).elapsed.total_seconds() > 60""",
        [("50", "40", "the test of the time"), ("60", "30", "the test of the time")],
    ),
    "the reach of a lock": (
        """with LOCK:
            requests.get(URL)
            requests.post(URL)""",
        [("    requests.post", "requests.post", "a `with` block of threading")],
    ),
    "a pipe": (
        """one, two = (subprocess.Popen(['echo', word], stdout=subprocess.PIPE) for word in 'ab')
        subprocess.run(['cat'], stdin=one.stdout, capture_output=True); one.wait(); two.wait()""",
        [("stdin=one", "stdin=two", "--trust-library subprocess")],
    ),
    "data beside a drawn id": (
        "requests.Session().cookies.set_policy({'id': os.getpid(), 'tier': 'gold', 'in': HERE / 'a'})",
        [("gold", "free", "set_policy"), ("requests.Session", "pass; requests.Session", "")],
    ),
}


def gate(*options):
    return cli("gate", "--where", "true", "--agent", "app:main", *options)


@pytest.fixture
def url(monkeypatch):
    with http_server(lambda handler, _: handler.reply(b'{"balance": 5}')) as (address, _):
        monkeypatch.setenv("URL", address)
        yield


@pytest.mark.usefixtures("url")
@pytest.mark.parametrize(("body", "edits"), CASES.values(), ids=CASES)
def test_an_edit_to_the_use_of_a_library_passes_only_if_its_effect_is_compared(body, edits):
    record_app(START + body)
    shutil.rmtree("out", ignore_errors=True)
    for old, new, said in edits:
        assert old in body
        write_app(START + body.replace(old, new))
        done = gate()
        assert (done.status, said in " ".join(done.out.split())) == (3 if said else 0, True), (new, done.out)


@pytest.mark.usefixtures("url")
def test_leave_to_ask_the_model_turns_off_no_check():
    record_app(START + "requests.post(URL)")
    edit_app("post(URL)", "post(URL, verify=False)")
    assert "the option verify" in gate("--live", "model").out


@pytest.mark.usefixtures("url")
def test_trust_in_one_library_leaves_the_others_watched():
    record_app(START + "requests.post(URL)")
    edit_app("post(URL)", "post(URL, verify=False); os.sync()")
    assert "--trust-library os --trust-library requests" in " ".join(gate().out.split())
    assert "os.sync" in gate("--trust-library", "requests").out
    assert gate("--trust-library", "requests", "--trust-library", "os").status == 0


@pytest.mark.parametrize("words", [["app.py"], ["-m", "app"]])
def test_a_whole_programs_own_file_is_traced_and_still_runs_as_a_script(words):
    record_program("""
    import os, sys
    with open("seen", "w") as seen:
        print(__name__, os.path.basename(__file__), sys.path[0] == os.getcwd(), "" in sys.path, file=seen)
        os.fsync(seen)
    """)
    edit_app("import os, sys", "import sys, os")
    assert cli("gate", "--where", "true", "--", sys.executable, *words).status == 0
    edit_app("os.fsync(seen)", "pass")
    assert "no longer uses os.fsync" in cli("gate", "--where", "true", "--", sys.executable, *words).out


def test_a_run_is_unknown_if_its_stored_source_no_longer_repeats_it(monkeypatch):
    monkeypatch.setenv("OLD_SETTING", "1")
    record_app("import os\nos.environ['OLD_SETTING']\n@backtrail.agent\ndef main(): return 1")
    edit_app("os.environ['OLD_SETTING']", "")
    assert gate().status == 0
    monkeypatch.delenv("OLD_SETTING")
    assert ((done := gate()).status, "no longer repeats the run" in done.out) == (3, True)


def test_the_gate_says_which_runs_have_no_stored_source(home):
    record_app("@backtrail.agent\ndef main(): return 1")
    edit_app("return 1", "return 2 - 1")
    assert gate("--json").json["same_without_source"] == []
    shutil.rmtree(home / "blobs/default/source")
    assert ((done := gate()).status, "1 run had fewer checks" in done.out) == (0, True)
    assert len(gate("--json").json["same_without_source"]) == 1


@pytest.mark.usefixtures("url")
@pytest.mark.parametrize("is_committed", [False, True])
def test_a_module_that_is_imported_by_name_is_compared_with_the_recorded_one(is_committed):
    Path("skills").mkdir()
    (skill := Path("skills/refund.py")).write_text("import os, requests\ndef run(): requests.post(os.environ['URL'])")
    if is_committed:
        for words in ("init -q", "add skills", "-c user.name=ci -c user.email=ci@example.com commit -qm skills"):
            subprocess.run(["git", *words.split()], check=True)
    record_app("import importlib\n@backtrail.agent\ndef main(): importlib.import_module('skills.' + 'refund').run()")
    edit_app("import importlib", "import importlib, json")
    assert gate().status == 0
    skill.write_text(skill.read_text().replace("'])", "'], verify=False)"))
    assert ("the option verify" if is_committed else "no longer repeats the run") in gate().out


SETTINGS = """
    import logging, os, sqlite3, time, requests
    OPTIONS, PAUSE, RATES = {"timeout": int("30")}, float("0.02"), [("opened", 50)]
    rates = sqlite3.connect(":memory:")
    rates.execute("CREATE TABLE rates (item, share, loaded)")
    rates.executemany("INSERT INTO rates VALUES (?, ?, ?)", [(*rate, time.time()) for rate in RATES])
    @backtrail.agent
    def main():
        requests.get(os.environ["URL"], **OPTIONS)
        rest = time.sleep
        logging.root.step_timeout = 9
        rest(PAUSE)
        return rates.execute("SELECT share FROM rates").fetchone()
"""


def test_a_value_counts_wherever_it_comes_from(monkeypatch):
    with http_server(lambda handler, _: (time.sleep(0.3), handler.reply({"risk": 1}))) as (address, _):
        monkeypatch.setenv("URL", address)
        record_app(SETTINGS)
    for old, new, said in [
        ('int("30")', 'float("0.2")', "a time limit of 0.2 s"),
        ("= 9", "= 0.1", "a time limit of 0.1 s"),
        ('"30"', '"20"', ""),
        ('"0.02"', '"0.01"', "a pause of 0.02 s"),
        ('"0.02"', '"0.03"', ""),
        ("50", "80", "what its start-up writes"),
    ]:
        write_app(SETTINGS.replace(old, new))
        assert ((done := gate()).status, said in " ".join(done.out.split())) == (3 if said else 0, True), (
            new,
            done.out,
        )


def test_the_code_of_an_arguments_class_counts():
    write_app("""
    import dataclasses
    @dataclasses.dataclass
    class Claim:
        share: float = 0.5
    @backtrail.agent
    def main(claim: Claim): return 1250 * claim.share
    """)
    python("-c", "import app; app.main(app.Claim())")
    edit_app("0.5", "0.8")
    assert ((done := gate()).status, "arguments" in done.out) == (3, True), done.out


AWKWARD = """
from __future__ import annotations
import enum, sys, traceback
order = []
def said(word):
    order.append(word)
    return word
class Colour(enum.Enum):
    RED = 1
class Base:
    def name(self): return "base"
class Child(Base):
    size: sys.maxsize.real = 1
    def name(self):
        self.__hidden = eval("size", {}, {"size": sorted(locals())})
        return super().name(), self.__hidden, vars(self), sys._getframe().f_code.co_name
table = {"rows": [1, 2, 3]}
table[said("key")] = said("value")
table["rows"][1:] = [9]
table["rows"] += [4]
del table["key"]
match Colour.RED:
    case Colour.RED: order.append(f"{Colour.RED.value=}")
try:
    table.get("none")(function=1, self=2)
except TypeError:
    order.append(traceback.format_exc())
result = (order, table, Child().name(), Child.__annotations__)
"""


def test_rewritten_code_does_what_it_did(tmp_path):
    from backtrail.replay.child.library_use.tracer import Tracer
    from backtrail.replay.plan import Plan

    (file := tmp_path / "awkward.py").write_text(textwrap.dedent(AWKWARD))
    plain, traced = {}, {"__backtrail__": Tracer(Plan())}
    exec(compile(AWKWARD, file, "exec"), plain)
    exec(compile(tree := rewritten(AWKWARD.encode(), str(file)), file, "exec"), traced)
    assert "__backtrail__.call" in ast.unparse(tree)
    assert traced["result"] == plain["result"]
