"""The demo's refund agent, with a planted fault: its retriever takes the first policy, which is superseded."""

import json
from collections.abc import Callable
from typing import Any

from backtrail import agent, current_run_id, label, tool
from backtrail.demo.model import Message, ask_model
from backtrail.demo.shop import ORDERS, POLICIES, script

run_ids: list[str] = []


@tool
def get_order(order_id: str) -> dict[str, Any]:
    return ORDERS[order_id]


@tool
def find_policy(topic: str) -> str:
    return str(POLICIES[0]["text"])


@tool(effect=True)
def refund(order_id: str, cents: int) -> str:
    return "refunded"


def converse(text: str, policy_finder: Callable[[str], str]) -> str:
    tools: dict[str, Callable[..., Any]] = {"get_order": get_order, "find_policy": policy_finder, "refund": refund}
    messages: list[Message] = [
        {"role": "system", "content": "Refund by the policy."},
        {"role": "user", "content": text},
    ]
    while calls := (answer := ask_model(script, messages)).get("tool_calls"):
        result = tools[calls[0]["function"]["name"]](**json.loads(calls[0]["function"]["arguments"]))
        messages += [answer, {"role": "tool", "tool_call_id": calls[0]["id"], "content": json.dumps(result)}]
    return str(answer["content"])


@agent(name="refunds", release="shop-1", subjects=lambda email, text: [email])
def support(email: str, text: str) -> str:
    run_ids.append(current_run_id() or "")
    label(item="opened" if ORDERS[text.split()[-1]]["opened"] else "unopened")
    return converse(text, find_policy)
