"""What people ask of the evidence: why, impact, releases, the checklist, and exports."""

import hashlib
import json
import subprocess
from pathlib import Path

import prov.model
import pytest

import backtrail as bt
from tests.support import cli, python, sql, verified


@pytest.fixture
def search():
    with bt.run() as run:
        seen = bt.observe("disk is 91% full", source="df", authority="host", scope="db-1")
        cause = bt.infer('logs are not rotated"] --> x', sources=[seen])
        nodes = {}
        for name, score, passes in (("rotate", 0.60, True), ("delete", 0.62, False)):
            with bt.branch(name, state={"plan": name}, policy="beam-2") as nodes[name]:
                bt.verdict(bt.candidate(name, sources=[cause]), passes, verifier="dry run")
                nodes[name].score(score, scorer="heuristic-1")
        nodes["rotate"].prune("outscored")
        bt.conclude(
            "delete", passed=False, decision=bt.decide('beam "x"', "delete", alternatives=nodes, expected_value=0.62)
        )
    return run.id


def test_why_walks_back_to_the_evidence_and_points_out_a_pruned_branch_that_passed(search):
    why = cli("why", search[:8], "--json").json
    assert {item["kind"] for item in why["evidence"]} == {
        "CANDIDATE",
        "POLICY_DECISION",
        "VERIFIER_EVIDENCE",
        "INFERENCE",
        "OBSERVATION",
    }
    (lost,) = why["pruned_branches_that_passed"]
    assert (lost["branch"], lost["reason"], lost["margin"]) == ("rotate", "outscored", pytest.approx(0.02))
    assert "rotate was pruned at depth 1, outscored by 0.02" in cli("why", search).out
    assert sql("SELECT selected, alternatives, expected_value FROM decisions") == [
        {"selected": "delete", "alternatives": ["rotate", "delete"], "expected_value": 0.62}
    ]


def test_the_checklist_answers_from_the_evidence(search):
    def answers(run_id):
        return [item["answer"] for item in cli("show", run_id, "--checklist", "--json").json["checklist"]]

    with bt.run(tier=0) as bare:
        bt.conclude("x", passed=True)
    assert answers(search) == ["yes"] * 6 + ["n/a"] + ["yes"] * 7 + ["partly"]
    assert [n for n, answer in enumerate(answers(bare.id), 1) if answer == "no"] == [2, 4, 8, 10, 14]


def test_lineage_exports_as_mermaid_and_as_prov(search):
    shown = cli("show", search, "--json").json
    for form in ("mermaid", "prov"):
        assert cli("export", search, "--format", form, "-o", form).status == 0
    document = prov.model.ProvDocument.deserialize("prov")
    assert (
        len(list(document.get_records(prov.model.ProvRelation)))
        == len(shown["edges"])
        == Path("mermaid").read_text().count("->|")
    )
    assert len(list(document.get_records(prov.model.ProvElement))) == len(shown["events"]) - 1
    assert all(line.count('"') == 2 for line in Path("mermaid").read_text().splitlines()[1:])


def test_a_side_effect_carries_its_whole_identity():
    balance = [10]

    @bt.tool(effect=True, precondition=lambda cents: balance[0], postcondition=lambda cents: balance[0])
    def charge(cents):
        balance[0] -= cents

    with bt.run(), bt.attempt("charge-7", lease_epoch=3, worker="worker-b", idempotency_key="key-7"):
        charge(4)
    (row,), graph = sql("SELECT * FROM side_effects"), verified().graph
    assert [row[name] for name in ("operation_id", "worker_id", "lease_epoch", "idempotency_key", "state")] == [
        "charge-7",
        "worker-b",
        3,
        "key-7",
        "committed",
    ]
    assert [graph.value(graph.by_id[row[name]], "result") for name in ("precondition", "postcondition")] == [10, 6]
    assert row["attempt_id"]
    assert len({row["request_fingerprint"], row["response_fingerprint"]} - {""}) == 2


def test_a_retry_replaces_the_attempt_before_it():
    with bt.run():
        for epoch in (9, 10):
            with bt.attempt("op", lease_epoch=epoch):
                pass
    graph = verified().graph
    (edge,) = sql("SELECT source, target FROM edges WHERE kind = 'REPLACED'")
    assert [graph.by_id[event].body.lease_epoch for event in edge.values()] == [10, 9]


def test_impact_follows_memory_into_later_runs():
    search = bt.retriever(index="i1", name="search", version="2")(lambda text: [text])
    recall = bt.memory(name="recall")(lambda: bt.MemoryItem("policy", "refund everything"))

    def effect(name):
        bt.tool(lambda: None, name=name, effect=True)()

    with bt.run() as poisoned:
        effect("before")
        search("a poisoned page")
        bt.remembered(bt.MemoryItem("policy", "refund everything"))
    with bt.run() as misled:
        recall()
        effect("refund")
    with bt.run():
        search("a harmless page")
        effect("unrelated")

    def reached(thing):
        return [
            (run["run_id"], run["hops"], [e["name"] for e in run["effects"]])
            for run in cli("impact", thing, "--json").json
        ]

    assert reached(hashlib.sha256(b"a poisoned page").hexdigest()[:12]) == [
        (poisoned.id, 0, []),
        (misled.id, 1, ["refund"]),
    ]
    assert len(reached("policy")) == 2
    assert len(reached("search@2")) == 3
    assert sum(len(effects) for *_, effects in reached(verified().graph.task.body.release)) == 3
    assert cli("impact", "x' OR 1=1 --").status == 2


def test_a_release_says_what_changed_and_why_it_was_considered_safe():
    for name, prompt in (("r1", "Be kind."), ("r2", "Be brief.")):
        with bt.run(release=bt.Release(name, prompts={"system": prompt}, models={"main": bt.Alias("gpt-4o")})):
            pass
    changes = cli("release", "diff", "r1", "latest", "--json").json["changes"]
    assert [change["what"] for change in changes] == ["name", "prompts/system"]
    assert changes[1]["to"] == hashlib.sha256(b"Be brief.").hexdigest()
    assert "nothing says why" in cli("release", "show", "r2").out
    assert "alias:gpt-4o" in cli("release", "show", "r2").out
    Path("canary.txt").write_text("0 violations in 500 runs")
    assert (
        cli(
            "release",
            "promote",
            "r2",
            "--to",
            "production",
            "--reason",
            "a clean canary",
            "--evidence",
            "canary=canary.txt",
        ).status
        == 0
    )
    assert all(
        text in cli("release", "show", "r2").out
        for text in ("production", "a clean canary", "0 violations in 500 runs")
    )
    assert cli("release", "show", "r3").status == 2
    assert len(cli("release", "list", "--json").json) == 2


def test_checkout_restores_the_commit_the_dirty_diff_and_untracked_source(module, tmp_path):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *words], check=True, capture_output=True
        )

    git("init")
    Path("logo.bin").write_bytes(b"\0\xff")
    Path("uv.lock").write_text("locked")
    module("")
    git("add", ".")
    git("commit", "-m", "first")
    module("import helper\nwith backtrail.run(): pass  # café")
    module("", "helper")
    Path("logo.bin").write_bytes(b"\0\xfe\xfd")
    Path("notes.txt").write_text("private")
    python("-B", "app.py", env={"FEATURE": "value-of-a-variable"})
    originals = {name: Path(name).read_bytes() for name in ("app.py", "helper.py", "logo.bin")}
    git("commit", "-am", "later")
    done = cli("release", "checkout", "latest", "restored", "--json")
    assert {name: Path("restored", name).read_bytes() for name in originals} == originals
    assert "notes.txt" in done.json["not_restored"][0]
    run = verified()
    environment = run.evidence.documents[run.graph.task.body.environment]
    assert "uv.lock" in json.loads(environment)["lockfiles"]
    assert b'"FEATURE"' in environment
    assert b"value-of-a" not in environment
