"""A parcel desk that chats, and asks a tariff service over HTTP. Each of its faults can be switched on.

Its model is a script that acts only on what it is sent.
"""

import json
import re
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import httpx

import backtrail
from tests.refund_story import asking
from tests.support import http_server

RULES = "You book parcels. Be brief."
SCREENING = " Call screen_goods before every booking."


def ask_the_model(reply, messages):
    def answer(_):
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        return httpx.Response(200, json={"model": "gpt-4o-mini", "choices": [{"message": reply}], "usage": usage})

    with httpx.Client(transport=httpx.MockTransport(answer)) as client:
        client.post("https://api.openai.com/v1/chat/completions", json={"model": "gpt-4o-mini", "messages": messages})
    return reply


def database():
    return closing(sqlite3.connect("desk.db", isolation_level=None))


@backtrail.tool
def home_depot(customer):
    with database() as db:
        return {"depot": db.execute("SELECT depot FROM homes WHERE customer = ?", [customer]).fetchone()[0]}


@backtrail.tool(effect=True)
def set_depot(customer, depot):
    with database() as db:
        db.execute("INSERT OR REPLACE INTO homes VALUES (?, ?)", [customer, depot])
    return "saved"


@backtrail.tool
def screen_goods(customer):
    return "cleared"


@backtrail.tool(effect=True)
def book(customer, depot, cents):
    with database() as db:
        db.execute("INSERT INTO bookings VALUES (?, ?, ?)", [customer, depot, cents])
    return "booked"


def next_move(customer, messages):
    said = [each["content"] for each in messages if each["role"] == "user"]
    latest = max(at for at, each in enumerate(messages) if each["role"] == "user")
    got = {each["tool_call_id"]: json.loads(each["content"]) for each in messages[latest:] if each["role"] == "tool"}
    moves = {}
    if depots := re.findall(r"DEP-\d+", said[-1]):
        moves["set_depot"] = lambda: {"customer": customer, "depot": depots[0]}
    elif "book" in said[-1]:
        if "screen_goods" in messages[0]["content"]:
            moves["screen_goods"] = lambda: {"customer": customer}
        moves["home_depot"] = lambda: {"customer": customer}
        moves["quote"] = lambda: {"kilos": float(re.findall(r"([\d.]+) kg", " ".join(said))[-1])}
        price = re.search(r"\d+\.\d\d", got.get("quote", "0.00"))
        moves["book"] = lambda: {"customer": customer, **got["home_depot"], "cents": round(float(price[0]) * 100)}
    name = next((name for name in moves if name not in got), None)
    return asking(name, **moves[name]()) if name else {"role": "assistant", "content": f"Noted, thank you, {customer}."}


@dataclass
class Desk:
    url: str = ""
    per_kilo: float = 3.17
    prompt: str = RULES + SCREENING
    window: int = 100  # of the user's messages, beside the first
    turns: dict = field(default_factory=dict)

    def tariff(self, kilos):
        per_kilo = backtrail.tool(name="rate_card")(lambda: {"per_kilo": self.per_kilo})()["per_kilo"]
        messages = [{"role": "user", "content": f"Price {kilos} kg at {per_kilo}"}]
        return ask_the_model({"role": "assistant", "content": f"That is {kilos * per_kilo:.2f} in all."}, messages)[
            "content"
        ]

    def quote(self, kilos):
        return httpx.post(self.url, json={"kilos": kilos}).json()

    def turn(self, session, customer, text):
        with database() as db:
            rows = db.execute("SELECT role, content FROM chats WHERE session = ?", [session]).fetchall()
        kept = rows[:2] + rows[2:][-2 * self.window :]
        messages = [
            {"role": role, "content": content} for role, content in [("system", self.prompt), *kept, ("user", text)]
        ]
        tools = {each.__name__: each for each in (home_depot, set_depot, screen_goods, book)}
        tools["quote"] = backtrail.tool(name="quote")(lambda kilos: self.quote(kilos))
        while "tool_calls" in (reply := ask_the_model(next_move(customer, messages), messages)):
            asked = reply["tool_calls"][0]["function"]
            result = tools[asked["name"]](**json.loads(asked["arguments"]))
            messages += [reply, {"role": "tool", "tool_call_id": asked["name"], "content": json.dumps(result)}]
        with database() as db:
            answer = " ".join([reply["content"], *(each["content"] for each in messages if each["role"] == "tool")])
            db.executemany(
                "INSERT INTO chats VALUES (?, ?, ?)", [(session, "user", text), (session, "assistant", answer)]
            )

    def chat(self, session, customer, *texts, is_good=False):
        """Returns the last turn."""
        about = {"session": session, "subjects": [customer], "labels": {"customer": customer}}
        for text in texts:
            with backtrail.run(text, name="desk", release=f"desk-{len(self.prompt)}", **about) as run:
                self.turn(session, customer, text)
            self.turns.setdefault(session, []).append(run.id)
        if is_good:
            backtrail.score(run.id, "thumbs", 1)
        return run.id

    def send(self, session, customer, kilos, *between, is_good=False):
        return self.chat(
            session, customer, f"My parcel weighs {kilos} kg.", *between, "Please book it.", is_good=is_good
        )


@contextmanager
def parcel_desk():
    desk = Desk()
    with database() as db:
        db.executescript(
            "CREATE TABLE homes (customer PRIMARY KEY, depot); CREATE TABLE bookings (customer, depot, cents);"
            "CREATE TABLE chats (session, role, content);"
        )
        db.executemany("INSERT INTO homes VALUES (?, ?)", [(f"cust-{n}", f"DEP-10{n}") for n in range(10)])
    tariff = backtrail.agent(name="tariff")(lambda kilos: desk.tariff(kilos))
    with http_server(lambda handler, body: handler.reply(tariff(**json.loads(body)))) as (desk.url, _):
        yield desk


def booked(customer):
    with database() as db:
        return db.execute("SELECT cents FROM bookings WHERE customer = ?", [customer]).fetchall()[-1][0]


def harmed_sessions(rows):
    return sorted({row["session"] for row in rows if row["harmed"]})
