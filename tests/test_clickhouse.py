"""Inserts into ClickHouse, and what differs with replicas.

The engine is real. It cannot be a working replica, so a server that is down, old or short of a quorum is a proxy that
says so in ClickHouse's words. tests/fleet/test_replicas.py joins real replicas through ZooKeeper.
"""

import json
import logging
import random
import re
import urllib.request
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

import pytest

from backtrail.errors import ServiceError
from backtrail.operations.clickhouse_checks import judge_replica
from backtrail.queries.filters import RunFilter, Selection
from backtrail.queries.runs import find_runs
from backtrail.schemas.keys import StreamKey
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.replicas import Quorum, current_tables, writing_urls
from backtrail.sinks.clickhouse.warehouse import TABLES, Warehouse
from backtrail.stream_processors import outputs
from backtrail.stream_processors.rows import Judged, bare_run_row
from backtrail.stream_processors.warehouse_outputs import write_rows
from backtrail.stream_processors.word_index import WordHasher
from infra.native import NativeStack
from tests.support import http_server

pytestmark = pytest.mark.xdist_group("clickhouse")
TOO_FEW_LIVE_REPLICAS, UNKNOWN_STATUS_OF_INSERT, TABLE_IS_READ_ONLY, UNKNOWN_SETTING = 285, 319, 242, 115


@pytest.fixture(scope="module")
def engine_url(tmp_path_factory):
    stack = NativeStack(tmp_path_factory.mktemp("services"))
    try:
        stack.start("clickhouse")
        yield stack.url("clickhouse")
    finally:
        stack.stop()


@pytest.fixture
def settings(engine_url):
    return Settings(clickhouse_url=engine_url, clickhouse_database=f"t{uuid4().hex}")


@pytest.fixture
def warehouse(settings):
    with closing(Warehouse(settings)) as warehouse:
        warehouse.migrate()
        yield warehouse


@pytest.fixture
def proxy(engine_url):
    """Starts a server in front of the engine. `refuses` gives an error code for an insert's settings, or None."""

    def start(refuses=lambda _: None, rewrite=lambda body: body):
        server = SimpleNamespace(refuses=refuses, inserts=[])

        def respond(handler, body):
            options = dict(parse_qsl(urlsplit(handler.path).query))
            if "async_insert" in options:
                server.inserts.append(options)
                if code := server.refuses(options):
                    error = f"Code: {code}. DB::Exception: refused".encode()
                    return handler.reply(error, 500, {"X-ClickHouse-Exception-Code": str(code)})
            with urllib.request.urlopen(engine_url + handler.path, rewrite(body)) as answer:
                return handler.reply(answer.read())

        server.url = servers.enter_context(http_server(respond))[0]
        return server

    with ExitStack() as servers:
        yield start


def at(settings, url, *replicas):
    return settings.model_copy(update={"clickhouse_url": url, "clickhouse_replicas": replicas})


def words(*numbers, run_id="run"):
    return [{"tenant": "default", "run_id": run_id, "version": 1, "words": numbers}]


def run_ids(warehouse, table="word_rows"):
    return [row["run_id"] for row in warehouse.query(f"SELECT run_id FROM {table} FINAL ORDER BY run_id")]


def definitions(warehouse):
    sql = "SELECT name, create_table_query AS text FROM system.tables WHERE database = currentDatabase()"
    return {row["name"]: row["text"].replace(warehouse.database, "") for row in warehouse.query(sql)}


def test_the_current_tables_are_what_the_migrations_make_and_the_migrations_leave_them_alone(warehouse, settings):
    """If this fails after a new migration, make the same change in sinks/clickhouse/current_tables.sql."""
    migrated = definitions(warehouse)
    warehouse.drop()
    urllib.request.urlopen(settings.clickhouse_url, f"CREATE DATABASE {warehouse.database}".encode()).close()
    for statement in current_tables():
        warehouse.command(statement)
    assert definitions(warehouse) == {table: migrated[table] for table in TABLES}
    warehouse.migrate()
    assert definitions(warehouse) == migrated


def fixing_deduplication(body):
    """The answer of a server whose profile bars the user from changing the setting."""
    fixed = b"(SELECT name, value, readonly OR name = 'deduplicate_insert' AS readonly FROM system.settings)"
    return body.replace(b"system.settings", fixed)


@pytest.mark.parametrize("server", ["plain", "with replicas", "with the setting fixed"])
def test_a_repeated_insert_is_not_dropped_by_a_server_that_deduplicates(warehouse, settings, proxy, server):
    warehouse.command("ALTER TABLE word_rows MODIFY SETTING non_replicated_deduplication_window = 100")
    url = proxy(rewrite=fixing_deduplication).url if "fixed" in server else settings.clickhouse_url
    with closing(Warehouse(at(settings, url, *[url] * ("replicas" in server)))) as writer:
        for number in (7, 8, 7):
            writer.insert("word_rows", words(number))
    assert warehouse.query("SELECT words FROM word_rows FINAL") == [{"words": [7]}]


@pytest.mark.parametrize("has_replicas", [False, True])
def test_a_run_whose_words_were_forgotten_and_indexed_again_is_found(warehouse, settings, has_replicas):
    warehouse.command("ALTER TABLE word_rows MODIFY SETTING non_replicated_deduplication_window = 100")
    key, hashed = StreamKey("default", "run"), WordHasher(b"key").hashed("default", [b"kettle"])
    judged = Judged(key, bare_run_row(key, "sealed", 1, []) | {"word_key": hashed.key_id}, words=hashed)

    def holders():
        return [row["run_id"] for row in find_runs(warehouse, Selection(None, RunFilter(), words=hashed), 9)]

    with closing(Warehouse(at(settings, settings.clickhouse_url, *[settings.clickhouse_url] * has_replicas))) as writer:
        write_rows(writer, [judged])
        writer.forget_words([key])
        assert holders() == []
        write_rows(writer, [judged])
    assert holders() == ["run"]


def test_a_server_older_than_26_2_is_not_sent_the_setting_that_it_lacks(warehouse, settings, proxy):
    older = b"(SELECT * FROM system.settings WHERE name != 'deduplicate_insert')"
    server = proxy(
        refuses=lambda options: UNKNOWN_SETTING if "deduplicate_insert" in options else None,
        rewrite=lambda body: body.replace(b"system.settings", older),
    )
    with closing(Warehouse(at(settings, server.url))) as writer:
        writer.insert("word_rows", words(7))
    assert (run_ids(warehouse), server.inserts[0]["insert_deduplicate"]) == (["run"], "0")


def lacking_a_quorum(code):
    return lambda options: None if options.get("insert_quorum", "0") == "0" else code


@pytest.mark.parametrize("code", [TOO_FEW_LIVE_REPLICAS, UNKNOWN_STATUS_OF_INSERT])
def test_a_pair_goes_on_with_one_replica_says_so_and_returns_to_both(warehouse, settings, proxy, caplog, code):
    server, clock = proxy(), SimpleNamespace(now_s=0)
    pair = at(settings, server.url, server.url, "http://other.invalid")
    quorum = Quorum(pair, lambda: clock.now_s)
    with closing(Warehouse(pair, quorum=quorum)) as writer, caplog.at_level(logging.INFO, "backtrail"):
        writer.insert("word_rows", words(run_id="a"))
        server.refuses = lacking_a_quorum(code)
        writer.insert("word_rows", words(run_id="b"))
        writer.insert("word_rows", words(run_id="c"))
        server.refuses, clock.now_s = lambda _: None, 31
        writer.insert("word_rows", words(run_id="d"))
    assert run_ids(warehouse) == ["a", "b", "c", "d"]
    assert [options["insert_quorum"] for options in server.inserts] == ["2", "2", "0", "0", "2"]
    assert quorum.inserts_on_one_replica == 2
    assert [re.findall(r"writing to (\w+)", message) for message in caplog.messages] == [["one"], ["both"]]


def test_three_replicas_never_write_without_a_majority(warehouse, settings, proxy):
    server = proxy(lacking_a_quorum(TOO_FEW_LIVE_REPLICAS))
    three = at(settings, server.url, server.url, "http://second.invalid", "http://third.invalid")
    with closing(Warehouse(three)) as writer, pytest.raises(ServiceError, match="too few replicas"):
        writer.insert("word_rows", words(7))
    assert run_ids(warehouse) == []


def test_a_worker_writes_to_whichever_replica_is_up_and_fails_when_neither_is(warehouse, settings, proxy, monkeypatch):
    def write(run_id):
        row = {"tenant": "default", "run_id": run_id, "version": 1}
        worker.rows([Judged(StreamKey("default", run_id), row)])

    monkeypatch.setattr(outputs, "Sender", lambda _: None)
    down, alone = lambda _: TABLE_IS_READ_ONLY, lacking_a_quorum(TOO_FEW_LIVE_REPLICAS)
    first, second = proxy(down), proxy(alone)
    worker = outputs.FleetOutputs(at(settings, first.url, first.url, second.url))
    write("a")
    first.refuses, second.refuses = alone, down
    write("b")
    first.refuses = down
    with pytest.raises(ServiceError, match=f"{first.url[7:]}.*{second.url[7:]}"):
        write("c")
    assert (run_ids(warehouse, "run_rows"), worker.quorum.inserts_on_one_replica) == (["a", "b"], 2)


def test_a_worker_keeps_its_own_user_on_another_replica():
    replicas = ("https://admin:secret@a.invalid:8443", "http://admin:secret@b.invalid:8443")
    settings = Settings(clickhouse_url="https://worker:word@a.invalid:8443", clickhouse_replicas=replicas)
    assert writing_urls(settings) == ["https://worker:word@a.invalid:8443", "https://worker:word@b.invalid:8443"]


@pytest.mark.parametrize(
    ("change", "status", "words_said"),
    [
        ({}, "ok", "replica a"),
        ({"tables": 0}, "failed", "not replicated"),
        ({"is_read_only": 1}, "failed", "read-only"),
        ({"replicas": 3}, "warning", "have 3 replicas"),
        ({"delay_s": 600}, "warning", "600 s behind"),
        ({"lost_parts": 4}, "warning", "rebuild --from-archive"),
    ],
)
def test_doctor_names_what_is_wrong_with_a_replica(change, status, words_said):
    healthy = {"tables": len(TABLES), "is_read_only": 0, "replicas": 2, "delay_s": 0, "lost_parts": 0}
    check = judge_replica("a", healthy | change, 2)
    assert (check.status, words_said in check.detail) == (status, True)


def test_a_mean_or_a_sum_does_not_depend_on_the_order_in_which_rows_were_stored(warehouse):
    """Otherwise a rebuild would change a figure. This mean lies just between two roundings."""
    rng, micros = random.Random(1), [307, 411, 463, 479, 487, 521, 571, 597]
    replays, runs = [], []
    for group in range(60):
        for place, each in enumerate(rng.sample(micros, len(micros))):
            name, body = (
                f"{group:02}-{place}",
                json.dumps({"release": str(group), "status": "FULL_REPLAY"} | {"cpu_us": each, "latency_us": each}),
            )
            replays.append(f"('{name}', '{name}', 'REPLAY', '{body}')")
            runs.append(f"('{name}', '{group}', {each / 10**4})")
    warehouse.command(f"INSERT INTO record_rows (run_id, name, kind, body) VALUES {', '.join(replays)}")
    warehouse.command(f"INSERT INTO run_rows (run_id, session, cost_usd) VALUES {', '.join(runs)}")
    means = (
        "SELECT DISTINCT replay_cost_cpu_ms AS cpu, replay_latency_ms AS latency FROM replay_quality WHERE replays > 0"
    )
    assert warehouse.query(means) == [pytest.approx({"cpu": 0.4795, "latency": 0.4795}, abs=0.00051)]
    assert warehouse.query("SELECT DISTINCT cost_usd FROM sessions") == [{"cost_usd": pytest.approx(0.3836)}]
