"""A chat of several turns, with a prompt file, a tool that is found by its name, and a declared side effect."""

import json
from pathlib import Path

from openai import OpenAI

import backtrail

PROMPT = (Path(__file__).parent / "system.md").read_text()


def find_order(order):
    print("ran for real")
    return {"order": order, "item": "box kite", "cents": 1250, "shop": "Café Zéphyr"}


@backtrail.tool(effect=True, version="1", operation=lambda order, cents: f"refund:{order}")
def refund(order, cents):
    print("ran for real")
    return "refunded"


def converse(text, percent):
    client, tools = OpenAI(), [{"type": "function", "function": {"name": "find_order"}}]
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": text}]
    (call,) = (
        client.chat.completions.create(model="gpt-4o", messages=messages, tools=tools).choices[0].message.tool_calls
    )
    order = find_order(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(order)})
    chunks = client.chat.completions.create(model="gpt-4o", messages=messages, stream=True)
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    if "refund" in text:
        backtrail.label(outcome="refunded")
        refund(order["order"], order["cents"] * percent // 100)
    return answer


@backtrail.agent(
    release="chat-1",
    session=lambda chat, email, text: chat,
    subjects=lambda chat, email, text: [email],
    labels={"channel": "web"},
    tenant=lambda chat, email, text: email.partition("@")[2].removesuffix(".example").replace("example.com", "default"),
)
def turn(chat, email, text):
    return converse(text, percent=100)
