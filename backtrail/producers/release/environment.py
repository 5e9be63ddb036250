"""Snapshots of the environment: the git worktree, lockfiles, the runtime, the image, and fingerprints of variables."""

import os
import platform
import subprocess
import sys
from functools import cache
from hashlib import file_digest
from pathlib import Path
from typing import Any, Final

from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.redaction.secret_names import is_secret_variable
from backtrail.producers.release.packages import installed

LOCKFILES: Final = (
    "uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock", "pylock.toml", "requirements.txt", "constraints.txt",
    "conda-lock.yml", "package-lock.json", "pnpm-lock.yaml", "yarn.lock", "Cargo.lock", "go.sum",
)  # fmt: skip
_IMAGE_VARIABLES: Final = ("BACKTRAIL_IMAGE", "CONTAINER_IMAGE", "IMAGE_DIGEST")
# These differ from one process to the next, and would give every process a snapshot of its own.
_VOLATILE: Final = frozenset(("_", "PWD", "OLDPWD", "SHLVL", "HOSTNAME", "PYTEST_CURRENT_TEST"))
_GIT_TIMEOUT_S: Final = 5
_MAX_DIFF_BYTES: Final = 16 * 1024**2
_MAX_UNTRACKED: Final = 1000
_MAX_UNTRACKED_BYTES: Final = 1024**2


def git(folder: Path, *arguments: str) -> bytes | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_GIT_TIMEOUT_S, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


def _text(data: bytes | None) -> str:
    return (data or b"").decode("utf-8", "replace")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def worktree_state(folder: Path, *, sources: bool, suffixes: tuple[str, ...] = (".py",)) -> dict[str, Any] | None:
    """None outside a repository.

    Of untracked files only those with one of `suffixes` are copied; the rest are hashed.
    """
    facts = _text(git(folder, "rev-parse", "--show-toplevel", "HEAD", "--abbrev-ref", "HEAD")).splitlines()
    if len(facts) != 3:
        return None
    root = Path(facts[0])
    diff = git(
        root,
        "diff",
        "--binary",
        "--no-color",
        "--no-ext-diff",
        "--no-textconv",
        "--src-prefix=a/",
        "--dst-prefix=b/",
        "HEAD",
    )
    listing = git(root, "ls-files", "--others", "--exclude-standard", "-z")
    names = [name for name in _text(listing).split("\0") if name]
    untracked, copies, room = {}, {}, _MAX_DIFF_BYTES
    for name in sorted(names, key=lambda name: not name.endswith(suffixes))[:_MAX_UNTRACKED]:
        path, untracked[name] = root / name, ""
        try:
            if (
                path.is_file()
                and not path.is_symlink()
                and (size := path.stat().st_size) <= min(_MAX_UNTRACKED_BYTES, room)
            ):
                untracked[name], room = _sha256(path), room - size
                if sources and name.endswith(suffixes):
                    copies[name] = path.read_bytes().decode()
        except (OSError, UnicodeDecodeError):
            continue
    whole = sources and diff is not None and len(diff) <= _MAX_DIFF_BYTES
    return {
        "remote": _text(git(root, "config", "remote.origin.url")).strip(),
        "commit": facts[1],
        "ref": facts[2],
        "dirty": diff != b"",
        "diff": (diff or b"").decode("latin-1") if whole else None,  # byte for byte, and still open to redaction
        "untracked": untracked,
        "untracked_count": len(names) if listing is not None else None,
        "untracked_sources": copies,
        "lockfiles": _lockfiles(root),
    }


def _lockfiles(folder: Path) -> dict[str, str]:
    return {name: _sha256(folder / name) for name in LOCKFILES if os.access(folder / name, os.R_OK)}


def environment_snapshot(folder: Path, redactor: Redactor, *, sources: bool) -> dict[str, Any]:
    variables = {name: value for name, value in os.environ.items() if name not in _VOLATILE and name.isascii()}
    return {
        "format": "backtrail.environment.v1",
        "git": worktree_state(folder, sources=sources),
        "lockfiles": _lockfiles(folder),
        "runtime": {
            "python": platform.python_version(),
            "hash_seed": os.environ.get("PYTHONHASHSEED"),
            "implementation": sys.implementation.name,
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        },
        "image": next(filter(None, map(os.environ.get, _IMAGE_VARIABLES)), None),
        "packages": {name: version for name, (version, _) in installed().items()},
        "variables": [[name, redactor.fingerprint(value)[:12]] for name, value in sorted(variables.items())],
        "secret_variables": sorted(name for name, value in variables.items() if value and is_secret_variable(name)),
    }


def time_zone() -> str:
    """The process's time zone, as the TZ variable would spell it."""
    return os.environ.get("TZ", "").lstrip(":") or _system_time_zone()


@cache
def _system_time_zone() -> str:
    _, is_linked, name = os.path.realpath("/etc/localtime").partition("/zoneinfo/")
    try:  # a zone's file ends with its present rule, in the form that TZ takes
        return name if is_linked else Path("/etc/localtime").read_bytes().split(b"\n")[-2].decode("ascii")
    except (OSError, IndexError, ValueError):
        return "UTC0"
