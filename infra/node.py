"""Installs the npm packages of a folder, as its lock file pins them: `python -m infra.node` does so for all."""

import fcntl
import os
import subprocess
from hashlib import sha256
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


def packed() -> Path:
    """Our package, as `npm pack` makes it for services. It is made again when its source changes."""
    folder = installed(ROOT / "node")
    source = b"".join(file.read_bytes() for file in [folder / "package.json", *sorted(folder.glob("src/*"))])
    kept = folder / "node_modules" / f".packed-{sha256(source).hexdigest()[:12]}"
    with (folder / "package.json").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(kept.glob("*.tgz")):
            kept.mkdir(exist_ok=True)
            command = ["npm", "pack", "--silent", "--pack-destination", str(kept)]
            subprocess.run(command, cwd=folder, env=os.environ | environment(), check=True, stdout=subprocess.DEVNULL)
    return next(kept.glob("*.tgz"))


if __name__ == "__main__":
    for each in (ROOT / "node", ROOT / "tests" / "node"):
        installed(each)
