"""An agent whose runs can be made many, long or large: `python -m benchmarks.refund_agent RUNS TURNS STEPS KILOBYTES`.

It also writes chats.json, which holds as much, for `backtrail import`.
"""

import json
import random
import sys
from pathlib import Path

import backtrail
from benchmarks.subjects import in_memory_client
from benchmarks.workload import completion, prose

ask = in_memory_client(lambda _: completion({"role": "assistant", "content": "Refund it."}))


@backtrail.tool
def find_order(order: str, kilobytes: int) -> dict[str, str]:
    return {"order": order, "amount": "1234.56", "notes": prose(random.Random(order), 1000 * kilobytes)}


@backtrail.tool(effect=True)
def refund(order: str, amount: str) -> str:
    return f"{amount} refunded for {order}"


@backtrail.agent(session=lambda session, *_: session, subjects=lambda _, number, *__: [f"person-{number}"])
def desk(session: str, number: int, steps: int, kilobytes: int) -> None:
    for step in range(steps):
        found = find_order(f"ORD-{number}-{step}", kilobytes)
        ask({"model": "gpt-4o", "messages": [{"role": "user", "content": json.dumps(found)}]})
        refund(found["order"], found["amount"])


def _chat(number: int, steps: int, kilobytes: int) -> dict[str, object]:
    chance, roles = random.Random(number), ("user", "assistant") * steps
    return {"messages": [{"role": role, "content": prose(chance, 500 * kilobytes)} for role in roles]}


if __name__ == "__main__":
    runs, turns, steps, kilobytes = map(int, sys.argv[1:])
    for number in range(runs + turns):
        desk("long" if number >= runs else f"short-{number}", number, steps, kilobytes)
    Path("chats.json").write_text(json.dumps([_chat(number, steps, kilobytes) for number in range(runs + turns)]))
