"""Other tools' histories: each message, call and result is shown once and in order, with sessions, scores and tokens."""

import json
import zipfile
from pathlib import Path

import pytest
import zstandard

import backtrail as bt
from tests.support import cli, sql
from tests.test_import import imported

# For each run of each sample, who speaks. Then the sample's tokens in and out, and its scores. All are read off the files.
SAMPLES = {
    "claude-code/representative_messages.jsonl": (
        ["user assistant", "user Edit assistant", "user Bash assistant", "user"], (218, 445), 0,
    ),
    "claude-code/tool_call_conversation.jsonl": (["user assistant Read assistant"], (600, 90), 0),
    "codex/rollout-editing.jsonl": (
        [
            "user assistant exec_command exec_command exec_command assistant exec_command exec_command "
            "assistant apply_patch exec_command exec_command assistant"
        ], (71213, 1627), 0,
    ),
    "codex/rollout-tools-main.jsonl": (["user web_search local_shell linear__create_issue assistant"], (200, 40), 0),
    "inspect/log_read_sample.json": (["user assistant"], (66, 3), 1),
    "inspect/log_streaming.eval": (["user assistant"] * 4, (252, 6), 4),
    "langfuse/langfuse-1.json": (["assistant user assistant"], (1115, 101), 5),
    "langfuse/langgraph-python-2025-08-22.trace.json": (["user user Web-Search assistant"], (168, 66), 2),
    "langsmith/trace_genres_revenue.jsonl": (
        ["user execute_sql_query get_database_schema execute_sql_query assistant"], (3327, 302), 0,
    ),
}  # fmt: skip
TOKENS = "SELECT sum(input_tokens) AS i, sum(output_tokens) AS o FROM model_calls"


def told(run):
    return " ".join(message.get("name") or message["role"] for message in (*run.history, *run.conversation))


def runs_of(done):
    assert done.status == 0, done.err
    return [bt.Client().run(run["run_id"]) for run in done.json]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_is_told_once_and_in_order(data, name):
    path, (speakers, tokens, scores) = data / "histories" / name, SAMPLES[name]
    runs = runs_of(cli("import", path, "--json"))
    assert list(map(told, runs)) == speakers
    texts = [message["text"] for run in runs for message in run.conversation if message.get("name") != "web_search"]
    assert all(texts)
    assert len(set(texts)) == len(texts) or name.startswith("inspect")
    assert all(call["asked_at"] and call["arguments"] is not None for run in runs for call in run.calls)
    assert "attachment://" not in str(texts)
    assert tuple(sql(TOKENS)[0].values()) == tokens
    assert sum(len(run.scores) for run in runs) == scores
    assert sql("SELECT count() AS n FROM scores WHERE time < '2024-01-01'") == [{"n": 0}]
    assert {(row["state"], row["violations"]) for row in sql("SELECT * FROM runs")} == {("sealed", 0)}
    events = sql("SELECT count() FROM events")
    assert not any(run["new"] for run in cli("import", path, "--json").json)
    assert sql("SELECT count() FROM events") == events


def test_the_table_names_every_sample(data):
    assert {str(path.relative_to(data / "histories")) for path in (data / "histories").glob("*/*")} == SAMPLES.keys()


def as_lines(lines):
    return "\n".join(map(json.dumps, lines)).encode()


def test_claude_codes_answer_in_pieces_is_one_call_and_its_cache_is_priced():
    def line(role, content, **more):
        message = {"role": role, "content": content, **more.pop("message", {})}
        return {"type": role, "sessionId": "s", "timestamp": "2026-12-01T10:00:00Z", "message": message, **more}

    def piece(block, out, **more):
        usage = {
            "input_tokens": 10,
            "cache_read_input_tokens": 1000,
            "cache_creation_input_tokens": 100,
            "output_tokens": out,
        }
        usage["cache_creation"] = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100}
        return line("assistant", [block], message={"id": "m1", "model": "claude-sonnet-4-5", "usage": usage}, **more)

    def result(call, text, **more):
        return line("user", [{"type": "tool_result", "tool_use_id": call, "content": text, **more}])

    lines = [
        {"type": "file-history-snapshot"},
        line("user", "Count both.", uuid="u1"),
        line("user", "Count both.", uuid="u1"),
        piece({"type": "tool_use", "id": "a", "name": "Bash", "input": {"command": "wc a"}}, 1),
        result("a", "4"),
        piece({"type": "tool_use", "id": "b", "name": "Task", "input": {"prompt": "Count b"}}, 50),
        line("user", "Count b", isSidechain=True, agentId="x"),
        line("user", "Hurry."),
        result("b", "no such file", is_error=True),
        line("user", "Thanks."),
    ]
    first, second, subagent = runs_of(imported(as_lines(lines)))
    assert [(told(run), run.session) for run in (first, second, subagent)] == [
        ("user Bash user Task", "s"), ("user", "s"), ("user", "s"),
    ]  # fmt: skip
    assert [(call["result"], call["error"]) for call in first.calls] == [("4", None), (None, "no such file")]
    dollars = (10 * 3 + 1000 * 0.3 + 100 * 6 + 50 * 15) / 1e6
    assert sql("SELECT input_tokens AS i, round(cost_usd, 8) AS usd FROM model_calls") == [{"i": 1110, "usd": dollars}]


def test_langfuses_rows_from_a_bucket_make_one_run_with_its_categories():
    rows = [
        {"id": "t 1", "timestamp": "2026-12-01 10:00:00", "project_id": "p", "name": "desk", "session_id": "s", "user_id": "mia"},
        {
            "id": "o", "trace_id": "t 1", "type": "GENERATION", "start_time": "2026-12-01 10:00:01", "input": "Hello",
            "output": "Hi", "provided_model_name": "gpt-5", "usage_details": {"input": 10, "input_cached_tokens": 90, "output": 5},
        },
        {"id": "c", "trace_id": "t 1", "name": "tone", "source": "ANNOTATION", "data_type": "CATEGORICAL", "value": 0, "string_value": "rude"},
    ]  # fmt: skip
    for row in rows:
        (run,) = runs_of(imported(as_lines([row])))
    assert (told(run), run.session, run.answer) == ("user assistant", "s", "Hi")
    assert [(score["name"], score["value"]) for score in run.scores] == [("tone: rude", 1)]
    assert sql("SELECT input_tokens, cached_tokens FROM model_calls") == [{"input_tokens": 100, "cached_tokens": 90}]
    assert len(bt.Client().runs(subject="mia")) == 1
    assert "entry 2 is no Langfuse" in imported([rows[0], {"other": 1}]).err


def test_a_span_whose_time_cannot_be_read_is_refused():
    run = {"id": "r", "trace_id": "r", "run_type": "chain", "name": "desk", "start_time": "03/04/2026 09:00"}
    assert "'03/04/2026 09:00' is not in ISO 8601" in imported([run]).err


def test_langsmiths_listed_runs_keep_their_thread_and_feedback():
    root = {
        "id": "r",
        "trace_id": "r",
        "run_type": "chain",
        "name": "desk",
        "session_id": "a project",
        "error": "Timeout",
    }
    root |= {"extra": {"metadata": {"thread_id": "chat-1"}}, "feedback_stats": {"correct": {"n": 2, "avg": 0.5}}}
    tool = {
        "id": "c",
        "trace_id": "r",
        "parent_run_id": "r",
        "run_type": "tool",
        "name": "add",
        "outputs": {"output": 7},
    }
    (run,) = runs_of(imported([tool | {"inputs": {"input": "{'x': 2, 'y': None}"}}, root]))
    assert (run.id, run.session, run.error, run.scores[0]["value"]) == ("r", "chat-1", "Timeout", 0.5)
    assert [(call["arguments"], call["result"]) for call in run.calls] == [({"x": 2, "y": None}, 7)]


def test_an_inspect_log_packed_with_zstandard_names_its_tools():
    call = {"id": "t", "function": "add", "arguments": {"x": 2}}
    messages = [
        {"role": "user", "content": "attachment://h"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "t", "content": "", "error": {"message": "too few"}},
    ]
    sample = {"id": 1, "messages": messages, "attachments": {"h": "Add."}, "scores": {"s": {"value": {"a": "P"}}}}
    with zipfile.ZipFile("log.eval", "w") as archive:
        for name, value in (("header.json", {"eval": {"task": "sums"}}), ("samples/1_epoch_1.json", sample)):
            archive.writestr(name, zstandard.compress(text := json.dumps(value).encode()))
            archive.getinfo(name).compress_type, archive.getinfo(name).file_size = 93, len(text)
    (run,) = runs_of(cli("import", "log.eval", "--json"))
    assert (run.agent, run.conversation[0]["text"], run.calls[0]["name"], run.calls[0]["error"]) == (
        "sums",
        "Add.",
        "add",
        "too few",
    )
    assert [(score["name"], score["value"]) for score in run.scores] == [("s.a", 0.5)]
    assert "cut short" in imported(Path("log.eval").read_bytes()[:-30]).err


def trace_of(*spans):
    """Each span is its name, its attributes and its parent's place."""

    def span(at, name, attributes, parent):
        listed = [
            {"key": k, "value": {"intValue" if type(v) is int else "stringValue": v}} for k, v in attributes.items()
        ]
        ids = {"traceId": "ab" * 16, "spanId": f"{at:016x}", "parentSpanId": f"{parent:016x}"}
        return ids | {
            "name": name,
            "attributes": listed,
            "startTimeUnixNano": at * 10**9,
            "endTimeUnixNano": at * 10**9 + 1000,
        }

    return {"resourceSpans": [{"scopeSpans": [{"spans": [span(at, *each) for at, each in enumerate(spans, 1)]}]}]}


def test_the_vercel_ai_sdks_spans_are_one_conversation():
    call = {"type": "tool-call", "toolCallId": "c", "toolName": "track", "input": {"parcel": 7}}
    result = {
        "type": "tool-result",
        "toolCallId": "c",
        "toolName": "track",
        "output": {"type": "text", "value": "Leeds"},
    }
    asked = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": [call]},
        {"role": "tool", "content": [result]},
    ]
    model = {"ai.operationId": "ai.streamText.doStream", "ai.model.id": "gpt-5-mini", "ai.usage.inputTokens": 10}
    tool = {
        "ai.operationId": "ai.toolCall",
        "ai.toolCall.name": "track",
        "ai.toolCall.id": "c",
        "ai.toolCall.result": "Leeds",
    }
    (run,) = runs_of(
        imported(
            trace_of(
                ("ai.streamText", {"ai.operationId": "ai.streamText", "ai.telemetry.metadata.sessionId": "s", "ai.telemetry.metadata.plan": "gold"}, 0),
                ("first", model | {"ai.prompt.messages": json.dumps(asked[:1]), "ai.response.toolCalls": json.dumps([call])}, 1),
                ("ai.toolCall", tool | {"ai.toolCall.args": '{"parcel": 7}'}, 1),
                ("second", model | {"ai.prompt.messages": json.dumps(asked), "ai.response.text": "In Leeds."}, 1),
            )
        )
    )  # fmt: skip
    assert [message["text"] for message in (*run.history, *run.conversation)] == ["Where?", "Leeds", "In Leeds."]
    assert (run.session, run.labels, run.calls[0]["asked_at"], sql(TOKENS)[0]["i"]) == ("s", {"plan": "gold"}, 1, 20)


def test_claude_codes_spans_count_the_cache_within_the_input():
    usage = {"model": "claude-sonnet-4-5", "input_tokens": 5000, "output_tokens": 7, "cache_read_tokens": 200}
    spans = [("claude_code.interaction", {"user_prompt": "Read it"}, 0), ("claude_code.llm_request", usage, 1)]
    spans += [("claude_code.tool", {"tool_name": "Read", "file_path": "a"}, 1), ("claude_code.tool.execution", {}, 3)]
    (run,) = runs_of(imported(trace_of(*spans)))
    assert (run.task, [(call["name"], call["arguments"]) for call in run.calls]) == (
        "Read it",
        [("Read", {"file_path": "a"})],
    )
    assert sql(TOKENS) == [{"i": 5200, "o": 7}]
