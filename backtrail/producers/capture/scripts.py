"""Records the hashes of the user's scripts that a run has other programs run, such as `sh pay.sh` or a local MCP server.

A replay starts no program, so this is how it learns that one may now do something else.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise
from typing import Any, Final

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import incidental_calls
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.file_history import is_the_runs_own
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Gateway, Scope, ToolCall
from backtrail.producers.port.scope import entered
from backtrail.producers.release.manifest import MAX_FILES, Entry, sources_of
from backtrail.schemas.loose_json import members

_CALL: Final = "scripts"
_MAX_LINE: Final = 20_000  # characters of a shell's command
_RUNS_A_FILE: Final = re.compile(
    r"python[\d.]*|(?:ba|z|da|fi|k)?sh|source|node|deno|bun|tsx|ts-node|ruby|perl|php|Rscript|uv|psql|(?:fast)?mcp"
)
_RUNS_THE_FILE_AFTER_F: Final = frozenset(("awk", "gawk", "mawk", "sed", "jq", "make"))
_IMPORT: Final = re.compile(r"\b(?:from ([\w.]++) )?import ([\w., ]++)")
_OF_A_MODULE: Final = (".py", "/__init__.py")
_RUNS_ITS_OWN_FILE: Final = {"make": "Makefile", "just": "justfile"} | dict.fromkeys(
    ("npm", "pnpm", "yarn"), "package.json"
)


def _commands_in(line: str) -> Iterator[list[str]]:
    with suppress(ValueError):  # a quotation is not closed
        words = shlex.shlex(line[:_MAX_LINE].replace("\n", ";"), posix=True, punctuation_chars=";&|()")
        words.whitespace_split = True
        parts = groupby(words, lambda word: not word.strip(";&|()"))
        yield from (list(part) for is_a_separator, part in parts if not is_a_separator)


def _modules_in(code: str) -> Iterator[str]:
    """Those that Python code may import. It is not parsed, since that could print warnings."""
    for package, listed in _IMPORT.findall(code[:_MAX_LINE]):
        names = [name.split()[0] for name in listed.split(",") if name.strip()]
        yield from (package, *(f"{package}.{name}" for name in names)) if package else names


def _scripts_of_line(line: str, folder: str) -> Iterator[str]:
    for words in _commands_in(line):
        if words[0] == "cd" and words[1:]:
            folder = os.path.join(folder, words[1])
        yield from _scripts_of_words(words, folder)


def _scripts_of_words(words: Sequence[str], folder: str) -> Iterator[str]:
    """A file that a command is only given, as `cat` or `git add` are, is no script."""
    names = [os.path.basename(word) for word in words]
    program = next((word for word in words if "=" not in word), "")
    candidates = [program] if os.sep in program else []
    candidates += [_RUNS_ITS_OWN_FILE[name] for name in names[:1] if name in _RUNS_ITS_OWN_FILE]
    if not _RUNS_THE_FILE_AFTER_F.isdisjoint(names[:1]):
        candidates += [word for before, word in pairwise(words) if before in ("-f", "--file", "--from-file")]
    if (at := next((at for at, name in enumerate(names) if _RUNS_A_FILE.fullmatch(name)), None)) is not None:
        for before, word in pairwise(words[at:]):
            if before == "-m":
                candidates += [word.replace(".", os.sep) + end for end in (".py", "/__main__.py")]
            elif re.fullmatch(r"-\w*c", before) and names[at].endswith("sh"):
                yield from _scripts_of_line(word, folder)
            elif before == "-c" and names[at].startswith("python"):  # what follows the code is only given to it
                candidates += [name.replace(".", os.sep) + end for name in _modules_in(word) for end in _OF_A_MODULE]
            elif os.path.isfile(os.path.join(folder, word)) and not _RUNS_A_FILE.fullmatch(os.path.basename(word)):
                candidates.append(word)
            else:
                continue
            break
    yield from filter(os.path.isfile, (os.path.abspath(os.path.join(folder, name)) for name in candidates))


def _is_users(path: str) -> bool:
    is_installed = path.startswith(os.path.join(sys.prefix, "bin", "")) or "/node_modules/" in path
    return not (is_installed or rules.is_never_recorded(path))


def hashes_of_scripts(command: Any, folder: Any) -> dict[str, str]:
    """By path, with the modules that a Python script imports. The arguments are `Popen`'s `args` and `cwd`."""
    hashes: dict[str, str] = {}
    with entered(None), suppress(OSError):
        folder = os.fsdecode(folder or os.curdir)
        if isinstance(command, list | tuple):
            scripts = _scripts_of_words([os.fsdecode(word) for word in command], folder)
        else:
            scripts = _scripts_of_line(os.fsdecode(command), folder)
        for script in filter(_is_users, scripts):
            modules = sources_of(Entry(script)).modules if script.endswith(".py") else ()
            paths = (script, *(str(module.root / module.name) for module in modules))
            hashes |= {path: rules.fingerprint_of(path) for path in paths}
    return hashes


def note_scripts(run: Gateway, hashes: Mapping[str, str]) -> None:
    if hashes and len(run.memo.scripts) < MAX_FILES:
        run.memo.scripts.update(hashes)
        run.memo.at_end.setdefault(_CALL, partial(_record, run))


def _record(run: Gateway) -> None:
    """A script that the run wrote or removed is its work, and not its code."""
    with entered(None):
        paths = [path for path in run.memo.scripts if os.path.isfile(path) and not is_the_runs_own(run, path)]
    here = os.path.join(run.memo.first_folder, "")
    # Names can look like those of secrets, so they stand apart from their hashes.
    listed = {"paths": [path.removeprefix(here) for path in paths], "hashes": [run.memo.scripts[p] for p in paths]}
    if paths:
        cross(Scope(run), ToolCall(_CALL, {}, role="file", incidental=True), lambda: listed)


def recorded_scripts(graph: Lineage) -> Mapping[str, str]:
    """The hash of each, by its path from the folder in which the run began. Those of the run's workers are among them."""
    calls = (call for call in incidental_calls(graph) if (call.role, call.name) == ("file", _CALL))
    lists = (members(graph.value(call.end, "result")) for call in calls if call.end)
    return {
        path: digest
        for listed in lists
        for path, digest in zip(listed.get("paths", ()), listed.get("hashes", ()), strict=False)
    }
