"""`erase` and `retain` do all that they say, wherever they are stopped."""

import itertools
import json
import shutil

import pytest

import backtrail
from backtrail.deployment import open_deployment
from backtrail.deployment.embedded import Embedded
from backtrail.governance import erasure
from backtrail.schemas.wire.bundle import unpack
from backtrail.schemas.wire.codec import decode, keep_payloads
from backtrail.sinks.store.blobs import LocalBlobs
from tests.support import cli, objects_of, rewrite_bundles, verified
from tests.test_retention import record

LOWER_ALL = json.dumps([{"after_days": 0, "tier": 0}])


def live(*words):
    return {row["run_id"] for row in cli("runs", "--json", *words).json if not row["erased"]}


def stored_bytes(run_id):
    """Whatever its markers say."""
    bundles = (unpack(open_deployment().blobs.get(name, 2**20)) for name in objects_of(run_id))
    return b"".join(raw for bundle in bundles for raw in bundle.events)


def indexed_tiers():
    return {run.key.run_id: run.tier for run in open_deployment().summaries()}


def test_erasing_a_subject_takes_every_run_that_the_same_filter_lists():
    spellings = {record(spelling) for spelling in ("ann@example.com", "Ann@Example.com", " ANN@example.com ")}
    neighbour = record("anna@example.com")
    assert live("--subject", "ann@EXAMPLE.com") == spellings
    assert {row["run_id"] for row in cli("erase", "--subject", "ann@EXAMPLE.com", "--json").json} == spellings
    assert live() == {neighbour}
    assert [b"'s address" in stored_bytes(run_id) for run_id in (*spellings, neighbour)] == [False] * 3 + [True]


def test_erasing_a_tenant_takes_a_listed_run_whose_bundle_is_lost(home):
    run_id = verified(record(tenant="acme")).evidence.key.run_id
    shutil.rmtree(home / "blobs/acme/run" / run_id)
    assert cli("erase", "--tenant", "acme").out.endswith("1 run erased.\n")
    assert live() == set()


def test_an_empty_subject_or_another_tenants_name_erases_nothing(monkeypatch):
    run_id = record(tenant="acme")
    assert "`subject` is empty" in cli("erase", "--tenant", "acme", "--subject", "").err
    with monkeypatch.context() as other:
        other.setenv("BACKTRAIL_TENANT", "globex")
        assert "no tenant that these settings can erase" in cli("erase", "--tenant", "acme").err
    assert live() == {run_id}


def test_a_run_that_arrives_during_an_erasure_is_erased_too(monkeypatch):
    runs, apply = [record("ada")], erasure.apply

    def with_a_latecomer(*given):
        runs.extend([record("ada")] if len(runs) == 1 else [])
        return apply(*given)

    monkeypatch.setattr(erasure, "apply", with_a_latecomer)
    assert [(row["run_id"], row["applied"]) for row in cli("erase", "--subject", "ada", "--json").json] == [
        (run_id, True) for run_id in runs
    ]
    assert (len(runs), live()) == (2, set())


@pytest.mark.parametrize("broken", [(LocalBlobs, "delete"), (Embedded, "reproject")], ids=["store", "listing"])
def test_a_run_is_not_called_erased_while_something_of_it_is_left(monkeypatch, broken):
    run_id = record("ada")
    monkeypatch.setattr(*broken, lambda *_: None)
    done = cli("erase", "--subject", "ada")
    assert done.out == f"{run_id[:12]} not erased: something of it is left\n0 runs erased.\n"
    assert (done.status, "1 run can still be listed or read" in done.err) == (4, True)


def stopped_at_each_write(home, monkeypatch, *command, is_killed):
    """Runs the command on a copy of the home, stopping one write later each time. A killed process writes no more."""
    shutil.copytree(home, before := home.with_name("before"))
    for stop_at in itertools.count():
        shutil.rmtree(home)
        shutil.copytree(before, home)
        writes = itertools.count()

        def stopping(real, writes=writes, stop_at=stop_at):
            def write(*given):
                if (number := next(writes)) == stop_at or (is_killed and number > stop_at):
                    raise KeyboardInterrupt
                return real(*given)

            return write

        with monkeypatch.context() as patched:
            for owner, name in ((LocalBlobs, "put"), (LocalBlobs, "delete"), (Embedded, "reproject")):
                patched.setattr(owner, name, stopping(getattr(owner, name)))
            if cli(*command).status != 130:
                assert stop_at > 5
                return
        yield


@pytest.mark.parametrize("is_killed", [False, True], ids=["interrupted", "killed"])
def test_an_erasure_that_was_stopped_anywhere_is_finished_by_repeating_it(home, monkeypatch, is_killed):
    ada, bo = record("ada"), record("bo")
    backtrail.score(ada, "thumbs", 0, comment="ada " + "complained")
    assert live() == {ada, bo}
    for _ in stopped_at_each_write(home, monkeypatch, "erase", "--subject", "ada", is_killed=is_killed):
        assert cli("erase", "--subject", "ada").status == 0
        assert live() == {bo}
        for kind in ("run", "score"):
            assert {path.name[:7] for path in (home / "blobs/default" / kind / ada).rglob("*.bundle")} == {"marker-"}


def test_an_erasure_is_finished_although_the_run_no_longer_says_whose_it_was(home, monkeypatch):
    folder = home / "blobs/default/run" / verified(record("ada")).evidence.key.run_id
    with monkeypatch.context() as patched:
        patched.setattr(LocalBlobs, "delete", lambda *_: None)
        cli("erase", "--subject", "ada")
    assert (live(), len(list(folder.glob("[0-9]*.bundle")))) == (set(), 1)
    assert cli("erase", "--subject", "ada").status == 0
    assert not list(folder.glob("[0-9]*.bundle"))


def test_a_lowering_that_was_killed_anywhere_is_finished_by_repeating_it(home, monkeypatch):
    runs = {record("ada"), record("ada")}
    assert live() == runs
    monkeypatch.setenv("BACKTRAIL_RETENTION", LOWER_ALL)
    for _ in stopped_at_each_write(home, monkeypatch, "retain", is_killed=True):
        assert cli("retain").status == 0
        assert indexed_tiers() == dict.fromkeys(runs, 0)
        assert not any(b"'s address" in stored_bytes(run_id) for run_id in runs)


def test_audit_mends_the_rows_of_a_killed_lowering_and_finds_nothing_missing(monkeypatch):
    lowered, bare = record("ada"), record("bo", tier=0)
    monkeypatch.setenv("BACKTRAIL_RETENTION", LOWER_ALL)
    with monkeypatch.context() as killed:
        killed.setattr(Embedded, "reproject", lambda *_: None)
        cli("retain")
    assert indexed_tiers() == {lowered: 3, bare: 0}
    done = cli("audit", "--json")
    assert (done.status, done.json["findings"], done.json["swept"]) == (0, [], 1)
    assert indexed_tiers() == {lowered: 0, bare: 0}


def test_audit_still_reports_a_payload_that_the_tier_should_have_kept(monkeypatch):
    run_id = record("ada")
    monkeypatch.setenv("BACKTRAIL_RETENTION", json.dumps([{"after_days": 0, "tier": 1}]))
    cli("retain")
    rewrite_bundles(
        run_id, lambda bundle: {"events": [keep_payloads(decode(raw), lambda _: False) for raw in bundle.events]}
    )
    done = cli("audit", "--json")
    assert (done.status, done.codes) == (3, {"MISSING_OBSERVATION"})


@pytest.mark.parametrize("row", [None, {"state": "open"}, {"ended_us": 0}], ids=["none", "open", "bare"])
def test_a_subjects_run_that_no_listing_finds_is_read_from_the_store_and_erased(monkeypatch, row):
    hers, his = record("ada"), record("bob")
    assert live() == {hers, his}
    summaries = [run._replace(**row) for run in open_deployment().summaries()] if row else []
    with monkeypatch.context() as index:
        index.setattr(Embedded, "runs", lambda *_: [])
        index.setattr(Embedded, "summaries", lambda _: iter(summaries))
        assert cli("erase", "--subject", "ada").status == 0
    assert (stored_bytes(hers), live()) == (b"", {his})


def test_every_interrupted_erasure_is_finished_and_not_only_the_last(monkeypatch):
    runs = [record("ada"), record("ada")]
    swept = []
    assert cli("erase", "--subject", "ada").status == 0
    monkeypatch.setattr(erasure, "sweep", lambda *_: True)
    monkeypatch.setattr(Embedded, "reproject", lambda _, keys: swept.extend(key.run_id for key in keys))
    assert cli("erase", "--subject", "ada").status == 0
    assert set(runs) <= set(swept)
