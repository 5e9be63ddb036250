"""Starts Backtrail inside a program that `backtrail record` or `backtrail replay` has put this folder in front of."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    os.environ["PYTHONPATH"] = os.pathsep.join(
        p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p != here
    )
    module, _, folder = os.environ.pop("_BACKTRAIL_BOOTSTRAP", "").partition(":")
    shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if module:
        try:
            loaded_before = set(sys.modules)
            modules = importlib.import_module("backtrail.producers.recording.shadowed_modules")
            own_modules = modules.modules_beside_the_program(loaded_before)
            importlib.import_module(module).bootstrap(folder)
            modules.give_way_to(own_modules)
        except BaseException as error:
            print(f"backtrail: cannot start in {sys.executable}: {error!r}", file=sys.stderr, flush=True)
            if "replay" in module:
                os._exit(2)  # the program would run live
    if shadowed and shadowed.loader:
        shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))


_start()
