"""Derives a release manifest from the agent's source, the packages that it needs, and what its owner declares.

The code and its prompt files are found by reading the source, not from what happens to be loaded, so that the same
source gives the same release in the recording process and in a replay's.
"""

import ast
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Final, NamedTuple

from backtrail.common.ownership import installed_agents, is_users
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.redaction.rules_v1 import RULES_V1
from backtrail.producers.release.data_files import DataFile, Mentions, find_data_files
from backtrail.producers.release.packages import packages_for, packages_for_v1
from backtrail.producers.values.identity import Alias, content_sha256, marked
from backtrail.schemas.keys import is_sha256
from backtrail.schemas.manifests import ReleaseManifest

MAX_FILES: Final = 5000

# Of every release that this process has derived. A run that reads one of them records its hash, not its content.
data_files_in_use: set[str] = set()
_MAX_PARSES: Final = 10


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


class Entry(NamedTuple):
    """Where a release's source is looked for."""

    file: str  # that defines the agent
    is_program: bool = False  # the whole of that file is the run, as under `backtrail record`
    release_files: tuple[str, ...] = ()  # the setting
    hashes_its_first_line: bool = False  # as 1.0.0 and 2.0.0 did, even where that is an installed command's `#!` line


def derive_release(
    declared: Release, entry: Entry, original_hashes: Mapping[str, str] = {}, *, as_v1: bool = False
) -> ReleaseManifest:
    """`original_hashes` maps the hash of a restored file, which lacks its secrets, to that of the original."""

    def identities(table: Mapping[str, object]) -> dict[str, str]:
        return {str(k): marked(v) if isinstance(v, Alias) else content_sha256(v) for k, v in table.items()}

    hashes, packages = _code_and_packages(entry, as_v1=as_v1) if declared.derive else ({}, {})
    return ReleaseManifest(
        name=declared.name,
        python=f"{sys.version_info.major}.{sys.version_info.minor}" if declared.derive else "",
        code={name: original_hashes.get(digest, digest) for name, digest in hashes.items()},
        packages=packages,
        prompts=identities(declared.prompts),
        policies=identities(declared.policies),
        tools=identities(declared.tools),
        verifiers=identities(declared.verifiers),
        models={str(name): marked(model) for name, model in declared.models.items()},
    )


def _code_and_packages(entry: Entry, *, as_v1: bool) -> tuple[dict[str, str], dict[str, str]]:
    sources = sources_of(entry)
    hashes = {module.name: module.sha256 for module in sources.modules}
    if as_v1:
        return hashes, packages_for_v1(sources.foreign_modules)
    data_files_in_use.update(str(file.path) for file in sources.data_files)
    data_hashes = {file.name: _hash_of(file.path, _stamp_of(file)) for file in sources.data_files}
    return data_hashes | hashes, sources.packages


def _stamp_of(file: DataFile) -> tuple[int, int] | None:
    """A file that was read at import stays as it was for this process, whatever happens to it on disk."""
    try:
        return None if file.is_read_at_import else ((status := file.path.stat()).st_mtime_ns, status.st_size)
    except OSError:
        return 0, 0


@lru_cache(maxsize=4096)
def _hash_of(path: Path, _stamp: object) -> str:
    try:
        return sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


def prompt_stamps(entry: Entry) -> tuple[object, ...]:
    """Changes when a file that each run may read anew is edited, so that the process's next run gets a new release."""
    return tuple(map(_stamp_of, sources_of(entry).data_files))


def package_root(file: Path) -> Path:
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


class Module(NamedTuple):
    root: Path  # the entry of the import path that it lies in
    name: str  # its path from there
    sha256: str


class Sources(NamedTuple):
    modules: Sequence[Module]  # the user's own
    data_files: Sequence[DataFile]
    foreign_modules: frozenset[str]  # dotted names that are imported, and are neither the user's nor Python's
    packages: dict[str, str]


@lru_cache(maxsize=256)
def sources_of(entry: Entry) -> Sources:
    """The user's own files that the entry imports or names, and the versions of the packages that they need."""
    first = Path(entry.file).absolute()
    roots = [package_root(first), *(Path(folder).absolute() for folder in sys.path)]
    code: list[Module] = []
    foreign: set[str] = set()
    mentions, pending, seen = Mentions(), [(first, roots[0])], {first}
    while pending and len(code) < MAX_FILES:
        file, root = pending.pop()
        try:
            source = file.read_bytes()
        except OSError:
            continue
        if entry.is_program and not entry.hashes_its_first_line and file.suffix != ".py" and source.startswith(b"#!"):
            source = source.partition(b"\n")[2]  # an installer wrote this machine's path to Python there
        name, tree = file.relative_to(root), parsed(source)
        code.append(Module(root, name.as_posix(), sha256(source).hexdigest()))
        mentions.add(source, tree, is_imported=not (entry.is_program and file == first))
        for module in _imports(tree, name.parts[:-1]):
            if module and module[0] not in sys.stdlib_module_names:
                found = _locate(module, roots)
                if not found and module[0] != "backtrail":
                    foreign.add(".".join(module))
                elif found and found[0] not in seen:
                    seen.add(found[0])
                    pending.append(found)
    places = [(module.root, module.name) for module in code]
    data_files = find_data_files(mentions, places, entry.release_files, _current_folder(roots[0])) if code else []
    return Sources(code, data_files, frozenset(foreign), packages_for(foreign))


def _current_folder(otherwise: Path) -> Path:
    try:
        return Path.cwd()
    except OSError:  # it has been removed
        return otherwise


def parsed(source: bytes | str) -> ast.AST:
    """Before 3.11.8 and 3.12.2, Python raises `SystemError` if another thread has parsed anything meanwhile."""
    with suppress(SyntaxError, ValueError, RecursionError):
        for _ in range(_MAX_PARSES - 1):
            with suppress(SystemError):
                return ast.parse(source)
        return ast.parse(source)
    return ast.Module([], [])


def _imports(tree: ast.AST, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base: tuple[str, ...] = ()
            if isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                path = (*base, *alias.name.split("."))
                yield from (path[:length] for length in range(1, len(path) + 1))


def users_files_imported_by(tree: ast.AST, package: str, file: Path) -> list[Path]:
    """`tree` is a part of `file`, which is a module of `package`."""
    roots = [package_root(file), *(Path(folder).absolute() for folder in sys.path)]
    modules = _imports(tree, tuple(filter(None, package.split("."))))
    found = (_locate(module, roots) for module in modules if module and module[0] not in sys.stdlib_module_names)
    return [located[0] for located in found if located]


def _locate(module: tuple[str, ...], roots: list[Path]) -> tuple[Path, Path] | None:
    for root in roots:
        stem = os.path.join(root, *module)
        for file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
            if is_users(file) and os.path.isfile(file):
                return Path(file), root
    return None


def adopt_agent_package(file: str) -> None:
    """An agent that was installed as a package is still the user's own code."""
    if "-packages" in file and not is_users(file) and os.path.isfile(file):
        path = Path(file)
        installed_agents.add(str(package_root(path) / path.relative_to(package_root(path)).parts[0]))
        is_users.cache_clear()


def release_document(
    release: str | Release | None,
    entry: Entry,
    redactor: Redactor,
    original_hashes: Mapping[str, str] = {},
    *,
    as_v1: bool = False,
) -> tuple[str, bytes | None]:
    """The release's name, and its manifest. A release given by id or by alias has no manifest here."""
    if isinstance(release, Alias):
        return marked(release), None
    if isinstance(release, str) and is_sha256(release.removeprefix("sha256:")):
        return release.removeprefix("sha256:"), None
    declared = release if isinstance(release, Release) else Release(redactor.label(str(release or "")))
    manifest = derive_release(declared, entry, original_hashes, as_v1=as_v1)
    # Only known key formats are hidden, by fixed rules: an id must not depend on this process's variables.
    return declared.name, Redactor(b"release", {}, rules=RULES_V1).scrub(manifest.canonical())
