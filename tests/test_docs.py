"""The manual's code and commands run, and its tables are complete."""

import re
import shlex
import subprocess
import time
import tomllib
from pathlib import Path

import pytest

from backtrail.schemas.findings import Code
from backtrail.settings import Settings
from tests.node_support import sidecar, use_node
from tests.support import ROOT, cli, python, sql

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_GUIDE, FLEET_GUIDE = ROOT / "docs/getting-started.md", ROOT / "docs/deploying.md"
NODE_GUIDE = ROOT / "docs/typescript.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def steps_of(page):
    """Each command of the page, in order, with the output that the page shows for it."""
    for language, block in re.findall(r"^```(sh|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "sh":
            yield from ((line, "") for line in block.splitlines())
        else:
            yield from (part.split("\n", 1) for part in re.split(r"(?m)^\$ ", block)[1:])


def without_what_varies(text):
    return [
        " ".join(re.sub(r"\b[0-9a-f]{12,64}\b|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "", line).split())
        for line in text.splitlines()
    ]


def follow(page, *, patience_s=0):
    """With patience, a command is repeated until it gives what the page shows."""
    for source in [blocks(FIRST_GUIDE, "python")[-1], *blocks(page, "python"), *blocks(page, "ts")]:
        Path(source.split()[1]).write_text(source)
    for source in (block for block in blocks(page, "toml") if block.startswith("# backtrail.toml\n")):
        Path("backtrail.toml").write_text(source)
    exports = "export COLUMNS=160; "
    for command, shown in steps_of(page):
        status, deadline = int((re.findall(r"# exits (\d)", command) or [0])[0]), time.monotonic() + patience_s
        name = command.split()[1].partition("=")[0] if command.startswith("export ") else ""
        reported = f'; printf %s "${name}"' if name else ""
        while True:
            done = subprocess.run(exports + command + reported, shell=True, capture_output=True, text=True)
            if done.returncode == status or time.monotonic() > deadline:
                break
        assert done.returncode == status, (command, done.stdout, done.stderr)
        unseen = set(without_what_varies(shown)) - set(without_what_varies(done.stdout + done.stderr))
        assert not unseen, (command, done.stdout)
        exports += f"{name}={shlex.quote(done.stdout)}; " if name else ""


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(steps_of(page)) and page not in (FLEET_GUIDE, NODE_GUIDE)],
    ids=lambda page: page.stem,
)
def test_the_code_and_commands_run(page):
    follow(page)


def test_the_typescript_guide_runs(monkeypatch):
    use_node(monkeypatch)
    with sidecar(monkeypatch):
        follow(NODE_GUIDE)


def test_the_sql_recipes_find_rows():
    assert cli("demo").status == 0
    assert python(ROOT / "examples/devops.py").status == 0
    assert cli("score", "latest", "thumbs", "down").status == 0
    recipes = blocks(ROOT / "docs/sql.md", "sql")
    assert len(recipes) > 3
    assert all(sql(recipe) for recipe in recipes)
    assert "Manifest completeness" in cli("report").out


def test_the_settings_shown_are_valid():
    shown = [Settings(**tomllib.loads(block)) for page in PAGES for block in blocks(page, "toml")]
    assert shown
    assert all(settings != Settings() for settings in shown)


def test_every_setting_code_column_command_and_link_is_real_or_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    surface = (ROOT / "tests/golden/surface.txt").read_text()
    names = [*Settings.model_fields, *Code.__members__, *re.findall(r"^view \w+\.(\w+)", surface, re.MULTILINE)]
    assert [name for name in names if not re.search(rf"`{name}\b", manual)] == []
    assert [
        word for word in re.findall(r"`backtrail (\w[a-z-]+)", manual) if f"$ backtrail {word} " not in surface
    ] == []
    links = [
        page.parent / target for page in PAGES for target in re.findall(r"\]\((?!https:)([\w/.-]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
