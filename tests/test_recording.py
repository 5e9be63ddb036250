"""Recording never breaks the agent, and never hides what it lost."""

import asyncio
import errno
import functools
import itertools
import json
import multiprocessing.pool
import os
import signal
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import sqlalchemy
from sqlalchemy import orm

import backtrail
from backtrail.producers.log.spool import Spool, SpoolReader
from backtrail.schemas.bodies import Gap, Observation, ToolAction
from backtrail.schemas.wire.codec import decode, keep_payloads
from infra.native import free_port
from tests.support import cli, codes, python, rewrite_bundles, shell, verified


@backtrail.tool
def echo(value):
    return value


def results(run_id):
    graph = verified(run_id).graph
    return sorted(graph.value(event, "result") for event in graph.of(Observation) if event.body.name != "scripts")


def test_outside_a_run_everything_simply_runs(home):
    with backtrail.branch("b") as branch, backtrail.attempt("op") as attempt, backtrail.resume(backtrail.handoff()):
        branch.prune("why")
        attempt.reject()
        backtrail.conclude(backtrail.candidate("c"), passed=True)
    assert echo(3) == 3
    assert backtrail.current_run_id() is None
    assert not home.exists()


class Hostile:
    def __repr__(self):
        raise AssertionError("no method of an unknown object may be called")

    __str__ = __eq__ = __repr__


def awkward_values():
    cycle, deep, wide = [], [], [0]
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    for _ in range(12):
        wide = [wide] * 2
    return [
        float("nan"),
        b"\xff\0",
        "a\0b",
        "\ud800",
        10**5000,
        cycle,
        Hostile(),
        deep,
        wide,
        {Hostile: 1},
        "x" * 50_000_000,
    ]


def test_no_value_breaks_the_agent_or_costs_an_event():
    values = awkward_values()
    with backtrail.run(task=values[:-1], name="odd \ud800\0") as run:
        assert all(echo(value) is value for value in values)
    judged = verified(run.id)
    assert len(judged.graph.of(ToolAction)) == len(judged.graph.of(Observation)) == len(values)
    assert judged.complete
    assert codes(judged, notices=True) == {"VALUE_NOT_RESTORABLE"}
    assert len(judged.graph.value(judged.graph.of(Observation)[-1], "result")) == 50_000_000
    assert [cli(*words).status for words in (["show", run.id], ["runs"], ["sql", "SELECT * FROM events"])] == [0, 0, 0]


KILLED = """
    import time
    @backtrail.tool
    def step(n): return n
    @backtrail.tool(effect=True)
    def pay():
        print("paying", flush=True)
        time.sleep(60)
    @backtrail.agent
    def agent():
        for n in range(25):
            step(n)
        pay()
    if __name__ == "__main__":
        agent()
"""


def test_after_kill_9_every_returned_call_is_there_and_the_run_never_passes(module):
    with subprocess.Popen([sys.executable, module(KILLED)], stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        assert cli("runs", "--json").json[0]["state"] == "open"
        assert cli("verify", "latest").status == 3
        agent.send_signal(signal.SIGKILL)
    assert cli("runs", "--json").json[0]["state"] == "abandoned"
    assert results("latest") == list(range(25))
    done = cli("verify", "latest", "--json")
    assert (done.status, done.codes, done.json["complete"]) == (
        3,
        {"WRITER_NOT_CLOSED", "EFFECT_OUTCOME_UNKNOWN"},
        False,
    )
    for words in ([], ["--agent", "app:agent"]):
        done = cli("replay", "latest", "--json", *words)
        assert (done.status, done.json["status"], done.json["diverged"], done.json["calls_served"]) == (
            3,
            "REPLAY_INCOMPLETE",
            False,
            25,
        )


@pytest.fixture
def full_disk(monkeypatch):
    full, append = threading.Event(), Spool.append

    def failing(*arguments):
        if full.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        append(*arguments)

    monkeypatch.setattr(Spool, "append", failing)
    return full


def test_a_full_disk_is_a_counted_gap(full_disk):
    with backtrail.run() as run:
        echo("long " * 100 + "before")
        full_disk.set()
        assert echo("long " * 100 + "during").endswith("during")
        full_disk.clear()
        echo("long " * 100 + "after")
    judged = verified(run.id)
    assert [gap.body.count for gap in judged.graph.of(Gap)] == [2]
    assert codes(judged) == {"EVENTS_LOST"}
    assert [result.split()[-1] for result in results(run.id)] == ["after", "before"]


def test_a_write_that_really_fails_half_way_leaves_the_spool_whole(module):
    python(
        module("""
        import resource, signal, os
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        echo = backtrail.tool(lambda size: os.urandom(size).hex())
        with backtrail.run():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            assert len(echo(100_000)) == 200_000
            echo(1)
    """)
    )
    assert codes(verified()) == {"EVENTS_LOST"}
    assert verified().state == "sealed"


def test_strict_mode_refuses_an_effect_that_it_cannot_record(full_disk, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_STRICT", "true")
    paid = []
    with backtrail.run():
        full_disk.set()
        assert echo(1) == 1
        with pytest.raises(backtrail.RecordingError):
            backtrail.tool(lambda: paid.append(1), effect=True)()
    assert not paid


@pytest.mark.parametrize(
    "setting",
    [("BACKTRAIL_TIER", "nine"), ("BACKTRAIL_HOME", "/proc/nowhere"), ("BACKTRAIL_REDACT_HOOK", "absent:hook")],
)
def test_bad_settings_are_logged_and_the_agent_goes_on(setting, monkeypatch, caplog):
    monkeypatch.setenv(*setting)
    assert backtrail.agent(lambda: echo(7))() == 7
    assert caplog.text


def test_work_belongs_to_the_run_that_submitted_it_and_a_worker_keeps_nothing():
    async def tasks():
        await asyncio.gather(
            asyncio.to_thread(echo, "to_thread"), asyncio.get_running_loop().run_in_executor(None, echo, "loop")
        )

    with ThreadPoolExecutor(1) as pool:
        with backtrail.run() as first:
            pool.submit(echo, "pool").result()
            shared = multiprocessing.pool.ThreadPool(1)
            shared.map(echo, ["threadpool"])
            (thread := threading.Thread(target=echo, args=["thread"])).start()
            thread.join()
            asyncio.run(tasks())
            gate = threading.Event()
            late = pool.submit(lambda: gate.wait() and echo("late"))
        gate.set()
        late.result()
        assert pool.submit(backtrail.current_run_id).result() is None
        assert shared.apply(backtrail.current_run_id) is None
        with backtrail.run() as second:
            pool.submit(echo, "second").result()
    shared.close()
    assert results(first.id) == ["late", "loop", "pool", "thread", "threadpool", "to_thread"]
    assert results(second.id) == ["second"]
    assert verified(first.id).complete
    assert verified(first.id).signed


def test_two_tenants_that_share_a_pool_never_get_each_others_events():
    with ThreadPoolExecutor(3) as shared, ThreadPoolExecutor(2) as callers:

        @backtrail.agent(tenant=lambda tenant: tenant)
        def agent(tenant):
            list(shared.map(echo, [tenant] * 200))
            return backtrail.current_run_id()

        ids = dict(zip("ab", callers.map(agent, "ab"), strict=True))
    assert all(results(f"{tenant}/{run_id}") == [tenant] * 200 for tenant, run_id in ids.items())


def test_a_run_is_recorded_although_python_fails_to_parse_beside_another_thread(module):
    source = """
    import ast
    parse, failures = ast.parse, [SystemError("AST constructor recursion depth mismatch")] * 2
    def disturbed(*args):
        if failures: raise failures.pop()
        return parse(*args)
    run = backtrail.run()
    ast.parse = disturbed
    with run: print(bool(backtrail.current_run_id()), failures)
    """
    assert python(module(source)).out == "True []\n"


def test_a_row_that_a_tool_returns_is_not_loaded_and_a_tools_cache_can_be_cleared():
    class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
        pass

    class Ticket(Base):
        __tablename__ = "tickets"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

    Base.metadata.create_all(engine := sqlalchemy.create_engine("sqlite://"))
    with orm.Session(engine) as session, backtrail.run():
        session.add(ticket := Ticket(1))
        session.commit()
        echo(ticket)
        assert not session.in_transaction()
    engine.dispose()
    assert type("Shop", (), {"price": backtrail.tool(staticmethod(lambda cents: cents))})().price(5) == 5
    cached = backtrail.tool(functools.cache(lambda: 1))
    assert (cached(), cached.cache_info().currsize, cached.cache_clear(), cached.cache_info().currsize) == (
        1,
        1,
        None,
        0,
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_run_is_carried_to_other_processes(module, method):
    python(
        module(f"""
        import multiprocessing, os, subprocess, sys
        from concurrent.futures import ProcessPoolExecutor
        @backtrail.tool
        def echo(value): return value
        if sys.argv[1:]:
            with backtrail.resume(sys.argv[1]):
                echo("token")
        elif __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            with backtrail.run(), ProcessPoolExecutor(1, context) as executor, context.Pool(1) as pool:
                executor.submit(echo, "executor").result()
                pool.map(echo, ["pool"])
                subprocess.run([sys.executable, __file__, backtrail.handoff()], check=True)
                if not (child := os.fork()):
                    echo("fork")
                    os._exit(0)
                os.waitpid(child, 0)
    """)
    )
    assert results("latest") == ["executor", "fork", "pool", "token"]
    assert verified().complete
    assert len(cli("runs", "--json").json) == 1


def test_an_outcome_is_traced_to_a_long_text_of_json_within_a_result():
    body = json.dumps([{"id": number, "city": "Dover"} for number in range(5000)])
    with backtrail.run() as run:
        run.outcome = echo({"body": body})["body"][:1000]
    graph = verified().graph
    assert [event.body.name for event in graph.targets(graph.outcome)] == ["echo"]


def test_a_generator_is_one_run_that_its_consumer_never_sees():
    @backtrail.agent
    def words():
        yield echo("a")
        yield echo("b")

    @backtrail.agent
    async def async_words():
        yield echo("c")
        yield echo("never")

    async def first():
        generator = async_words()
        await anext(generator)
        await generator.aclose()

    assert [(word, backtrail.current_run_id(), echo("outside")[:0]) for word in words()] == [
        ("a", None, ""),
        ("b", None, ""),
    ]
    assert results("latest") == ["a", "b"]
    assert cli("replay", "latest", "--json").json["outcome"] == ["a", "b"]
    asyncio.run(first())
    assert results("latest") == ["c"]
    assert verified().graph.outcome.body.ending == "abandoned"


def test_a_run_says_what_it_could_not_capture():
    def send():
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(b"", ("127.0.0.1", free_port()))

    with backtrail.run() as run:
        backtrail.tool(send, version="1")()
    assert not verified(run.id).graph.of(Gap)
    with backtrail.run() as run:
        send()
    assert [(gap.body.name, gap.body.site[-7:]) for gap in verified(run.id).graph.of(Gap)] == [("socket", "in send")]
    assert cli("replay", run.id, "--json").json["status"] == "PARTIAL_REPLAY"


def test_events_carry_the_current_trace_and_span():
    from opentelemetry.sdk.trace import TracerProvider

    with TracerProvider().get_tracer("t").start_as_current_span("request") as span, backtrail.run():
        echo(1)
    ids = span.get_span_context()
    graph = verified().graph
    assert {(e.trace_id, e.span_id) for e in (graph.task, *graph.of(ToolAction))} == {
        (f"{ids.trace_id:032x}", f"{ids.span_id:016x}")
    }


def test_local_files_are_private_to_their_owner(home):
    backtrail.agent(lambda: echo(1))()
    assert cli("sql", "SELECT 1").status == cli("export", "latest", "-o", home / "run.btb").status == 0
    ours = [path for path in (home, *home.rglob("*")) if (home / "clickhouse") not in path.parents]
    assert [path for path in ours if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_damaged_and_foreign_files_give_an_error_or_a_finding(home, module, tmp_path, caplog):
    python(module("with backtrail.run():\n    [backtrail.observe(f'reading {n}', source='s') for n in range(5)]"))
    (path,) = (home / "spool").glob("*.spool")
    path.write_bytes(path.read_bytes().replace(b"reading 2", b"reading X"))
    (home / "spool" / "stranger.1.spool").write_bytes(os.urandom(5000))
    done = cli("verify", "latest", "--json")
    assert (done.status, done.codes, len(list((home / "quarantine").iterdir()))) == (
        3,
        {"CHAIN_GAP"},
        2,
    )
    assert "damaged" in caplog.text
    (home / "index.db").write_bytes(b"not a database" * 100)
    assert cli("export", "latest", "-o", "run.btb").status == 0
    whole = (tmp_path / "run.btb").read_bytes()
    for content, cause in (
        (whole[:-9], "cut short"),
        (b"", "not a Backtrail bundle"),
        (whole[:8] + b"\x02" + whole[9:], "upgrade"),
    ):
        (tmp_path / "bad.btb").write_bytes(content)
        assert all(
            (done := cli(command, "bad.btb")).status == 2 and cause in done.err
            for command in ("verify", "replay", "show")
        )
    (stored,) = (home / "blobs/default/run").glob("*/*")
    stored.write_bytes(stored.read_bytes()[:100])
    assert "HASH_MISMATCH" in cli("verify", "latest", "--json").codes
    assert cli("replay", "latest").status == 1
    stored.unlink()
    assert (done := cli("replay", "latest")).status == 3
    assert "REPLAY_INCOMPLETE" in done.err


def test_a_missing_payload_is_named(module):
    python(
        module(
            "lookup = backtrail.tool(lambda: 1, name='lookup')\n@backtrail.agent\ndef agent(): return lookup()\nif __name__ == '__main__': agent()"
        )
    )
    run_id = verified().evidence.key.run_id
    rewrite_bundles(
        run_id,
        lambda b: {"events": [keep_payloads(e, lambda _, e=e: e.kind != "OBSERVATION") for e in map(decode, b.events)]},
    )
    for words in ([], ["--agent", "app:agent"]):
        done = cli("replay", run_id, *words)
        assert done.status == 3
        assert "REPLAY_INCOMPLETE" in done.out
        assert "observation.result of lookup" in done.out
    assert (done := cli("replay", run_id, "--partial", "--json")).status == 0
    assert done.json["status"] == "PARTIAL_REPLAY"


def test_recorded_text_cannot_drive_the_terminal():
    with backtrail.run(task="\x1b]0;title\x07\x9b2J\u202e", name="\x1b[31m"):
        backtrail.observe("\x1b[2J", source="\x1b[5m")
    outputs = [
        cli(*words).out
        for words in (["runs"], ["show", "latest"], ["why", "latest"], ["sql", "SELECT name FROM events"])
    ]
    assert not set("".join(outputs)) & set("\x1b\x07\x9b\u202e")
    assert "\\x1b[31m" in outputs[0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["show", "latest"], "no runs yet"),
        (["verify", "abc"], "no run matches"),
        (["verify", "../../etc"], "no "),
        (["sql", "SELEC 1"], "refused the query"),
        (["sql", "DROP TABLE run_rows"], "refused the query"),
        (["replay"], "give a RUN"),
        (["record"], "two dashes"),
        (["record", "--", "true"], "nothing was recorded"),
        (["ship"], "BACKTRAIL_KAFKA"),
        (["runs", "--limit", "0"], "above 0"),
        (["import", "absent.json"], "cannot read"),
    ],
)
def test_bad_usage_names_its_cause(words, cause):
    done = shell(*words)  # only a process of its own can print a traceback
    assert (done.status, done.out) == (2, "")
    assert cause in done.err
    assert "Traceback" not in done.err


def test_a_time_limit_that_lands_inside_the_recorder_reaches_the_agent_and_forks_nothing(module):
    python(module("""
        import signal
        class TimeLimit(Exception): pass
        def expire(*_): raise TimeLimit
        signal.signal(signal.SIGALRM, expire)
        pay = backtrail.tool(lambda n: {"n": [n] * 50}, name="pay", effect=True)
        with backtrail.run():
            for attempt in range(40):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt / 10_000)
                    for n in range(5000):
                        pay(n)
                    raise AssertionError("the time limit was swallowed")
                except TimeLimit:
                    pass
    """))  # fmt: skip
    assert verified().intact
    assert verified().state == "sealed"


def test_an_upload_of_unknown_length_is_not_read_ahead():
    pulled = []

    class Transport(httpx2.BaseTransport):
        def handle_request(self, request):
            return httpx2.Response(200, json=len(pulled))

    with backtrail.run(), httpx2.Client(transport=Transport()) as client:
        assert client.post("http://upload.invalid/", content=(pulled.append(1) or b"x" for _ in range(9))).json() == 0


def test_a_python_that_chdb_cannot_run_on_gets_an_error_and_not_an_abort(monkeypatch):
    monkeypatch.setattr("backtrail.sinks.clickhouse.warehouse.sys", SimpleNamespace(version_info=(3, 99)))
    done = cli("sql", "SELECT 1")
    assert done.status == 2
    assert "does not run on Python 3.99" in done.err


def test_a_full_spool_takes_events_again_once_they_are_delivered(tmp_path, monkeypatch):
    monkeypatch.setattr("backtrail.producers.log.spool.SEGMENT_BYTES", 1000)
    spool = Spool(tmp_path / "full", max_bytes=1000)
    spool.append(b"key", bytes(1000))
    with pytest.raises(OSError, match="max_spool_mb"):
        spool.append(b"key", b"refused")
    reader = SpoolReader(tmp_path / "full", spool.owner)
    assert len(list(reader.batches(False))) == 1
    reader.commit()
    spool.append(b"key", b"taken")
    assert [frame.value for frames in reader.batches(False) for frame in frames] == [b"taken"]


def test_a_reader_ends_its_pass_although_the_agent_keeps_writing(tmp_path):
    spool, read = Spool(tmp_path, 2**20, durable=False), []
    spool.append(b"default/run", b"before")
    reader = SpoolReader(tmp_path, spool.owner)
    for frames in itertools.islice(reader.batches(False), 5):
        read += [frame.value for frame in frames]
        spool.append(b"default/run", b"meanwhile")
    assert read == [b"before"]
    assert [frame.value for frames in reader.batches(False) for frame in frames] == [b"meanwhile"]


def test_wherever_a_time_limit_lands_in_a_tools_call_later_calls_are_recorded_as_steps(module):
    python(module("""
        import itertools, signal, sys
        class TimeLimit(Exception): pass
        def expire(*_): raise TimeLimit
        signal.signal(signal.SIGALRM, expire)
        pay = backtrail.tool(lambda n: n, name="pay", effect=True)
        def after_a_change_of_scope(frame, event, function):
            if event == "c_return" and function.__qualname__ == "ContextVar.set" and next(changes) == place:
                expire()
        with backtrail.run():
            for place in range(12):
                changes = itertools.count()
                try:
                    sys.setprofile(after_a_change_of_scope)
                    pay("cut short")
                except TimeLimit:
                    pass
                sys.setprofile(None)
                pay(place)
    """))  # fmt: skip
    paid = [call["result"] for call in backtrail.Client().run("latest").calls if call["arguments"]["n"] != "cut short"]
    assert paid == list(range(12))


def test_the_spool_folder_is_not_listed_again_for_each_process_that_has_ended(monkeypatch):
    source = """
import backtrail, os, sys
for number in range(int(sys.argv[1])):
    if not os.fork():
        with backtrail.run(number, name="job"): pass
        os._exit(0)
    os.wait()
"""
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda folder, pattern: listings.append(folder.name) or glob(folder, pattern))
    counts = []
    for processes in (2, 8):
        python("-c", source, str(processes))
        listings.clear()
        runs = cli("runs", "--json").json
        counts.append(listings.count("spool"))
    assert (len(runs), counts[1]) == (10, counts[0])
