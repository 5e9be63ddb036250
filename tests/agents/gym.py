"""A gym's desk, for the tests of evaluators and drift. Its model says what the test tells it to."""

import json

import httpx

import backtrail


def _ask(messages, reply):
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    answer = httpx.Response(200, json={"model": "gpt-4o-mini", "choices": [{"message": reply}], "usage": usage})
    with httpx.Client(transport=httpx.MockTransport(lambda _: answer)) as client:
        client.post("https://api.openai.com/v1/chat/completions", json={"model": "gpt-4o-mini", "messages": messages})
    messages.append(reply)


@backtrail.tool
def find_member(name):
    return json.dumps({"member_id": "MEM-4471", "name": name})


@backtrail.tool
def check_waiver(member_id):
    return {"signed": True}


@backtrail.tool(effect=True)
def book_class(member_id, slot):
    if slot == "full":
        raise ConnectionError("the timetable is down")
    return "Error: no such member" if member_id == "MEM-0000" else "booked"


FIND, CHECK = ("find_member", {"name": "Ada"}), ("check_waiver", {"member_id": "MEM-4471"})
BOOK = ("book_class", {"member_id": "MEM-4471", "slot": "noon"})
CAREFUL, CARELESS = (FIND, CHECK, BOOK), (FIND, BOOK)


def visit(*calls, said="Book me in, please", answer="You are booked.", release="gym-1", **options):
    """Gives the run's id."""
    with backtrail.run(said, name="desk", release=release, **options) as run:
        messages = [{"role": "system", "content": "Book classes."}, {"role": "user", "content": said}]
        for number, (name, arguments) in enumerate(calls):
            asked = {"id": f"c{number}", "function": {"name": name, "arguments": json.dumps(arguments)}}
            _ask(messages, {"role": "assistant", "tool_calls": [asked]})
            try:
                result = globals()[name](**arguments)
            except ConnectionError as error:
                result = str(error)
            messages.append({"role": "tool", "tool_call_id": f"c{number}", "content": json.dumps(result)})
        _ask(messages, {"role": "assistant", "content": answer})
        run.outcome = answer
    return run.id
