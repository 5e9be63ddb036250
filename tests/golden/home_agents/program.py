"""The golden home's recorded program. It uses what release 1.0.0 did not capture, and must replay as it did then."""

import datetime
import json
import pathlib
import sqlite3
import sys

import httpx2


def double(number):
    print("double ran")
    return 2 * number


def _model(request):
    call = {"id": "call_1", "function": {"name": "double", "arguments": '{"number": 21}'}}
    return httpx2.Response(200, json={"model": "m-2026-01-01", "choices": [{"message": {"tool_calls": [call]}}]})


def ask(text):
    tools = [{"type": "function", "function": {"name": "double"}}]
    request = {"model": "m", "messages": [{"role": "user", "content": text}], "tools": tools}
    with httpx2.Client(transport=httpx2.MockTransport(_model)) as client:
        return client.post("http://model.invalid/v1/chat/completions", json=request).json()


note = pathlib.Path("note.txt").read_text()
(call,) = ask(f"{note} at {datetime.datetime.now(datetime.UTC)}")["choices"][0]["message"]["tool_calls"]
result = double(**json.loads(call["function"]["arguments"]))
if sys.argv[1:]:
    result += sqlite3.connect("shop.db").execute("SELECT 1").fetchone()[0]
ask(str(result))
