"""A function of the user's is a tool once a model has been offered it, however it is written."""

import inspect
import sys
from pathlib import Path

import pytest

from backtrail.evidence.steps import steps_of
from backtrail.producers.hooking.interception import intercept
from tests.replaying import assert_replays_in_full, edit_app, record_app, replay_app, replay_program
from tests.support import shell, verified

MODEL = """
    import httpx2, secrets, sys
    def offer(*names, system=""):
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        request = {"model": "m", "messages": [{"role": "system", "content": system}], "tools": tools}
        model = httpx2.MockTransport(lambda _: httpx2.Response(200, json={"model": "m-1"}))
        httpx2.Client(transport=model).post("http://model.invalid/v1/chat/completions", json=request)
    def draw(): return secrets.token_hex(4)  # never recorded, so a tool that runs again gives itself away
"""
SHAPES = {
    "function": """
    def look(city, /, days=2, *more, unit="C", **rest): return [city, days, more, unit, rest, draw()]
    held = [look]
    @backtrail.agent
    def main():
        offer("look")
        return held[0]("Oslo", 3, 4, wind=True)
    """,
    "async function": """
    async def look(city): return draw()
    @backtrail.agent
    async def main():
        offer("look")
        return await look("Oslo")
    """,
    "generator": """
    def look(city): yield from (draw(), draw())
    @backtrail.agent
    def main():
        offer("look")
        return list(look("Oslo"))
    """,
    "async generator": """
    async def look(city):
        yield draw()
    @backtrail.agent
    async def main():
        offer("look")
        return [item async for item in look("Oslo")]
    """,
    "closure, made anew before and after each offer": """
    def tool_for(user):
        def look(city): return user + draw()
        return look
    @backtrail.agent
    def main():
        early = tool_for("ann")
        offer("look")
        return [early("Oslo"), tool_for("bo")("Lima")]
    """,
    "method": """
    class Base:
        def unit(self): return "C"
    class Weather(Base):
        def look(self, city): return super().unit() + draw()
    bound = Weather().look
    @backtrail.agent
    def main():
        offer("look")
        return bound("Oslo")
    """,
    "tool class": """
    class Forecaster:
        name = "look"
        def forward(self, city): return draw()
    @backtrail.agent
    def main():
        offer("look")
        return Forecaster().forward("Oslo")
    """,
    "decorated, and hidden in a framework's object": """
    import functools, types
    def logged(function): return functools.wraps(function)(lambda *args: function(*args))
    @lambda function: types.SimpleNamespace(call=logged(function))
    def look(city): return draw()
    @backtrail.agent
    def main():
        offer("look")
        return look.call("Oslo")
    """,
    "in a table under another name": """
    TOOLS = {"look": lambda city: draw()}
    @backtrail.agent
    def main():
        offer("look")
        return TOOLS["look"]("Oslo")
    """,
    "listed in the prompt": """
    def look(city):
        "Look at the weather."
        return draw()
    @backtrail.agent
    def main():
        offer(system="Your actions:\\n- look(city): Look at the weather.\\nLOOK, then draw a conclusion.")
        return look("Oslo")
    """,
}


def tool_names():
    return [step.name for step in steps_of(verified().graph) if step.role == "tool"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_tool_is_found_and_is_not_run_again(shape):
    outcome = record_app(MODEL + SHAPES[shape], runs=2)
    assert set(tool_names()) == {"look"}
    assert_replays_in_full(outcome)


def test_a_function_is_a_tool_only_after_the_offer_in_the_same_run():
    source = """
    def look(city): return city.upper()
    def plan(): offer("look", "plan")
    @backtrail.agent
    def main():
        before = look("oslo")
        plan(), plan()
        return [before, look("lima")]
    """
    assert record_app(MODEL + source, runs=2) == ["OSLO", "LIMA"]
    assert tool_names() == ["look"]  # nor is `plan`, which asks the model
    assert_replays_in_full(["OSLO", "LIMA"])


def test_the_setting_names_a_tool_that_no_model_is_offered(monkeypatch):
    Path("shop.py").write_text("import secrets\nclass Till:\n    def ring(self, cents): return secrets.token_hex(4)\n")
    monkeypatch.setenv("BACKTRAIL_TOOLS", "shop:Till.ring")
    outcome = record_app("import shop\n@backtrail.agent\ndef main(): return shop.Till().ring(5)")
    assert tool_names() == ["ring"]
    assert_replays_in_full(outcome)


def test_a_tool_is_a_side_effect_if_it_is_listed_or_is_seen_to_write(monkeypatch):
    source = """
    import sqlite3
    def look(): return sqlite3.connect("a.db").execute("SELECT 1").fetchone()
    def save(): sqlite3.connect("a.db").execute("CREATE TABLE t (a)")
    def note(): open("notes.txt", "a").close()
    def pay(): pass
    @backtrail.agent
    def main():
        offer("look", "save", "note", "pay")
        look(), save(), note(), pay()
    """
    monkeypatch.setenv("BACKTRAIL_EFFECTS", "pay")
    record_app(MODEL + source)
    effects = {step.name: step.effect for step in steps_of(verified().graph) if step.role == "tool"}
    assert effects == {"look": "", "save": "observed", "note": "observed", "pay": "declared"}
    refused = shell("replay", "latest", "--agent", "app:main", "--live", "save")
    assert (refused.status, "save is a side effect" in refused.err) == (2, True)
    edit_app("note(), pay()", "note(), pay(), pay()")
    (finding,) = replay_app()["findings"]
    assert "--live" not in finding["remedy"]


def test_what_a_tool_changes_in_the_program_is_changed_in_the_replay_too():
    source = """
    seen, total = [], 0
    class Cart:
        def __init__(self): self.items, self.lock = {}, __import__("threading").Lock()
        def add(self, state):
            global total
            self.items[draw()], self.last = 1, draw()
            state["count"] += 1
            seen.append(draw()); total += 1
    @backtrail.agent
    def main():
        cart, state, done = Cart(), {"count": 0}, False
        def finish():
            nonlocal done
            done = draw()
        offer("add", "finish")
        cart.add(state), finish()
        return [cart.items, cart.last, state, seen, total, done]
    """
    assert_replays_in_full(record_app(MODEL + source))


def test_a_tool_that_only_hands_over_a_live_object_is_run_again():
    source = """
    import threading
    def transfer(): return threading.Lock()
    @backtrail.agent
    def main():
        offer("transfer")
        return transfer().locked()
    """
    record_app(MODEL + source)
    report = replay_app()
    assert (report["exit_status"], report["status"], report["outcome"]) == (0, "PARTIAL_REPLAY", False)


def test_a_program_with_no_mention_of_backtrail_is_told_that_it_can_be_replayed():
    source = MODEL + "    def look(): return draw()\n    offer('look'); offer(system=look())\n"
    Path("app.py").write_text(inspect.cleandoc(source))
    recorded = shell("record", "--try", "--", sys.executable, "app.py")
    assert "it can be replayed: backtrail replay " in recorded.err.splitlines()[-1]
    report = replay_program()
    assert (report["status"], report["exit_status"], report["calls_served"]) == ("FULL_REPLAY", 0, 3)


def test_a_function_that_is_taken_over_looks_and_fails_as_it_did():
    factor = 3

    def scale(value: int, /, by: int = 2, *, exact: bool = False) -> int:
        """Scales."""
        return value * by * factor

    def appearance():
        with pytest.raises(TypeError) as wrong:
            scale(1, 2, 3)
        return inspect.signature(scale), inspect.getsource(scale), scale.__doc__, str(wrong.value), scale(5)

    before, calls = appearance(), []
    intercept(scale, lambda real, args, kwargs: calls.append((args, kwargs)) or real(*args, **kwargs))
    assert (appearance(), calls) == (before, [((5, 2), {"exact": False})])


ASKED = """
    import httpx2, json, secrets
    def asked_for(name, **arguments):
        call = {"id": "1", "function": {"name": name, "arguments": json.dumps(arguments)}}
        model = httpx2.MockTransport(lambda _: httpx2.Response(200, json={"choices": [{"message": {"tool_calls": [call]}}]}))
        request = {"model": "m", "messages": [], "tools": [{"type": "function", "function": {"name": name}}]}
        httpx2.Client(transport=model).post("http://model.invalid/v1/chat/completions", json=request)
        return arguments
    def draw(): return secrets.token_hex(4)

    class Index:
        def search(self, word): return word.upper()
    def search(query): return draw()
    def fetch_the_order(order_id, verbose=False): return draw()
    def log(order_id, level): return "logged"
    def refund(order, cents): return draw()
    def dispatch(name, arguments): return draw()

    @backtrail.agent
    def main():
        seen = [Index().search("a"), search(**asked_for("search", query="b")), Index().search("c")]
        asked = asked_for("get_order", order_id="A-17")
        seen += [log("B-1", "info"), fetch_the_order(**asked), fetch_the_order("altered")]
        seen.append(refund("a-17", asked_for("refund", id="A-17", dollars=5)["dollars"] * 100))
        seen.append(dispatch("wrap", asked_for("wrap", paper="red")))
        def defined_late(colour): return draw()
        return [*seen, defined_late(**asked_for("defined_late", colour="blue"))]
"""


def test_a_tool_is_found_by_its_arguments_and_a_helper_is_not_taken_for_one_by_its_name():
    outcome = record_app(ASKED)
    tools = [step.name for step in steps_of(verified().graph) if step.kind == "tool"]
    assert tools == ["search", "get_order", "get_order", "refund", "wrap", "defined_late"]
    assert_replays_in_full(outcome)
    edit_app("word.upper()", "word.upper() * 2")
    assert replay_app()["outcome"][0] == "AA"


def test_a_recorded_result_goes_back_under_the_id_that_the_call_now_has():
    source = """
    import os, langchain_core.tools
    @langchain_core.tools.tool
    def look(city: str) -> str:
        "Look."
        return "rain"
    @backtrail.agent
    def main():
        call = {"type": "tool_call", "name": "look", "args": {"city": "Oslo"}, "id": os.environ["CALL"]}
        return look.invoke(call).tool_call_id
    """
    record_app(source, CALL="call_old")
    assert replay_app(CALL="call_new")["outcome"] == "call_new"
