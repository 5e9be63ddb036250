"""Has Python load the user's modules, and a program's own file, in their rewritten form."""

import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from backtrail.common.ownership import is_backtrails, is_users
from backtrail.producers.release.manifest import adopt_agent_package
from backtrail.replay.child.library_use.rewriting import rewritten


class Loading:
    def __init__(self, agents_module: str) -> None:
        self._agents_package = agents_module.partition(".")[0]
        self.left_as_they_are: list[str] = []  # the files that Python would not compile once they were rewritten

    def _compiled(self, source: bytes, file: str) -> CodeType:
        try:
            return compile(rewritten(source, file), file, "exec", dont_inherit=True)
        except (SyntaxError, RecursionError):  # its blocks or expressions are now nested too deeply
            self.left_as_they_are.append(os.path.basename(file))
        return compile(source, file, "exec", dont_inherit=True)

    def install(self) -> None:
        get_code = SourceFileLoader.get_code

        def get_traced_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            if fullname.partition(".")[0] == self._agents_package and not is_backtrails(loader.path):  # as the demo is
                adopt_agent_package(loader.path)
            if is_users(loader.path):
                return self._compiled(loader.get_data(loader.path), loader.path)
            return get_code(loader, fullname)

        SourceFileLoader.get_code = get_traced_code  # type: ignore[assignment, method-assign]

    def take_the_program(self, file: str) -> None:
        """Python compiles a script in C, unless its path has an importer. Then it calls `runpy`, as for a folder."""
        if not file or sys.argv[0] == "-m" or file.endswith((".pyc", ".pyz", ".zip")):
            return
        path, run_module = os.path.join(os.getcwd(), sys.argv[0]), runpy._run_module_as_main  # type: ignore[attr-defined]

        def run_the_script(*_: Any) -> None:
            runpy._run_module_as_main = run_module  # type: ignore[attr-defined]
            del sys.path_importer_cache[path]
            sys.path[:1] = [] if sys.flags.safe_path else [os.path.dirname(os.path.realpath(path))]
            loader, names = SourceFileLoader("__main__", path), vars(sys.modules["__main__"])
            names.update(__file__=path, __cached__=None, __loader__=loader)
            exec(self._compiled(loader.get_data(path), path), names)

        runpy._run_module_as_main = run_the_script  # type: ignore[attr-defined]
        sys.path_importer_cache[path] = self  # type: ignore[assignment]
