"""Installs the npm packages of a folder, as its lock file pins them: `python -m infra.node` does so for all."""

import fcntl
import os
import subprocess
from pathlib import Path

from infra import tools

ROOT = Path(__file__).parent.parent


def environment() -> dict[str, str]:
    return {"PATH": f"{tools.node()}{os.pathsep}{os.environ['PATH']}"}


def installed(folder: Path) -> Path:
    lock, copy = folder / "package-lock.json", folder / "node_modules" / ".installed"
    with lock.open("rb") as pinned:
        fcntl.flock(pinned, fcntl.LOCK_EX)  # several tests may ask at once
        if not copy.exists() or copy.read_bytes() != lock.read_bytes():
            subprocess.run(["npm", "ci", "--loglevel=error"], cwd=folder, env=os.environ | environment(), check=True)
            copy.write_bytes(lock.read_bytes())
    return folder


if __name__ == "__main__":
    for each in (ROOT / "node", ROOT / "tests" / "node"):
        installed(each)
