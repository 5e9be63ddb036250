"""The entry point. A command's module is imported only when it runs, so `--help` is quick."""

import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import TextIO

from backtrail.cli.parser import build_parser
from backtrail.cli.terminal import printable
from backtrail.common.disks import disk_error, is_disk_refusal
from backtrail.common.memory import limit_bytes
from backtrail.errors import BacktrailError

# These start none of the user's programs.
_ONLY_READ = frozenset(("diff", "drift", "export", "report", "runs", "score", "search", "show", "sql", "verify", "why"))
_TAKE_A_COMMAND = ("record", "replay", "gate")


def run(argv: Sequence[str]) -> int:
    own, command = list(argv), []
    if "--" in own and any(word in _TAKE_A_COMMAND for word in own[:2]):
        own, command = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:  # the shell is asking what could come next
        from argcomplete import autocomplete

        autocomplete(parser)
    arguments = parser.parse_args(own)
    if not hasattr(arguments, "handler"):
        parser.print_help()
        return 2
    arguments.command, arguments.json = command, getattr(arguments, "json", False)
    module, _, function = arguments.handler.partition(":")
    try:
        status: int = getattr(importlib.import_module(f"backtrail.cli.{module}"), function)(arguments)
        sys.stdout.flush()
        return status
    except BacktrailError as error:
        return _fail(str(error), error.exit_status)
    except BrokenPipeError:
        _discard(sys.stdout)
        return 141
    except OSError as error:
        if is_disk_refusal(error):
            refusal = disk_error(error.filename or _unnamed_destination(), error.errno)
            return _fail(str(refusal), refusal.exit_status)
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except MemoryError:
        return _fail(
            f"this needs more than the limit of {limit_bytes() // 1024**2:,} MB of memory; give it less at once", 2
        )
    except KeyboardInterrupt:
        return 130


def _discard(stream: TextIO) -> None:
    """Python flushes the stream again as it exits, and would replace our exit status if that failed."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _unnamed_destination() -> str:
    """What a failed write was for, when its error names no file."""
    try:
        sys.stdout.flush()
    except OSError:
        _discard(sys.stdout)
        return "standard output"
    return "the output, the home folder or the temporary folder"


def _fail(message: str, status: int) -> int:
    try:
        print(f"backtrail: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:  # the log is on the full disk too; a traceback would exit 1, which means a violation
        _discard(sys.stderr)
    return status


def main() -> None:
    # Decoded events make no cycles, and the collector's default pace would scan them over and over.
    gc.set_threshold(50_000, 20, 100)
    logging.basicConfig(format="backtrail: %(message)s", level=logging.WARNING)
    logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)  # it logs the errors that it also raises
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda **_: None)(errors="replace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that scratch folders and child processes go too
    if _ONLY_READ.intersection(sys.argv[1:2]):  # pydantic would search every installed package for plugins
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    status = run(sys.argv[1:])
    gc.freeze()  # or the interpreter would look for cycles in every module on its way out
    sys.exit(status)
