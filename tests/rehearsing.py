"""A model for the gym's desk that rewords, and acts only on what it is sent; and the desk's recorded sessions."""

import contextlib
import json
import random
import re
import uuid
from pathlib import Path

from tests.support import AGENTS, cli, http_server, python

GATE = ("--where", "agent = 'desk'", "--sessions", "--agent", "desk:chat", "--live", "model", "--ignore-outcome")
NOTE = ("--ignore", "book_class.note")
TRAFFIC = """
import sys, backtrail, desk
for number in range(int(sys.argv[1])):
    text, thread = f"I am MEM-{100 + number}. Which slot is free?", f"chat-{number}"
    reply = desk.chat(thread, text)
    history = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
    desk.chat(thread, "Book that, please.", *([history] if desk.HISTORY == "client" else []))
"""


def _calling(name, **arguments):
    return {
        "tool_calls": [
            {"id": uuid.uuid4().hex, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        ]
    }


class Model:
    """It offers a slot in one turn, and in the next books the slot that it offered."""

    def __init__(self):
        self.random, self.hesitation, self.status = random.Random(0), 0.0, 200

    def reply(self, request):
        messages, wording = request["messages"], self.random.randrange(10**6)
        prompt, member = messages[0]["content"], re.search(r"MEM-\d+", json.dumps(messages))[0]
        said = [each.get("content") or "" for each in messages if each["role"] == "assistant"]
        if "Book that" not in json.dumps(messages):
            is_late = "evening" in prompt or request["model"] == "gpt-4o"
            return {"content": f"We have a place at {'evening' if is_late else 'noon'}, says note {wording}."}
        slot = re.search(r"place at (\w+)", " ".join(said))[1]
        asked = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls") or ()}
        got = {asked[each["tool_call_id"]]: each["content"] for each in messages if each["role"] == "tool"}
        if "Cancel" in prompt and member.endswith("0"):
            return _calling("cancel_membership", member=member)
        if "waiver" in prompt and "check_waiver" not in got:
            return _calling("check_waiver", member=member)
        if "places" in prompt and "places_left" not in got:
            return _calling("places_left", slot=slot)
        if "price" in prompt and "ask_prices" not in got:
            return _calling(
                "ask_prices", question=f"What is {slot}, asks {member if 'by name' in prompt else wording}?"
            )
        if "book_class" in got:
            return {"content": f"Done: {got['book_class']} ({wording})."}
        if self.random.random() < self.hesitation:
            return {"content": f"Are you sure ({wording})?"}
        price = {"cents": int(got["ask_prices"])} if "ask_prices" in got else {}
        return _calling("book_class", member=member, slot=slot, note=f"asked at the desk {wording}", **price)

    def respond(self, handler, body):
        request, usage = json.loads(body), {"prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 1010}
        message = {"role": "assistant", "content": None, **self.reply(request)}
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        head = {"id": uuid.uuid4().hex, "object": "chat.completion", "created": 1, "model": request["model"]}
        handler.reply({**head, "choices": [choice], "usage": usage}, self.status)


@contextlib.contextmanager
def desk_model(monkeypatch):
    Path("desk.py").write_text((AGENTS / "desk_app.py").read_text())
    model = Model()
    with http_server(model.respond) as (url, model.seen):
        monkeypatch.setenv("MODEL_URL", url)
        monkeypatch.setenv("MODEL_API_KEY", "the-desks-own-key-123456")
        yield model


def record(sessions, *words):
    python("-c", TRAFFIC, sessions, *words, env={"PYTHONPATH": "."})


def edit(old, new, file="desk.py"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def gate(*words):
    return cli("gate", *GATE, *words, "--json").json


def slots(result):
    """For each changed session, what is now booked."""
    return {
        change["session"]: [effect["arguments"]["slot"] for effect in change["after"] if effect["name"] == "book_class"]
        for change in result["changes"]
    }
