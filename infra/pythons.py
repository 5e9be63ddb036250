"""`python -m infra.pythons [VERSION ...] [-- PYTEST_ARGUMENTS]`: the recorder's and the replay's tests on other Pythons.

The hooks depend on the interpreter's insides, which change in each version. The rest of the project does not.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import uv

from infra import tools

VERSIONS = ("3.11", "3.13", "3.14")
TESTS = (
    "applications",
    "boundaries",
    "channels",
    "concurrency",
    "everyday_code",
    "failing_hooks",
    "found_tools",
    "overlay",
    "recording",
    "replay",
    "sandbox",
    "sqlite_as_unrecorded",
    "unseen_effects",
    "witness",
)
_PROJECT = Path(__file__).parents[1]


def install(version: str) -> Path:
    """An environment with the pinned packages. Returns its Python."""
    venv, program = tools.CACHE / f"tests-on-{version}", uv.find_uv_bin()
    subprocess.run([program, "venv", "-q", "--allow-existing", "-p", tools.python(version), venv], check=True)
    wanted = ["-c", "constraints.txt", "-e", ".[all]", "-r", "requirements-dev.txt"]
    subprocess.run([program, "pip", "install", "-q", "-p", venv, *wanted], cwd=_PROJECT, check=True)
    return venv / "bin" / "python"


def passes(version: str, python: Path, pytest_arguments: list[str]) -> bool:
    # Most tests start new processes, each of which would otherwise compile all that it imports.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [python, "-m", "pytest", "-q", *pytest_arguments]
    done = subprocess.run(command, cwd=_PROJECT, env=environment, stdout=subprocess.PIPE, text=True)
    print(f"Python {version}\n{done.stdout}", flush=True)
    return done.returncode == 0


def main(words: list[str]) -> int:
    own, chosen = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    parser = argparse.ArgumentParser(prog="python -m infra.pythons")
    parser.add_argument("versions", nargs="*", metavar="VERSION", help="by default, those that `make test` leaves out")
    this_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    options = parser.parse_args(own)
    versions = options.versions or [version for version in VERSIONS if version != this_version]
    arguments = chosen or ["-n", "2", *(f"tests/test_{name}.py" for name in TESTS)]
    with ThreadPoolExecutor() as pool:  # side by side, since many of these tests wait
        results = pool.map(passes, versions, list(map(install, versions)), repeat(arguments))
        failed = [version for version, passed in zip(versions, results, strict=True) if not passed]
    if failed:
        print(f"The tests failed on Python {' and '.join(failed)}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
