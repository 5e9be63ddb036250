"""What import-linter does not check: no cycle anywhere, and that one new file is enough to extend Backtrail."""

import graphlib
import re
import shutil
import subprocess
import textwrap

import grimp

from backtrail.cli.parser import build_parser
from backtrail.schemas.keys import KEEPING, StreamKind
from tests.support import ROOT, python, shell


def test_no_module_imports_itself_however_indirectly():
    graph = grimp.build_graph("backtrail", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_every_kind_of_stream_says_how_it_is_kept():
    assert set(KEEPING) == set(StreamKind)


def test_one_new_file_adds_a_library_a_provider_or_an_invariant(tmp_path, module):
    files = {
        "producers/integrations": """
            from backtrail.producers.integration import Form, Integration
            form = Form(lambda found: {"pattern": found.pattern}, lambda re, fields: re.compile(fields["pattern"]))
            INTEGRATION = Integration(name="acme", versions="any", forms={"re:Pattern": form})
        """,
        "providers": """
            import re
            from backtrail.providers.base import Answer, Prompt, Provider, Route
            routes = [Route(re.compile("/acme/think$"), "think")]
            PROVIDER = Provider("acme", routes, lambda _: Prompt(model="acme-1"), lambda _: Answer(output_tokens=7))
        """,
        "evidence/rules": """
            from backtrail.schemas.findings import Finding
            RULES = [lambda graph: [Finding("ACME_RULE", at=graph.task)] if graph.task else []]
        """,
    }
    shutil.copytree(ROOT / "backtrail", tmp_path / "backtrail")
    for folder, source in files.items():
        (tmp_path / "backtrail" / folder / "acme.py").write_text(textwrap.dedent(source))
    source = """
    import re, httpx2
    with backtrail.run() as run:
        httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200))).post("http://m.invalid/acme/think")
        run.outcome = re.compile("a+")
    """
    python(module(source))
    shown = shell("show", "latest", "--json")
    (call,) = (event["body"] for event in shown.json["events"] if event["kind"] == "MODEL_OUTPUT")
    assert (call["provider"], call["name"], call["output_tokens"]) == ("acme", "acme-1", 7)
    assert shown.codes == {"ACME_RULE"}
    assert shell("replay", "latest", "--json").json["outcome"] == {"pattern": "a+"}


def test_declaring_tools_loads_no_heavy_library():
    script = "import sys; from backtrail import agent, tool; tool(print); print(*sys.modules)"
    heavy = {"asyncio", "pydantic", "fastavro", "cryptography", "wrapt"}
    assert set(python("-c", script).out.split()) & heavy == set()


def test_reading_an_embedded_store_loads_no_network_client():
    python("-c", "import backtrail; backtrail.agent(lambda: 'the answer')()")
    assert shell("runs").status == 0  # drains the spool, which prices the run
    script = (
        "import sys; from backtrail.cli.main import run; run(['runs']); run(['show', 'latest']); print(*sys.modules)"
    )
    printed = python("-c", script).out
    assert "the answer" in printed
    assert set(printed.split()) & {"confluent_kafka", "clickhouse_connect", "minio", "ssl", "asyncio"} == set()


def test_the_help_lists_every_command_and_describes_every_option():
    def undescribed(parser):
        for action in parser._actions:
            if isinstance(action.choices, dict):
                yield from (name for inner in action.choices.values() for name in undescribed(inner))
            elif not action.help:
                yield f"{parser.prog} {action.dest}"

    parser = build_parser()
    (commands,) = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    assert set(re.findall(r"^  ([a-z-]+)  +", parser.description, re.MULTILINE)) == set(commands)
    assert list(undescribed(parser)) == []


def test_bash_completes_a_command_and_an_option():
    script = """eval "$(backtrail completion bash)"
    for COMP_LINE in "backtrail diag" "backtrail replay --rer"; do
        COMP_POINT=${#COMP_LINE}; $(complete -p backtrail | awk '{print $(NF-1)}') backtrail 2>/dev/null; echo "${COMPREPLY[@]}"
    done"""
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split() == [
        "diagnose",
        "--rerun",
    ]
