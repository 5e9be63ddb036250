"""The demo's shop: its orders, its refund policies, and what its model says."""

import json
import re
from typing import Any

from backtrail.demo.model import Message, asking_for

CUSTOMERS = ("ada", "ben", "cleo", "dev", "eva", "finn", "gia", "hugo", "ines", "jon", "kira", "mia")
ORDERS: dict[str, dict[str, Any]] = {
    f"ORD-{1001 + number}": {"email": f"{name}@example.com", "cents": 2450 + 730 * number, "opened": number % 4 == 3}
    for number, name in enumerate(CUSTOMERS)
}
POLICIES: list[dict[str, Any]] = [
    {"year": 2024, "text": "Unopened items are refunded in full. Opened items are refunded at 50%."},
    {"year": 2026, "text": "Unopened items are refunded in full. Opened items are refunded at 80%."},
]


def script(messages: list[Message]) -> Message:
    """It reads the order and the policy, and applies the one to the other, as a real model would."""
    order_id = messages[1]["content"].split()[-1]
    results = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
    if len(results) < 2:
        return asking_for("find_policy", topic="refunds") if results else asking_for("get_order", order_id=order_id)
    order, policy = results[:2]
    cents = order["cents"] * (int(re.findall(r"(\d{1,3})%", policy)[0]) if order["opened"] else 100) // 100
    if len(results) == 2:
        return asking_for("refund", order_id=order_id, cents=cents)
    return {"role": "assistant", "content": f"I have refunded ${cents / 100:.2f}."}
