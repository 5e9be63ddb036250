"""Evaluators, and a judge's model, that the embedded tests and the fleet's share."""

import contextlib
import json
from pathlib import Path

from tests.support import http_server

CHECKS = """
import os, time
import backtrail

@backtrail.evaluator
def waiver_first(run):
    names = [call["name"] for call in run.calls]
    return ("check_waiver" in names, " then ".join(names)) if "book_class" in names else None

@backtrail.evaluator(of="session", where="agent = 'desk'")
def turns(turns):
    return len(turns)

@backtrail.evaluator(timeout=1)
def unruly(run):
    print("chatter")
    if run.task == "hang":
        time.sleep(600)
    if run.task == "die":
        os._exit(7)
    return {"words": "yes", "nan": float("nan")}.get(run.task, 1 / (run.task != "raise"))

@backtrail.evaluator(timeout=3000)
def stuck(run):
    time.sleep(3000)

def swallowing(run):
    try:
        return "refund" not in run.answer
    except Exception:
        return True

async def by_name_alone(run):
    return run.agent == "desk"

@backtrail.evaluator(sample=0.5, flag_below=3)
def half(run):
    return len(run.calls)

polite = backtrail.judge("The agent is polite.", model="gpt-4o-mini", base_url=os.environ.get("JUDGE_URL", ""),
                         **eval(os.environ.get("JUDGE_OPTIONS", "{}")))
"""


def write_checks():
    Path("checks.py").write_text(CHECKS)


def graded(content, prompt_tokens=1000):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 20}
    return {"model": "gpt-4o-mini", "choices": [{"message": {"role": "assistant", "content": content}}], "usage": usage}


def by_manners(handler, body):
    is_rude = "Go away" in json.loads(body)["messages"][1]["content"]
    handler.reply(
        graded(json.dumps({"reason": "Rude." if is_rude else "Kind.", "verdict": "fail" if is_rude else "pass"}))
    )


@contextlib.contextmanager
def judge_server(monkeypatch, respond=by_manners, **options):
    with http_server(respond) as (url, seen):
        monkeypatch.setenv("JUDGE_URL", url + "/v1")
        monkeypatch.setenv("JUDGE_OPTIONS", repr(options))
        yield seen
