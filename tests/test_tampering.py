"""Each way of altering stored evidence gives its own finding."""

import base64
import dataclasses
import json
import random
import resource
import shutil
from hashlib import sha256
from pathlib import Path

import pytest
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

import backtrail
from backtrail.deployment import open_deployment
from backtrail.errors import BacktrailError
from backtrail.evidence.assessment import assess
from backtrail.replay.host.files import verify_file
from backtrail.schemas.bodies import Close
from backtrail.schemas.manifests import read_seal, sign_seal
from backtrail.schemas.wire import bundle as bundles
from backtrail.schemas.wire.codec import decode
from backtrail.settings import load_settings
from tests.replaying import record_app
from tests.support import cli, codes, reencoded, rewrite_bundles, shell, spool, verified


def record():
    with backtrail.run(task="pay the invoice") as run:
        for amount in (100, 200, 300):
            backtrail.observe(f"amount {amount}", source="ledger")
        run.outcome = "paid"
    return run.id


@pytest.fixture
def exported():
    record()
    Path("signer.pem").write_text(cli("keys", "public").out)
    assert cli("export", "latest", "-o", "run.btb").status == 0
    return bundles.unpack(Path("run.btb").read_bytes())


def rehashed(bundle):
    raws, prev = [], b""
    for event in map(decode, bundle.events):
        body = (
            Close(count=event.seq, head=prev.hex())
            if event.kind == "CLOSE"
            else dataclasses.replace(event.body, name="forged")
        )
        raws.append(reencoded(event, prev=prev, body=body))
        prev = decode(raws[-1]).hash
    return raws


def resigned(bundle):
    manifest = assess(bundle.key, map(decode, rehashed(bundle))).manifest
    seal = read_seal(bundle.manifests[0], bundle.key).seal.model_copy(update={"manifest": manifest})
    return sign_seal(seal, Ed25519PrivateKey.generate()).raw


def with_signatures(raw, signatures):
    return json.dumps({**json.loads(raw), "signatures": signatures}).encode()


def renumbered(events):
    return [events[0], reencoded(decode(events[2]), seq=1), reencoded(decode(events[1]), seq=2), *events[3:]]


FORGERIES = {
    "edit a payload": (
        "HASH_MISMATCH",
        lambda b: {"events": [raw.replace(b"amount 200", b"amount 900") for raw in b.events]},
    ),
    "edit an event": ("HASH_MISMATCH", lambda b: {"events": [raw.replace(b"ledger", b"rumour") for raw in b.events]}),
    "drop": ("EVENT_DROPPED", lambda b: {"events": [*b.events[:2], *b.events[3:]]}),
    "reorder": ("CHAIN_REORDERED", lambda b: {"events": b.events[::-1]}),
    "renumber": ("CHAIN_REORDERED", lambda b: {"events": renumbered(b.events)}),
    "cut the tail": ("CHAIN_TRUNCATED", lambda b: {"events": b.events[:-2]}),
    "splice": ("FOREIGN_EVENT", lambda b: {"events": [*b.events, verified(record()).graph.events[1].raw]}),
    "append a writer": (
        "MANIFEST_MISMATCH",
        lambda b: {"events": [*b.events, reencoded(decode(b.events[1]), writer="z", seq=0, prev=b"")]},
    ),
    "re-hash": ("MANIFEST_MISMATCH", lambda b: {"events": rehashed(b)}),
    "re-hash the manifest too": (
        "SIGNATURE_INVALID",
        lambda b: {
            "events": rehashed(b),
            "manifests": [with_signatures(resigned(b), json.loads(b.manifests[0])["signatures"])],
        },
    ),
    "re-sign": ("SIGNER_UNTRUSTED", lambda b: {"events": rehashed(b), "manifests": [resigned(b)]}),
    "strip the signature": ("SIGNATURE_MISSING", lambda b: {"manifests": [with_signatures(b.manifests[0], [])]}),
    "strip the manifest": ("SIGNATURE_MISSING", lambda b: {"manifests": []}),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forgery_gives_its_own_finding_in_an_export_and_in_the_store(exported, name):
    code, forge = FORGERIES[name]
    Path("forged.btb").write_bytes(bundles.pack(dataclasses.replace(exported, **forge(exported))))
    rewrite_bundles(exported.key.run_id, forge)
    for words in (["forged.btb", "--key", "signer.pem"], [exported.key.run_id]):
        done = cli("verify", *words, "--json")
        assert done.status == 1
        assert code in done.codes
        assert not (done.json["intact"] and done.json["signed"])
        assert cli("replay", *words).status == 1


@pytest.mark.parametrize("kind", ["release", "environment"])
def test_an_altered_document_is_damage_and_not_only_missing(kind, home):
    backtrail.agent(record)()
    cli("export", "latest", "-o", "run.btb")
    whole = bundles.unpack(Path("run.btb").read_bytes())
    digest = getattr(decode(whole.events[0]).body, kind)
    documents = [each + b" " * (sha256(each).hexdigest() == digest) for each in whole.documents]
    Path("forged.btb").write_bytes(bundles.pack(dataclasses.replace(whole, documents=documents)))
    (stored,) = (home / "blobs/default" / kind / digest).glob("*.bundle")
    held = bundles.unpack(stored.read_bytes())
    events = [raw.replace(b'":', b'"=') for raw in held.events]
    stored.write_bytes(bundles.pack(dataclasses.replace(held, events=events)))
    for run in ("forged.btb", whole.key.run_id):
        done = cli("verify", run, "--json")
        assert (done.status, done.json["intact"], "HASH_MISMATCH" in done.codes) == (1, False, True)
    stored.unlink()
    assert "HASH_MISMATCH" not in cli("verify", whole.key.run_id, "--json").codes


def test_altered_source_is_damage(home):
    record_app("@backtrail.agent\ndef main(): return 'refunded'")
    assert cli("verify", "latest").status == 0
    (stored,) = home.glob("blobs/default/source/*/*.bundle")
    stored.write_bytes(stored.read_bytes()[:-40])
    done = cli("verify", "latest", "--json")
    assert (done.status, done.json["intact"], "the stored source" in done.out) == (1, False, True)


def test_a_late_event_does_not_get_a_forgery_signed(exported):
    rewrite_bundles(exported.key.run_id, lambda b: {"events": rehashed(b)})
    spool([reencoded(decode(exported.events[-1]), writer="late", seq=0, prev=b"", body=Close())])
    assert "MANIFEST_MISMATCH" in codes(verified(exported.key.run_id))


def test_intact_signed_and_complete_are_separate_answers(exported, monkeypatch, tmp_path):
    def answers(*words):
        done = cli("verify", "run.btb", "--json", *words)
        return done.status, done.json["intact"], done.json["signed"], done.json["complete"]

    monkeypatch.setenv("BACKTRAIL_HOME", str(tmp_path / "auditor"))
    assert answers() == (0, True, False, True)
    assert answers("--key", "signer.pem") == (0, True, True, True)
    Path("other.pem").write_text(cli("keys", "public").out)
    assert answers("--key", "other.pem") == (1, True, False, True)


def test_no_single_byte_change_yields_altered_evidence_that_verifies(exported):
    """Changes under the compression are tried too, since its checksum would otherwise catch them all."""

    def evidence(run):
        payloads = [run.graph.payloads.get(event, name) for event in run.graph.events for name in event.refs]
        return run.evidence.key, [event.hash for event in run.graph.events], payloads, run.evidence.seal.seal, run.state

    chance, settings, packed = random.Random(1), load_settings(), Path("run.btb").read_bytes()
    original, content, refused = verify_file(Path("run.btb"), settings), zstandard.decompress(packed[9:]), 0
    for trial in range(2000):
        data = bytearray(packed if trial % 2 else content)
        data[chance.randrange(len(data))] ^= chance.randint(1, 255)
        Path("changed.btb").write_bytes(data if trial % 2 else packed[:9] + zstandard.compress(data))
        try:
            run = verify_file(Path("changed.btb"), settings, [Path("signer.pem")])
        except BacktrailError:
            refused += 1
            continue
        assert codes(run) or evidence(run) == evidence(original)
    assert refused > 900


def test_an_independent_dsse_library_accepts_our_envelope(exported):
    envelope = json.loads(exported.manifests[0])
    key = SSlibKey.from_crypto(open_deployment().keyring.signer.public_key(), keyid=envelope["signatures"][0]["keyid"])
    assert Envelope.from_dict(json.loads(exported.manifests[0])).verify([key], 1)
    assert json.loads(base64.b64decode(envelope["payload"]))["_type"] == "https://in-toto.io/Statement/v1"
    with pytest.raises(VerificationError):
        Envelope.from_dict({**envelope, "payloadType": "text/plain"}).verify([key], 1)


def test_a_rotated_key_and_a_kms_signer_both_verify(module, monkeypatch):
    runs = [verified(record())]
    assert cli("keys", "rotate").status == 0
    runs.append(verified(record()))
    module(
        "from cryptography.hazmat.primitives.asymmetric import ed25519\ndef signer(): return ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32))",
        "kms",
    )
    monkeypatch.syspath_prepend(".")
    monkeypatch.setenv("BACKTRAIL_SIGNER", "kms:signer")
    runs.append(verified(record()))
    assert len({json.loads(run.evidence.seal.raw)["signatures"][0]["keyid"] for run in runs}) == 3
    assert all(verified(run.evidence.key.run_id).signed for run in runs)


def test_a_checkpoint_finds_a_deleted_a_replaced_and_a_rolled_back_run(home):
    deleted, replaced, erased, untouched = (record() for _ in range(4))
    with backtrail.run() as grown:
        token = backtrail.handoff()
    assert cli("checkpoint", "-o", "first.json").status == 0
    early = set((home / "blobs/default/run" / grown.id).iterdir())
    with backtrail.resume(token):
        backtrail.observe(1, source="late")
    assert cli("checkpoint", "-o", "second.json", "--after", "first.json").status == cli("erase", erased).status == 0
    both = ["--checkpoint", "first.json", "--checkpoint", "second.json", "--json"]
    done = cli("audit", *both)
    assert (done.status, [(f["run_id"], f["code"]) for f in done.json["findings"]]) == (0, [(erased, "RUN_ERASED")])
    assert cli("verify", untouched, "--checkpoint", "second.json").status == 0

    shutil.rmtree(home / "blobs/default/run" / deleted)
    for path in set((home / "blobs/default/run" / grown.id).iterdir()) - early:
        path.unlink()
    rewrite_bundles(replaced, lambda b: {"events": rehashed(b), "manifests": []})
    assert cli("rebuild").status == 0  # the operator covers the tracks
    assert cli("checkpoint", "-o", "third.json", "--after", "second.json").status == 0  # which must hide nothing
    for checkpoints in (both, [*both, "--checkpoint", "third.json"]):
        done = cli("audit", *checkpoints)
        found = {(f["run_id"], f["code"]) for f in done.json["findings"] if f["code"].startswith("RUN_")}
        assert (done.status, found - {(erased, "RUN_ERASED")}) == (
            1,
            {(deleted, "RUN_DELETED"), (replaced, "RUN_REPLACED"), (grown.id, "RUN_ROLLED_BACK")},
        )

    assert cli("checkpoint", "-o", "rewritten.json").status == 0
    assert "does not extend" in cli("audit", "--checkpoint", "second.json", "--checkpoint", "rewritten.json").err
    Path("second.json").write_text(Path("second.json").read_text().replace(deleted, untouched))
    assert "was altered" in cli("audit", "--checkpoint", "second.json").err


def test_a_rollback_before_the_first_revision_was_checkpointed_is_not_hidden_by_the_next(home):
    with backtrail.run() as run:
        token = backtrail.handoff()
    assert verified().state == "open"
    early = set((home / "blobs/default/run" / run.id).iterdir())
    with backtrail.resume(token):
        backtrail.observe(1, source="late")
    assert cli("checkpoint", "-o", "first.json").status == 0
    for path in set((home / "blobs/default/run" / run.id).iterdir()) - early:
        path.unlink()
    assert cli("audit", "--json").codes == {"RUN_ROLLED_BACK"}  # it reads as open, but was seen to end
    assert cli("rebuild").status == cli("checkpoint", "-o", "second.json", "--after", "first.json").status == 0
    assert "RUN_ROLLED_BACK" in cli("verify", run.id, "--checkpoint", "second.json", "--json").codes


@pytest.mark.parametrize("kind", ["run", "access"])
def test_an_audit_finds_a_cut_bundle(kind, home):
    assert cli("show", record()).status == cli("audit").status == 0
    (bundle,) = (home / "blobs/default" / kind).rglob("*.bundle")
    bundle.write_bytes(bundle.read_bytes()[:-10])
    done = cli("audit", "--json")
    assert (done.status, done.codes) == (1, {"HASH_MISMATCH"})


def test_an_audit_makes_the_metrics_reflect_the_store_as_it_is_today(home):
    def rates():
        fleet = cli("report", "--json").json["fleet"]
        return fleet["artifact_availability_rate"], fleet["hash_verification_rate"]

    lost, _ = record(), record()
    assert rates() == (1, 1)
    shutil.move(home / "blobs/default/run" / lost, "aside")
    assert rates() == (1, 1)
    assert cli("audit").status == 1
    assert rates() == (0.5, 0.5)
    shutil.move("aside", home / "blobs/default/run" / lost)
    assert cli("audit").status == 0
    assert rates() == (1, 1)


def test_a_bomb_is_refused_under_a_memory_cap():
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (400 * 1024**2,) * 2)

    bombs = {"limit of 536870912 bytes": (bytes(2**20), 2048), "limit of 1000000 entries": (b"E\0\0\0\0" * 2**18, 8)}
    for cause, (block, count) in bombs.items():
        stream = zstandard.ZstdCompressor().compressobj(size=len(block) * count)
        Path("bomb.btb").write_bytes(
            b"BTBUNDLE\x01" + b"".join(stream.compress(block) for _ in range(count)) + stream.flush()
        )
        done = shell("verify", "bomb.btb", preexec_fn=cap)
        assert done.status == 2
        assert cause in done.err
    Path("bomb.btb").write_bytes(bundles.pack(bundles.Bundle(bundles.StreamKey("..", "../../outside"))))
    assert "malformed" in cli("replay", "bomb.btb").err
