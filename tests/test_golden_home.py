"""A whole data folder, as an earlier release left it, gives the answers that it gave then."""

import json
from operator import itemgetter
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import backtrail
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from backtrail.evidence import manifest_v1
from backtrail.producers.values.encoding import encode_value
from backtrail.schemas import manifests
from backtrail.schemas.bodies import ModelOutput, Observation, ToolAction
from backtrail.stream_processors import judgement
from tests.golden.comparing import as_then, assert_views_answer_as_then, replay_as_then
from tests.golden.home import unpack_home, write_sources
from tests.support import cli, codes, shell, verified

HOMES = sorted((Path(__file__).parent / "golden" / "homes").iterdir())
NESTED_SPANS = "ab" * 16  # the id of an imported run


@pytest.fixture(params=HOMES, ids=lambda path: path.name)
def answers(request, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_ACTOR", "operator")
    return unpack_home(request.param, tmp_path)


def in_any_order(shown):
    """1.0.0 listed a model's span after the tool calls that it encloses, which was wrong."""
    return shown | {
        "events": sorted(shown["events"], key=itemgetter("id")),
        "edges": sorted(shown["edges"], key=itemgetter("source", "target")),
    }


def with_audits_findings(listed, view):
    """With no server, `runs` used to leave out what an audit had found, although the `runs` view had it."""
    in_view = {row["run_id"]: row for row in view}
    return [
        row | {name: in_view[row["run_id"]][name] for name in row.keys() & {"violations", "codes"}} for row in listed
    ]


def test_its_tables_migrate_and_rebuild_to_the_same_answers(answers):
    assert_views_answer_as_then(answers["views"])
    assert cli("rebuild").status == 0
    assert_views_answer_as_then(answers["views"])


def test_its_runs_verify_and_every_command_answers_as_it_did(answers):
    for asked in answers["commands"]:
        done = cli(*asked["words"], "--json")
        now, then = done.json, asked["json"]
        if asked["words"] == ["show", NESTED_SPANS]:
            now, then = in_any_order(now), in_any_order(then)
        if asked["words"] == ["runs"]:
            then = with_audits_findings(then, answers["views"]["runs"])
        assert (done.status, as_then(now, then)) == (asked["status"], then), asked["words"]


def test_its_runs_replay_through_code_as_they_did(answers, request):
    found_no_tools = request.node.callspec.id == "1.0.0"
    for asked in answers["replays"]:
        done = shell("--json", *asked["words"])
        now, then = replay_as_then(done.json, asked["json"])
        assert (done.status, now) == (asked["status"], then), (asked["words"], done.err)
        assert "status ran" not in done.err
        # That release did not take this function for a tool, so it runs in the replay as it did then.
        assert ("double ran" in done.err) == (found_no_tools and "program.py" in asked["words"])


def assert_every_seal_holds(answers):
    for asked in (asked for asked in answers["commands"] if asked["words"][0] == "verify"):
        now = cli(*asked["words"], "--json").json
        kept = ("intact", "signed", "manifest")
        assert {name: now[name] for name in kept} == {name: asked["json"][name] for name in kept}, asked["words"]
    assert "RUN_REPLACED" not in cli("audit", "--checkpoint", "checkpoint.json", "--json").codes


def test_a_new_manifest_field_leaves_old_seals_valid(answers, monkeypatch):
    class LaterHead(manifests.WriterHead):
        host: str = ""

    class LaterManifest(manifests.ReplayManifest):
        writers: tuple[LaterHead, ...]
        session: str = ""

    class LaterSeal(manifests.Seal):
        manifest: LaterManifest
        witness: str = ""

    for module in (manifests, manifest_v1, judgement):
        for name, later in (("WriterHead", LaterHead), ("ReplayManifest", LaterManifest), ("Seal", LaterSeal)):
            monkeypatch.setattr(module, name, later, raising=False)
    assert verified(answers["runs"]["librarian"]).evidence.seal.seal.manifest.session == ""
    assert_every_seal_holds(answers)


def test_a_better_import_heuristic_leaves_old_seals_valid(answers, monkeypatch):
    assert len(verified(answers["runs"]["trace"]).graph.of(Observation)) == 1
    monkeypatch.setattr("backtrail.evidence.event_set.shadowed_writers", lambda chains: frozenset())
    assert len(verified(answers["runs"]["trace"]).graph.of(Observation)) == 2
    assert_every_seal_holds(answers)


def test_a_trace_that_comes_again_after_an_upgrade_is_a_repeat_and_no_forgery(answers):
    write_sources()
    before = verified(answers["runs"]["trace"])
    assert cli("import", "trace.json", "chat.json").status == 0
    assert verified(answers["runs"]["trace"]).graph.events == before.graph.events
    console = TestClient(make_app(open_deployment()), base_url="http://localhost")
    console.post("/v1/traces", json=json.loads(Path("trace.json").read_text())).raise_for_status()
    after = verified(answers["runs"]["trace"])
    assert (after.intact, after.signed, codes(after)) == (True, True, codes(before))
    assert [len(after.graph.of(kind)) for kind in (ModelOutput, ToolAction)] == [1, 1]


def test_new_values_name_our_classes_as_users_do():
    assert json.loads(encode_value(backtrail.Document("text")).data)["type"] == "backtrail:Document"
