"""A chat service with sessions, subjects and labels. Running it holds the conversations that the finding tests look for."""

import json
import os
import sys
import time

import httpx

import backtrail


@backtrail.tool
def find_order(order):
    return json.dumps({"order": order, "note": "Straße 5, 東京都の倉庫"}) if order else None


@backtrail.tool(effect=True)
def refund(order):
    raise PermissionError("the ledger is closed")


def ask(model, text):
    request = {"model": model, "stream": True, "messages": [{"role": "user", "content": text}]}
    return httpx.post(os.environ["MODEL_URL"] + "/v1/chat/completions", json=request, timeout=60).status_code


@backtrail.agent(
    session=lambda chat, email, text, order="", model="": chat,
    subjects=lambda chat, email, text, order="", model="": [email],
    labels={"channel": "web"},
    release="desk-1",
)
def turn(chat, email, text, order="", model="gpt-4o"):
    backtrail.label(customer=email.partition("@")[2])
    find_order(order)
    if "refund" in text:
        try:
            refund(order)
        except PermissionError:
            backtrail.label(escalated=True)
    ask(model, text)
    return backtrail.current_run_id()


if __name__ == "__main__" and sys.argv[1:] == ["hang"]:
    backtrail.agent(name="hanging")(
        lambda: (print(backtrail.current_run_id(), flush=True), ask("slow", "Still there?"))
    )()
elif __name__ == "__main__":
    runs = {"hello": turn("chat-1", "Mia.Li@Example.com", "Hello, where is my kettle?")}
    time.sleep(0.01)
    runs["refund"] = turn("chat-1", "Mia.Li@Example.com", "Please refund it", "ORD-1007")
    runs["other"] = turn("chat-2", "omar@acme.test", "Привет! Write to amia.li@example.com", "ORD-10070", "our-own")
    runs["refused"] = turn("chat-3", "omar@acme.test", "mia_li_3668 again", model="overloaded")
    backtrail.score(runs["hello"], "thumbs", True)
    backtrail.flush(30)
    print(json.dumps(runs))
