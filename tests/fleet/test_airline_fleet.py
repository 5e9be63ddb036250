"""The 200 airline runs on real Kafka, MinIO and ClickHouse."""

import json
from collections import Counter
from datetime import UTC, datetime

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from backtrail import Client
from backtrail.common.kafka import Outgoing, Sender, client_config
from backtrail.deployment import open_deployment
from backtrail.replay.host.runner import replay
from backtrail.replay.plan import Plan
from backtrail.schemas.wire.codec import decode
from backtrail.settings import load_settings
from backtrail.sinks.clickhouse.warehouse import Warehouse
from infra.native import free_port
from tests.conftest import record_airline
from tests.fleet.test_pipeline import metric
from tests.support import cli, eventually

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]
VIEWS = (
    "runs",
    "events",
    "edges",
    "findings",
    "replays",
    "replay_quality",
    "model_calls",
    "side_effects",
    "tool_calls",
    "access_log",
)


def answers(query):
    return {view: sorted(json.dumps(row) for row in query(f"SELECT * FROM {view}")) for view in VIEWS}


def differences(one, other):
    """Only the rows that differ, since a failure that prints thousands hides them."""
    sides = {view: (Counter(one[view]), Counter(other[view])) for view in VIEWS}
    return {view: (list(a - b)[:5], list(b - a)[:5]) for view, (a, b) in sides.items() if a != b}


def test_four_producers_through_two_workers_give_the_embedded_answers(fleet, engine, tmp_path):
    ports = [free_port(), free_port()]
    for port in ports:
        fleet.worker(engine, "--listen", str(port))
    outcomes = record_airline(tmp_path, fleet.environment)
    fleet.run("ship")
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 200)
    assert {row["run_id"] for row in fleet.query("SELECT run_id FROM runs")} == set(outcomes)
    assert fleet.query("SELECT sum(model_calls) AS n, sum(violations) AS bad FROM runs") == [{"n": 2454, "bad": 0}]
    assert all(metric(port, "backtrail_runs_total") > 20 for port in ports)

    embedded = open_deployment(load_settings({"BACKTRAIL_HOME": str(tmp_path / "embedded")}))
    with embedded.journal.spooling() as sink:
        for record in fleet.records(fleet.topics.events("default")):
            sink(record.key(), record.value(), False)
    embedded.catch_up()
    with embedded.warehouse() as warehouse:
        assert differences(answers(fleet.query), answers(warehouse.query)) == {}


def load(fleet, airline_recording):
    """The recorded runs' events, interleaved as a busy fleet would send them."""
    recorded = open_deployment(load_settings({"BACKTRAIL_HOME": str(airline_recording.home)})).store
    events = sorted(
        (event for key in recorded.keys("default") for event in recorded.load(key).events), key=lambda event: event.seq
    )
    for part in (events[: len(events) // 2], events[len(events) // 2 :]):
        middle = datetime.now(UTC)
        Sender(fleet.settings).send(Outgoing(fleet.topics.events("default"), str(e.key).encode(), e.raw) for e in part)
    worker = fleet.worker()
    eventually(
        lambda: (
            fleet.count("runs WHERE state = 'sealed'") == 200 and fleet.count("_records WHERE kind = 'DOCUMENT'") >= 2
        )
    )
    return worker, middle


def test_runs_replay_with_no_events_topic_no_clickhouse_and_compacted_manifests(fleet, airline_recording):
    worker, _ = load(fleet, airline_recording)
    worker.terminate()
    assert worker.wait() == 0
    admin, manifests = AdminClient(client_config(fleet.settings)), fleet.topics.manifests("default")
    eager = {"segment.ms": "200", "min.cleanable.dirty.ratio": "0", "max.compaction.lag.ms": "200"}
    entries = [ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET) for name, value in eager.items()]
    next(
        iter(
            admin.incremental_alter_configs([ConfigResource("topic", manifests, incremental_configs=entries)]).values()
        )
    ).result()
    sender, originals = Sender(fleet.settings), fleet.records(manifests)
    sender.send(Outgoing(manifests, m.key(), m.value(), m.partition()) for m in originals)

    def compacted():
        sender.send(Outgoing(manifests, b"roll", b"", partition) for partition in range(4))
        return sum(m.key() != b"roll" for m in fleet.records(manifests)) == len({m.key() for m in originals})

    eventually(compacted)
    next(iter(admin.delete_topics([fleet.topics.events("default")]).values())).result()
    fleet.stack.stop("clickhouse")

    deployment = open_deployment()
    for run_id, outcome in airline_recording.outcomes.items():
        run = deployment.reader.verify(deployment.reader.resolve(run_id))
        report = replay(run, Plan(), deployment.settings).report
        assert (report.status, report.outcome, report.exit_status, run.signed) == ("FULL_REPLAY", outcome, 0, True)
    logical = cli("replay", run_id[:10], "--agent", "airline_agent:support", "--json")
    assert (logical.status, logical.json["status"], logical.json["outcome"]) == (0, "FULL_REPLAY", outcome)
    assert cli("sql", "SELECT 1").status == 4


def test_each_kind_of_rebuild_restores_the_same_answers_and_alerts_nobody(fleet, airline_recording, monkeypatch):
    worker, middle = load(fleet, airline_recording)
    assert cli("demo").status == 0
    assert cli("replay", "--where", "agent = 'support' AND events < 24").status == 0
    kinds = [decode(record.value()).kind for record in fleet.records(fleet.topics.events("default"))]
    eventually(
        lambda: (fleet.count("replays"), fleet.count("access_log")) == (kinds.count("REPLAY"), kinds.count("ACCESS"))
    )
    worker.terminate()
    worker.wait()
    before, alerts = answers(fleet.query), len(fleet.records(fleet.topics.violations))
    assert before["replays"]
    assert before["findings"]
    assert alerts == 2

    for words in ([], ["--from-archive"]):
        Warehouse(fleet.settings).drop()
        assert cli("rebuild", *words, "--json").json["runs"] == 220
        assert differences(answers(fleet.query), before) == {}

    monkeypatch.setenv("BACKTRAIL_CLICKHOUSE_DATABASE", fleet.settings.clickhouse_database)
    beside = f"{fleet.settings.clickhouse_database}_beside"
    rebuilt = cli("rebuild", "--since", middle.isoformat(), "--database", beside, "--json").json
    assert 100 < rebuilt["runs"] < 220  # it entered most runs in their middle, and missed the shortest
    partial = answers(lambda sql: fleet.query(sql.replace("FROM ", f"FROM {beside}.")))
    assert partial["findings"] == before["findings"]
    assert set(partial["runs"]) < set(before["runs"])
    assert len(fleet.records(fleet.topics.violations)) == alerts


def test_an_address_finds_its_conversations_on_the_fleet(make_fleet, airline_recording, data):
    load(fleet := make_fleet(FINGERPRINT_KEY="the key that the fleet shares"), airline_recording)
    conversations = json.loads((data / "trajectories/tau-bench/gpt-4o-airline.json").read_text())
    assert fleet.count("word_rows FINAL") == 200
    for term in ("mia.li3818@example.com", "BOH180"):
        holders = {at for at, each in enumerate(conversations) if term in json.dumps(each["traj"][1:])}
        hits = cli("search", term, "--json").json
        assert {Client().run(hit["run_id"]).task["task"]["index"] for hit in hits} == holders != set()
