"""Copies a release's source: its modules, and the files that they read as they are imported, such as prompts."""

import ast
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from hashlib import sha256
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Final

import orjson

from backtrail.common.ownership import users_modules
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.redaction.secret_formats import is_secret_name
from backtrail.producers.release.manifest import loaded_packages, package_root, sources_of
from backtrail.schemas.sources import MAX_SOURCE_BYTES, SourceFile, SourceFiles

_MAX_FILE_BYTES: Final = 2 * 1024**2
_MAX_ENTRIES_SEEN: Final = 20_000
_READS: Final = re.compile(r"open|read\w*|load\w*|\w*_load|from_file|get_template")
_DATA_FILE: Final = re.compile(
    r"(?i)[\w./ -]{1,200}\.(?:txt|md|j2|jinja2?|tmpl|prompt|ya?ml|toml|json|ini|cfg|xml|html|sql)"
)
_LOOKS_RANDOM: Final = re.compile(r"(?=.*\d)\S{8,}")
_NAMED_TEXT: Final = re.compile(r"""(\w+)["']?\s*(?::\s*\w+\s*)?[:=]\s*[rb]?(["'])([^"'\\\n{}]+)\2""")
_TEXT: Final = re.compile(r"""(?s)(?:#[^\n]*|"{3}.*?"{3}|'{3}.*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')""")


def _at_import(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)


def names_read_at_import(source: bytes) -> set[str]:
    """The files' names that stand in a call that reads, or in the constants that such a call uses."""
    try:
        nodes = list(_at_import(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return set()
    constants = {
        t.id: n.value for n in nodes if isinstance(n, ast.Assign) for t in n.targets if isinstance(t, ast.Name)
    }
    calls = (node for node in nodes if isinstance(node, ast.Call))
    pending: list[ast.AST] = [c for c in calls if _READS.fullmatch(getattr(c.func, "attr", getattr(c.func, "id", "")))]
    names = set()
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Name) and node.id in constants:
                pending.append(constants.pop(node.id))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _DATA_FILE.fullmatch(node.value):
                names.add(os.path.basename(node.value))
    return names


def _files_within(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for parent, inner, names in os.walk(folder):
            inner[:] = sorted(n for n in inner if n[0] not in "._" and not Path(parent, n, "pyvenv.cfg").exists())
            yield from (Path(parent, name) for name in sorted(names))


def _code_without_secrets(source: bytes, redactor: Redactor) -> bytes:
    """Only strings and comments are touched, so that what is left still compiles."""

    def hide_value(found: re.Match[str]) -> str:
        name, _, value = found.groups()
        is_secret = is_secret_name(name) and (_LOOKS_RANDOM.fullmatch(value) or "passw" in name.lower())
        return (
            found[0][: found.start(3) - found.start()] + redactor.placeholder(value, "field") + found[2]
            if is_secret
            else found[0]
        )

    def scrub(found: re.Match[str]) -> str:
        return redactor.scrub(found[0].encode("latin-1")).decode("latin-1")

    text = source.decode("latin-1")
    text = _TEXT.sub(scrub, text) if redactor.scrub(source) != source else text
    return _NAMED_TEXT.sub(hide_value, text).encode("latin-1")


class SourceCopier:
    """`clean` takes the secrets out of a file that is not code, and gives None for one that must not be stored."""

    def __init__(
        self, redactor: Redactor, patterns: Sequence[str], clean: Callable[[str, bytes], bytes | None]
    ) -> None:
        self._redactor, self._patterns, self._clean = redactor, patterns, clean
        self._here = Path.cwd()
        self._roots: list[Path] = []
        self._files: dict[str, SourceFile] = {}
        self._room = MAX_SOURCE_BYTES

    def _name_of(self, path: Path) -> str:
        if path.is_relative_to(self._here) and "-packages" not in str(path):
            return path.relative_to(self._here).as_posix()
        number, root = next((number, root) for number, root in enumerate(self._roots) if path.is_relative_to(root))
        return PurePosixPath("_outside", str(number), path.relative_to(root)).as_posix()

    def _copy(self, path: Path) -> bytes:
        """What is unreadable or too large is left out, and its replay will then say that it is missing."""
        try:
            content = path.read_bytes() if path.stat().st_size <= min(_MAX_FILE_BYTES, self._room) else None
        except OSError:
            content = None
        if content is None:
            return b""
        kept = (
            _code_without_secrets(content, self._redactor) if path.suffix == ".py" else self._clean(str(path), content)
        )
        if kept is not None:
            self._room -= len(kept)
            self._files[self._name_of(path)] = SourceFile(
                text=kept.decode("latin-1"), sha256=sha256(content).hexdigest()
            )
        return content

    def document(self, entry_file: str) -> bytes | None:
        """None if the agent has no source file."""
        modules, packages = sources_of(entry_file)
        code = {module.root / module.name: module.root for module in modules}
        if not code:
            return None
        for path in sorted(Path(file).absolute() for each in users_modules() if (file := vars(each).get("__file__"))):
            if path.is_relative_to(self._here):  # the program that calls the agent, and what is imported by name
                code.setdefault(path, package_root(path))
        self._roots = list(dict.fromkeys(code.values()))
        wanted = {name for path in code for name in names_read_at_import(self._copy(path))}
        folders = {self._here, *(path.parent for path in code if self._name_of(path).startswith("_outside"))}
        found = islice(_files_within(sorted(folders)), _MAX_ENTRIES_SEEN) if wanted or self._patterns else ()
        for path in found:
            if path.name in wanted or any(fnmatch(self._name_of(path), pattern) for pattern in self._patterns):
                self._copy(path)
        own = {PurePosixPath(module.name).parts[0].removesuffix(".py").replace("_", "-").lower() for module in modules}
        copied = SourceFiles(
            import_path=list(map(self._name_of, self._roots)),
            files=self._files,
            packages={name: version for name, version in (loaded_packages() | packages).items() if name not in own},
            python=f"{sys.version_info.major}.{sys.version_info.minor}",
        )
        return orjson.dumps(copied.model_dump(), option=orjson.OPT_SORT_KEYS)
