"""A score follows its run's tenant, tier and erasure however it is written, and no value of one breaks a page."""

import re
import sys

import pytest
from fastapi.testclient import TestClient

import backtrail
from backtrail.console.app import make_app
from backtrail.console.charts import Bar, Chart
from backtrail.deployment import open_deployment
from backtrail.forensics.gating.regressions import Change, Sample
from backtrail.producers.log.scores import write_score
from backtrail.producers.recording import recent_runs
from backtrail.producers.redaction.redactor import Redactor
from backtrail.schemas.bodies import Label, Task
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.wire.bundle import unpack
from backtrail.stream_processors.engines import embedded
from tests.support import Chain, cli, spool, sql

WORDS = "her card ends in 4242"
RUN = StreamKey("default", "run-1")


def console():
    return TestClient(make_app(open_deployment()), base_url="http://localhost")


def scores_stored(tenant="default"):
    """The bytes of every score's events as they lie in the store, whatever a reader would be shown."""
    deployment = open_deployment()
    deployment.catch_up()
    names = deployment.blobs.objects(f"{tenant}/{StreamKind.SCORE}/")
    return b"".join(raw for name in names for raw in unpack(deployment.blobs.get(name, 2**20)).events)


def spooled(home):
    return b"".join(path.read_bytes() for path in (home / "spool").glob("*.spool"))


def comments(run_id):
    return {score["name"]: score["comment"] for score in backtrail.Client().run(run_id).scores}


def spool_run(tier):
    """As another process would. Its task is not the first event in its bundle."""
    helper = Chain(RUN, writer_id="a")
    helper.emit(Label(session="chat"))
    helper.close()
    main = Chain(RUN, tier=tier, into=helper.raw)
    main.emit(Task(name="ask", tier=tier))
    main.close()
    spool(main.raw)


def spool_score():
    raws = []
    score = {"name": "tone", "value": 0, "author": "ann", "comment": WORDS, "step": None, "tier": 3}
    write_score(lambda _key, raw, _sync: raws.append(raw), Redactor(b"k", {}), RUN, **score)
    spool(raws)


@pytest.mark.parametrize("tier", [0, 1])
def test_every_way_to_score_keeps_a_comment_only_if_the_runs_tier_does(home, tier):
    with backtrail.run("ask", tier=tier) as run:
        backtrail.score(run.id, "during", 1, comment=WORDS)
    backtrail.score(run.id, "after", 1, comment=WORDS)
    assert spooled(home).count(WORDS.encode()) == 2 * tier
    assert cli("score", run.id, "command", "1", "--comment", WORDS).status == 0
    client, path = console(), f"/runs/default/{run.id}/scores"
    client.post(f"/api{path}", json={"name": "api", "value": 1, "comment": WORDS})
    assert spooled(home).count(WORDS.encode()) == tier
    client.post(path, data={"name": "form", "value": 1, "comment": WORDS}, headers={"Sec-Fetch-Site": "same-origin"})
    assert comments(run.id) == dict.fromkeys(("during", "after", "command", "api", "form"), WORDS if tier else None)
    assert scores_stored().count(WORDS.encode()) == 5 * tier


@pytest.mark.parametrize("tier", [0, 1])
def test_a_comment_from_a_process_that_does_not_know_the_tier_is_not_archived(monkeypatch, tier):
    spool_run(tier)
    cli("runs")
    monkeypatch.setattr(embedded.RunStore, "apply_tier_limit", lambda *_: False)  # a fleet's worker never calls it
    backtrail.score(RUN.run_id, "tone", 0, comment=WORDS)
    assert scores_stored().count(WORDS.encode()) == tier
    assert comments(RUN.run_id) == {"tone": WORDS if tier else None}


def test_a_comment_that_is_drained_just_before_its_run_does_not_stay(home, monkeypatch):
    spool_score()
    (first,) = embedded.owners(home / "spool")
    spool_run(0)
    in_order = sorted(embedded.owners(home / "spool"), key=lambda owner: owner != first)
    monkeypatch.setattr(embedded, "owners", lambda _: in_order)
    stored = scores_stored()
    assert b"tone" in stored
    assert WORDS.encode() not in stored


def test_a_comment_that_was_archived_before_its_run_is_hidden_and_an_audit_removes_it_unless_the_run_is_held():
    spool_score()
    assert WORDS.encode() in scores_stored()
    spool_run(0)
    assert comments(RUN.run_id) == {"tone": None}
    cli("hold", RUN.run_id)
    cli("audit")
    assert WORDS.encode() in scores_stored()
    cli("hold", RUN.run_id, "--lift")
    assert cli("audit").status == 0
    assert WORDS.encode() not in scores_stored()
    assert comments(RUN.run_id) == {"tone": None}


def test_a_score_goes_to_its_runs_tenant_during_the_run_and_after_it(monkeypatch):
    monkeypatch.setattr(recent_runs, "MAX_RECENT_RUNS", 1)
    with backtrail.run("ask", tenant="globex") as earlier:
        pass
    with backtrail.run("ask", tenant="acme") as run:
        backtrail.score(run.id, "own", 1)
        backtrail.score(earlier.id, "earlier", 1)
        backtrail.score("of-another-process", "unknown", 1)
        backtrail.score("of-another-process", "named", 1, tenant="initech")
    backtrail.score(run.id, "after", 1)
    tenants = {row["name"]: row["tenant"] for row in sql("SELECT name, tenant FROM scores")}
    assert tenants == {"own": "acme", "earlier": "globex", "unknown": "default", "named": "initech", "after": "acme"}


def test_a_process_forgets_old_runs_but_none_that_is_under_way(monkeypatch):
    class Recording:
        def __init__(self, run_id):
            self.key, self.tier = StreamKey("acme", run_id), 0

    monkeypatch.setattr(recent_runs, "MAX_RECENT_RUNS", 2)
    recent, under_way = recent_runs.RecentRuns(), Recording("long")
    recent.add(under_way)
    for run_id in "abcde":
        recent.add(Recording(run_id))
    assert [run_id for run_id in ("long", *"abcde") if recent.get(run_id)] == ["long", *"bcde"]


def test_a_score_that_comes_after_its_run_was_erased_is_neither_stored_nor_listed():
    with backtrail.run("ask") as run:
        backtrail.score(run.id, "early", 0, comment=WORDS)
    assert b"early" in scores_stored()
    assert cli("erase", run.id).status == 0
    backtrail.score(run.id, "late", 0, comment=WORDS)
    assert scores_stored() == b""
    assert comments(run.id) == {}
    assert cli("runs", "--score", "late", "--json").json == sql("SELECT * FROM scores") == []
    assert "was erased" in cli("score", run.id, "later", "1").err


def test_scores_at_the_ends_of_the_range_give_true_means_on_every_page():
    largest = sys.float_info.max
    for release, sign in (("old", -1), ("new", 1)):
        for _ in range(5):
            with backtrail.run("ask", release=release) as run:
                values = {
                    "huge": [sign * largest] * 3,
                    "mixed": [1.5e308, 1.5e308, 0],
                    "tiny": [5e-324],
                    "plain": [1, 2],
                }
                for name, given in values.items():
                    for author, value in enumerate(given):
                        backtrail.score(run.id, name, value, author=f"judge {author}")
    client = console()
    listed = client.get("/runs").text
    spans = {"huge 1.8e+308", "huge -1.8e+308", "mixed 0 to 1.5e+308", "tiny 4.94e-324", "plain 1 to 2"}
    assert set(re.findall(r'class="tag">([^<]+)<', listed)) == spans
    release = backtrail.Client().run(run.id).release
    pages = [client.get(path) for path in ("/", f"/releases/default/{release}", f"/runs/default/{run.id}")]
    assert [page.status_code for page in pages] == [200] * 3
    assert all("1e+308" in page.text for page in pages[:2])
    assert not any(re.search(r"\b(nan|inf)\b", page.text) for page in pages)
    assert len(cli("runs", "--score", "huge>1.7e308", "--json").json) == 5
    assert "larger than any score" in cli("runs", "--score", "huge<1e999").err


def test_a_spread_too_large_to_compute_shows_no_clear_change():
    assert Change("score", "huge", Sample(5, 1e200, None), Sample(5, 2e200, 0.0)).verdict == "no clear change"
    assert Change("score", "huge", Sample(5, 1e200, 0.0), Sample(5, 2e200, 0.0)).verdict == "higher"


@pytest.mark.parametrize("size", [5e-324, 1.0, sys.float_info.max])
def test_a_chart_has_the_same_shape_at_any_size(size):
    chart = Chart("Mean", [Bar("", value, "", "") for value in (size, -size)])
    assert list(map(chart.box, chart.bars)) == [(2, 49), (51, 49)]
