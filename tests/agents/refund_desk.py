"""A refund agent that knows nothing of Backtrail but one decorator. Its retriever reads a superseded policy from SQLite."""

import json
import os
import sqlite3
import sys
import urllib.request

import backtrail

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("get_order", "find_policy", "refund")]


def get_order(order):
    with urllib.request.urlopen(f"{os.environ['URL']}/orders/{order}") as response:
        return json.load(response)


def find_policy(topic):
    rows = sqlite3.connect("shop.db").execute("SELECT year, text FROM policies WHERE topic = ?", (topic,)).fetchall()
    return min(rows)[1]


def refund(order, cents, note):
    body = json.dumps({"order": order, "cents": cents}).encode()
    return urllib.request.urlopen(f"{os.environ['URL']}/refunds", body).status


def ask(messages):
    body = json.dumps({"model": "m", "messages": messages, "tools": TOOLS}).encode()
    with urllib.request.urlopen(f"{os.environ['URL']}/v1/chat/completions", body) as response:
        return json.load(response)["choices"][0]["message"]


@backtrail.agent(session=lambda order: order)
def support(order):
    """It streams its answer."""
    messages = [{"role": "user", "content": f"Please refund {order}"}]
    while calls := (answer := ask(messages)).get("tool_calls"):
        result = globals()[calls[0]["function"]["name"]](**json.loads(calls[0]["function"]["arguments"]))
        messages += [answer, {"role": "tool", "tool_call_id": calls[0]["id"], "content": json.dumps(result)}]
    for at in range(0, len(answer["content"]), 4):
        yield answer["content"][at : at + 4]


if __name__ == "__main__":
    for each in sys.argv[1:]:
        list(support(each))
