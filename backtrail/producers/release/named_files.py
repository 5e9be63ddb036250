"""Hashes the prompts, templates and settings that some code names.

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

from backtrail.producers.release.attachments import last_name
from backtrail.producers.release.manifest import data_files_in_use

EDITED_BY_OWNERS: Final = re.compile(
    r"(?i)\.(?:ya?ml|toml|ini|cfg|conf|j2|jinja2?|tmpl|sql|graphql)$|config|settings|template|prompt"
)
_RELATIVE_PATH: Final = re.compile(r"(?:\.{1,2}/)*\w[\w./-]{0,200}")
_LOADS_TEMPLATES: Final = re.compile(r"(?:FileSystem|Package)Loader|\w*Templates|TemplateLookup")
_NO_SETTINGS: Final = re.compile(r"\.(?:pyc?|log|jsonl|db|sqlite3?)$")
_MAX_NAMES: Final = 200
_MAX_FILES: Final = 200  # in one folder
_MAX_BYTES: Final = 1024**2  # of one file


def _texts_in(code: Iterable[ast.AST]) -> set[str]:
    return {node.value for node in code if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def names_of_files(code: Iterable[ast.AST]) -> frozenset[str]:
    return frozenset(map(os.path.basename, _texts_in(code)))


def _files_named(texts: Iterable[str], modules: Iterable[str]) -> Iterator[str]:
    """Those in the current folder, beside the code, and one folder up from it."""
    names = sorted({text for text in texts if _RELATIVE_PATH.fullmatch(text)})
    beside = {os.path.dirname(module) for module in modules if module}
    for folder, name in product({os.curdir, *beside, *map(os.path.dirname, beside)}, names[:_MAX_NAMES]):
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
        with suppress(OSError), open(path, "rb") as file:
            hashes.add(file_digest(file, "sha256").hexdigest())
    return hashes
