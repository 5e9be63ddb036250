"""Tiers, holds, erasure and tenants."""

import json
import shutil
from pathlib import Path

import pytest

import backtrail
from backtrail.deployment import open_deployment
from backtrail.governance import retention
from backtrail.schemas.keys import StreamKey
from tests.support import cli, codes, python, spool, sql, verified
from tests.test_redaction import everything_stored

# Put together here, since the environment snapshot of a dirty checkout holds this file's own text.
ADA_SECRETS = [text.format("ada").encode() for text in ("{}'s address", "about {}")]


def record(person="someone", **options):
    with backtrail.run(task=f"about {person}", subjects=[person], **options) as run:
        backtrail.tool(
            lambda: backtrail.tool(lambda: "forensic " + "detail", name="inner")() and f"{person}'s address",
            name="outer",
        )()
        backtrail.verdict("answer", True, verifier="v", evidence="verifier " + "log")
        run.outcome = "done"
    return run.id


def kept(run_id):
    graph = verified(run_id).graph
    return {
        ref["tier"] for event in graph.events for name, ref in event.refs.items() if graph.payloads.get(event, name)
    }


@pytest.mark.parametrize("tier", range(4))
def test_a_tier_keeps_what_it_promises(tier):
    run_id = record(tier=tier)
    assert kept(run_id) == set(range(1, tier + 1))
    assert verified(run_id).intact
    assert verified(run_id).signed
    assert cli("replay", run_id, "--json").json["status"] == ("FULL_REPLAY" if tier else "REPLAY_INCOMPLETE")


def test_retention_lowers_by_policy_and_spares_a_held_run(monkeypatch, home):
    def retain(tier, *words, after_days=0):
        monkeypatch.setenv("BACKTRAIL_RETENTION", json.dumps([{"after_days": after_days, "tier": tier}]))
        return {(row["run_id"], row["applied"]) for row in cli("retain", "--json", *words).json}

    old, held = record("ada"), record("bo")
    original = [event.raw for event in verified(old).graph.events]
    assert cli("replay", old).status == cli("hold", held, "--purpose", "a lawsuit").status == 0
    assert retain(0, after_days=1) == set()
    assert retain(0, "--dry-run") == {(old, False), (held, False)}
    assert kept(old) == {1, 2, 3}
    assert retain(1) == {(old, True), (held, False)}
    assert (kept(old), kept(held)) == ({1}, {1, 2, 3})
    assert cli("verify", old).status == cli("replay", old).status == 0
    assert retain(0) == {(old, True), (held, False)}
    spool(original)
    done = cli("replay", old)
    assert done.status == 3
    assert "observation.result of outer" in done.out
    assert "retention has removed it" in done.out
    assert verified(old).intact
    assert verified(old).signed
    assert ADA_SECRETS[0] not in everything_stored(home)
    assert sql(f"SELECT tier, payloads_available FROM runs WHERE run_id = '{old}'") == [
        {"tier": 0, "payloads_available": 0}
    ]
    assert (done := cli("erase", held)).status == 2
    assert "legal hold" in done.err
    assert kept(held) == {1, 2, 3}
    assert cli("hold", held, "--lift").status == cli("erase", held).status == 0


def test_an_erased_run_reads_as_erased_and_nothing_brings_it_back(home):
    erased, also, neighbour = record("ada"), record("ada"), record("bo")
    run, folder = verified(erased), home / "blobs/default/run" / erased
    shutil.copytree(folder, "stale")
    salt = run.graph.task.payloads["task"]["salt"]
    assert cli("replay", erased).status == 0
    assert sql("SELECT count() AS n FROM replays") == [{"n": 1}]
    assert {row["run_id"] for row in cli("erase", "--subject", "ada", "--purpose", "her request", "--json").json} == {
        erased,
        also,
    }
    spool(event.raw for event in run.graph.events)
    shutil.copytree("stale", folder, dirs_exist_ok=True)  # as a frozen worker would write it on waking
    for command in ("runs", "rebuild", "audit"):
        assert cli(command).status == 0
        done = cli("verify", erased, "--json")
        assert (done.status, done.codes, done.json["intact"], done.json["signed"]) == (3, {"RUN_ERASED"}, True, True)
        assert sql("SELECT DISTINCT run_id FROM events") == [{"run_id": neighbour}]
        assert sql("SELECT * FROM replays") == []
    assert [path.name[:7] for path in folder.iterdir()] == ["marker-"]
    assert codes(verified(neighbour)) == set()
    assert not any(
        trace in everything_stored(home) for trace in (*ADA_SECRETS, salt, run.graph.task.hash.hex().encode())
    )
    assert sql(f"SELECT purpose FROM access_log WHERE action = 'erase' AND run_id = '{erased}'") == [
        {"purpose": "her request"}
    ]


def test_a_marker_that_nobody_trusted_signed_is_a_violation_and_deletes_nothing(home, monkeypatch, tmp_path):
    run_id = verified(record()).evidence.key.run_id
    shutil.copytree(home, tmp_path / "forger", ignore=shutil.ignore_patterns("keys", "spool"))
    with monkeypatch.context() as forger:
        forger.setenv("BACKTRAIL_HOME", str(tmp_path / "forger"))
        cli("erase", run_id)
    shutil.copytree(tmp_path / "forger/blobs/default/run", home / "blobs/default/run", dirs_exist_ok=True)
    assert "SIGNER_UNTRUSTED" in cli("audit", "--json").codes
    assert len(list((home / "blobs/default/run" / run_id).iterdir())) == 2
    assert cli("erase", run_id).status == 0
    assert {path.name[:7] for path in (home / "blobs/default/run" / run_id).iterdir()} == {"marker-"}


def test_erasing_a_tenant_leaves_the_others(home):
    gone, other = record(tenant="acme"), record(tenant="globex")
    assert cli("erase", "--tenant", "acme", "--dry-run").status == 0
    assert codes(verified(gone)) == set()
    assert cli("erase", "--tenant", "acme").status == 0
    assert (codes(verified(gone)), codes(verified(other))) == ({"RUN_ERASED"}, set())
    assert [row["tenant"] for row in cli("release", "list", "--json").json] == ["globex"]
    assert not list(home.glob("blobs/acme/environment/*/*"))


def test_a_tenant_that_was_erased_can_record_the_same_code_again(module):
    agent = module("with backtrail.run(): pass")
    for _ in range(2):
        python(agent)
        assert cli("verify", "latest").status == cli("audit").status == cli("erase", "--tenant", "default").status == 0


def test_a_hold_that_is_placed_while_a_job_runs_keeps_its_run():
    run_id, deployment = verified(record()).evidence.key.run_id, open_deployment()
    planned = retention.erasures(deployment, retention.streams_of_tenant(deployment, "default"))
    assert cli("hold", run_id).status == 0
    assert not any(change.held for change in planned)
    assert all(change.held for change in retention.apply(deployment, planned, "a test"))
    assert kept(run_id) == {1, 2, 3}
    assert codes(verified(run_id)) == set()


def test_erasing_a_subject_finds_a_run_that_has_no_row_and_a_killed_writes_draft(home, monkeypatch):
    folder = home / "blobs/default/run" / verified(record("ada")).evidence.key.run_id
    shutil.copy(next(folder.iterdir()), folder / ".0123.draft")
    monkeypatch.setattr("backtrail.deployment.embedded.Embedded.summaries", lambda _: iter(()))
    assert [row["run_id"] for row in cli("erase", "--subject", "ada", "--json").json] == [folder.name]
    assert [path.name[:7] for path in folder.iterdir()] == ["marker-"]


def test_one_tenants_settings_and_keys_cannot_read_or_replay_anothers_run(monkeypatch, home):
    assert cli("keys", "encrypt").status == 0
    ours, theirs = record(tenant="acme"), record(tenant="globex")
    assert sql("SELECT count() AS n FROM runs") == [{"n": 2}]
    assert cli("keys", "tenant", "acme", "-o", "acme").status == 0
    assert all(path.read_bytes().startswith(b"BTSEALED") for path in home.rglob("*.bundle"))
    assert all(len(list(home.glob(f"blobs/{tenant}/release/*"))) == 1 for tenant in ("acme", "globex"))
    assert Path("acme/row-policies.sql").read_text().count("USING tenant = 'acme'") == 5
    monkeypatch.setenv("BACKTRAIL_KEYS", "acme")
    for command in ("show", "replay"):
        assert (done := cli(command, theirs)).status == 2
        assert "encrypted" in done.err
    shutil.copy("acme/tenants/acme.key", "acme/tenants/globex.key")
    assert "another key" in cli("verify", theirs).err
    monkeypatch.setenv("BACKTRAIL_TENANT", "acme")
    assert cli("replay", ours).status == 0
    assert "no run matches" in cli("replay", f"globex/{theirs}").err
    assert [row["run_id"] for row in cli("runs", "--json").json] == [ours]
    assert open_deployment().store.load(StreamKey("acme", ours)).events


def test_sql_shows_a_tenants_settings_only_that_tenant(monkeypatch):
    record(tenant="acme"), record(tenant="globex")
    monkeypatch.setenv("BACKTRAIL_TENANT", "acme")
    for view in ("runs", "events", "edges", "replay_quality", "run_rows"):
        assert sql(f"SELECT DISTINCT tenant FROM {view}") == [{"tenant": "acme"}]


def test_reading_exporting_and_replaying_go_into_the_access_log(monkeypatch):
    run_id = record()
    monkeypatch.setenv("BACKTRAIL_ACTOR", "on-call")
    for words in (["show"], ["export", "-o", "run.btb"], ["replay"]):
        assert cli(*words, run_id, "--purpose", "ticket 7").status == 0
    assert cli("verify", run_id).status == 0
    logged = sql("SELECT run_id, action, actor, purpose FROM access_log ORDER BY time")
    assert logged == [
        {"run_id": run_id, "action": action, "actor": "on-call", "purpose": "ticket 7"}
        for action in ("read", "export", "replay")
    ]
