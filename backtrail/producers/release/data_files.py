"""Finds the files, other than modules, that are part of a release: prompts, and whatever is read at import.

They are found from the names in the source, not from what a process happened to open and not from git. So the release
is known before a run starts, and is the same in a checkout, in an image and in a replay.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Final, NamedTuple

MAX_FILE_BYTES: Final = 2 * 1024**2
_MAX_FILES: Final = 500
_MAX_ENTRIES_SEEN: Final = 20_000
_MAX_FOLDERS: Final = 1000
_PROMPT_SUFFIXES: Final = (".j2", ".jinja", ".jinja2", ".tmpl", ".prompt", ".prompty", ".mustache", ".hbs", ".poml")
_TEXT_SUFFIXES: Final = (*_PROMPT_SUFFIXES, ".txt", ".md", ".yaml", ".yml", ".toml", ".json", ".xml")
_DATA_SUFFIXES: Final = (*_TEXT_SUFFIXES, ".ini", ".cfg", ".html", ".sql")
_READS: Final = re.compile(r"_?(?:open|read\w*|load\w*|\w*_load|from_file|get_template)")
_FILLS: Final = ("read", "read_file", "update", "extend", "append")
_PROMPT_WORD: Final = re.compile(r"(?i)prompt|instruction|(?<![a-z])(?:system|persona|template|skill)s?(?![a-z])")
_PLAIN_PROMPT_WORD: Final = re.compile(r"(?i)prompt|instruction|^(?:system|personas?)$")
_PROMPT_FOLDER: Final = re.compile(r"(?i)(?:\w+[_-])?(?:prompt|instruction|persona|skill|template)s?(?:[_-]templates)?")
_FRAMEWORKS_FILES: Final = ("agents.yaml", "tasks.yaml", "agents.md")
_HOLDS_A_SECRET: Final = re.compile(r"(?i)credential|secret|password|token|(?<![a-z])keys?(?![a-z])|service.account")
_GOES_UP: Final = re.compile(rb"\.parent\.parent|\.parents\[|dirname\(\s*(?:os\.path\.)?dirname|[\"']\.\.[\"'/]")


class DataFile(NamedTuple):
    path: Path
    name: str  # in the release: its path from the import path, or else from the folder that it was found under
    is_read_at_import: bool  # else it may be read anew by each run


@dataclass
class Mentions:
    """The names of files and folders that stand in a release's source."""

    anywhere: set[str] = field(default_factory=set)
    read_at_import: set[str] = field(default_factory=set)
    as_prompts: set[str] = field(default_factory=set)  # in a variable, argument or function that is named for a prompt
    written: set[str] = field(default_factory=set)  # such a file is the agent's state or its output
    goes_up: bool = False  # whether some path leads out of its module's folder

    def add(self, source: bytes, tree: ast.AST, *, is_imported: bool) -> None:
        """The top level of a recorded program is not an import: it is the run, and what it reads is the run's input."""
        self.goes_up |= bool(_GOES_UP.search(source))
        nodes = list(ast.walk(tree))
        constants = _constants(tree)
        self.anywhere |= _names_in([tree])
        self.written |= _names_behind(filter(None, map(path_written_by, nodes)), constants)
        self.as_prompts |= _names_in(filter(None, map(_value_named_for_a_prompt, nodes)))
        if is_imported:
            self.read_at_import |= _names_behind(_reads_at_import(tree), constants)


def _names_in(trees: Iterable[ast.AST]) -> set[str]:
    """Each part of every string that could be a path, or the dotted name of a package of resources."""
    texts = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    paths = [text for text in texts if isinstance(text, str) and len(text) <= 200 and "\n" not in text]
    parts = {part for path in paths for part in path.split("/")}
    return parts | {part.rpartition(".")[2] for part in parts}


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def path_written_by(node: ast.AST) -> ast.AST | None:
    """The expression that names the file, if `node` is a call that writes one."""
    if not isinstance(node, ast.Call):
        return None
    arguments = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "mode")]
    modes = (each.value for each in arguments if isinstance(each, ast.Constant) and isinstance(each.value, str))
    opens_to_write = _name_of(node.func) == "open" and any(re.fullmatch(r"[wax][bt+]*|r[bt]?\+b?", m) for m in modes)
    if not (opens_to_write or _name_of(node.func) in ("write_text", "write_bytes")):
        return None
    return node.func.value if isinstance(node.func, ast.Attribute) else next(iter(node.args), None)


def _value_named_for_a_prompt(node: ast.AST) -> ast.AST | None:
    """A bare `prompt` does not count, since `prompt = open("ticket.txt").read()` reads the run's input."""
    match node:
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
            name = _name_of(target)
        case ast.keyword(arg=str(name), value=value) | ast.Call(func=ast.Name(id=name), args=[value, *_]):
            pass
        case _:
            return None
    is_one_path = isinstance(value, ast.Constant | ast.BinOp | ast.Call) and len(list(ast.walk(value))) < 40
    is_for_the_model = _PROMPT_WORD.search(name) and (name.lower() != "prompt" or name.isupper())
    return value if is_one_path and is_for_the_model else None


def _run_at_import(tree: ast.AST) -> Iterator[ast.AST]:
    pending = [tree]
    while pending:
        node = pending.pop()
        is_main_block = isinstance(node, ast.If) and "__main__" in _names_in([node.test])
        # A call whose result is dropped is likely to start the agent, unless it fills a constant.
        is_an_action = isinstance(node, ast.Expr) and _name_of(getattr(node.value, "func", node)) not in _FILLS
        if not (is_main_block or is_an_action or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)):
            yield node
            pending += ast.iter_child_nodes(node)


def _constants(tree: ast.AST) -> dict[str, ast.AST]:
    constants: dict[str, ast.AST] = {}
    for node in _run_at_import(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            constants |= dict.fromkeys(map(_name_of, targets), node.value)
    return constants


def _reads_at_import(tree: ast.AST) -> Iterator[ast.AST]:
    """The calls that read as the module is imported, also within the plain functions that give its constants."""
    top_level = ast.iter_child_nodes(tree)
    functions = {node.name: node for node in top_level if isinstance(node, ast.FunctionDef) and not node.decorator_list}
    for node in _run_at_import(tree):
        if _is_a_read(node):
            yield node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(call := node.value, ast.Call):
            function = functions.get(_name_of(call.func))
            if function and (reads := list(filter(_is_a_read, ast.walk(function)))):
                yield from (call, *reads)


def _is_a_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_READS.fullmatch(_name_of(node.func)))


def _names_behind(expressions: Iterable[ast.AST], constants: Mapping[str, ast.AST]) -> set[str]:
    """The names of files that stand in these expressions, or in the constants that the expressions use."""
    reached, unused = list(expressions), dict(constants)
    for expression in reached:  # the list grows
        used = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
        reached += [unused.pop(name) for name in used & unused.keys()]
    return _names_in(reached)


def _entries(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(folder / each.name for each in islice(entries, _MAX_ENTRIES_SEEN) if each.name[0] != ".")
    except OSError:
        return []


def _files_in_reach(bases: Sequence[Path], mentions: Mentions) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it lies in a folder of prompts. Only folders that the source names are entered."""

    def is_for_prompts(folder: Path) -> bool:
        is_named = folder.name in mentions.anywhere and folder.name not in mentions.written
        return is_named and bool(_PROMPT_FOLDER.fullmatch(folder.name))

    pending = [(base, is_for_prompts(base)) for base in bases]
    seen: set[tuple[Path, bool]] = set()
    while pending and len(seen) < _MAX_FOLDERS:
        folder, holds_prompts = place = pending.pop()
        if place not in seen:
            seen.add(place)
            for path in _entries(folder):
                if path.suffix.lower() in _DATA_SUFFIXES:
                    yield path, holds_prompts
                elif (holds_prompts or path.name in mentions.anywhere) and os.path.isdir(path):
                    pending.append((path, holds_prompts or is_for_prompts(path)))


def _is_a_prompt(path: Path, mentions: Mentions) -> bool:
    if path.suffix.lower() not in _TEXT_SUFFIXES:
        return False
    # `system.md` is a prompt, and `system_status.json` is not.
    word = _PROMPT_WORD if path.suffix.lower() in (".txt", ".md") else _PLAIN_PROMPT_WORD
    looks_like_one = path.suffix in _PROMPT_SUFFIXES or path.name.lower() in _FRAMEWORKS_FILES or word.search(path.stem)
    names = {path.name, path.stem}
    return bool((looks_like_one and names & mentions.anywhere) or names & mentions.as_prompts)


def _listed_files(patterns: Sequence[str], here: Path) -> Iterator[Path]:
    def within_reach() -> Iterator[Path]:
        for parent, inner, names in os.walk(here):
            inner[:] = sorted(n for n in inner if n[0] not in "._" and not Path(parent, n, "pyvenv.cfg").exists())
            yield from (Path(parent, name) for name in sorted(names))

    for path in islice(within_reach(), _MAX_ENTRIES_SEEN) if patterns else ():
        if any(fnmatch(path.relative_to(here).as_posix(), pattern) for pattern in patterns):
            yield path


def _is_small_enough(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size <= MAX_FILE_BYTES
    except OSError:
        return False


def find_data_files(
    mentions: Mentions, modules: Sequence[tuple[Path, str]], patterns: Sequence[str], here: Path
) -> list[DataFile]:
    """`modules` gives each module's entry of the import path, and its path from there. `patterns` is `release_files`."""
    roots = list(dict.fromkeys(root for root, _ in modules))
    # An installed agent's root holds every other package too.
    own_roots = [root for root in roots if not root.name.endswith("-packages")]
    outer = [*own_roots, here, *(root.parent for root in own_roots if mentions.goes_up)]
    packages = [root / folder for root, name in modules for folder in Path(name).parents[:-1]]
    found = dict.fromkeys(_listed_files(patterns, here), False)
    for path, is_among_prompts in _files_in_reach([*dict.fromkeys([*packages, *outer])], mentions):
        if path.name in mentions.written:
            continue
        is_read_at_import = bool({path.name, path.stem} & mentions.read_at_import)
        if (is_among_prompts and path.suffix.lower() in _TEXT_SUFFIXES) or _is_a_prompt(path, mentions):
            found[path] = is_read_at_import
        elif is_read_at_import and not _HOLDS_A_SECRET.search(path.stem):
            found[path] = True

    def name_of(path: Path) -> str:
        return next(path.relative_to(base) for base in (*roots, *outer) if path.is_relative_to(base)).as_posix()

    return [DataFile(path, name_of(path), found[path]) for path in sorted(filter(_is_small_enough, found))[:_MAX_FILES]]
