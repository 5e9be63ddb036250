"""Copies a release's source: its modules, its prompts, and the other files that are read at import."""

import os
import re
import sys
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Final

import orjson

from backtrail.common.ownership import users_modules
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.redaction.secret_names import is_secret_name
from backtrail.producers.release.data_files import MAX_FILE_BYTES, Mentions, find_data_files
from backtrail.producers.release.manifest import Entry, package_root, parsed, sources_of
from backtrail.producers.release.packages import loaded_packages
from backtrail.schemas.sources import MAX_SOURCE_BYTES, SourceFile, SourceFiles

_LOOKS_RANDOM: Final = re.compile(r"(?=.*\d)\S{8,}")
_NAMED_TEXT: Final = re.compile(r"""\b(\w++)["']?\s*(?::\s*\w+\s*)?[:=]\s*[rb]?(["'])([^"'\\\n{}]+)\2""")
_TEXT: Final = re.compile(r"""(?s)(?:#[^\n]*|"{3}.*?"{3}|'{3}.*?'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')""")


def code_without_secrets(source: bytes, redactor: Redactor) -> bytes:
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

    def __init__(self, redactor: Redactor, clean: Callable[[str, bytes], bytes | None]) -> None:
        self._redactor, self._clean = redactor, clean
        self._here = Path.cwd()
        self._roots: list[Path] = []
        self._files: dict[str, SourceFile] = {}
        self._room = MAX_SOURCE_BYTES

    def _name_of(self, path: Path) -> str:
        if path.is_relative_to(self._here) and "-packages" not in str(path):
            return path.relative_to(self._here).as_posix()
        for number, root in enumerate(self._roots):
            if path.is_relative_to(root):
                return PurePosixPath("_outside", str(number), path.relative_to(root)).as_posix()
        # The file lies beside an entry of the import path, and is put back beside that entry's copy.
        root = next(root for root in self._roots if path.is_relative_to(root.parent))
        return PurePosixPath("_outside", path.relative_to(root.parent)).as_posix()

    def _copy(self, path: Path) -> bytes:
        """A file that is unreadable or too large is left out, and a replay that needs it says that it is missing."""
        try:
            content = path.read_bytes() if path.stat().st_size <= min(MAX_FILE_BYTES, self._room) else None
        except OSError:
            content = None
        if content is None:
            return b""
        kept = (
            code_without_secrets(content, self._redactor) if path.suffix == ".py" else self._clean(str(path), content)
        )
        if kept is not None:
            self._room -= len(kept)
            self._files[self._name_of(path)] = SourceFile(
                text=kept.decode("latin-1"), sha256=sha256(content).hexdigest()
            )
        return content

    def document(self, entry: Entry) -> bytes | None:
        """None if the agent has no source file."""
        modules, data_files, _, packages = sources_of(entry)
        code = {module.root / module.name: module.root for module in modules}
        if not code:
            return None
        for path in sorted(
            Path(os.path.abspath(file)) for each in users_modules() if (file := vars(each).get("__file__"))
        ):
            if path.is_relative_to(self._here):  # the program that calls the agent, and what is imported by name
                code.setdefault(path, package_root(path))
        self._roots = list(dict.fromkeys(code.values()))
        mentions = Mentions()
        for source in map(self._copy, code):
            mentions.add(source, parsed(source), is_imported=True)
        # The program that calls the agent is no part of the release, but a replay of it needs what it reads too.
        places = [(root, path.relative_to(root).as_posix()) for path, root in code.items()]
        for path in sorted({file.path for file in (*data_files, *find_data_files(mentions, places, (), self._here))}):
            self._copy(path)
        own = {PurePosixPath(module.name).parts[0].removesuffix(".py").replace("_", "-").lower() for module in modules}
        copied = SourceFiles(
            import_path=list(map(self._name_of, self._roots)),
            files=self._files,
            packages={name: version for name, version in (loaded_packages() | packages).items() if name not in own},
            python=f"{sys.version_info.major}.{sys.version_info.minor}",
        )
        return orjson.dumps(copied.model_dump(), option=orjson.OPT_SORT_KEYS)
