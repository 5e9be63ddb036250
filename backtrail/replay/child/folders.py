"""Notes how and when the code makes each folder. A replay would not miss one, since as a rule the original has made it."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Final

from backtrail.producers.capture.file_askers import is_temporary
from backtrail.producers.capture.file_rules import portable
from backtrail.producers.port.origins import callers, module_of, origin
from backtrail.replay.plan import Folder

_MAX_FOLDERS: Final = 200


def _makes_parents_too() -> bool:
    frames = ((module_of(each).partition(".")[0], each) for each in islice(callers(), 20))
    return any(
        (module, frame.f_code.co_name) == ("os", "makedirs") or (module == "pathlib" and frame.f_locals.get("parents"))
        for module, frame in frames
    )


class FoldersMade:
    def __init__(self) -> None:
        self._made: dict[str, Folder] = {}  # or asked for, where they were there already
        self._used: set[str] = set()
        self._calls = 0

    def note_use(self, folder: str) -> None:
        """Something is written into it."""
        self._used.add(folder)

    def note_call(self) -> None:
        """Of a tool or a program, which may need any folder."""
        self._calls += 1

    def note_making(self, path: str) -> None:
        if path not in self._made and len(self._made) < _MAX_FOLDERS and not origin().is_housekeeping:
            with_parents = _makes_parents_too() and os.path.dirname(path) != os.getcwd()
            self._made[path] = Folder(with_parents=with_parents, after_use=path in self._used, after_calls=self._calls)

    def so_far(self) -> Iterator[tuple[str, Folder]]:
        return ((portable(path), folder) for path, folder in list(self._made.items()) if not is_temporary(path))
