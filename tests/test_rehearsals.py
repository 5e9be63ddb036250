"""The gate with a live model: whole sessions, linked runs, chance, evaluators, the cap, sets and reports."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from infra.native import free_port
from tests.browser import browsing, faults_of, serving
from tests.judging import write_checks
from tests.rehearsing import GATE, NOTE, desk_model, edit, gate, record, slots
from tests.support import ROOT, cli, python, sql
from tests.test_docs import blocks

EVENING = ("Book classes.", "Book evening classes.")


@pytest.fixture
def model(monkeypatch):
    with desk_model(monkeypatch) as model:
        yield model


@pytest.mark.parametrize("history", ["memory", "sqlite", "file", "client"])
def test_what_the_candidate_said_in_one_turn_decides_the_next(model, monkeypatch, history):
    monkeypatch.setenv("HISTORY", history)
    record(2)
    files = {path: path.read_bytes() for path in Path().glob("*.*") if path.is_file() and path.suffix != ".py"}
    same = gate(*NOTE)
    assert (same["passed"], same["same"]) == (True, 4), same
    edit(*EVENING)
    changed = gate(*NOTE)
    assert (slots(changed), changed["same"], changed["unknown"]) == (
        {"chat-0": ["evening"], "chat-1": ["evening"]},
        2,
        0,
    )
    assert "a new call of tool book_class was given a result modelled on a recorded one" in changed["assumptions"]
    assert b"booked evening for MEM-10" in model.seen[-1][2]
    assert {path: path.read_bytes() for path in files} == files
    assert {headers["Authorization"] for _, headers, _ in model.seen} == {"Bearer the-desks-own-key-123456"}


FRAMEWORKS = {
    "langgraph": """
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

@tool
def book_class(member: str, slot: str, note: str) -> str:
    "Book a class."
    return "booked" if interrupt(slot) else "refused"

model = ChatOpenAI(model="gpt-4o-mini", use_responses_api=False).bind_tools([book_class])
builder = StateGraph(MessagesState).add_node("tools", ToolNode([book_class]))
builder.add_node("desk", lambda state: {"messages": [model.invoke([("system", PROMPT), *state["messages"]])]})
builder.add_edge(START, "desk").add_conditional_edges("desk", tools_condition).add_edge("tools", "desk")
graph = builder.compile(checkpointer=InMemorySaver())

@backtrail.agent(name="desk")
def chat(thread, text):
    given = Command(resume=True) if text == "approve" else {"messages": [("user", text)]}
    return graph.invoke(given, {"configurable": {"thread_id": thread}})["messages"][-1].content
""",
    "openai_agents": """
from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool
from openai import AsyncOpenAI

@function_tool
def book_class(member: str, slot: str, note: str) -> str:
    return "booked"

desk = Agent("desk", instructions=PROMPT, tools=[book_class], model=OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI()))

@backtrail.agent(name="desk", session=lambda thread, text: thread)
async def chat(thread, text):
    return (await Runner.run(desk, text, session=SQLiteSession(thread, "chats.db"))).final_output
""",
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_own_history_and_its_pause_carry_on(model, monkeypatch, framework):
    monkeypatch.setenv("OPENAI_BASE_URL", os.environ["MODEL_URL"] + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key-123456")
    Path("desk.py").write_text(f"import backtrail\nPROMPT = 'Book classes.'\n{FRAMEWORKS[framework]}")
    texts = ["I am MEM-1. Which slot?", "Book that.", *["approve"] * (framework == "langgraph")]
    talk = f"async def talk():\n  for text in {texts}: {'await' * (framework == 'openai_agents')} desk.chat('t', text)"
    python("-c", f"import asyncio, desk\n{talk}\nasyncio.run(talk())", env={"PYTHONPATH": "."})
    edit(*EVENING)
    changed = gate(*NOTE)
    assert [[each["arguments"]["slot"] for each in change["after"]] for change in changed["changes"]] == [
        ["evening"]
    ] * (len(texts) - 1)
    assert (changed["same"], changed["unknown"], all(change["whole"] for change in changed["changes"])) == (1, 0, True)


def test_a_linked_run_is_rehearsed_on_the_request_that_is_really_made(model, monkeypatch):
    edit("Check the waiver first.", "Ask the price.")
    Path("service.py").write_text(
        "import sys, flask, desk\napp = flask.Flask('prices')\n"
        "app.post('/prices')(lambda: {'price': desk.prices(flask.request.json['question'])})\napp.run(port=sys.argv[1])\n"
    )
    monkeypatch.setenv("PRICES_URL", f"http://127.0.0.1:{(port := free_port())}")
    with subprocess.Popen([sys.executable, "service.py", str(port)], stderr=subprocess.PIPE) as service:
        try:
            next(line for line in service.stderr if b"Running on" in line)
            record(1)
        finally:
            service.kill()
    both = ("--agent", "prices=desk:prices")
    assert gate(*NOTE, *both)["same"] == 2
    assert gate(*NOTE)["options"][0] == "--ignore ask_prices.question"
    edit(*EVENING)
    for words, cents in ((both, 1500), ((), 900)):
        (change,) = gate(*NOTE, "--ignore", "ask_prices.question", *words)["changes"]
        assert change["after"][-1]["arguments"]["cents"] == cents
    edit(*reversed(EVENING))
    assert gate(*NOTE, "--ignore", "ask_prices.question")["same"] == 2
    edit("Ask the price.", "Ask the price by name.")
    doubted = gate(*NOTE, "--ignore", "ask_prices.question")
    assert (doubted["same"], doubted["unknown"], "asked about another number" in str(doubted)) == (0, 2, True)


def test_a_read_that_the_session_lacks_is_unknown_until_it_is_rerun_or_borrowed_within_the_tenant(model, monkeypatch):
    record(1)
    edit("waiver first.", "waiver first, and the places.")
    lacking = gate(*NOTE)
    assert (lacking["unknown"], lacking["options"]) == (2, ["--borrow places_left", "--rerun places_left"])
    assert gate(*NOTE, "--rerun", "places_left")["passed"]
    for tenant, passes in (("other", False), ("default", True)):
        lend = f"import backtrail, desk\nwith backtrail.run(tenant='{tenant}'): desk.places_left('noon')"
        python("-c", lend, env={"PYTHONPATH": "."})
        borrowing = gate(*NOTE, "--borrow", "places_left")
        assert (borrowing["passed"], "tool places_left was answered from another run" in borrowing["assumptions"]) == (
            passes,
            passes,
        )


def test_a_read_that_now_follows_a_write_and_an_edited_tool_are_not_called_the_same(model):
    record(1)
    edit(
        "            save(thread",
        "            'Done' in new[-1]['content'] and check_waiver('MEM-100')\n            save(thread",
    )
    (why,) = set(gate(*NOTE)["unknown_runs"].values())
    assert why == "tool check_waiver may now give another answer, since tool book_class is not as it was"
    edit("'Done' in new[-1]['content'] and", "False and")
    edit('"signed": True', '"signed": False')
    edited = gate(*NOTE)
    assert (edited["passed"], edited["options"]) == (False, ["--rerun check_waiver"])


def test_a_turn_that_has_lost_its_history_is_unknown_and_not_changed(model):
    record(1)
    model.reply = lambda _: {"content": "Which slot do you mean?"}
    result = cli("gate", *(word for word in GATE if word != "--sessions"), *NOTE, "--json").json
    assert (result["same"], result["changed"], result["options"]) == (1, 0, ["--sessions"])


def test_noise_is_no_change_and_hides_none_and_an_evaluator_sees_what_side_effects_do_not(model):
    write_checks()
    record(4)
    model.hesitation = 0.25
    noisy = gate(*NOTE, "--samples", "3")
    assert noisy["passed"], noisy
    assert noisy["noise"]["control"]["interval"][0] < 0.25 < noisy["noise"]["control"]["interval"][1]
    model.hesitation = 0.1
    edit(" Check the waiver first.", "")
    worse = gate(*NOTE, "--samples", "2", "--evaluator", "checks:waiver_first")
    assert (worse["passed"], worse["changes"]) == (False, [])
    assert [worse["scores"][0][name] for name in ("name", "control", "candidate", "verdict")] == [
        "waiver_first",
        1,
        0,
        "worse",
    ]
    assert worse["called_less"] == [{"tool": "check_waiver", "control": 1, "candidate": 0}]
    assert worse["usage"]["candidate"]["tokens"] < worse["usage"]["control"]["tokens"]
    edit('"content": PROMPT}', '"content": PROMPT + " evening" * (thread == "chat-2")}')
    assert slots(gate(*NOTE, "--samples", "2")) == {"chat-2": ["evening"]}


def test_free_text_in_a_side_effect_is_never_a_pass_and_the_option_is_named(model):
    record(1)
    assert gate()["options"] == ["--ignore book_class.note", "--samples 4"]
    erratic = cli("gate", *GATE, "--samples", "2")
    assert (erratic.status, erratic.out.splitlines()[-1]) == (3, "To settle it, try: --ignore book_class.note")
    assert "never did the same twice" in erratic.out


def test_a_tool_that_is_rerun_keeps_its_ignored_note_and_no_option_hides_its_other_values(model):
    edit(
        """    with open("ledger.log", "a") as ledger:\n        print(member, slot, file=ledger)""",
        """    with database() as db, db:\n        db.execute("INSERT INTO booked VALUES (?, ?, ?)", [member, slot, note])""",
    )
    python("-c", "import sqlite3; sqlite3.connect('chats.db').execute('CREATE TABLE booked (member, slot, note)')")
    record(1)
    assert gate("--rerun", "book_class")["options"] == ["--samples 4"]
    assert gate(*NOTE, "--rerun", "book_class")["passed"]
    edit(*EVENING)
    blind = gate(*NOTE, "--rerun", "book_class", "--ignore", "sqlite.parameters")
    assert (blind["passed"], blind["changes"][0]["after"][0]["arguments"]["slot"]) == (False, "evening")


def test_another_model_is_tried_with_the_same_code_and_priced(model):
    record(1)
    result = gate(*NOTE, "--model", "gpt-4o")
    assert slots(result) == {"chat-0": ["evening"]}
    assert [result["usage"][side]["cost_usd"] for side in ("control", "candidate")] == pytest.approx([0.000624, 0.0104])


def test_a_gate_that_reached_its_cap_goes_on_without_paying_twice_and_keeps_to_its_rate(model, home):
    record(4)
    model.seen.clear()
    capped = cli("gate", *GATE, *NOTE, "--max-cost", "0.001", "--jobs", "1", "--json")
    assert (capped.status, capped.json["stopped"], capped.json["same"], len(model.seen)) == (3, True, 2, 6)
    assert capped.json["cost_usd"] <= 0.001
    began_s = time.monotonic()
    assert gate(*NOTE, "--rate", "300")["passed"]
    assert time.monotonic() - began_s >= 9 * 0.2  # a lower bound, which a slow machine cannot break
    assert (len(model.seen), list((home / "gate-answers").iterdir())) == (16, [])
    (home / "gate-answers/left-by-a-stopped-gate").write_text("MEM-100")
    cli("erase", "latest", "--purpose", "a request")
    assert list(home.glob("gate-answers/*")) == []


def test_a_models_outage_is_unknown_and_a_refused_key_or_a_mistake_is_named(model):
    record(1)
    model.status = 503
    assert set(gate(*NOTE)["unknown_runs"].values()) == {"it lacks the model's answer: 127.0.0.1 gave 503"}
    model.status = 401
    for words, message in (
        ((), "answered 401"),
        (("--agent", "dsek=desk:chat"), "no run here is of an agent named dsek"),
    ):
        done = cli("gate", *GATE, *words)
        assert (done.status, message in done.err) == (2, True), done.err


def test_the_guides_commands_run_and_a_set_needs_no_store(model, home):
    write_checks()
    record(2)
    *with_a_store, with_a_set = [
        line for block in blocks(ROOT / "docs/prompts.md", "bash") for line in block.splitlines()
    ]
    script = "\n".join(f"{{ {line}; }} >/dev/null; echo $?" for line in with_a_store)
    assert subprocess.run(script, shell=True, capture_output=True, text=True).stdout.split() == ["0", "1", *"0000"]
    assert sql("SELECT count() AS n FROM access_log WHERE action = 'export'") == [{"n": 4}]
    shutil.rmtree(home)
    assert subprocess.run(with_a_set, shell=True).returncode == 0
    edit(*EVENING)
    assert subprocess.run(with_a_set, shell=True).returncode == 1
    Path("sessions.zip").write_bytes(Path("sessions.zip").read_bytes()[:-40])
    assert "is damaged" in cli(*with_a_set.split()[1:]).err


def test_every_report_leads_from_a_change_to_the_two_conversations(model):
    record(1)
    edit(*EVENING)
    said = cli("gate", *GATE, *NOTE, "--markdown", "gate.md", "--junit", "gate.xml").out
    (failure,) = (case for case in ElementTree.parse("gate.xml").getroot() if case.find("failure") is not None)
    for report in (said, Path("gate.md").read_text(), failure.find("system-out").text):
        assert re.search(r"assistant: We have a place at noon.*assistant: We have a place at evening", report), report
    with serving() as client, browsing() as page:
        page.goto(f"{client.base_url}/releases")
        page.get_by_role("link", name="1 changed").click()
        expect(page.locator("tr", has_text="tokens a session")).to_contain_text("4,040")
        assert faults_of(page) == []
        page.get_by_role("link", name="Read the two conversations").click()
        expect(page.locator(".turn.answer")).to_contain_text(["place at noon", "place at evening", "noon", "evening"])
        assert faults_of(page) == []
        assert cli("erase", sql("SELECT argMin(run_id, started) AS id FROM runs")[0]["id"]).status == 0
        assert "place at" not in client.get(page.url).text


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ('open("desk_rules.txt").read()', "desk_rules.txt was served as it was"),
        ('__import__("os").environ["RULES"]', "that change of prompt was not tested"),
    ],
    ids=["file", "variable"],
)
def test_a_new_prompt_that_only_one_side_should_get_never_passes_untried(model, monkeypatch, source, why):
    def set_rules(text):
        Path("desk_rules.txt").write_text(text)
        monkeypatch.setenv("RULES", text)

    edit('"content": PROMPT', f'"content": {source}')
    set_rules(EVENING[0])
    record(2)
    assert gate(*NOTE, "--samples", "2")["passed"]
    set_rules(EVENING[1])
    done = cli("gate", *GATE, *NOTE, "--samples", "2")
    assert (done.status, why in done.out) == (3, True), done.out
    if "environ" in source:
        Path("released.py").write_text(Path("desk.py").read_text())
        named = ("gate", *GATE, *NOTE, "--control", "released:chat", "--expect", "true")
        assert (cli(*named).status, cli(*named, "--same-prompt").status) == (3, 0)


def test_an_evaluator_cannot_pass_an_expected_change_that_it_never_saw(model):
    Path("checks.py").write_text("import backtrail\n@backtrail.evaluator\ndef fine(run): return True\n")
    record(4)
    edit("Book classes.", "Book classes. Cancel for the first member.")
    edit("TOOLS = {", 'TOOLS = {"cancel_membership": backtrail.tool(lambda member: 1, name="cancel", effect=True), ')
    done = cli("gate", *GATE, *NOTE, "--samples", "2", "--expect", "true", "--evaluator", "checks:fine")
    assert (done.status, "stopped before it could be scored" in done.out) == (3, True), done.out
