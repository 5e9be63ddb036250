"""The processor's judgement: each invariant, and its independence of delivery."""

import random
import threading
from collections import Counter
from itertools import compress

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

import backtrail
from backtrail.deployment import open_deployment
from backtrail.errors import ServiceError
from backtrail.evidence.gathering import StreamStatus, gather
from backtrail.producers.log.writer import Content
from backtrail.schemas.bodies import Observation, Outcome, SideEffect, Task, ToolAction
from backtrail.schemas.events import EdgeKind, link
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Record
from backtrail.schemas.wire.bundle import Bundle
from backtrail.schemas.wire.codec import decode
from backtrail.stream_processors.processor import Policy, Processor
from tests import faults
from tests.support import Chain, cli, reencoded, spool, sql, verified


@pytest.fixture
def impatient(monkeypatch):
    """This process lives on, so only idleness can make its unclosed runs abandoned."""
    monkeypatch.setenv("BACKTRAIL_IDLE_S", "0.001")


def test_every_invariant_is_caught_and_every_near_miss_is_not(impatient):
    planted = faults.plant_all()
    assert cli("audit", "--across-runs").status == 1
    found = faults.found(planted)
    assert {(name, run_id): found.get(run_id, set()) for run_id, (name, _) in planted.items()} == {
        (name, run_id): codes for run_id, (name, codes) in planted.items()
    }
    findings = sql("SELECT * EXCEPT found_by FROM findings ORDER BY finding_id")
    assert all(finding["remedy"].endswith(".") and finding["event_ids"] for finding in findings)
    assert cli("audit").status == 1
    assert cli("rebuild").status == 0
    assert sql("SELECT * EXCEPT found_by FROM findings ORDER BY finding_id") == findings


def test_what_was_never_declared_lowers_completeness_and_pages_nobody():
    with backtrail.run(release=backtrail.Alias("prod")):
        backtrail.retriever(version=backtrail.Alias("latest"))(lambda: ["text"])()
    done = cli("verify", "latest", "--json")
    notices = {"MISSING_RELEASE_ARTIFACT", "TOOL_VERSION_UNAVAILABLE", "RETRIEVAL_SNAPSHOT_UNAVAILABLE"}
    assert (done.status, done.codes, {f["code"] for f in done.json["findings"]}) == (0, set(), notices)
    assert done.json["completeness"] == 5 / 9
    assert not any(finding.pages(True) for finding in verified().findings)
    missing = {row["artifact"] for row in cli("report", "--json").json["missing"]}
    assert missing == {"release", "tool version", "retrieval snapshot", "verification"}


def test_users_add_invariants_as_plain_functions(module, monkeypatch):
    module(
        """
        from backtrail.invariants import Finding, SideEffect
        def one_refund(run):
            for effect in run.of(SideEffect)[1:]:
                yield Finding("TOO_MANY_REFUNDS", "a second refund", at=effect, remedy="Take it back.")
        def broken(run):
            return 1 / 0
    """,
        "house_rules",
    )
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("BACKTRAIL_INVARIANTS", "house_rules:one_refund,house_rules:broken")
    with backtrail.run():
        [backtrail.tool(effect=True)(lambda: 1)() for _ in range(2)]
    assert cli("verify", "latest").status == 1
    assert sql("SELECT code FROM findings ORDER BY code") == [
        {"code": "INVARIANT_FAILED"},
        {"code": "TOO_MANY_REFUNDS"},
    ]


class Sinks:
    """The ports, in memory. Like ClickHouse, it keeps the row with the highest version."""

    def __init__(self):
        self.bundles, self.runs, self.events, self.seals, self.alerts = {}, {}, {}, {}, {}
        self.fail_in = -1

    def _maybe_fail(self):
        self.fail_in -= 1
        if self.fail_in == 0:
            raise ServiceError("down")

    def status(self, keys):
        return [StreamStatus(key=key, is_absent=not self.bundles.get(key)) for key in keys]

    def load_each(self, keys, fits):
        for key in keys:
            evidence = gather(key, self.bundles.get(key, []))
            whole = fits(len(evidence.events), sum(len(event.raw) for event in evidence.events))
            yield evidence if whole else type(evidence)(key=key, unread=len(evidence.events))

    def append(self, bundles):
        for bundle in bundles:
            self._maybe_fail()
            self.bundles.setdefault(bundle.key, []).append(bundle)

    can_append_first = True

    def claim(self, keys):
        for key in keys:
            self._maybe_fail()
            self.bundles.setdefault(key, [])

    def append_first(self, bundles):
        were_new = [bundle.key not in self.bundles for bundle in bundles]
        self.append(list(compress(bundles, were_new)))
        return were_new

    def dead_letters(self, letters):
        raise AssertionError(letters)

    def manifests(self, judged):
        self._maybe_fail()
        for item in (item for item in judged if item.seal):
            self.seals[item.key] = max(item.seal, self.seals.get(item.key, item.seal), key=lambda seal: seal.rank)

    def rows(self, judged):
        self._maybe_fail()
        for table, name, row in [(self.runs, i.key, i.run) for i in judged] + [
            (self.events, r["hash"], r) for i in judged for r in i.events
        ]:
            if row["version"] >= table.get(name, row)["version"]:
                table[name] = row

    def violations(self, judged):
        self._maybe_fail()
        self.alerts.update((alert["id"], alert) for item in judged for alert in item.alerts)

    def final(self):
        firing = {name for name, alert in self.alerts.items() if alert["status"] == "firing"}
        return self.runs, self.events, {key: seal.sha256 for key, seal in self.seals.items()}, firing


SIGNER = Ed25519PrivateKey.generate()


def records(raws, time_s=0.0, start=0):
    return [Record(0, offset, time_s, str(decode(raw).key).encode(), raw) for offset, raw in enumerate(raws, start)]


def process(raws, chance=None):
    """With `chance`: in random batches, with outages, early archiving and crashes."""
    sinks, log, position = Sinks(), records(raws), 0
    processor = Processor(sinks, sinks, SIGNER, Policy(2**30, idle_s=60))
    while chance and position < len(log):
        size = chance.randint(1, 40)
        processor.accept(log[position : position + size])
        position, sinks.fail_in = position + size, chance.choice((-1, -1, 1, 2, 3, 4, 5))
        try:
            processor.flush(everything=chance.random() < 0.2)
        except ServiceError:
            if chance.random() < 0.3:
                position, processor = processor.floor()[0], Processor(sinks, sinks, SIGNER, Policy(2**30, idle_s=60))
    sinks.fail_in = -1
    processor.accept(log[position:])
    processor.advance(0, 1000)
    processor.flush()
    assert not processor.open_runs
    return sinks.final()


@pytest.fixture(scope="module")
def fault_events(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BACKTRAIL_HOME", str(tmp_path_factory.mktemp("faults")))
        faults.plant_all()
        deployment = open_deployment()
        deployment.catch_up()
        return [[event.raw for event in deployment.store.load(key).events] for key in deployment.reader.keys()]


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_order_duplicates_batches_and_crashes_never_change_graph_findings_or_metrics(fault_events, seed):
    chance = random.Random(seed)
    raws = [raw for run in chance.sample(fault_events, 12) for raw in run]
    delivered = raws + chance.choices(raws, k=len(raws) // 2)
    chance.shuffle(delivered)
    assert process(delivered, chance) == process(raws)


def test_a_curable_finding_waits_then_pages_and_is_resolved_by_late_evidence():
    sinks, chain = Sinks(), Chain()
    processor = Processor(sinks, sinks, SIGNER, Policy(2**30, idle_s=60))
    chain.emit(Task("agent"))
    action = chain.emit(ToolAction("pay", effect="declared", operation_id="op"))
    chain.emit(Observation("unsourced"))
    processor.accept(records(chain.raw))
    processor.flush()
    assert [alert["code"] for alert in sinks.alerts.values()] == ["OBSERVATION_UNSOURCED"]
    processor.advance(0, 61)
    processor.flush()
    assert sinks.runs[chain.writer.key]["state"] == "abandoned"
    assert len(sinks.final()[3]) == 2
    chain.emit(SideEffect("pay", operation_id="op"), links=link(EdgeKind.CAUSED, action))
    chain.close()
    processor.accept(records(chain.raw[3:], 70, 3))
    processor.flush()
    assert {a["code"]: a["status"] for a in sinks.alerts.values()} == {
        "OBSERVATION_UNSOURCED": "firing",
        "EFFECT_OUTCOME_UNKNOWN": "resolved",
    }
    assert sinks.runs[chain.writer.key]["state"] == "sealed"
    assert sinks.seals[chain.writer.key].seal.previous


def test_a_successor_resolves_what_an_open_run_paged_for():
    sinks, chain = Sinks(), Chain()
    chain.emit(Task("agent"))
    chain.emit(Observation("o", source="s"))
    chain.close()
    twin = reencoded(chain.events[1], time_us=1)
    log = records([twin, chain.raw[2], *chain.raw])
    for delivered in (log[:2], log):
        processor = Processor(sinks, sinks, SIGNER, Policy(2**30))
        processor.accept(delivered)
        processor.flush()
    assert {a["code"]: a["status"] for a in sinks.alerts.values()} == {
        "HASH_MISMATCH": "resolved",
        "CHAIN_FORKED": "firing",
    }


def test_the_budget_holds_however_many_runs_are_open_or_however_long_one_lasts():
    sinks, budget, endless = Sinks(), 400_000, Chain()
    processor = Processor(sinks, sinks, SIGNER, Policy(budget))
    endless.emit(Task("endless"))
    for number in range(400):
        short = Chain(StreamKey("default", f"open{number}"))
        short.emit(Task("short"))
        endless.emit(Observation("o", source="s"), [Content("result", random.randbytes(500))])
        processor.accept(records(short.raw + endless.raw[number + bool(number) :], number, 3 * number))
        processor.flush(sweep=False)
        assert processor.memory_bytes <= budget * 3 // 8
    processor.flush(everything=True)
    assert sum(len(gather(key, bundles).events) for key, bundles in sinks.bundles.items()) == 801
    assert [finding["code"] for finding in sinks.runs[endless.writer.key]["findings"]] == ["RUN_TOO_LARGE"]


def test_runs_that_fit_the_budget_as_bytes_cost_one_object_each():
    sinks, chains = Sinks(), [Chain(StreamKey("default", f"slow{number}")) for number in range(50)]
    processor = Processor(sinks, sinks, SIGNER, Policy(10**6))
    for chain in chains:
        chain.emit(Task("slow"))
        for _ in range(10):
            chain.emit(Observation("o", source="s"))
        chain.close()
    log = records([raw for turn in zip(*(chain.raw for chain in chains), strict=True) for raw in turn])
    for record in log:
        processor.accept([record])
        processor.flush(sweep=False)
    assert [len(bundles) for bundles in sinks.bundles.values()] == [1] * 50
    assert (sinks.final(), processor.memory_bytes) == (process([record.value for record in log]), 0)


def test_a_command_stores_a_long_run_piece_by_piece_and_judges_it_once(monkeypatch):
    monkeypatch.setattr("backtrail.stream_processors.processor._MAX_HELD_BYTES", 50_000)
    sinks, chain, judged = Sinks(), Chain(), []
    processor = Processor(sinks, sinks, SIGNER, Policy(10**9, invariants=[judged.append], command_bytes=10**12))
    chain.emit(Task("long"))
    for _ in range(100):
        chain.emit(Observation("o", source="s"))
    chain.emit(Outcome())
    chain.writer.close()
    for record in records(chain.raw):
        processor.accept([record])
        processor.flush(sweep=False)
    key = chain.writer.key
    assert (len(judged), sinks.runs[key]["state"], len(sinks.bundles[key]) > 5) == (1, "sealed", True)
    assert len(gather(key, sinks.bundles[key]).events) == len(chain.raw)


def test_findings_and_metrics_equal_the_planted_truth_on_a_thousand_runs(impatient):
    chance, truth, lacking = random.Random(5), {}, Counter()
    scenarios = [*faults.RECORDED.values(), *faults.FORGED.values()]
    for number in range(1000):
        (code, scenario), broken = chance.choice(scenarios), chance.random() < 0.4
        if (code, scenario) in faults.RECORDED.values():
            with backtrail.run() as run:
                scenario(broken)
            run_id = run.id
        else:
            chain = Chain(StreamKey("default", run_id := f"forged{number}"))
            chain.emit(Task("forged"))
            spool(scenario(broken, chain))
            lacking["release"] += 1
        if broken:
            truth[run_id] = {code}
    assert cli("runs").status == 0
    assert faults.found(truth) == truth
    counts = Counter(code for (code,) in truth.values())
    empty = cli("report", "--json").json["fleet"]
    assert [
        empty[name] for name in ("full_replay_success_rate", "counterfactual_coverage", "verifier_replay_agreement")
    ] == [None] * 3
    cli("replay", "--where", "true")
    report = cli("report", "--json").json
    ((payloads,),) = [row.values() for row in sql("SELECT sum(payloads) FROM runs")]
    lost = counts["MISSING_OBSERVATION"] + counts["CHAIN_GAP"] + counts["WRITER_NOT_CLOSED"]
    altered = counts["HASH_MISMATCH"] + counts["CHAIN_FORKED"]
    expected = {
        "runs": 1000,
        "replays": 1000,
        "hash_verification_rate": 1 - altered / 1000,
        "artifact_availability_rate": 1 - (counts["MISSING_OBSERVATION"] + counts["HASH_MISMATCH"]) / payloads,
        "missing_artifact_rate": lost / 1000,
        "full_replay_success_rate": 1 - (lost + altered) / 1000,
        "partial_replay_rate": 0,
    }
    assert {name: report["fleet"][name] for name in expected} == pytest.approx(expected)
    assert {row["code"]: row["runs"] for row in report["findings"] if row["severity"] != "notice"} == counts
    assert {row["artifact"]: row["affected"] for row in report["missing"]}["release"] == lacking["release"]


def test_requests_to_the_store_overlap(monkeypatch):
    deployment, together = open_deployment(), threading.Barrier(4, timeout=30)
    for name in ("put", "objects"):
        request = getattr(deployment.blobs, name)
        monkeypatch.setattr(deployment.blobs, name, lambda *a, request=request: (together.wait(), request(*a))[1])
    chains = [Chain(StreamKey("default", f"run{number}")) for number in range(4)]
    for chain in chains:
        chain.emit(Task("agent"))
    deployment.store.append([Bundle(chain.writer.key, chain.raw) for chain in chains])
    loaded = deployment.store.load_each([chain.writer.key for chain in chains], lambda *_: True)
    assert [evidence.events for evidence in loaded] == [chain.events for chain in chains]
