"""Lists the public surface, a line for each thing that users' programs may rely on.

To add to it on purpose, run `python -m tests.golden.surface`, and read the change to `surface.txt`.
"""

import argparse
import asyncio
import dataclasses
import inspect
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import get_args

from fastapi.testclient import TestClient

import backtrail
import backtrail.invariants
from backtrail.assistant import experiments
from backtrail.assistant.server import make_server
from backtrail.cli.parser import build_parser
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from backtrail.forensics.reports.datasets import COLUMNS
from backtrail.replay.host import incidents
from backtrail.settings import Settings
from tests.golden.home import unpack_home
from tests.support import cli, shell, sql, verified

LISTED = Path(__file__).with_name("surface.txt")
# These need Kafka, so the fleet's tests check their lines.
FLEET_ONLY = ("json backtrail ship ", "json backtrail dead-letters ")
# The keys of these objects are the user's own names, or are listed with the event schema.
_OPEN_ENDED = frozenset(
    (
        "body",
        "values",
        "outcome",
        "code",
        "packages",
        "prompts",
        "policies",
        "tools",
        "models",
        "verifiers",
        "labels",
        "request",
        "arguments",
        "result",
    )
)


def fields(value, path="$"):
    """The path of every field of a JSON value."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    inner = (fields(item, f"{path}.{name}") for name, item in value.items() if name not in _OPEN_ENDED)
    return {f"{path}.{name}" for name in value}.union(*inner)


def listed_fields(command):
    start = f"json backtrail {command} "
    return {line.removeprefix(start) for line in LISTED.read_text().splitlines() if line.startswith(start)}


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield from (f"{name}({p.name}{'=' if p.kind is p.KEYWORD_ONLY else f' at {n}'})" for n, p in enumerate(parameters))


def _python_names():
    for name in backtrail.__all__:
        value = getattr(backtrail, name)
        yield f"backtrail.{name}"
        if not (isinstance(value, type) and issubclass(value, BaseException | str)):
            yield from _parameters(f"backtrail.{name}", value)
    yield from (f"backtrail.invariants.{name}" for name in backtrail.invariants.__all__)
    yield from _parameters("backtrail.invariants.Finding", backtrail.invariants.Finding)


def _members(title, value):
    for name in (name for name in dir(value) if not name.startswith("_") and name not in dir(tuple)):
        yield f"{title}.{name}"
        if inspect.ismethod(member := getattr(value, name)):
            yield from _parameters(f"{title}.{name}", member)


def _what_an_invariant_is_given(run_id):
    graph = verified(run_id).graph
    yield from _members("Lineage", graph)
    yield from (f"Lineage.key.{name}" for name in ("tenant", "run_id") if hasattr(graph.key, name))
    yield from _members("Lineage.payloads", graph.payloads)
    yield from _members("Event", graph.task)
    yield from _members("Edge", next(edge for edges in graph.edges.values() for edge in edges))


def _what_a_notebook_is_given(run_id):
    client = backtrail.Client()
    yield from _members("Client", client)
    yield from (f"Client.runs {field}" for field in fields(client.runs()))
    yield from (f"Client.search {field}" for field in fields(client.search("kites")))
    yield from _members("RecordedRun", run := client.run(run_id))
    yield from (f"RecordedRun.steps {field}" for field in fields(run.steps))


def _what_a_run_is_given():
    with backtrail.run("a task") as run, backtrail.branch("a branch") as branch, backtrail.attempt("a try") as attempt:
        return [*_members("run()", run), *_members("branch()", branch), *_members("attempt()", attempt)]


def _fields_of_bodies():
    """An invariant reads these."""
    for name in backtrail.invariants.__all__:
        value = getattr(backtrail.invariants, name)
        if dataclasses.is_dataclass(value):
            yield from (f"backtrail.invariants.{name}.{field.name}" for field in dataclasses.fields(value))
    yield from (f"backtrail.invariants.EdgeKind.{name}" for name in backtrail.invariants.EdgeKind.__members__)


def _what_a_test_is_given():
    yield from _parameters("replay_incident", incidents.Incidents.__call__)
    yield from _parameters("replay_incident.what_if", incidents.Incidents.what_if)
    yield from (f"replay_incident({name}=)" for name in list(inspect.signature(incidents._plan_of).parameters)[1:])
    yield from _members("WhatIf", incidents.WhatIf(effects=[], outcome=None))
    yield from (f"Effect.{name}" for name in ("name", "arguments", "step") if name in incidents.Effect.model_fields)


def _settings(model=Settings, path="setting "):
    for name, field in model.model_fields.items():
        yield path + name
        for inner in get_args(field.annotation):
            if hasattr(inner, "model_fields"):
                yield from _settings(inner, f"{path}{name}.")


def _flags(parser, path):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from _flags(inner, f"{path} {name}")
        else:
            yield from (f"{path} {flag}" for flag in action.option_strings or [action.dest.upper()] if flag != "-h")
            yield from (f"{path} {action.dest.upper()}={choice}" for choice in action.choices or ())


def _views():
    views = "SELECT name FROM system.tables WHERE database = 'backtrail' AND engine = 'View' AND name NOT LIKE '\\_%'"
    for row in sql(f"SELECT table, name FROM system.columns WHERE database = 'backtrail' AND table IN ({views})"):
        yield f"view {row['table']}.{row['name']}"


def _commands(runs):
    """For each way of calling a command that has JSON of its own: its title, and the rest of its words."""
    good, bad = runs["librarian"], runs["careless"]
    Path("chat.json").write_text('[{"role": "user", "content": "Again"}]')
    Path("backtrail.toml").write_text("[[retention]]\nafter_days = 0\ntier = 2\n")
    Path("key.pem").write_text(cli("keys", "public").out)
    Path("other.py").write_text(
        "import library\ndef librarian(reader, topic): library.search('another topic')\n"
        "def poster(reader, topic): library.post('another text')\n"
    )
    return [
        ("runs", []),
        ("runs --tasks", []),
        ("search", ["kites"]),
        ("score", [bad, "thumbs", "0", "--comment", "careless"]),
        ("show", [bad]),
        ("show --checklist", [bad]),
        ("show --step", ["1", good]),
        ("show --event", ["1", good]),
        ("verify", [bad]),
        ("why", [bad]),
        ("why --step", ["1", good]),
        ("diagnose", [good]),
        ("impact --from", [f"{good}:1"]),
        ("diff", [good, runs["undrained"]]),
        ("export", [good, "-o", "again.btb"]),
        ("export --where", ["true", "-o", "again.jsonl"]),
        ("import", ["chat.json"]),
        ("replay", [good, "--agent", "other:librarian"]),
        ("replay --where", [f"run_id = '{good}'", "--agent", "other:librarian"]),
        ("report", []),
        ("impact", ["search"]),
        ("rebuild", []),
        ("release list", []),
        ("release show", ["library-1"]),
        ("release diff", ["library-1", "framework-1"]),
        ("release promote", ["library-1", "--to", "canary", "--reason", "clean"]),
        ("init", []),
        ("doctor", []),
        ("seal", [good]),
        ("audit", []),
        ("checkpoint", ["-o", "again.json"]),
        ("retain", ["--dry-run"]),
        ("hold", [good]),
        ("erase", [bad, "--dry-run"]),
        ("keys public", []),
        ("keys rotate", []),
        ("keys trust", ["key.pem"]),
        ("keys token", ["reader", "--role", "metadata"]),
        ("keys encrypt", []),
        ("keys reencrypt", ["default"]),
        ("keys tenant", ["default", "-o", "tenant-keys"]),
        ("gate", ["--where", f"run_id = '{good}'", "--agent", "other:poster"]),
        ("demo", []),
        ("demo --week", []),
        ("drift", []),
        ("evaluate", ["no_loop", "--where", "agent = 'returns'", "--against", "accepted"]),
        ("watch", ["--once"]),
    ]


def _json_of_commands(runs):
    for title, words in _commands(runs):
        yield from (f"json backtrail {title} {field}" for field in fields(cli(*title.split(), *words, "--json").json))
    recorded = shell("record", "--json", "--", sys.executable, "-c", "pass").json
    yield from (f"json backtrail record {field}" for field in fields(recorded))


def _routes(runs):
    app = make_app(open_deployment())
    client, paths = TestClient(app, base_url="http://localhost"), app.openapi()["paths"]
    names = {
        "tenant": "default",
        "run_id": runs["careless"],
        "replay_id": sql("SELECT replay_id FROM replays WHERE diverged ORDER BY length(codes) DESC")[0]["replay_id"],
        "release_id": cli("release", "show", runs["careless"], "--json").json["release"],
    }
    for path, methods in paths.items():
        yield f"route {path}"
        yield from (f"route {method.upper()} {path}" for method in methods)
        for parameter in (p for method in methods.values() for p in method.get("parameters", ())):
            if parameter["in"] == "query":
                yield f"route {path}?{parameter['name']}"
        if "application/json" in methods.get("get", {}).get("responses", {}).get("200", {}).get("content", ()):
            answer = (
                client.get(path.format_map(names), params={"words": "kites"} if "search" in path else {})
                .raise_for_status()
                .json()
            )
            yield from (f"json route {path} {field}" for field in fields(answer))
    path, score = "/api/runs/{tenant}/{run_id}/scores", {"name": "thumbs", "value": 1, "comment": "good", "step": 1}
    posted = client.post(path.format_map(names), json=score).raise_for_status().json()
    yield from (f"json route POST {path} {field}" for field in fields(posted))


def _what_npm_gives():
    source = Path(__file__).parents[2] / "node/src"
    yield from (
        f"npm {name}" for name in re.findall(r"^export const (\w+)", (source / "index.ts").read_text(), re.MULTILINE)
    )
    for title, members in re.findall(
        r"^export interface (\w+)(.*?)^}", (source / "api.ts").read_text(), re.MULTILINE | re.DOTALL
    ):
        yield from (f"npm {title}.{name}" for name in re.findall(r"^  (\w+)\?:", members, re.MULTILINE))


def _what_an_assistant_is_given():
    server = make_server(open_deployment(), None)
    for tool in (experiments.replay, experiments.gate):
        server.add_tool(tool)
    for tool in asyncio.run(server.list_tools()):
        yield from (f"mcp {tool.name}({name}=)" for name in tool.input_schema["properties"])


def surface():
    """Works in the current folder, which must be empty."""
    runs = unpack_home(LISTED.parent / "homes" / "1.0.0", Path.cwd())["runs"]
    return sorted(
        {
            *_python_names(),
            *_what_an_invariant_is_given(runs["librarian"]),
            *_what_a_notebook_is_given(runs["librarian"]),
            *_flags(build_parser(), "$ backtrail"),
            *_what_a_test_is_given(),
            *_fields_of_bodies(),
            *_settings(),
            *_what_an_assistant_is_given(),
            *_what_npm_gives(),
            *(f"export column {name}" for name in COLUMNS),
            *_views(),
            *_json_of_commands(runs),
            *_routes(runs),
            *_what_a_run_is_given(),
        }
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        LISTED.write_text("\n".join(sorted({*surface(), *LISTED.read_text().splitlines()})) + "\n")
