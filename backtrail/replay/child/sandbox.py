"""Has the Linux kernel bar this process from the network, from starting programs, and from writing outside
some folders.

Seccomp stops a process that reaches for the network or a new program, so no error handler can hide the attempt.
Landlock refuses the writes. Reading stays open, since the agent's code must load: this keeps an honest agent from
touching anything live, and is no cage for hostile code. It imports only the standard library, so that it loads first.
"""

import ctypes
import errno
import json
import os
import platform
import signal
import struct
import sys
from collections.abc import Sequence
from typing import Final, NamedTuple


class _Calls(NamedTuple):
    audit_arch: int
    seccomp: int
    socket: int
    sendto: int
    clone: int
    kill: int
    network: tuple[int, ...]  # connect, sendmsg, sendmmsg, listen
    bind: int
    programs: tuple[int, ...]  # fork, vfork, execve, execveat
    metadata: tuple[int, ...]  # modes, owners, times and attributes, which Landlock does not cover
    refused: tuple[int, ...]  # ptrace, System V and POSIX IPC, process_vm_writev, truncate


_NEWER_METADATA: Final = (452, 463, 466, 469)
_IO_URING, _CLONE3, _PIDFD_SIGNAL = 425, 435, 424
_ARCHITECTURES: Final = {
    "x86_64": _Calls(
        0xC000003E,
        317,
        41,
        44,
        56,
        62,
        (42, 46, 307, 50),
        49,
        (57, 58, 59, 322),
        (90, 91, 92, 93, 94, 132, 235, 260, 261, 268, 280, 188, 189, 190, 197, 198, 199),
        (101, 29, 64, 68, 69, 240, 311, 76),
    ),
    "aarch64": _Calls(
        0xC00000B7,
        277,
        198,
        206,
        220,
        129,
        (203, 211, 269, 201),
        200,
        (221, 281),
        (52, 53, 54, 55, 88, 5, 6, 7, 14, 15, 16),
        (117, 194, 190, 186, 189, 180, 271, 45),
    ),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _TRAP, _ERRNO = 0x7FFF0000, 0x00030000, 0x00050000
_CLONE_THREAD: Final = 0x10000
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446

NETWORK, PROGRAMS, WRITES = "network", "new programs", "writes outside the scratch folder"

Instruction = tuple[int, int, int, int]


def _syscall(number: int, *arguments: object) -> int:
    call = ctypes.CDLL(None, use_errno=True).syscall
    return int(call(*(ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments))))


def _on(number: int, *body: Instruction) -> list[Instruction]:
    return [(_IF_EQUAL, 0, len(body), number), *body]


def _answer(action: int) -> Instruction:
    return _RETURN, 0, 0, action


def _argument(index: int, high: bool = False) -> Instruction:
    return _LOAD, 0, 0, 16 + 8 * index + 4 * high


def _filter(calls: _Calls, network: bool, programs: bool, forks: bool) -> list[Instruction]:
    allow, trap, deny = _answer(_ALLOW), _answer(_TRAP), _answer(_ERRNO | errno.EACCES)
    program = [
        (_LOAD, 0, 0, 4),
        (_IF_EQUAL, 1, 0, calls.audit_arch),
        trap,
        (_LOAD, 0, 0, 0),
        (_IF_AT_LEAST, 0, 1, 2**30),
        trap,
    ]
    answers = dict.fromkeys((*calls.refused, _PIDFD_SIGNAL), deny) | {_IO_URING: _answer(_ERRNO | errno.ENOSYS)}
    # These report success and do nothing, so that copying files within the scratch folder still works.
    answers |= dict.fromkeys((*calls.metadata, *_NEWER_METADATA), _answer(_ERRNO))
    if not network:
        answers |= dict.fromkeys(calls.network, trap) | {calls.bind: deny}
        # libc opens local sockets unasked (nscd, netlink), and carries on if it is refused.
        program += _on(calls.socket, _argument(0), (_IF_EQUAL, 1, 0, 2), (_IF_EQUAL, 0, 1, 10), allow, deny)
        # With no address it is a plain send, which an event loop makes to wake itself.
        program += _on(
            calls.sendto, _argument(4), (_IF_EQUAL, 0, 3, 0), _argument(4, True), (_IF_EQUAL, 0, 1, 0), allow, trap
        )
    if forks and not programs:
        answers |= dict.fromkeys(calls.programs[-2:], trap)
    elif not programs:
        answers |= dict.fromkeys(calls.programs, trap) | {_CLONE3: _answer(_ERRNO | errno.ENOSYS)}
        program += _on(calls.clone, _argument(0), (_IF_ANY_BIT, 0, 1, _CLONE_THREAD), allow, trap)
        program += _on(calls.kill, _argument(0), (_IF_EQUAL, 0, 1, os.getpid()), allow, deny)
    for number, answer in answers.items():
        program += _on(number, answer)
    return [*program, allow]


def _seccomp(calls: _Calls, network: bool, programs: bool, forks: bool) -> bool:
    program = _filter(calls, network, programs, forks)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    set_filter, all_threads = 1, 1
    return (
        _syscall(calls.seccomp, set_filter, all_threads, struct.pack("HP", len(program), ctypes.addressof(code))) == 0
    )


def _landlock(writable: Sequence[str]) -> bool:
    version = _syscall(_LANDLOCK_CREATE, None, 0, 1)
    if version < 1:
        return False
    write_file, truncate = 1 << 1, (version >= 3) << 14
    rights = write_file | 0b1_1111_1111 << 4 | (version >= 2) << 13 | truncate  # remove, make and refer, too
    signals = struct.pack("QQ", 0, 0b10) if version >= 6 else b""
    attributes = struct.pack("Q", rights) + signals
    ruleset = _syscall(_LANDLOCK_CREATE, attributes, len(attributes), 0)
    if ruleset < 0:
        return False
    for path in (*writable, os.devnull):
        place = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights if os.path.isdir(path) else write_file | truncate, place)
        _syscall(_LANDLOCK_ADD_RULE, ruleset, 1, rule, 0)
        os.close(place)
    restricted = _syscall(_LANDLOCK_RESTRICT, ruleset, 0) == 0
    os.close(ruleset)
    return restricted


def _drop_capabilities(libc: ctypes.CDLL) -> None:
    """Root keeps its reach over files, which Landlock bounds, and loses the rest: mounts, clocks, modules, reboots."""
    kept = 0b110 if os.geteuid() == 0 else 0
    libc.capset(
        ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), struct.pack("6I", kept, kept, 0, 0, 0, 0)
    )


def end_with_parent() -> None:
    """This process leads its own session, so nothing else ends it if the command that started it is killed."""
    if sys.platform == "linux":
        set_death_signal = 1
        ctypes.CDLL(None).prctl(set_death_signal, ctypes.c_ulong(signal.SIGKILL))


def confine(writable: Sequence[str], *, network: bool, programs: bool, forks: bool = False) -> list[str]:
    """Call it before any thread starts. Returns what the kernel now bars, which on other platforms is nothing.

    With `forks`, the process may copy itself even if it may start no program. Each copy can then confine itself further.
    """
    calls = _ARCHITECTURES.get(platform.machine()) if sys.platform == "linux" and sys.maxsize > 2**32 else None
    if calls is None:
        return []
    libc, no_new_privileges = ctypes.CDLL(None), 38
    if libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        return []
    _drop_capabilities(libc)
    barred = [WRITES] if _landlock(writable) else []
    if _seccomp(calls, network, programs, forks):
        barred = [NETWORK] * (not network) + [PROGRAMS] * (not programs) + barred
    return barred


if __name__ == "__main__":
    # A command is confined before it starts, so that one which skips the start-up hook still cannot run live.
    options = json.loads(sys.argv[1])
    confine(options["writable"], network=options["network"], programs=True)
    os.execvp(sys.argv[2], sys.argv[2:])
