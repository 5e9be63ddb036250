"""Guards that could each be removed without a neighbouring test noticing."""

import json
import socket
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import orjson
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from fastapi import HTTPException

import backtrail
from backtrail.console.access import authenticate
from backtrail.deployment import open_deployment
from backtrail.errors import ServiceError
from backtrail.evidence.assessment import assess
from backtrail.evidence.verification import TAMPERING
from backtrail.producers.log.writer import Content, Writer
from backtrail.producers.redaction.redactor import Redactor
from backtrail.schemas.bodies import Close, Observation, Task
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Record
from backtrail.schemas.wire.codec import decode
from backtrail.settings import load_settings
from backtrail.stream_processors.processor import Policy, Processor
from backtrail.stream_processors.worker import Worker
from tests.support import KEY, Chain, cli, codes, python, reencoded, rewrite_bundles, verified
from tests.test_worker import PARTITION, World


def record(**options):
    with backtrail.run(task="pay the invoice", **options) as run:
        backtrail.observe("amount 100", source="ledger")
    return verified(run.id)


def closed_chain():
    chain = Chain()
    chain.emit(Task("agent"))
    chain.emit(Observation("amount", source="ledger"), [Content("result", b"100")])
    chain.close()
    return chain.events


def tampering(events):
    return [(finding.code, finding.detail) for finding in assess(KEY, events).findings if finding.code in TAMPERING]


# Digests and chains


def test_a_payload_that_no_digest_covers_is_tampering():
    task, observation, close = closed_chain()
    result = observation.payloads["result"]
    padded = decode(reencoded(observation, [result, {**result, "name": "approval"}]))
    assert padded.hash == observation.hash  # so neither the chain nor a seal can show it
    assert tampering([task, padded, close]) == [("HASH_MISMATCH", "w:1 holds a payload that no digest covers")]


def test_an_event_chained_after_its_writers_close_is_a_fork():
    task, observation, close = closed_chain()
    appended = decode(reencoded(observation, seq=3, prev=close.hash))
    assert ("CHAIN_FORKED", "w:3 follows its writer's close") in tampering([task, observation, close, appended])


@pytest.mark.parametrize("misstated", [{"count": 7}, {"head": "00" * 32}], ids=["count", "head"])
def test_a_close_that_misstates_its_chain_is_tampering(misstated):
    task, observation, close = closed_chain()
    body = Close(**{"count": 2, "head": observation.hash.hex(), **misstated})
    forged = decode(reencoded(close, body=body))
    assert tampering([task, observation, forged]) == [("HASH_MISMATCH", "w:2 states another count or head")]


# Signatures and seals


def test_a_genuine_erasure_marker_does_not_erase_another_run():
    erased, kept = record().evidence.key, record().evidence.key
    assert cli("erase", erased.run_id).status == 0
    markers = open_deployment().store.load(erased).bundle().markers
    rewrite_bundles(kept.run_id, lambda _: {"markers": markers})
    run = verified(kept.run_id)
    assert codes(run) == {"SIGNATURE_INVALID"}
    assert run.graph.value(run.graph.task, "task") == "pay the invoice"


def test_a_genuine_seal_is_not_taken_for_another_runs():
    donor, key = record(), record().evidence.key
    rewrite_bundles(key.run_id, lambda _: {"manifests": [donor.evidence.seal.raw]})
    run = verified(key.run_id)
    assert run.evidence.seal is None
    assert codes(run) == {"SIGNATURE_INVALID"}


def test_an_unfinished_run_is_not_signed_once_it_holds_events_beyond_its_seal():
    with backtrail.run() as run:
        backtrail.handoff()
    assert cli("seal", run.id).out
    before = verified(run.id)
    assert before.state == "abandoned"
    assert before.signed
    added = reencoded(before.graph.task, [], writer="z", refs=[], body=Observation("forged", source="ledger"))
    rewrite_bundles(run.id, lambda bundle: {"events": [*bundle.events, added]})
    assert not verified(run.id).signed


# Redaction


def stored_after_a_similar_payload(redactor, message):
    """The second of two payloads, which is stored as a difference from the first, and so is scanned only in part."""
    raws, history = [], [{"content": "some ordinary words " * 30}]
    writer = Writer(KEY, lambda _key, value, _sync: raws.append(value), redactor)
    for messages in (history, [*history, message]):
        writer.emit(Observation(), [Content("request", orjson.dumps(messages))])
    graph = assess(KEY, map(decode, raws)).graph
    assert graph.events[1].payloads["request"]["parts"][0]["base_seq"] == 0
    return graph.payloads.json(graph.events[1], "request")[-1]


def test_the_hook_sees_what_a_later_turn_adds_to_a_conversation():
    redactor = Redactor(b"key", {}, hook=lambda text: text.replace("Ada", "someone"))
    assert stored_after_a_similar_payload(redactor, {"content": "I am Ada"}) == {"content": "I am someone"}


def test_field_rules_reach_what_a_later_turn_adds_to_a_conversation():
    redactor = Redactor(b"key", {}, fields=["born"])
    assert stored_after_a_similar_payload(redactor, {"born": "1990-04-05"})["born"].startswith("[REDACTED:field:")


def test_a_variable_listed_in_redact_env_is_hidden_although_its_name_looks_harmless(module):
    program = module("import os\nwith backtrail.run(task='ship to ' + os.environ['ADDRESS']): pass")
    python(program, env={"ADDRESS": "12 Harbour Street", "BACKTRAIL_REDACT_ENV": "ADDRESS"})
    graph = verified().graph
    assert graph.value(graph.task, "task").startswith("ship to [REDACTED:ADDRESS:")


# Tenants


def test_a_console_kept_to_one_tenant_refuses_another_tenants_token(monkeypatch):
    tokens = [
        {"name": name, "tenant": name, "roles": ["payloads"], "sha256": sha256(f"{name}-token".encode()).hexdigest()}
        for name in ("acme", "globex")
    ]
    monkeypatch.setenv("BACKTRAIL_TOKENS", json.dumps(tokens))
    monkeypatch.setenv("BACKTRAIL_TENANT", "acme")
    assert authenticate(load_settings(), "Bearer acme-token").tenant == "acme"
    with pytest.raises(HTTPException, match="401"):
        authenticate(load_settings(), "Bearer globex-token")


def test_an_encrypted_object_moved_to_another_run_does_not_decrypt(home):
    assert cli("keys", "encrypt").status == 0
    source, target = record().evidence.key.run_id, record().evidence.key.run_id
    (moved,) = (home / "blobs/default/run" / source).iterdir()
    moved.rename(home / "blobs/default/run" / target / moved.name)
    (finding,) = verified(target).evidence.damage
    assert "fails authentication" in finding.detail


def test_one_tenants_retention_rule_leaves_another_tenants_payloads(monkeypatch):
    ours, theirs = record(tenant="acme").evidence.key, record(tenant="globex").evidence.key
    monkeypatch.setenv("BACKTRAIL_RETENTION", json.dumps([{"tenant": "acme", "after_days": 0, "tier": 0}]))
    assert [row["run_id"] for row in cli("retain", "--json").json] == [ours.run_id]
    graph = verified(theirs.run_id).graph
    assert graph.value(graph.task, "task") == "pay the invoice"


class WorldWithDeadLetters(World):
    def __init__(self):
        super().__init__()
        self.letters, self.letter_failures = [], 0

    def dead_letters(self, letters):
        if self.letter_failures:
            self.letter_failures -= 1
            raise ServiceError("Kafka is down")
        self.letters += letters


@pytest.fixture
def world():
    return WorldWithDeadLetters()


def test_events_on_a_topic_that_is_not_their_tenants_become_dead_letters(world):
    world.write("admitted"), world.write("intruder")
    processor = Processor(open_deployment().store, world, Ed25519PrivateKey.generate(), Policy(2**30))
    worker = Worker(
        processor, log=world, clock=world, alert=world.alerts.extend, admits=lambda _, key: key.run_id == "admitted"
    )
    worker.assign([PARTITION])
    worker.feed(world.log)
    world.run_for(worker, 3)
    assert world.states == {"admitted": "sealed"}
    assert [letter.record.offset for letter in world.letters] == [3, 4, 5]
    assert world.letters[0].reason.startswith("wrong topic")


# The replay's sandbox and guard


@pytest.fixture
def replay_with(module):
    """Records an agent that does nothing, and replays one that runs some statements and swallows their errors."""

    def replay(statements, *words):
        module("@backtrail.agent\ndef agent(): pass")
        python("-c", "import app; app.agent()")
        module(f"""
            import ctypes, os, socket
            @backtrail.agent
            def agent():
                try:
                    {statements}
                except BaseException:
                    pass
        """)
        return cli("replay", "latest", "--agent", "app:agent", "--json", *words)

    return replay


def test_a_datagram_from_native_code_is_not_sent_and_fails_the_replay(replay_with):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.setblocking(False)
        family, port = socket.AF_INET.to_bytes(2, sys.byteorder), listener.getsockname()[1].to_bytes(2)
        address = family + port + socket.inet_aton("127.0.0.1") + bytes(8)
        done = replay_with(
            f"libc = ctypes.CDLL(None); "
            f"libc.sendto(libc.socket(socket.AF_INET, socket.SOCK_DGRAM, 0), b'paid', 4, 0, {address!r}, 16)"
        )
        with pytest.raises(BlockingIOError):
            listener.recv(4)
    assert "LIVE_CALL_IN_REPLAY" in done.codes
    assert "from native code" in done.json["divergence"]["message"]


def test_without_the_kernel_a_replay_still_cannot_signal_another_process(replay_with):
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as bystander:
        done = replay_with(f"os.kill({bystander.pid}, 15)", "--no-sandbox")
    assert bystander.returncode == 0
    assert "signal a process" in done.json["divergence"]["message"]


def test_without_the_kernel_a_link_in_an_allowed_folder_does_not_let_a_write_out(replay_with):
    Path("precious").write_text("as it was")
    Path("allowed").mkdir()
    Path("allowed/link").symlink_to("../precious")
    done = replay_with("open('allowed/link', 'w').close()", "--no-sandbox", "--allow-write", "allowed")
    assert Path("precious").read_text() == "as it was"
    assert "write to allowed/link" in done.json["divergence"]["message"]


# A worker's offsets


def test_a_worker_writes_nothing_for_a_partition_that_it_has_given_up(world):
    world.write("handed-over", closed=False)
    worker = world.worker()
    worker.feed(world.log)
    worker.revoke([PARTITION])
    worker.finish()
    assert world.states == {}
    assert open_deployment().store.status([StreamKey("default", "handed-over")])[0].is_absent


def test_a_dead_letter_outlasts_an_outage_of_its_topic(world):
    world.log.append(Record(PARTITION, 0, world.time_s, b"default/a", b"not an event"))
    worker, world.letter_failures = world.worker(), 1
    worker.feed(world.log)
    world.run_for(worker, 3)
    assert [letter.record.value for letter in world.letters] == [b"not an event"]
    assert world.floor[PARTITION][0] == 1


def test_events_that_the_broker_lost_are_archived_from_the_workers_memory_at_once(world):
    world.write("open", closed=False)
    worker = world.worker()
    worker.feed(world.log)
    world.run_for(worker, 3)
    world.log.clear()
    world.run_for(worker, 3)
    stored = open_deployment().store.load(StreamKey("default", "open"))
    assert [event.kind for event in stored.events] == ["TASK"]
