"""Describes a program that is about to start as a call, and says whether it may change anything."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final

from backtrail.producers.capture.circumstances import of_a_program
from backtrail.producers.capture.file_rules import portable
from backtrail.producers.capture.scripts import hashes_of_scripts, note_scripts
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.producers.port.origins import SELF_DESCRIPTION, origin
from backtrail.producers.port.scope import current, process
from backtrail.schemas.bodies import ASSUMED

SHELLS: Final = ("sh", "bash", "zsh", "dash", "fish", "ksh")
_ONLY_READ: Final = frozenset(
    [
        "cat",
        "pkg-config",
        "head",
        "tail",
        "wc",
        "ls",
        "pwd",
        "echo",
        "printf",
        "true",
        "false",
        "seq",
        "grep",
        "egrep",
        "fgrep",
        "rg",
        "find",
        "stat",
        "du",
        "df",
        "diff",
        "cmp",
        "cut",
        "tr",
        "nl",
        "which",
        "whoami",
        "id",
        "uname",
        "nproc",
        "printenv",
        "basename",
        "dirname",
        "realpath",
        "readlink",
        "md5sum",
        "sha1sum",
        "sha256sum",
        "ps",
        "sleep",
        "test",
    ]
)
_GIT_ONLY_READS: Final = frozenset(
    [
        "status",
        "diff",
        "log",
        "show",
        "blame",
        "grep",
        "version",
        "rev-parse",
        "rev-list",
        "ls-files",
        "ls-tree",
        "cat-file",
        "check-ignore",
        "check-attr",
        "describe",
        "shortlog",
        "merge-base",
        "show-ref",
        "for-each-ref",
        "diff-tree",
        "diff-index",
        "diff-files",
        "var",
        "name-rev",
    ]
)
# Options with which some of those write a file, or run another program.
_ACTS: Final = re.compile(
    r"--(?:output|pre|ext-diff|open-files-in-pager|hostname-bin)\b|-(?:O|delete$|exec|ok|fprint|fls)"
)
_A_SWITCH: Final = re.compile(r"-c [\w.]+=(?:true|false|on|off|never|always|/dev/null|\d*)")  # and so no command
_SHELL_SYNTAX: Final = re.compile(r"[<>;&`$(){}\n]")


def _what_it_does_without(options: Mapping[str, Any]) -> list[str]:
    """The variables that it does not inherit, and the bytes of its input file that have been passed already."""
    given = os.environ if options.get("env") is None else set(map(os.fsdecode, options["env"]))
    found = sorted(name for name in os.environ if name not in given and name != "PYTHONPATH")  # which a replay sets
    with suppress(OSError, ValueError, AttributeError):  # it is no file
        stdin: Any = options.get("stdin")
        found.append(str(os.lseek(stdin if isinstance(stdin, int) else stdin.fileno(), 0, os.SEEK_CUR)))
    return found


def _git_only_reads(words: Sequence[str]) -> bool:
    rest = list(words)
    while rest[:1] in (["-C"], ["--no-pager"], ["--no-optional-locks"]) or _A_SWITCH.fullmatch(" ".join(rest[:2])):
        rest = rest[2 if rest[0] in ("-C", "-c") else 1 :]
    if rest[:1] == ["config"]:
        return rest[1:2] in (["--get"], ["--get-all"], ["--list"], ["-l"]) or (len(rest) == 2 and rest[1][:1] != "-")
    if rest[:2] == ["remote", "get-url"]:
        return True
    if rest[:1] in (["branch"], ["remote"], ["tag"]):
        return set(rest[1:]) <= {"--show-current", "--list", "-r", "-a", "-v", "-vv"}
    return bool(rest) and rest[0] in _GIT_ONLY_READS


def only_reads(words: Sequence[str]) -> bool:
    """True only for well-known commands, in their plain forms. Any other may change anything."""
    program = os.path.basename(words[0]) if words else ""
    if program in SHELLS and len(words) == 3 and words[1] == "-c":
        return line_only_reads(words[2])
    if list(words[1:]) == ["--version"] and program.startswith("python"):  # wherever it is installed
        return True
    if not words or any(map(_ACTS.match, words[1:])) or os.path.dirname(words[0]) not in ("", "/bin", "/usr/bin"):
        return False
    if program == "git" and list(words[1:]) != ["--version"]:
        return _git_only_reads(words[1:])
    return program in _ONLY_READ or list(words[1:]) == ["--version"] or list(words) == ["env"]


def line_only_reads(line: str) -> bool:
    try:
        return not _SHELL_SYNTAX.search(line) and all(only_reads(shlex.split(part)) for part in line.split("|"))
    except ValueError:
        return False


def _call(scope: Scope, command: Any, options: Mapping[str, Any]) -> ToolCall:
    if isinstance(command, str | bytes | os.PathLike):
        words = os.fsdecode(command).split()
        shown: Any = " ".join(scope.gateway.redactor.command(os.fsdecode(command).split(" ")))
        is_a_read = line_only_reads(os.fsdecode(command))
    else:
        words = [os.fsdecode(word) for word in command]
        shown = scope.gateway.redactor.command(["python" if word == sys.executable else word for word in words])
        is_a_read = only_reads(words) and not options.get("shell")
    program = next((word for word in words if "=" not in word), "program")
    name = "python" if program == sys.executable else os.path.basename(program)
    arguments = {"command": shown}
    if options.get("input") is not None:
        arguments["input"] = options["input"]
    if options.get("cwd") is not None:
        arguments["folder"] = portable(os.path.abspath(os.fsdecode(options["cwd"])))
    if origin().is_housekeeping:
        return ToolCall(name, arguments, role="program", incidental=True)
    is_captured = all(options.get(name) in (None, -1, -2, -3) for name in ("stdout", "stderr"))  # and not in a file
    is_a_read = is_a_read and is_captured and not (options.get("executable") or process.replays_an_older_run)
    effect = "" if is_a_read else ASSUMED
    circumstances, settings = partial(of_a_program, options), partial(_what_it_does_without, options)
    return ToolCall(name, arguments, role="program", effect=effect, circumstances=circumstances, settings=settings)


def described(args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Scope, ToolCall] | None:
    """The arguments are `Popen`'s. None if the start is not to be recorded, or if `Popen` is about to reject them."""
    scope, command = current(), args[0] if args else options.get("args")
    if scope is None or not isinstance(command, str | bytes | os.PathLike | list | tuple):
        return None
    try:
        call = _call(scope, command, options)
    except TypeError:
        return None
    if not (call.incidental or scope.gateway.replay):
        note_scripts(scope.gateway, hashes_of_scripts(command, options.get("cwd")))
    is_about_the_machine = call.incidental and origin().library.partition(":")[0] in SELF_DESCRIPTION
    return None if is_about_the_machine else (scope, call)
