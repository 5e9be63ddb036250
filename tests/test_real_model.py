"""A judge and a gate against a real server, whose small model samples."""

from pathlib import Path

import pytest

from tests.agents.gym import visit
from tests.rehearsing import edit
from tests.support import cli, python, unavailable

pytestmark = pytest.mark.xdist_group("real_model")

TRIAGE = """
import json, os, backtrail, openai

PROMPT = "You answer questions. Always answer yes."
client, chats = openai.OpenAI(base_url=os.environ["MODEL_URL"], api_key="none"), {}
FORM = {"type": "object", "properties": {"answer": {"enum": ["yes", "no"]}}, "required": ["answer"], "additionalProperties": False}

@backtrail.tool(effect=True)
def file_ticket(thread, answer, summary):
    return "filed"

def ask(messages, **options):
    stream = client.chat.completions.create(model="small", messages=messages, temperature=0.7, stream=True, **options)
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)

@backtrail.agent(name="triage", session=lambda thread, text: thread)
def chat(thread, text):
    messages = chats.setdefault(thread, [{"role": "system", "content": PROMPT}])
    messages.append({"role": "user", "content": text})
    if len(messages) == 2:
        messages.append({"role": "assistant", "content": ask(messages, max_tokens=12)})
        return messages[-1]["content"]
    # The form bounds this answer. A few tokens would cut it short, now and then before its first character.
    formed = ask(messages, max_tokens=500, response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": FORM}})
    return file_ticket(thread, json.loads(formed)["answer"], messages[-2]["content"])
"""
TRAFFIC = """
import triage
for thing in ("ice cold", "the sun hot"):
    triage.chat(thing, "Hello."), triage.chat(thing, f"Is {thing}?")
"""


@pytest.fixture(scope="module")
def url():
    from infra import small_model

    try:
        small_model.fetch()
    except Exception as error:
        unavailable(f"the small model or llama.cpp cannot be fetched: {error}")
    with small_model.serving() as served:
        yield served


def test_a_real_server_takes_a_judges_request_and_its_verdict_is_read(url):
    visit()
    options = "max_cost=None, timeout=300, options={'temperature': 0, 'max_tokens': 600, 'repeat_penalty': 1.3}"
    Path("judges.py").write_text(
        f"import backtrail\npolite = backtrail.judge('The agent is polite.', model='small', base_url='{url}', {options})"
    )
    (row,) = cli("evaluate", "judges:polite", "--json").json
    assert row["value"] in (0, 1) or row["unscored"] == "unclear", row["comment"]
    assert row["comment"]


def test_a_streaming_model_that_samples_is_rehearsed_to_the_end(url, monkeypatch):
    monkeypatch.setenv("MODEL_URL", url)
    Path("triage.py").write_text(TRIAGE)
    python("-c", TRAFFIC, env={"PYTHONPATH": "."})
    edit('json.loads(formed)["answer"]', '{"yes": "aye", "no": "nay"}[json.loads(formed)["answer"]]', "triage.py")
    asked = ("--where", "true", "--sessions", "--agent", "triage:chat", "--live", "model", "--ignore-outcome")
    result = cli("gate", *asked, "--ignore", "file_ticket.summary", "--json").json
    answers = [change["after"][0]["arguments"]["answer"] for change in result["changes"]]
    assert [answer in ("aye", "nay") for answer in answers] == [True, True], result
    assert (result["same"], result["unknown"], result["usage"]["candidate"]["tokens"]) == (2, 0, None)
