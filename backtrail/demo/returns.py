"""The demo's returns agent. Its second release has a shorter prompt, and the model then seldom checks the window."""

import json
import zlib
from collections.abc import Callable
from typing import Any, Final

from backtrail import agent, current_run_id, evaluator, tool
from backtrail.demo.model import Message, ask_model, asking_for
from backtrail.recorded_run import RecordedRun

FIRST_PROMPT: Final = "Help with returns. Check the return window before you send a label. Be brief."
SHORT_PROMPT: Final = "Help with returns. Be brief."
_WINDOW_DAYS: Final = 30
_DOLLARS_A_TOKEN: Final = 3e-6

run_ids: list[str] = []


def drawn(*parts: str) -> int:
    """From 0 to 99, and the same in every demo."""
    return zlib.crc32(" ".join(parts).encode()) % 100


def is_too_late(parcel_id: str) -> bool:
    return drawn("age", parcel_id) // 2 > _WINDOW_DAYS


@tool
def find_parcel(parcel_id: str) -> dict[str, Any]:
    return {"parcel_id": parcel_id, "item": ("boots", "kettle", "lamp", "tent")[drawn("item", parcel_id) % 4]}


@tool
def check_window(parcel_id: str) -> dict[str, Any]:
    return {"days_since_delivery": drawn("age", parcel_id) // 2, "may_return": not is_too_late(parcel_id)}


@tool(effect=True)
def send_label(parcel_id: str) -> str:
    if drawn("carrier", parcel_id) < 4:
        raise TimeoutError("the carrier did not answer")
    return "sent"


def script(messages: list[Message]) -> Message:
    parcel_id = messages[1]["content"].split()[-1]
    results = {each["tool_call_id"]: json.loads(each["content"]) for each in messages if each["role"] == "tool"}
    checks = "window" in messages[0]["content"] or drawn("habit", parcel_id) < 10
    if not results:
        return asking_for("find_parcel", parcel_id=parcel_id)
    if checks and "call_check_window" not in results:
        return asking_for("check_window", parcel_id=parcel_id)
    if checks and not results["call_check_window"]["may_return"]:
        return {"role": "assistant", "content": f"I am sorry, but returns close after {_WINDOW_DAYS} days."}
    if "call_send_label" not in results:
        return asking_for("send_label", parcel_id=parcel_id)
    return {"role": "assistant", "content": f"Your label for the {results['call_find_parcel']['item']} is on its way."}


def _converse(prompt: str, text: str) -> str:
    run_ids.append(current_run_id() or "")
    tools: dict[str, Callable[..., Any]] = {each.__name__: each for each in (find_parcel, check_window, send_label)}
    messages: list[Message] = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
    while calls := (answer := ask_model(script, messages, _DOLLARS_A_TOKEN)).get("tool_calls"):
        result = tools[calls[0]["function"]["name"]](**json.loads(calls[0]["function"]["arguments"]))
        messages += [answer, {"role": "tool", "tool_call_id": calls[0]["id"], "content": json.dumps(result)}]
    return str(answer["content"])


@agent(name="returns", release="returns-1")
def first_release(text: str) -> str:
    return _converse(FIRST_PROMPT, text)


@agent(name="returns", release="returns-2")
def second_release(text: str) -> str:
    return _converse(SHORT_PROMPT, text)


@evaluator(where="agent = 'returns'")
def checked_the_window(run: RecordedRun) -> tuple[bool, str] | None:
    names = [call["name"] for call in run.calls]
    if "send_label" not in names:
        return None
    return (True, "") if "check_window" in names else (False, "A label was sent with no check of the return window.")
