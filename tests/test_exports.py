"""Many runs out, in each format, from the command, `Client` and the console."""

import csv
import io
import json
from pathlib import Path

import pandas as pd
import pytest

import backtrail as bt
from backtrail.forensics.reports import datasets
from backtrail.reading import service
from tests.browser import serving
from tests.support import cli, shell, sql

TASKS = ["=1+1", 'Tromsø, "north"\nand cold', "-5"]


@pytest.fixture
def runs():
    ids = []
    for task, session in zip(TASKS, ("a", "a", "b"), strict=True):
        with bt.run(task, name="desk", session=session, labels={"plan": "gold"}) as run:
            run.outcome = bt.tool(lambda order: {"order": order}, name="look_up")(task)
        ids.append(run.id)
    cli("score", ids[0], "thumbs", "0", "--comment", "wrong")
    return ids


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_each_format_holds_the_same_runs_across_pages_and_row_groups(runs, monkeypatch):
    monkeypatch.setattr(service, "_ROWS_A_PAGE", 2)
    monkeypatch.setattr(datasets, "_ROW_GROUP_CHARS", 1)
    for name in ("runs.jsonl", "runs.CSV", "runs.parquet"):
        assert cli("export", "--where", "agent = 'desk'", "-o", name).out == f"Wrote 3 runs to {name}.\n"
    rows, table = lines_of("runs.jsonl"), pd.read_parquet("runs.parquet")
    assert [(row["run_id"], row["task"], row["calls"][0]["result"]) for row in rows] == [
        (run_id, task, {"order": task}) for run_id, task in zip(runs, TASKS, strict=True)
    ]
    assert (rows[0]["scores"][0]["comment"], rows[0]["labels"]) == ("wrong", {"plan": "gold"})
    assert (list(table["task"]), table["started"][0].isoformat()) == (TASKS, rows[0]["started"])
    assert json.loads(table["calls"][1]) == rows[1]["calls"]
    with open("runs.CSV", encoding="utf-8-sig", newline="") as file:
        assert [row["task"] for row in csv.DictReader(file)] == ["'=1+1", TASKS[1], "'-5"]
    assert sql("SELECT count() AS n FROM access_log WHERE action = 'export'") == [{"n": 9}]


def test_whole_sessions_from_the_client_and_what_the_runs_page_lists(runs):
    assert bt.Client().export("bad.jsonl", score="thumbs<1", sessions=True) == 2
    assert [row["run_id"] for row in lines_of("bad.jsonl")] == runs[:2]
    assert shell("export", "--session", "a", "-o", "-").out == Path("bad.jsonl").read_text()
    cli("erase", runs[0])
    with serving() as client:
        assert 'action="/export"' in client.get("/runs?q=cold").text
        found = client.get("/export?q=cold&format=parquet").content
        assert list(pd.read_parquet(io.BytesIO(found))["run_id"]) == [runs[1]]
        assert len(client.get("/export?format=jsonl").text.splitlines()) == 2
        assert client.get("/export?format=xls").status_code == 400


def test_a_bad_condition_leaves_the_file_as_it_was_and_a_run_with_no_answer_is_no_chat(runs):
    Path("runs.jsonl").write_text("kept")
    done = cli("export", "--where", "no_such_column", "-o", "runs.jsonl")
    assert (done.status, "no_such_column" in done.err, Path("runs.jsonl").read_text()) == (2, True, "kept")
    with bt.run("only a task", name="idle"):
        pass
    done = shell("export", "--where", "agent = 'idle'", "--format", "chat", "-o", "-")
    assert (done.out, "left out 1 run" in done.err) == ("", True)


def test_what_is_exported_as_chat_imports_with_the_same_conversation(airline, monkeypatch):
    def conversations(run_ids):
        runs = map(bt.Client().run, run_ids)
        return [(r.instructions, [{**m, "step": 0} for m in (*r.history, *r.conversation)]) for r in runs]

    picked = "startsWith(run_id, '0') OR startsWith(run_id, '1')"
    before = conversations(
        row["run_id"] for row in sql(f"SELECT run_id FROM runs WHERE {picked} ORDER BY started, run_id")
    )
    cli("export", "--where", picked, "--format", "chat", "-o", "chats.jsonl")
    assert {name for line in lines_of("chats.jsonl") for name in line} == {"messages"}
    assert sum(message["role"] == "tool" for _, messages in before for message in messages) > 20
    assert conversations(run["run_id"] for run in cli("import", "chats.jsonl", "--json").json) == before
