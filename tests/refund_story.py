"""A shop in which a superseded policy under-refunds two orders of five."""

import json
import os
import re
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support import AGENTS, cli, http_server, python

ORDERS = {
    "ORD-1": (8000, True),
    "ORD-2": (4550, False),
    "ORD-3": (12340, True),
    "ORD-4": (990, False),
    "ORD-5": (7700, False),
}
NOTE = '=HYPERLINK("x") | <b>`done`'
AGENT = ["--agent", "desk:support"]


def asking(name, **arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"id": name, "function": {"name": name, "arguments": json.dumps(arguments)}}],
    }


def model_says(messages):
    order_id = messages[0]["content"].split()[-1]
    results = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
    if len(results) < 2:
        return asking("find_policy", topic="refunds") if results else asking("get_order", order=order_id)
    percent = int(re.search(r"(\d+)%", results[1])[1]) if results[0]["opened"] else 100
    cents = results[0]["cents"] * percent // 100
    if len(results) == 2:
        return asking("refund", order=order_id, cents=cents, note=NOTE)
    return {"role": "assistant", "content": f"I have refunded {cents} cents for {order_id}."}


def respond(handler, body):
    if handler.path.startswith("/orders/"):
        cents, opened = ORDERS[handler.path.rpartition("/")[2]]
        return handler.reply({"cents": cents, "opened": opened})
    if handler.path == "/refunds":
        return handler.reply({})
    return handler.reply({"model": "m-2026-01-01", "choices": [{"message": model_says(json.loads(body)["messages"])}]})


class Shop(NamedTuple):
    runs: dict  # by order
    seen: list  # the server's requests, since the recording ended

    def orders(self, rows):
        return [next(order for order, run_id in self.runs.items() if run_id == row["run_id"]) for row in rows]

    def edit(self, old, new):
        source = Path("desk.py").read_text()
        assert old in source
        Path("desk.py").write_text(source.replace(old, new))

    def fix(self):
        self.edit("min(rows)", "max(rows)")


@contextmanager
def recorded_shop(monkeypatch, settle=lambda condition: None):
    shutil.copy(AGENTS / "refund_desk.py", "desk.py")
    policies = [
        (year, f"Returns take 30 days. Opened items are refunded at {share}%.")
        for year, share in ((2024, 50), (2026, 80))
    ]
    with closing(sqlite3.connect("shop.db")) as database, database:
        database.execute("CREATE TABLE policies (topic DEFAULT 'refunds', year, text)")
        database.executemany("INSERT INTO policies (year, text) VALUES (?, ?)", policies)
    with http_server(respond) as (url, seen):
        monkeypatch.setenv("URL", url)
        python("desk.py", *ORDERS)
        os.remove("shop.db")
        seen.clear()
        settle(lambda: [run["state"] for run in cli("runs", "--json").json] == ["sealed"] * len(ORDERS))
        yield Shop({run["session"]: run["run_id"] for run in cli("runs", "--json").json}, seen)
