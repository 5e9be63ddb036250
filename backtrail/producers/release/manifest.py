"""Derives a release manifest from the agent's source, the packages that it needs, and what its owner declares.

The code is found by reading import statements, not from what happens to be loaded, so that the same source gives the
same release in the recording process and in a replay's.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Final, NamedTuple

from backtrail.common.ownership import installed_agents, is_users
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.values.identity import Alias, content_sha256, marked
from backtrail.schemas.keys import is_sha256
from backtrail.schemas.manifests import ReleaseManifest

MAX_FILES: Final = 5000
_REQUIREMENT: Final = re.compile(r"^Requires-Dist: ([\w.-]+)(?!.*\bextra\b)", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Release:
    """Declares the parts of a release that are not in the code.

    Prompts, policies, tools and verifiers are given by content and stored by hash. Models are given by id. Wrap any
    of them in `Alias` if all you have is a name that can move. With `derive=False`, code and packages are left out.
    """

    name: str = ""
    prompts: Mapping[str, object] = field(default_factory=dict)
    policies: Mapping[str, object] = field(default_factory=dict)
    tools: Mapping[str, object] = field(default_factory=dict)
    verifiers: Mapping[str, object] = field(default_factory=dict)
    models: Mapping[str, str] = field(default_factory=dict)
    derive: bool = True


def derive_release(declared: Release, entry_file: str, original_hashes: Mapping[str, str] = {}) -> ReleaseManifest:
    """`original_hashes` says which files stand for others, from which they differ only by a secret."""

    def identities(table: Mapping[str, object]) -> dict[str, str]:
        return {str(k): marked(v) if isinstance(v, Alias) else content_sha256(v) for k, v in table.items()}

    modules, packages = sources_of(entry_file) if declared.derive else ((), {})
    code = {module.name: original_hashes.get(module.sha256, module.sha256) for module in modules}
    return ReleaseManifest(
        name=declared.name,
        python=f"{sys.version_info.major}.{sys.version_info.minor}" if declared.derive else "",
        code=code,
        packages=packages,
        prompts=identities(declared.prompts),
        policies=identities(declared.policies),
        tools=identities(declared.tools),
        verifiers=identities(declared.verifiers),
        models={str(name): marked(model) for name, model in declared.models.items()},
    )


def package_root(file: Path) -> Path:
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


class Module(NamedTuple):
    root: Path  # the entry of the import path that it lies in
    name: str  # its path from there
    sha256: str


@lru_cache(maxsize=256)
def sources_of(entry_file: str) -> tuple[Sequence[Module], dict[str, str]]:
    """The user's own files that this one imports, and the versions of the packages that they need."""
    entry = Path(entry_file).absolute()
    roots = [package_root(entry), *(Path(folder).absolute() for folder in sys.path)]
    code: list[Module] = []
    foreign: set[str] = set()
    pending, seen = [(entry, roots[0])], {entry}
    while pending and len(code) < MAX_FILES:
        file, root = pending.pop()
        try:
            source = file.read_bytes()
        except OSError:
            continue
        name = file.relative_to(root)
        code.append(Module(root, name.as_posix(), sha256(source).hexdigest()))
        for module in _imports(source, name.parts[:-1]):
            if module and module[0] not in sys.stdlib_module_names:
                found = _locate(module, roots)
                if not found:
                    foreign.add(module[0])
                elif found[0] not in seen:
                    seen.add(found[0])
                    pending.append(found)
    return code, _requirements(foreign - {"backtrail"})


def _imports(source: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base: tuple[str, ...] = ()
            if isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                path = (*base, *alias.name.split("."))
                yield from (path[:length] for length in range(1, len(path) + 1))


def _locate(module: tuple[str, ...], roots: list[Path]) -> tuple[Path, Path] | None:
    for root in roots:
        stem = os.path.join(root, *module)
        for file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
            if is_users(file) and os.path.isfile(file):
                return Path(file), root
    return None


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@lru_cache(maxsize=1)
def installed() -> dict[str, tuple[str, Path]]:
    """Each distribution's version and metadata folder, from folder names alone: importlib.metadata takes 100 ms."""
    found: dict[str, tuple[str, Path]] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in sorted(os.listdir(folder)):
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").rpartition("-")
                found.setdefault(_normal(name), (version, Path(folder, entry)))
    return found


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _requirements(modules: set[str]) -> dict[str, str]:
    known = installed()
    pending = [_normal(module) for module in modules if _normal(module) in known]
    others = [m for m in modules if _normal(m) not in known and any((i.parent / m).is_dir() for _, i in known.values())]
    for name, (_, info) in known.items() if others else ():
        record = "\n" + _read(info / "RECORD")
        if any(f"\n{module}/" in record for module in others):
            pending.append(name)
    versions: dict[str, str] = {}
    while pending:
        name = pending.pop()
        if name in known and name not in versions:
            versions[name], info = known[name]
            pending += map(_normal, _REQUIREMENT.findall(_read(info / "METADATA").partition("\n\n")[0]))
    return versions


def loaded_packages() -> dict[str, str]:
    """Those that this process has imported, with what they need. They include plug-ins, which no import statement names."""
    known, tops = installed(), {_normal(name) for name in list(sys.modules) if "." not in name}
    from_an_index = {name for name in tops & known.keys() if not (known[name][1] / "direct_url.json").exists()}
    return _requirements(from_an_index - {"backtrail"})


def adopt_agent_package(file: str) -> None:
    """An agent that was installed as a package is still the user's own code."""
    if os.path.isfile(file) and not is_users(file) and "-packages" in file:
        path = Path(file)
        installed_agents.add(str(package_root(path) / path.relative_to(package_root(path)).parts[0]))
        is_users.cache_clear()


def release_document(
    release: str | Release | None, file: str, redactor: Redactor, original_hashes: Mapping[str, str] = {}
) -> tuple[str, bytes | None]:
    """The release's name, and its manifest. A release given by id or by alias has no manifest here."""
    if isinstance(release, Alias):
        return marked(release), None
    if isinstance(release, str) and is_sha256(release.removeprefix("sha256:")):
        return release.removeprefix("sha256:"), None
    declared = release if isinstance(release, Release) else Release(redactor.label(str(release or "")))
    # Only known key formats are hidden, under a fixed key: a release must not depend on this process's variables.
    return declared.name, Redactor(b"release", {}).scrub(derive_release(declared, file, original_hashes).canonical())
