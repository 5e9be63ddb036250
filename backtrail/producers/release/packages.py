"""Says which installed distributions provide the modules that an agent imports, and which others those need."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Final

_REQUIREMENT: Final = re.compile(r"^Requires-Dist: ([\w.-]+)(?!.*\bextra\b)", re.MULTILINE)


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


def _with_requirements(names: Iterable[str]) -> dict[str, str]:
    known, pending = installed(), list(names)
    versions: dict[str, str] = {}
    while pending:
        name = pending.pop()
        if name in known and name not in versions:
            versions[name], info = known[name]
            pending += map(_normal, _REQUIREMENT.findall(_read(info / "METADATA").partition("\n\n")[0]))
    return versions


def _owners(files: set[str], candidates: Iterable[str]) -> Iterator[str]:
    """The candidates that installed any of the files. Each file that is accounted for is taken out of `files`."""
    for name in candidates:
        if not files:
            return
        listed = {line.partition(",")[0] for line in _read(installed()[name][1] / "RECORD").splitlines()}
        if files & listed:
            files -= listed
            yield name


def _providers(modules: Collection[str], *, ask_every_distribution: bool) -> set[str]:
    """Several distributions may share one top-level package, as `langgraph` and `google` are shared."""
    known = installed()
    folders = {info.parent for _, info in known.values()}
    providers: set[str] = set()
    unowned: set[str] = set()
    for top in {module.partition(".")[0] for module in modules}:
        family = [name for name in known if f"{name}-".startswith(f"{_normal(top)}-")]
        providers.update({_normal(top)} & known.keys())
        if family != [_normal(top)] and (family or ask_every_distribution):
            stems = [module.replace(".", "/") for module in modules if f"{module}.".startswith(f"{top}.")]
            paths = (f"{stem}{ending}" for stem in stems for ending in (".py", "/__init__.py"))
            files = {path for path in paths if any(os.path.isfile(folder / path) for folder in folders)}
            providers.update(_owners(files, family))
            unowned |= files
    return providers.union(_owners(unowned, known)) if ask_every_distribution else providers


def packages_for(modules: Collection[str]) -> dict[str, str]:
    """The versions of the distributions that provide these dotted modules, and of all that those require."""
    return _with_requirements(_providers(modules, ask_every_distribution=True))


def packages_for_v1(modules: Collection[str]) -> dict[str, str]:
    """As releases 1.0.0 and 2.0.0 found them, by top-level names alone. Their runs' release ids depend on it."""
    known, tops = installed(), {module.partition(".")[0] for module in modules}
    names = [_normal(top) for top in tops if _normal(top) in known]
    others = [t for t in tops if _normal(t) not in known and any((i.parent / t).is_dir() for _, i in known.values())]
    for name, (_, info) in known.items() if others else ():
        record = "\n" + _read(info / "RECORD")
        if any(f"\n{top}/" in record for top in others):
            names.append(name)
    return _with_requirements(names)


def loaded_packages() -> dict[str, str]:
    """The distributions that this process has imported, such as plug-ins, which no import statement names."""
    modules = [name for name in list(sys.modules) if name.partition(".")[0] not in sys.stdlib_module_names]
    providers = _providers([name for name in modules if name.count(".") < 3], ask_every_distribution=False)
    from_an_index = {name for name in providers if not (installed()[name][1] / "direct_url.json").exists()}
    return _with_requirements(from_an_index - {"backtrail"})
