"""The agent of the golden runs. It must go on replaying them, so it never changes."""

import dataclasses
import datetime
import decimal
import json

import httpx2

import backtrail


@dataclasses.dataclass
class Order:
    total: decimal.Decimal
    placed: datetime.date
    lines: tuple


@backtrail.tool
def get_order(order_id):
    return Order(decimal.Decimal("12.50"), datetime.date(2026, 3, 1), ({1: b"\xff"}, float("inf"), "x" * 600_000))


@backtrail.tool(effect=True)
def refund(total):
    raise KeyError("declined")


def _model(request):
    said = f"turn {len(json.loads(request.content)['messages'])}"
    return httpx2.Response(200, json={"model": "golden-2026-01-01", "choices": [{"message": {"content": said}}]})


@backtrail.agent(
    release=backtrail.Release("golden", prompts={"system": "Be fair."}, derive=False), subjects=["someone"]
)
def agent(order_id):
    order, messages = get_order(order_id), [{"role": "system", "content": "Be fair. " * 30}]
    with httpx2.Client(transport=httpx2.MockTransport(_model)) as client:
        for _ in range(2):
            answer = client.post(
                "http://model.invalid/v1/chat/completions", json={"model": "golden", "messages": messages}
            )
            messages.append(answer.json()["choices"][0]["message"])
    try:
        with backtrail.branch("refund"), backtrail.attempt("refund-1", lease_epoch=1):
            refund(order.total)
    except KeyError as error:
        backtrail.verdict("decline", True, verifier="policy")
        backtrail.conclude("decline", passed=True)
        return [str(order.total), str(order.placed), len(order.lines[2]), messages[-1]["content"], error.args[0]]
