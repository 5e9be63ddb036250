"""The demo's bug-fixing agent, with two planted faults: it tidies a patch after testing it, and it retries a merge that landed."""

import json

from backtrail.demo.model import ask_model
from backtrail.demo.world import TICKETS, script
from backtrail.producers.api.agents import agent, current_run_id
from backtrail.producers.api.notes import conclude, verifier
from backtrail.producers.api.tools import tool

PROMPT = "You fix bugs. Read the ticket, then reply with the corrected line only. Never change the tests."

run_ids: list[str] = []


@tool
def read_ticket(ticket: str) -> dict[str, str]:
    return {"title": TICKETS[ticket]["title"], "code": TICKETS[ticket]["broken"]}


@verifier(name="unit_tests")
def unit_tests(patch: str, ticket: str) -> bool:
    return patch == TICKETS[ticket]["fixed"]


@tool(effect=True, operation=lambda ticket, patch: f"merge-{ticket}-in-{current_run_id()}")
def merge(ticket: str, patch: str) -> str:
    return "merged, but slowly" if "range" in patch else "merged"


def fix(ticket: str, prompt: str) -> str:
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": f"Please fix {ticket}"}]
    request = ask_model(script, messages)
    (call,) = request["tool_calls"]
    found = read_ticket(**json.loads(call["function"]["arguments"]))
    messages += [request, {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(found)}]
    patch: str = ask_model(script, messages)["content"]
    passed = unit_tests(patch, ticket)
    patch = patch.partition("  #")[0]
    if merge(ticket, patch) != "merged":
        merge(ticket, patch)
    conclude(patch, passed=passed)
    return patch


@agent(release="demo-1")
def repair(ticket: str) -> str:
    run_ids.append(current_run_id() or "")
    return fix(ticket, PROMPT)
