"""What ordinary operation does to a fleet: stopped containers, lost buckets, large runs, restarts and other framings."""

import json
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.error
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

import backtrail
from backtrail.common.kafka import Outgoing, Sender
from backtrail.deployment import open_deployment
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire import codec
from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.sinks.topics.compacted import CompactedIndex
from backtrail.stream_processors.judgement import alert_of
from backtrail.stream_processors.outputs import FleetOutputs
from tests.fleet.test_pipeline import get, send, small_run
from tests.support import cli, eventually, http_server, python, spool

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]

SERVICE = """
    import os, signal, sys, time
    if sys.argv[1] == "own":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
    print(backtrail.agent(backtrail.current_run_id)(), flush=True)
    time.sleep(60)
"""


def test_a_stopped_container_ships_first_and_ends_as_it_would_have(make_fleet, module):
    fleet, source = make_fleet(FLUSH_S="30"), module(SERVICE)
    Path("file").touch()
    for handler, status, home in (
        ("none", -signal.SIGTERM, "a"),
        ("own", 9, "b"),
        ("none", -signal.SIGTERM, "file/home"),
    ):
        variables = os.environ | {"BACKTRAIL_HOME": home, "TMPDIR": os.getcwd()}
        with subprocess.Popen([sys.executable, source, handler], stdout=subprocess.PIPE, env=variables) as service:
            run_id = service.stdout.readline().strip()
            service.terminate()
        kinds = [
            codec.decode(m.value()).kind for m in fleet.records(fleet.topics.events("default")) if run_id in m.key()
        ]
        assert (service.returncode, kinds[-1:]) == (status, ["CLOSE"])


def test_a_job_that_cannot_reach_kafka_says_what_is_unsent_and_where(module, home):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {"BACKTRAIL_KAFKA": f"127.0.0.1:{silent.getsockname()[1]}", "BACKTRAIL_FLUSH_S": "0.2"}
        done = python(module("backtrail.agent(lambda: 1)()"), env=variables)
    assert re.search(rf"[\d,]+ bytes of events did not reach Kafka. They are in {home}/spool", done.err)


def test_a_refused_topic_holds_up_no_other_tenant_of_the_same_process(fleet, module):
    source = module("""
        for tenant in ("acme", "default"):
            with backtrail.run(tenant=tenant): pass
        print(backtrail.flush(30))
    """)
    assert python(source, env={"BACKTRAIL_TENANT_TOPICS": "acme"}).out == "False\n"
    arrived = [codec.decode(m.value()) for m in fleet.records(fleet.topics.events("default"))]
    assert [(event.key.tenant, event.kind) for event in arrived if not event.key.is_record][-1] == ("default", "CLOSE")
    done = cli("doctor")
    assert (done.status, "failed   spool" in done.out) == (2, True)


def test_runs_sent_before_their_tenant_had_its_own_topic_can_be_redriven(make_fleet):
    fleet = make_fleet(TENANT_TOPICS="acme")
    fleet.worker()
    send(fleet, small_run("early", "acme").raw)
    eventually(lambda: "3 sent back" in cli("dead-letters", "--redrive").out)
    eventually(lambda: fleet.count("runs WHERE run_id = 'early' AND state = 'sealed'"))


def test_a_waiting_run_is_kept_alive_and_a_worker_stays_within_its_memory(make_fleet, module, engine):
    fleet = make_fleet(IDLE_S="3", MEMORY_MB="384")
    python(
        module("""
        import base64, os
        fetch = backtrail.tool(lambda: base64.b64encode(os.urandom(7_500_000)).decode())
        with backtrail.run(): [len(fetch()) for _ in range(16)]
        assert backtrail.flush(120)
    """)
    )
    with backtrail.run() as waiting:
        worker = fleet.worker(engine)
        eventually(lambda: fleet.count(f"runs WHERE run_id = '{waiting.id}'"))
        time.sleep(6)
        assert fleet.count(f"run_rows WHERE run_id = '{waiting.id}' AND state != 'open'") == 0
    eventually(lambda: fleet.count(f"runs WHERE run_id = '{waiting.id}' AND state = 'sealed'"))
    eventually(lambda: fleet.count("runs WHERE has(codes, 'RUN_TOO_LARGE') AND events > 300"))
    assert int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1]) < 384 * 1024


def test_an_emptied_bucket_is_noticed_and_restored_and_an_erased_run_does_not_return(fleet):
    worker = fleet.worker()
    send(fleet, [raw for name in ("kept", "held", "erased") for raw in small_run(name).raw])
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 3)
    cli("hold", "held"), cli("erase", "erased")
    eventually(lambda: " 0 events not yet archived" in cli("doctor").out)
    worker.terminate(), worker.wait()
    blobs = open_deployment().blobs
    for name in list(blobs.objects("")):
        blobs.delete(name)
    assert "lacks 3 of the newest 3 runs" in cli("doctor").out
    assert (cli("rebuild").status, fleet.count("runs WHERE NOT intact")) == (1, 2)
    Warehouse(fleet.settings).drop()
    assert cli("rebuild", "--store").status == 0
    assert fleet.count("runs WHERE intact AND NOT erased") == 2
    assert (cli("verify", "kept").status, cli("verify", "erased", "--json").codes) == (0, {"RUN_ERASED"})
    assert open_deployment().store.load(StreamKey("default", "held")).held


def test_doctor_fails_while_a_worker_is_blocked(make_fleet):
    fleet = make_fleet()
    fleet.spawn(
        [sys.executable, "-m", "backtrail", "process", "--engine", "confluent"], {"BACKTRAIL_S3_SECRET_KEY": "wrong"}
    )
    send(fleet, small_run("waiting").raw)
    eventually(lambda: "1 running, and 3 events have waited over 8 s" in cli("doctor").out)


def test_an_alert_survives_a_restart_of_either_side_and_two_alerters_tell_it_once(make_fleet, stack):
    stack.start("alertmanager")
    with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
        routes = [{"kind": "alertmanager", "url": stack.url("alertmanager")}, {"kind": "slack", "url": url}]
        fleet, tenant = make_fleet(ALERTS=json.dumps(routes)), os.urandom(4).hex()
        found = [{"id": f"f{number}", "code": "DUPLICATE_COMMIT"} for number in range(20)]
        FleetOutputs(fleet.settings).alerts([alert_of(StreamKey(tenant, "run"), "", "firing", each) for each in found])
        assert len({record.partition() for record in fleet.records(fleet.topics.violations)}) == 1
        alerter = fleet.spawn([sys.executable, "-m", "backtrail", "alerts"])
        eventually(lambda: seen and tenant in get(stack.url("alertmanager") + "/api/v2/alerts")[1])
        alerter.terminate(), alerter.wait()
        stack.stop("alertmanager"), stack.start("alertmanager")
        for _ in range(2):
            fleet.spawn([sys.executable, "-m", "backtrail", "alerts"])
        eventually(lambda: "20 open" in get(stack.url("alertmanager") + "/api/v2/alerts")[1])
    assert len(seen) == 1


def test_one_look_at_a_manifest_does_not_read_the_whole_partition(make_fleet):
    fleet = make_fleet(PARTITIONS="1")
    topic, key = fleet.topics.manifests("default"), StreamKey("default", "wanted")
    sender = Sender(fleet.settings)
    sender.send(Outgoing(topic, b"default/other%d/sha" % number, b"old") for number in range(10_000))
    time.sleep(0.01)
    near_ms = time.time_ns() // 10**6
    sender.send([Outgoing(topic, b"default/wanted/sha", b"manifest")])
    index = CompactedIndex(Path("index.db").absolute(), fleet.log())
    assert index.lookup(topic, key, near_ms) == {"default/wanted/sha": b"manifest"}
    assert sqlite3.connect("index.db").execute("SELECT count(*) FROM entries").fetchone() == (0,)


def test_events_framed_for_a_registry_are_read_by_stock_readers_and_hash_the_same(make_fleet):
    schemas = []

    def registry(handler, body):
        path = handler.path.partition("?")[0]
        if path.startswith("/associations"):  # the stock reader asks; a registry without that feature answers so
            return handler.reply({"error_code": 404, "message": "not found"}, 404)
        text = json.loads(body)["schema"] if body else None
        if path.endswith("/versions") and text not in schemas:
            schemas.append(text)
        number = schemas.index(text) + 1 if text in schemas else int(path.rpartition("/")[2]) if text is None else 0
        if not 0 < number <= len(schemas):
            return handler.reply({"error_code": 40403, "message": "not found"}, 404)
        return handler.reply({"id": number, "schema": schemas[number - 1], "subject": "s", "version": number})

    with http_server(registry) as (url, _):
        fleet, framed, plain = make_fleet(SCHEMA_REGISTRY_URL=url), small_run("framed"), small_run("plain")
        topic = fleet.topics.events("default")
        spool(framed.raw), cli("ship")
        values = [record.value() for record in fleet.records(topic)]
        read = AvroDeserializer(SchemaRegistryClient({"url": url}))
        assert [read(value, SerializationContext(topic, MessageField.VALUE))["seq"] for value in values] == [0, 1, 2]
        Path("event.avro").write_bytes(values[1])
        query = f"SELECT run_id, seq FROM file('event.avro', AvroConfluent, 'run_id String, seq Int64') SETTINGS format_avro_schema_registry_url = '{url}'"
        assert python("-c", "import chdb, sys; print(chdb.query(sys.argv[1]), end='')", query).out == '"framed",1\n'
        send(fleet, plain.raw)
        fleet.worker()
        eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 2)
        assert [event.raw for event in open_deployment().store.load(framed.writer.key).events] == framed.raw


def test_the_printed_tables_can_be_applied_and_a_read_only_user_can_query(fleet, monkeypatch):
    fleet.worker()
    with closing(Warehouse(fleet.settings)) as warehouse:
        warehouse.drop()
    script = cli("init", "--print", "clickhouse").out.partition("-- Roles")[0]
    address, database = fleet.settings.clickhouse_url, fleet.settings.clickhouse_database
    for number, statement in enumerate(filter(str.strip, script.split(";\n"))):
        urllib.request.urlopen(f"{address}/?{f'database={database}' * (number > 0)}", statement.encode()).close()
    send(fleet, [raw for number in range(150) for raw in small_run(f"{number:064}").raw])
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 150)
    assert "migration" not in cli("doctor").out
    monkeypatch.setenv("BACKTRAIL_CLICKHOUSE_URL", address.replace("//", "//reader:x@"))
    assert cli("sql", "SELECT count() AS n FROM runs", "--json").json == [{"n": 150}]
    assert len(cli("impact", "clock", "--json").json) == 150
    monkeypatch.setenv("BACKTRAIL_TENANT", "acme")
    assert "only by row policies" in cli("sql", "SELECT * FROM runs").err
