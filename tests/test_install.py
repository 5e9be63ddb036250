"""Installed outside the checkout, as a user would."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

UNSET = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # with the second, each process would compile all that it imports


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "backtrail", folder / "backtrail", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "node", folder / "node", ignore=shutil.ignore_patterns("node_modules", "dist"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "All"],
    ):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_records_and_replays_and_local_runs_the_demo(repository, source, tmp_path):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name not in UNSET}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    def install(extra=""):
        requirement = (
            f"{next(tmp_path.glob('*.whl'))}{extra}"
            if source == "wheel"
            else f"backtrail{extra} @ git+file://localhost{repository}"  # older pips want a host
        )
        done = run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-compile", "--disable-pip-version-check",
                   "-c", ROOT / "constraints.txt", requirement)  # fmt: skip
        assert done.returncode == 0, done.stderr

    def assert_asks_for(extra, command):
        refused = run("env/bin/backtrail", command)
        assert refused.returncode == 2
        assert f'pip install ".[{extra}]"' in refused.stderr

    assert run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, repository).returncode == 0
    assert run(sys.executable, "-m", "venv", "--without-pip", "env").returncode == 0
    install()
    (tmp_path / "support.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/getting-started.md").read_text(), re.DOTALL)[-1]
    )
    assert run("env/bin/python", "support.py").stdout == "refunding 1250\n"
    replayed = run("env/bin/backtrail", "replay", "latest", "--agent", "support:support")
    assert replayed.returncode == 0
    assert replayed.stdout.startswith("FULL_REPLAY")
    assert "refunding" not in replayed.stderr
    assert list(tmp_path.glob("env/lib/*/site-packages/backtrail/_node/src/preload.ts"))
    assert_asks_for("local", "demo")
    install("[local]")
    assert_asks_for("console", "serve")
    demo = run("env/bin/backtrail", "demo")
    assert demo.returncode == 0
    assert "on the fix, it passes" in demo.stdout
    assert len(demo.stdout.splitlines()) < 40
    shutil.rmtree(tmp_path / "env")
