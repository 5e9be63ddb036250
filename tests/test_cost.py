"""A cost matches the bill, or is null with its reason."""

import json
import re
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import pytest
from genai_prices import Usage, calc_price
from hypothesis import given
from hypothesis import strategies as st

from backtrail.providers.reading import read_answer, recognise
from backtrail.schemas.bodies import RETURNED, ModelOutput
from backtrail.settings import Price
from backtrail.stream_processors.pricing.cost import Reason
from backtrail.stream_processors.pricing.pricer import Pricer
from tests.golden import bills
from tests.support import ROOT, cli, python, sql

BILLS = {name: bill for name, (bill, *_) in bills.BILLS.items()}
WHEN = datetime(2026, 12, 1, tzinfo=UTC)


def costs_by_session():
    """In millionths of a dollar, or else the reason."""
    rows = sql("SELECT session, cost_usd, cost_unknown FROM runs")
    assert all((row["cost_usd"] is None) == bool(row["cost_unknown"]) for row in rows)
    return {
        row["session"]: row["cost_unknown"][0].partition(":")[0] if row["cost_unknown"] else row["cost_usd"] * 1e6
        for row in rows
    }


def priced(prices=(), **fields):
    standard = {"name": "gpt-4o", "provider": "openai", "api": "chat", "host": "api.openai.com", "ending": RETURNED}
    call = ModelOutput(**standard | {"input_tokens": 2000, "output_tokens": 500, "finish_reason": "stop"} | fields)
    cost = Pricer([Price(**price) for price in prices])(call, int(WHEN.timestamp() * 1e6))
    return cost.unknown.partition(":")[0] if cost.usd is None else round(cost.usd * 1e6, 3)


def test_each_way_of_billing_gives_the_bill_or_says_why_not():
    python(bills.__file__)
    assert costs_by_session() == pytest.approx(BILLS)
    assert sql("SELECT cost_usd FROM sessions WHERE session = 'reseller'") == [{"cost_usd": None}]
    assert "not known" in cli("runs", "--session", "reseller").out


def test_a_rebuild_corrects_what_an_earlier_release_priced():
    """2.0.0 stored a wrong figure for 17 of these 23 runs."""
    with tarfile.open(Path(bills.__file__).with_name("bills_2.0.0.tar.gz")) as archive:
        archive.extractall(filter="tar")
    assert cli("rebuild").status == 0
    assert costs_by_session() == pytest.approx(BILLS)


@pytest.mark.parametrize(
    ("fields", "cost"),
    [
        ({}, 10_000),
        ({"host": "127.0.0.1"}, 10_000),
        ({"host": "127.0.0.1", "name": "llama-3.3-70b"}, "unknown_model"),
        ({"revision": "gpt-4o-mini-2024-07-18"}, 600),
        ({"terms": {"service_tier": "scale"}}, "unpriced_terms"),
        ({"input_tokens": None, "output_tokens": None}, "no_usage"),
        ({"output_tokens": None}, "no_usage"),
        ({"input_tokens": 0, "output_tokens": 0}, "no_usage"),
        ({"cached_tokens": 2001}, "unclear_usage"),
        ({"ending": "cancelled", "finish_reason": ""}, "unfinished"),
        ({"other_usage": {"cost": -1.0}}, "unclear_usage"),
        ({"other_usage": {"cost": 0.001, "is_byok": 1.0}}, "unclear_usage"),
        ({"name": "gpt-5-mini", "terms": {"service_tier": "flex"}}, 750),
        (
            {"name": "text-embedding-ada-002", "revision": "ada", "api": "embeddings", "host": "a.openai.azure.com"}
            | {"output_tokens": None},
            200,
        ),
    ],
)
def test_one_call(fields, cost):
    assert priced(**fields) == cost


def test_the_users_own_prices_hold_only_for_what_they_name():
    ours = [{"model": "gpt-*", "host": "models.example", "input": 1, "output": 2}]
    assert priced(ours, host="models.example") == 3000
    assert priced(ours) == 10_000
    assert priced(ours, host="models.example", terms={"service_tier": "flex"}) == "unpriced_terms"
    audio = {"other_usage": {"prompt_tokens_details.audio_tokens": 1000.0}, "host": "models.example"}
    assert priced(ours, **audio) == "unpriced_unit"
    assert priced([ours[0] | {"rates": {"input_audio_mtok": 10}}], **audio) == 12_000
    assert priced([{"host": "models.example", "sold_by": "openai"}], host="models.example") == 10_000
    assert priced([{"free": ["hologram_seconds"]}], other_usage={"hologram_seconds": 4.0}) == 10_000


@given(
    st.sampled_from([("anthropic", "claude-sonnet-4-5"), ("openai", "gpt-5"), ("google", "gemini-2.5-pro")]),
    st.integers(1, 150_000),  # a usage of all zeros is none
    *[st.integers(0, 150_000)] * 3,
)
def test_our_quick_sum_agrees_with_genai_prices(model, fresh, cached, written, output):
    seller, name = model
    written *= seller == "anthropic"
    counts = {"input_tokens": fresh + cached + written, "output_tokens": output, "cache_write_tokens": written}
    theirs = calc_price(
        Usage(**counts, cache_read_tokens=cached), name, provider_id=seller, genai_request_timestamp=WHEN
    )
    ours = priced([{"sold_by": seller}], name=name, cached_tokens=cached, **counts)
    assert ours == pytest.approx(float(theirs.total_price) * 1e6, abs=0.01)


def imported_cost(*spans):
    """Each span is a dictionary of attributes, and lies within the one before it."""

    def value(each):
        return {{str: "stringValue", int: "intValue", float: "doubleValue"}[type(each)]: each}

    listed = [
        {
            "traceId": "ab" * 16,
            "spanId": f"{number:016x}",
            "parentSpanId": f"{number - 1:016x}" if number > 1 else "",
            "name": "work",
            "startTimeUnixNano": str(int(WHEN.timestamp()) * 10**9 + number),
            "endTimeUnixNano": str(int(WHEN.timestamp()) * 10**9 + 1000 - number),
            "attributes": [{"key": name, "value": value(each)} for name, each in attributes.items()],
        }
        for number, attributes in enumerate(spans, 1)
    ]
    Path("trace.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}))
    assert cli("import", "trace.json").status == 0
    return costs_by_session()[""]


HAIKU = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "anthropic",
    "gen_ai.request.model": "claude-haiku-4-5",
    "gen_ai.usage.input_tokens": 3000,
    "gen_ai.usage.output_tokens": 100,
}
AGENT = {"openinference.span.kind": "AGENT", "input.value": "Where?"}


@pytest.mark.parametrize(
    ("spans", "cost"),
    [
        ([HAIKU | {"gen_ai.usage.cache_read_tokens": 2000}], 1000 + 200 + 500),
        ([HAIKU | {"gen_ai.usage.cache_creation.input_tokens": 2000}], 1000 + 2500 + 500),
        ([HAIKU | {"llm.cost.total": 0.25}], 250_000),
        ([AGENT | {"llm.cost.total": 0.25}], 250_000),
        ([AGENT | {"llm.cost.total": 0.25}, HAIKU], 250_000),
        ([AGENT], "no_usage"),
    ],
)
def test_a_trace(spans, cost):
    assert imported_cost(*spans) == pytest.approx(cost)


def streamed(*frames):
    return "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames).encode()


def test_reasoning_that_is_counted_beside_the_completion_is_output_too():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 3}}
    counted = [read_answer("chat", json.dumps({"usage": usage | {"total_tokens": n}}).encode()) for n in (15, 18)]
    assert [answer.output_tokens for answer in counted] == [5, 8]


def test_a_stored_prompt_names_no_model_and_is_still_a_model_call():
    request = b'{"prompt": {"id": "pmpt_7"}, "input": "Where?"}'
    assert recognise("POST", "https://api.openai.com/v1/responses", request).name == "responses"


def test_streamed_tool_calls_keep_their_own_arguments():
    def whole_call(name):
        call = {"index": 0, "id": f"call_{name}", "function": {"name": name, "arguments": json.dumps({name: 1})}}
        return {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}

    def block(index, kind, name):
        yield {"type": "content_block_start", "index": index, "content_block": {"type": kind, "id": name, "name": name}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({name: 1})}
        yield {"type": "content_block_delta", "index": index, "delta": delta}

    def calls(answer):
        return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]

    assert calls(read_answer("chat", streamed(whole_call("a"), whole_call("b")))) == [("a", {"a": 1}), ("b", {"b": 1})]
    frames = streamed(*block(0, "tool_use", "a"), *block(1, "server_tool_use", "web_search"))
    assert calls(read_answer("messages", frames)) == [("a", {"a": 1})]


def test_the_manual_gives_a_remedy_for_each_reason():
    section = (ROOT / "docs" / "sql.md").read_text().partition("## Cost")[2].partition("\n## ")[0]
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", section)) == set(Reason)
