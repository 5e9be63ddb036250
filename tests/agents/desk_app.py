"""A gym's chat desk, which the tests of rehearsals copy and edit. `HISTORY` says where it keeps a conversation."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx

import backtrail

PROMPT = "Book classes. Check the waiver first."
HISTORY = os.environ.get("HISTORY", "memory")
remembered = {}


@backtrail.tool
def check_waiver(member):
    return {"member": member, "signed": True}


@backtrail.tool
def places_left(slot):
    return 3


@backtrail.tool
def ask_prices(question):
    return httpx.post(os.environ["PRICES_URL"] + "/prices", json={"question": question}).json()["price"]


@backtrail.tool(effect=True)
def book_class(member, slot, note, cents=0):
    with open("ledger.log", "a") as ledger:
        print(member, slot, file=ledger)
    return f"booked {slot} for {member}"


TOOLS = {"check_waiver": check_waiver, "places_left": places_left, "ask_prices": ask_prices, "book_class": book_class}


def ask(messages):
    url, key = (
        os.environ["MODEL_URL"] + "/v1/chat/completions",
        {"Authorization": f"Bearer {os.environ['MODEL_API_KEY']}"},
    )
    answer = httpx.post(url, json={"model": "gpt-4o-mini", "messages": messages}, headers=key)
    return answer.raise_for_status().json()["choices"][0]["message"]


def database():
    return closing(sqlite3.connect("chats.db"))


def load(thread):
    if HISTORY == "sqlite":
        with database() as db:
            db.execute("CREATE TABLE IF NOT EXISTS said (id INTEGER PRIMARY KEY, thread TEXT, message TEXT)")
            rows = db.execute("SELECT id, message FROM said WHERE thread = ? ORDER BY id", [thread]).fetchall()
        return [json.loads(message) for _, message in rows]
    if HISTORY == "file":
        return json.loads(Path(f"{thread}.json").read_text()) if Path(f"{thread}.json").exists() else []
    return remembered.get(thread, [])


def save(thread, old, new):
    if HISTORY == "sqlite":
        with database() as db, db:
            db.executemany("INSERT INTO said (thread, message) VALUES (?, ?)", [(thread, json.dumps(m)) for m in new])
    elif HISTORY == "file":
        Path(f"{thread}.json").write_text(json.dumps(old + new))
    elif HISTORY == "memory":
        remembered[thread] = old + new


@backtrail.agent(name="desk", session=lambda thread, text, history=(): thread)
def chat(thread, text, history=()):
    old, new = list(history) or load(thread), [{"role": "user", "content": text}]
    while True:
        new.append(ask([{"role": "system", "content": PROMPT}, *old, *new]))
        for call in (calls := new[-1].get("tool_calls", ())):
            result = TOOLS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            new.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        if not calls:
            save(thread, old, new)
            return new[-1]["content"]


@backtrail.agent(name="prices")
def prices(question):
    return 1500 if "evening" in question else 900
