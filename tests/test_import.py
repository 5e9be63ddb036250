import gzip
import json
import re
from pathlib import Path

import pytest

from backtrail.forensics.reports.conversation import Narrator, outline
from backtrail.providers.reading import read_conversation
from tests.support import cli, sql, verified

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Weather in Tromsø?"}]},
    {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}],
    },
    {"role": "tool", "tool_call_id": "c1", "content": "snow"},
    {"role": "assistant", "content": "Snow."},
]
LINES = "\n".join(json.dumps(message, ensure_ascii=False) for message in MESSAGES)
CALLS = "SELECT count() AS runs, sum(model_calls) AS models, sum(tool_calls) AS tools FROM runs"
# Model calls and tool calls, read off each file's spans.
OTLP = {
    "converted/any-agent-openai": (3, 2),
    "converted/kagent-k8s": (1, 0),
    "converted/openllmetry-langchain": (8, 5),
    "converted/strands-evals-adk": (2, 1),
    "converted/strands-evals-autogen": (0, 1),
    "converted/strands-evals-openai_agents_genai": (8, 5),
    "converted/strands-evals-openai_agents_openinference": (5, 4),
    "converted/strands-evals-pydantic_ai": (2, 1),
    "converted/strands-evals-smolagents": (2, 2),
    "native/agent-prism-rag_earnings_agent": (1, 1),
    "native/agentevals-tempo-batches": (2, 1),
    "native/otel-proto-trace": (0, 0),
}


def imported(content, name="file.json"):
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return cli("import", name, "--json")


def test_bare_and_wrapped_lists_import_as_partial_runs():
    for content in (MESSAGES, {"messages": MESSAGES}, [{"traj": MESSAGES}, {"traj": MESSAGES}], {"history": MESSAGES}):
        assert imported(content).status == 0
    assert sql(CALLS) == [{"runs": 5, "models": 10, "tools": 5}]
    done = cli("replay", "latest", "--json")
    assert (done.status, done.json["status"], done.json["outcome"], done.codes) == (
        3,
        "PARTIAL_REPLAY",
        "Snow.",
        {"SOURCE_INCOMPLETE"},
    )
    assert "exact requests" in done.json["missing"][0]
    assert cli("replay", "latest", "--agent", "a:b").status == 3
    assert sql("SELECT DISTINCT toYear(started) > 2025 AS dated FROM runs") == [{"dated": 1}]


def test_files_as_people_save_them_import_the_same_and_only_once():
    clean = imported(MESSAGES).json[0]["run_id"]
    saved = [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        gzip.compress(LINES.encode()),
    ]
    saved += [("\r\n" + LINES.replace("\n", "\r\n\r\n") + "\r\n").encode(), json.dumps(MESSAGES, indent=2).encode()]
    assert [(run["run_id"], run["new"]) for content in saved for run in imported(content).json] == [(clean, False)] * 6
    assert sql(CALLS) == [{"runs": 1, "models": 2, "tools": 1}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no runs"),
        (LINES.encode()[:-5], "line 5"),
        (LINES.encode("latin-1"), "save it as UTF-8"),
        (gzip.compress(LINES.encode())[:-12], "cut short"),
        (b"[" * 100_000, "nested too deeply"),
        ({"rows": [1]}, "no format that Backtrail reads"),
        ([{"messages": MESSAGES}, {"messages": [{"content": "x"}]}], 'run 2: message 1 has no "role"'),
        ({"schema_version": "ATIF-v1.6", "steps": [{}]}, "step 1"),
        ({"resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": "zz"}]}]}]}, "traceId"),
    ],
    ids=range(9),
)
def test_a_bad_file_names_its_cause_and_imports_nothing(content, cause):
    done = imported(content)
    assert done.status == 2
    assert cause in done.err
    assert cli("runs", "--json").json == []


def test_odd_values_do_not_cost_an_event():
    assert (
        imported(
            b'[{"role":"user","content":"\\ud800 \\u0000","n":NaN,"big":99999999999999999999999},{"role":"assistant","content":7}]'
        ).status
        == 0
    )
    assert cli("verify", "latest", "--json").codes == {"SOURCE_INCOMPLETE"}
    assert sql(CALLS)[0]["models"] == 1


def test_the_public_trajectories_import_with_each_call_counted_once(data):
    assert cli("import", *(data / "trajectories/tau-bench").iterdir()).status == 0
    assert sql(CALLS) == [{"runs": 200, "models": 2454, "tools": 1164}]
    files = sorted((data / "trajectories/atif").iterdir())
    steps = [
        s
        for path in files
        for s in json.loads(path.read_text())["steps"]
        if s["source"] == "agent" and not s.get("is_copied_context")
    ]
    assert cli("import", *files, *files).status == 0
    assert sql(f"{CALLS} WHERE source = 'atif'") == [
        {"runs": 10, "models": len(steps), "tools": sum(len(s.get("tool_calls", ())) for s in steps)}
    ]
    assert sql("SELECT sum(input_tokens) AS n FROM runs")[0]["n"] == sum(
        s.get("metrics", {}).get("prompt_tokens", 0) for s in steps
    )
    assert sql("SELECT DISTINCT state, violations FROM runs") == [{"state": "sealed", "violations": 0}]


def test_the_public_traces_import_with_each_call_counted_once(data):
    files = {str(path.relative_to(data / "otlp").with_suffix("")): path for path in (data / "otlp").glob("*/*.json")}
    runs = cli("import", *files.values(), "--json").json
    events = sql("SELECT count() FROM events")
    rows = {row["run_id"]: row for row in sql("SELECT * FROM runs")}
    counts = {
        name: tuple(
            sum(rows[run["run_id"]][column] for run in runs if run["file"] == str(path))
            for column in ("model_calls", "tool_calls")
        )
        for name, path in files.items()
    }
    assert counts == OTLP
    assert {(row["state"], row["violations"]) for row in rows.values()} == {("sealed", 0)}
    assert sql(
        "SELECT count() AS n FROM model_calls WHERE ending = 'returned' AND (input_tokens IS NULL OR model = '')"
    ) == [{"n": 0}]
    assert cli("import", *files.values()).status == 0
    assert sql("SELECT count() FROM events") == events


@pytest.mark.parametrize(
    "exchange",
    [
        [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "refund", "input": {"n": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "done"}]},
        ],
        [
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "c", "name": "refund", "arguments": '{"n": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "done"},
        ],
    ],
    ids=["anthropic", "responses"],
)
def test_tool_calls_in_other_styles_of_message_list_are_tool_calls(exchange):
    Path("log.json").write_text(json.dumps([{"role": "user", "content": "Refund me."}, *exchange]))
    assert cli("import", "log.json").status == 0
    graph = verified().graph
    ((action, result),) = [(graph.by_id[name], ending) for name, ending in graph.endings.items()]
    assert (action.body.name, graph.value(action, "arguments"), graph.value(result, "result")) == (
        "refund",
        {"n": 1},
        "done",
    )
    assert [target.kind for target in graph.targets(action)] == ["MODEL_OUTPUT"]


def attributes_of(node):
    if isinstance(node, dict) and "key" in node:
        yield node["key"], node.get("value", {}).get("stringValue")
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from attributes_of(child)


def test_every_flattened_prompt_in_a_trace_is_in_the_conversation_that_we_show(data):
    flattened = re.compile(r"(llm\.input_messages\.\d+\.message|gen_ai\.prompt\.\d+)\.(content|contents\..*\.text)")
    compared = 0
    for path in sorted((data / "otlp").glob("*/*.json")):
        said = {text for key, text in attributes_of(json.loads(path.read_text())) if text and flattened.fullmatch(key)}
        graphs = [verified(run["run_id"]).graph for run in cli("import", path, "--json").json] if said else []
        calls = [(graph, event) for graph in graphs for event in graph.events if event.kind == "MODEL_OUTPUT"]
        shown = [m.text for graph, call in calls for m in read_conversation("chat", graph.value(call, "request"))]
        assert [text for text in said if not any(text in turn for turn in shown)] == [], path.name
        compared += len(said)
    assert compared > 10


# What each trace's spans hold, read from the files: who speaks, or which tool is called.
TOLD = {
    "any-agent-openai": "system user get_current_time write_file answer",
    "kagent-k8s": "system user answer",
    "openllmetry-langchain": "system user parentheses user addition system user answer division addition user answer"
    " is_result_correct",
    "strands-evals-adk": "system user calculator answer",
    "strands-evals-autogen": "calculate",
    "strands-evals-openai_agents_genai": "system user ask_research_specialist system user lookup_stock_price answer"
    " ask_math_specialist system user multiply_numbers multiply_numbers answer answer",
    "strands-evals-openai_agents_openinference": "system user ask_math_specialist system user multiply_numbers"
    " divide_numbers divide_numbers answer answer",
    "strands-evals-pydantic_ai": "system user get_weather answer",
    "strands-evals-smolagents": "system user answer web_search answer final_answer",
    "agent-prism-rag_earnings_agent": "VectorStoreRetriever user answer",
    "agentevals-tempo-batches": "system user helm_list_releases answer",
    "otel-proto-trace": "",
}


def letters_of(text):
    return re.sub(r"\\+(u[0-9a-f]{4}|[nt])|[^A-Za-z0-9]", "", text)


def test_each_message_call_and_result_of_a_trace_is_shown_once_and_in_order(data):
    told = {}
    for path in (data / "otlp").glob("*/*.json"):
        speakers, source = told.setdefault(path.stem, []), letters_of(path.read_text())
        for graph in (verified(run["run_id"]).graph for run in cli("import", path, "--json").json):
            for entry in Narrator().tell(graph, outline(graph)):
                parts = [(turn.role, part) for turn in entry.heard for part in turn.parts]
                for speaker, part in parts + [("answer", part) for part in entry.said]:
                    assert part.kind == "text", path.name
                    assert letters_of(json.dumps(part.value[:60])) in source, path.name
                    speakers.append(speaker)
                if (step := entry.item.step) and step.kind != "model":
                    speakers.append(step.name)
    assert {name: " ".join(speakers) for name, speakers in told.items()} == TOLD


def test_two_trials_of_one_task_first_differ_in_what_was_said_and_an_erased_run_blames_nothing(data):
    trials = [
        run
        for run in json.loads((data / "trajectories/tau-bench/gpt-4o-airline.json").read_text())
        if run["task_id"] == 0
    ]
    Path("trials.json").write_text(json.dumps(trials[:2]))
    first, second = (run["run_id"] for run in cli("import", "trials.json", "--json").json)
    change = cli("diff", first, second, "--json").json["changes"][0]
    openings = [trial["traj"][1]["content"] for trial in trials[:2]]
    assert "user_cost" not in json.dumps(change)
    assert re.sub(r"\[-|-\]|\{\+.*?\+\}", "", change["difference"]["diff"]).strip("…") in openings[0]
    cli("erase", second)
    erased = cli("diff", first, second, "--json").json
    assert (erased["first"], erased["same_release"]) == ("unknown", None)
