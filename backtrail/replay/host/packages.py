"""Builds an environment that has a release's packages and today's Backtrail, with uv. Each is built once."""

import importlib.metadata
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Final

import orjson

from backtrail.common.files import locked, make_home
from backtrail.errors import InputError, MissingExtraError, ServiceError

_INSTALL_TIMEOUT_S: Final = 1800
_PIN: Final = re.compile(r"[a-z0-9][a-z0-9-]{0,200}==[0-9][\w.!+]{0,100}", re.ASCII)
_BACKTRAIL: Final = Path(__file__).parents[2]


def pins_of(packages: Mapping[str, str]) -> list[str]:
    """They come from a recording, so each must be a name and a version, and never an option or an address."""
    pins = sorted(f"{name}=={version}" for name, version in packages.items() if name != "backtrail")
    if odd := next((pin for pin in pins if not _PIN.fullmatch(pin)), None):
        raise InputError(f"the run lists {odd[:80]!r}, which is no package and version")
    return pins


def _uv(*words: str | Path, remedy: str = "") -> None:
    program = shutil.which("uv", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if program is None:
        raise MissingExtraError("released", "restoring a release's packages")
    command = [program, *map(str, words), "--quiet", "--no-python-downloads"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_INSTALL_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise ServiceError(f"uv did not finish within {_INSTALL_TIMEOUT_S} s") from None
    if done.returncode:
        raise InputError(f"uv failed: {' '.join(done.stderr.split())[-900:]} {remedy}".strip())


def _own_requirements() -> list[str]:
    return [line for line in importlib.metadata.requires("backtrail") or () if "extra ==" not in line]


def build_environment(folder: Path, python: str, pins: Sequence[str], *, allow_builds: bool) -> None:
    if not re.fullmatch(r"3\.\d{1,2}", python):
        raise InputError("the run does not say which Python it ran on")
    is_ours = python == f"{sys.version_info.major}.{sys.version_info.minor}"
    _uv("venv", "--python", sys.executable if is_ours else python, folder, remedy=f"Install Python {python}.")
    install: list[str | Path] = ["pip", "install", "--python", folder / "bin" / "python", "--compile-bytecode"]
    install += [] if allow_builds else ["--only-binary", ":all:"]
    remedy = "Name a private index in UV_INDEX or UV_FIND_LINKS. For a package that has no wheel, pass --allow-builds."
    if pins:
        _uv(*install, "--no-deps", *pins, remedy=remedy)
    _uv(*install, *_own_requirements(), remedy=remedy)  # which keeps each pin that Backtrail can work with
    (folder / "lib" / f"python{python}" / "site-packages" / "backtrail").symlink_to(_BACKTRAIL)


def cached_python(home: Path, python: str, pins: Sequence[str], *, allow_builds: bool) -> Path:
    name = sha256(orjson.dumps([python, pins, _own_requirements(), str(_BACKTRAIL)])).hexdigest()[:16]
    folder = home.absolute() / "environments" / name
    make_home(home)
    with locked(folder.with_suffix(".lock")):
        if not (folder / "built").exists():
            logging.getLogger("backtrail").warning("installing the release's %d packages, once", len(pins))
            shutil.rmtree(folder, ignore_errors=True)
            build_environment(folder, python, pins, allow_builds=allow_builds)
            (folder / "built").touch()
    return folder / "bin" / "python"
