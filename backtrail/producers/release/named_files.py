"""Hashes the prompts, templates, settings and tables that some code names.

A process may have read them long before a run, into a cache, so the run's own reads do not show that it rests on them.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import file_digest
from itertools import islice, product
from typing import Final

from backtrail.common.peeking import peeking
from backtrail.producers.release.attachments import last_name
from backtrail.producers.release.data_files import path_written_by
from backtrail.producers.release.manifest import data_files_in_use

EDITED_BY_OWNERS: Final = re.compile(
    r"(?i)\.(?:ya?ml|toml|ini|cfg|conf|j2|jinja2?|tmpl|sql|graphql)$|config|settings|template|prompt"
)
_RELATIVE_PATH: Final = re.compile(r"(?:\.{1,2}/)*\w[\w./-]{0,200}")
_LOADS_TEMPLATES: Final = re.compile(r"(?:FileSystem|Package)Loader|\w*Templates|TemplateLookup")
_NO_SETTINGS: Final = re.compile(r"\.(?:pyc?|log|jsonl|db|sqlite3?)$")
_NAME_OF_A_FILE: Final = re.compile(r"[\w./-]{1,200}\.[A-Za-z]\w{0,7}")
_MAX_TABLE_BYTES: Final = 32 * 1024**2  # a larger one is known by its size
_MAX_NAMES: Final = 200
_MAX_FILES: Final = 200  # in one folder
_MAX_BYTES: Final = 1024**2  # of one file


def _texts_in(code: Iterable[ast.AST]) -> set[str]:
    return {node.value for node in code if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def names_of_files(code: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(map(os.path.basename, _texts_in(code)))


def _folders_of(modules: Iterable[str]) -> set[str]:
    """The current folder, those of the code, and one up from them."""
    beside = {os.path.dirname(module) for module in modules if module}
    return {os.curdir, *beside, *map(os.path.dirname, beside)}


def _files_named(texts: Iterable[str], modules: Iterable[str]) -> Iterator[str]:
    names = sorted({text for text in texts if _RELATIVE_PATH.fullmatch(text)})
    for folder, name in product(_folders_of(modules), names[:_MAX_NAMES]):
        path = os.path.join(folder, name)
        within = (os.path.join(parent, each) for parent, _, inner in os.walk(path) for each in sorted(inner))
        for file in (path, *islice(within, _MAX_FILES)):
            if os.path.isfile(file) and not _NO_SETTINGS.search(file) and os.path.getsize(file) <= _MAX_BYTES:
                yield file


def hashes_of_named_files(code: Sequence[ast.AST], modules: Iterable[str]) -> set[str]:
    """`code` has every node of that code, and `modules` the files that it stands in."""
    texts, loaders = _texts_in(code), (node for node in code if _LOADS_TEMPLATES.fullmatch(last_name(node)))
    wanted = set(filter(EDITED_BY_OWNERS.search, texts)) | _texts_in(n for each in loaders for n in ast.walk(each))
    names, hashes = names_of_files(code), set()
    of_the_release = [path for path in data_files_in_use if os.path.basename(path) in names]
    for path in (*of_the_release, *_files_named(wanted, modules)):
        with suppress(OSError), peeking(path) as file:
            hashes.add(file_digest(file, "sha256").hexdigest())
    return hashes


def _identity_of(path: str) -> str:
    with suppress(OSError), peeking(path) as file:
        size = os.fstat(file.fileno()).st_size
        return file_digest(file, "sha256").hexdigest()[:16] if size <= _MAX_TABLE_BYTES else str(size)
    return ""


def hashes_of_other_files(code: Sequence[ast.AST], modules: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """By its name, each file of any kind that the code names and does not write, such as a table of prices.

    These may as well be data that each run reads anew, so they are no part of the code's own hash.
    """
    written = _texts_in(node for path in filter(None, map(path_written_by, code)) for node in ast.walk(path))
    paths = sorted(filter(_RELATIVE_PATH.fullmatch, _texts_in(code) - written))[:_MAX_NAMES]
    names = [name for name in paths if _NAME_OF_A_FILE.fullmatch(name) and not _NO_SETTINGS.search(name)]
    places = product(_folders_of(modules), ("", *paths)) if names else ()
    folders = filter(os.path.isdir, (os.path.join(*place) for place in places))
    files = {os.path.realpath(os.path.join(folder, name)) for folder, name in product(folders, names)}
    found: dict[str, list[str]] = {}
    for file in filter(os.path.isfile, files):
        found.setdefault(os.path.basename(file), []).append(_identity_of(file))
    return tuple((name, " ".join(sorted(hashes))) for name, hashes in sorted(found.items()))
