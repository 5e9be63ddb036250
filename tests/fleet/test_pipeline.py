"""The contract that both engines keep, and the fleet's commands."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from io import BytesIO

import fastavro
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

import backtrail
from backtrail.common.kafka import Outgoing, Sender, client_config
from backtrail.deployment import open_deployment
from backtrail.schemas.bodies import Observation, Task
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import partition_of
from backtrail.schemas.wire import codec
from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.sinks.store.run_store import folder_of
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.policy import floor_group_of
from infra import tools
from infra.chaos import Chaos, discrepancies
from infra.native import NativeStack, free_port
from tests import faults
from tests.golden.surface import fields, listed_fields
from tests.support import ROOT, Chain, cli, eventually, objects_of, program, python, spool

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]


def get(url):
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def metric(port, name):
    found = re.search(rf"^{name} (\S+)", get(f"http://127.0.0.1:{port}/metrics")[1], re.MULTILINE)
    return float(found[1]) if found else -1


def send(fleet, raws, topic=None):
    Sender(fleet.settings).send(
        Outgoing(topic or fleet.topics.events("default"), str(codec.decode(raw).key).encode(), raw) for raw in raws
    )


def small_run(name, tenant="default", close=True):
    chain = Chain(StreamKey(tenant, name))
    chain.emit(Task("agent"))
    chain.emit(Observation("clock", source="clock"))
    if close:
        chain.close()
    return chain


def violations(fleet):
    return [json.loads(record.value()) for record in fleet.records(fleet.topics.violations)]


def test_every_invariant_is_caught_and_every_near_miss_is_not(make_fleet, engine):
    fleet = make_fleet(IDLE_S="3")
    fleet.worker(engine)
    planted = faults.plant_all()
    assert backtrail.flush(30)
    fleet.run("ship")
    eventually(lambda: fleet.count("runs WHERE state != 'open'") >= sum(":" not in run_id for run_id in planted))
    faults.audit_without_grace()
    eventually(lambda: faults.found(planted) == faults.expected(planted))
    paged = {(alert["run_id"], alert["code"]) for alert in violations(fleet)}
    assert paged == {
        (run_id, code)
        for run_id, codes in faults.expected(planted).items()
        for code in codes
        if code not in faults.QUIET
    }


def test_bad_records_become_dead_letters_and_block_nothing(fleet, engine):
    topic, good = fleet.topics.events("default"), small_run("good")
    admin = AdminClient(client_config(fleet.settings))
    larger = [ConfigEntry("max.message.bytes", "4000000", incremental_operation=AlterConfigOpType.SET)]
    next(
        iter(admin.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=larger)]).values())
    ).result()
    key, misfiled = b"default/good", small_run("misfiled").raw
    bad = [b"not avro", None, b"\xc3\x01" + bytes(40), good.raw[0][:-9], good.raw[0] + bytes(2_000_000), *misfiled]
    Sender(fleet.settings).send(Outgoing(topic, key, value) for value in (*bad, *good.raw))
    port = free_port()
    fleet.worker(engine, "--listen", str(port))
    eventually(lambda: fleet.count("runs WHERE state = 'sealed' AND run_id = 'good'"))
    reasons = sorted(letter["reason"].split(":")[0].split(" 0")[0] for letter in cli("dead-letters", "--json").json)
    assert reasons == ["oversized event", *["undecodable event"] * 3, "unknown schema", *["wrong key"] * 3]
    assert metric(port, "backtrail_dead_letters_total") == 8
    assert fields(cli("dead-letters", "--json").json) == listed_fields("dead-letters")
    assert fields(cli("ship", "--json").json) == listed_fields("ship")
    assert "8 dead letters; 3 sent back" in cli("dead-letters", "--redrive").out
    eventually(lambda: fleet.count("runs WHERE state = 'sealed' AND run_id = 'misfiled'"))


def test_an_outage_is_back_pressure_and_a_successor_reads_from_the_floor(fleet, engine):
    port, slow = free_port(), small_run("slow", close=False)
    worker = fleet.worker(engine, "--listen", str(port))
    send(fleet, slow.raw)
    eventually(lambda: metric(port, "backtrail_open_runs") == 1)
    fleet.stack.stop("minio")
    send(fleet, small_run("waiting").raw)
    eventually(lambda: get(f"http://127.0.0.1:{port}/readyz")[0] == 503)
    assert "object store" in get(f"http://127.0.0.1:{port}/readyz")[1]
    assert get(f"http://127.0.0.1:{port}/healthz")[0] == 200
    assert cli("doctor").status == 4
    fleet.stack.start("minio")
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 1)
    time.sleep(3)  # the engine commits its own offsets, past the run that is still open
    worker.kill()
    slow.close()
    send(fleet, slow.raw[-1:])
    fleet.worker(engine)
    eventually(lambda: fleet.count("runs WHERE state = 'sealed' AND events = 3") == 2)
    assert cli("verify", "slow").status == 0


def test_chaos_loses_nothing_and_the_oracle_can_fail(stack, engine, tmp_path):
    chaos = Chaos(stack, tmp_path, engine, seed=7, events=8000)
    with chaos.fleet as fleet:
        assert chaos.run(rounds=1) == []
        assert chaos.spooled() >= 8000
    first, second, third = (
        row["run_id"] for row in fleet.query("SELECT run_id FROM runs WHERE state = 'sealed' LIMIT 3")
    )
    deployment = open_deployment(fleet.settings)
    with deployment.warehouse() as warehouse:
        warehouse.command(
            f"ALTER TABLE event_rows DELETE WHERE run_id = '{first}' AND seq = 2 SETTINGS mutations_sync = 2"
        )
        warehouse.command(
            f"INSERT INTO event_rows SELECT * REPLACE ('again' AS writer) FROM event_rows WHERE run_id = '{second}' LIMIT 1"
        )
    for name in list(deployment.blobs.objects(folder_of(StreamKey("default", third)))):
        deployment.blobs.delete(name)
    problems = "\n".join(discrepancies(fleet, chaos.ledgers, chaos.killed))
    assert f"{first}: ClickHouse lacks 1" in problems
    assert f"{second}: events are miscounted" in problems
    assert third in problems


AGENT = """
    import os, sys, multiprocessing
    @backtrail.tool
    def echo(value): return value
    @backtrail.agent
    def agent(value): return len(echo(value))
"""


def test_a_run_made_while_kafka_is_down_arrives_afterwards(make_fleet, module):
    fleet = make_fleet(FLUSH_S="0.5")
    fleet.stack.stop("kafka")
    done = python(module(AGENT + "    print(agent('offline'), backtrail.flush(0.2))"))
    assert done.out == "7 False\n"
    assert list(fleet.settings.spool_folder.glob("*.spool"))
    assert cli("ship").status == 4
    fleet.stack.start("kafka")
    fleet.worker()
    python(
        module(AGENT + "    agent('later'); assert backtrail.flush(60); import time; time.sleep(1)")
    )  # it adopts the orphan
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 2)
    assert not list(fleet.settings.spool_folder.glob("*.spool"))


def test_forked_children_and_large_payloads_arrive_whole(fleet, module):
    fleet.worker()
    source = """
    agent("before the fork")
    children = [multiprocessing.get_context("fork").Process(target=lambda: (agent("child"), backtrail.flush(30))) for _ in range(3)]
    [child.start() for child in children]; [child.join() for child in children]
    agent(os.urandom(3_000_000).hex()); assert backtrail.flush(60)
    """
    python(module(AGENT + source))
    eventually(lambda: fleet.count("runs WHERE state = 'sealed' AND violations = 0") == 5)
    assert cli("replay", "latest", "--json").json["outcome"] == 6_000_000


def test_a_stock_avro_reader_decodes_a_kafka_value_and_partitions_agree_with_murmur2(fleet):
    send(fleet, [raw for number in range(12) for raw in small_run(f"run{number}" * (number % 4 + 1)).raw])
    schema = fastavro.parse_schema(json.loads(codec.schema_text()))
    for record in fleet.records(fleet.topics.events("default")):
        event = fastavro.schemaless_reader(BytesIO(record.value()[10:]), schema, None, True)
        assert record.key().decode() == f"default/{event['run_id']}"
        assert event["body"][0].startswith("backtrail.")
        assert record.partition() == partition_of(record.key(), 4)


def test_a_java_producer_on_the_stock_libraries_makes_a_run_that_verifies(fleet):
    fleet.worker()
    schema, source = ROOT / "backtrail/schemas/event.v1.avsc", ROOT / "examples/java/Produce.java"
    command = [
        program("java"),
        "-cp",
        tools.kafka_classpath(),
        source,
        schema,
        fleet.settings.kafka,
        fleet.topics.events("default"),
    ]
    run_id = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'"))
    done = cli("replay", run_id, "--json")
    assert (done.status, done.json["status"], done.json["outcome"], done.json["calls_served"]) == (
        0,
        "FULL_REPLAY",
        "Take an umbrella.",
        1,
    )


def test_events_that_retention_deletes_first_are_reported_loudly(fleet):
    worker, topic = fleet.worker(), fleet.topics.events("default")
    send(fleet, small_run("same").raw)
    eventually(lambda: fleet.count("runs"))
    worker.terminate()
    worker.wait()
    send(fleet, small_run("same", close=False).raw)
    doomed = TopicPartition(topic, partition_of(b"default/same", 4), 5)
    admin = AdminClient(client_config(fleet.settings))
    admin.delete_records([doomed])[doomed].result()
    assert "never archived" in cli("doctor").out
    fleet.worker()
    assert eventually(lambda: violations(fleet))[0]["code"] == "EVENTS_EXPIRED"
    assert "DATA LOSS" in (fleet.folder / "fleet.log").read_text()


def test_deleted_events_are_reported_when_kafka_has_forgotten_the_workers(fleet):
    send(fleet, small_run("unseen").raw)
    doomed = TopicPartition(fleet.topics.events("default"), partition_of(b"default/unseen", 4), 3)
    admin = AdminClient(client_config(fleet.settings))
    admin.delete_records([doomed])[doomed].result()
    fleet.worker()
    assert [alert["code"] for alert in eventually(lambda: violations(fleet))] == ["EVENTS_EXPIRED"]


def test_a_log_that_lost_its_end_is_read_again_by_a_worker_and_by_its_successor(make_fleet, stack, engine):
    if not isinstance(stack, NativeStack):
        pytest.skip("this cuts a broker's files, which only the native stack has at hand")
    fleet, port = make_fleet(PARTITIONS="1", SESSION_TIMEOUT_S="6"), free_port()
    worker, topic = fleet.worker(engine, "--listen", str(port)), fleet.topics.events("default")
    segment = stack.folder / "kafka" / f"{topic}-0" / f"{0:020}.log"

    def arrives(*names):
        send(fleet, [raw for name in names for raw in small_run(name).raw])
        return lambda: fleet.count(f"runs WHERE state = 'sealed' AND run_id IN {list(names)}") == len(names)

    eventually(arrives("kept"))
    size = segment.stat().st_size
    eventually(arrives("lost"))
    floors = KafkaLog(fleet.settings, floor_group_of(fleet.settings))
    eventually(lambda: [floor for floor, _ in floors.committed([(topic, 0)]).values()] == [6])
    stack.stop("kafka")
    eventually(lambda: "Kafka" in get(f"http://127.0.0.1:{port}/readyz")[1] and metric(port, "backtrail_blocked") == 1)
    os.truncate(segment, size)
    stack.start("kafka")
    eventually(arrives("first", "second"))
    assert {alert["detail"] for alert in violations(fleet)} == {f"offsets 3 to 5 of {topic}[0] were lost by the broker"}
    worker.terminate()
    worker.wait()
    ((floor, note),) = floors.committed([(topic, 0)]).values()
    arrived = arrives("third", "fourth")
    floors.commit({(topic, 0): (floor + 3, f"{floor + 3} {note.split()[1]}")})  # as if it had read another run there
    fleet.worker(engine)
    eventually(arrived)


def test_a_spool_for_an_absent_topic_holds_up_no_other(fleet, monkeypatch):
    for number, tenant in enumerate(["acme", "default"] * 4):
        spool(small_run(f"run{number}", tenant).raw)
    monkeypatch.setenv("BACKTRAIL_TENANT_TOPICS", "acme")
    done = cli("ship")
    assert (done.status, len(fleet.records(fleet.topics.events("default")))) == (4, 12)
    assert "events.acme" in done.err
    assert cli("init").status == 0
    assert cli("ship", "--json").json == {"events": 12}


def test_init_is_idempotent_and_doctor_names_the_remedy(fleet, monkeypatch):
    assert cli("init").status == cli("doctor").status == 0
    assert "start one with `backtrail process`" in cli("doctor").out
    for setting in ("TOPIC_PREFIX", "S3_BUCKET", "CLICKHOUSE_DATABASE"):
        monkeypatch.setenv(f"BACKTRAIL_{setting}", "absent")
    done = cli("doctor", "--json")
    failed = [check for check in done.json if check["status"] == "failed"]
    assert done.status == 2
    assert {check["subject"] for check in failed} == {"kafka", "object store", "clickhouse"}
    assert all("backtrail init" in check["detail"] for check in failed)


def test_a_tenants_topic_cannot_speak_for_another_tenant(make_fleet):
    fleet = make_fleet(TENANT_TOPICS="acme")
    fleet.worker()
    send(fleet, small_run("forged", "globex").raw, fleet.topics.events("acme"))
    with backtrail.run(tenant="acme"):
        pass
    eventually(lambda: fleet.count("runs WHERE tenant = 'acme' AND state = 'sealed'"))
    assert fleet.records(fleet.topics.manifests("acme"))
    assert not fleet.records(fleet.topics.events("default"))
    assert {
        letter["reason"][:11] for letter in eventually(lambda: cli("dead-letters", "--redrive", "--json").json)
    } == {"wrong topic"}
    assert fleet.count("runs") == 1


def test_an_erased_run_stays_erased_after_late_events_and_both_rebuilds(fleet):
    fleet.worker()
    for person in ("ada@example.com", "bo@example.com"):
        with backtrail.run(task=f"help {person}", subjects=[person]) as run:
            run.outcome = person
        assert backtrail.flush(30)
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 2 and fleet.count("_records") == 6)
    (erased,) = cli("erase", "--subject", "ada@example.com", "--purpose", "her request", "--json").json
    key = StreamKey("default", erased["run_id"])
    late = Chain(key, "late")
    late.emit(Observation("late", source="late"))
    late.close()
    send(
        fleet, [*late.raw, *(m.value() for m in fleet.records(fleet.topics.events("default"))), *small_run("after").raw]
    )
    eventually(lambda: fleet.count("runs WHERE run_id = 'after'"))
    for words in (None, [], ["--from-archive"]):
        if words is not None:
            Warehouse(fleet.settings).drop()
            assert cli("rebuild", *words).status == 0
        assert fleet.query(f"SELECT erased, events, subjects FROM runs WHERE run_id = '{key.run_id}'") == [
            {"erased": True, "events": 0, "subjects": []}
        ]
        assert fleet.count(f"event_rows WHERE run_id = '{key.run_id}'") == 0
        assert [name.split("/")[-1][:7] for name in objects_of(key.run_id)] == ["marker-"]
        assert (cli("verify", key.run_id, "--json").codes, cli("verify", run.id).status) == ({"RUN_ERASED"}, 0)
    latest = {
        m.key(): m.value() for m in fleet.records(fleet.topics.manifests("default")) if key.run_id.encode() in m.key()
    }
    assert list(latest.values()) == [None]
    with open_deployment().warehouse() as warehouse:  # as a stale worker would write it
        warehouse.insert("event_rows", [key._asdict()])
        warehouse.purge([StreamKey("t" * 128, f"replay:{number:0128}:{'0' * 128}") for number in range(300)])
    assert cli("audit", "--json").json["swept"] == 1
    assert fleet.count(f"event_rows WHERE run_id = '{key.run_id}'") == 0


def test_a_planted_violation_reaches_alertmanager_and_secrets_reach_nothing(make_fleet, stack, monkeypatch):
    stack.start("alertmanager")
    secret = "sk-" + os.urandom(16).hex()
    routes = [{"kind": "alertmanager", "url": stack.url("alertmanager")}]
    fleet = make_fleet(ALERTS=json.dumps(routes), CONSOLE_URL="http://localhost:4318", TENANT=f"t{os.urandom(4).hex()}")
    fleet.worker()
    fleet.spawn([sys.executable, "-m", "backtrail", "alerts"])
    with backtrail.run(task=secret) as run:
        backtrail.verdict("tested", True, verifier=f"checker {secret}", evidence=secret)
        backtrail.conclude("shipped", passed=True)

    def alerts():
        return [
            a
            for a in json.loads(get(stack.url("alertmanager") + "/api/v2/alerts")[1])
            if a["labels"]["tenant"] == fleet.settings.tenant
        ]

    (alert,) = eventually(alerts)
    assert (alert["labels"]["alertname"], alert["annotations"]["run_id"]) == ("VERIFICATION_EVIDENCE_DETACHED", run.id)
    assert alert["generatorURL"].endswith(
        f"/runs/{fleet.settings.tenant}/{run.id}#{alert['annotations']['finding_id']}"
    )
    everywhere = [m.value() for topic in fleet.topics.configs(1) for m in fleet.records(topic)]
    everywhere += [
        json.dumps([alert, *(fleet.query(f"SELECT * FROM {t}") for t in ("run_rows", "event_rows"))]).encode()
    ]
    everywhere += [(fleet.folder / "fleet.log").read_bytes()]
    assert not any(secret.encode() in place for place in everywhere)
    assert any(b"[REDACTED:" in place for place in everywhere)


def test_the_compose_file_and_the_alert_rules_are_valid():
    for file in ("docker-compose.yml", "infra/docker-compose.yml"):
        config = subprocess.run(
            [tools.docker_compose(), "-f", ROOT / file, "config", "--format", "json"], capture_output=True, check=True
        )
        services = json.loads(config.stdout)["services"]
        assert [name for name, service in services.items() if "build" in service] == ["init"]
        assert all(
            services[name]["healthcheck"]["test"]
            for name in ("kafka", "clickhouse", "minio", "processor", "alerter", "watcher")
        )
    subprocess.run(
        [program("promtool"), "check", "rules", ROOT / "infra/prometheus-rules.yml"], check=True, capture_output=True
    )
