"""A coding agent: tries two patches on a real git repository, tests each with pytest, and commits the one that passes."""

import subprocess
import sys
import tempfile
from pathlib import Path

from model import ask, scripted

import backtrail


def git(repository: Path, *words: str) -> str:
    identity = ["-c", "user.name=agent", "-c", "user.email=agent@example.com"]
    return subprocess.run(
        ["git", *identity, *words], cwd=repository, check=True, capture_output=True, text=True
    ).stdout.strip()


@backtrail.tool(authority="repository")
def read(repository: Path, name: str) -> str:
    return (repository / name).read_text()


@backtrail.verifier(name="pytest")
def run_tests(source: str, repository: Path) -> dict[str, object]:
    (repository / "mean.py").write_text(source)
    done = subprocess.run([sys.executable, "-B", "-m", "pytest", "-q"], cwd=repository, capture_output=True, text=True)
    git(repository, "checkout", "mean.py")
    return {"passed": done.returncode == 0, "output": done.stdout}


@backtrail.tool(effect=True, postcondition=lambda repository, source: git(repository, "rev-parse", "HEAD"))
def commit(repository: Path, source: str) -> None:
    (repository / "mean.py").write_text(source)
    git(repository, "commit", "-am", "Handle an empty list")


@backtrail.agent(release="coding-1")
def agent(repository: Path, model: str) -> str | None:
    backtrail.snapshot(repository)
    broken = read(repository, "mean.py")
    for number in (1, 2):
        with backtrail.branch(f"try {number}") as branch:
            source = ask(model, f"Attempt {number}. Make the mean of an empty list 0:\n{broken}")
            if run_tests(source, repository)["passed"]:
                commit(repository, source)
                backtrail.conclude(source, passed=True)
                return source
            branch.prune("the tests failed")
    return None


if __name__ == "__main__":
    start = "def mean(xs):\n    return sum(xs) / "
    with (
        tempfile.TemporaryDirectory() as folder,
        scripted(f"{start}(len(xs) + 1)\n", f"{start}max(len(xs), 1)\n") as url,
    ):
        Path(folder, "mean.py").write_text(f"{start}len(xs)\n")
        Path(folder, "test_mean.py").write_text(
            "from mean import mean\ndef test(): assert (mean([]), mean([2, 4])) == (0, 3)\n"
        )
        for words in (["init"], ["add", "."], ["commit", "-m", "Add mean"]):
            git(Path(folder), *words)
        print(agent(Path(folder), url))
