"""Has the Linux kernel bar this process from the network, from starting programs, and from writing outside some
folders, and tell the host of each file that the process opens.

Seccomp stops a process that reaches for the network or a new program, so no error handler can hide the attempt.
Landlock refuses the writes. Reading stays open, since the agent's code must load: this keeps an honest agent from
touching anything live, and is no cage for hostile code. It imports only the standard library, so that it loads first.
"""

import ctypes
import errno
import fcntl
import json
import os
import platform
import re
import signal
import socket
import struct
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final, NamedTuple


class _Architecture(NamedTuple):
    audit_number: int  # by which a filter knows the architecture
    calls: Mapping[str, int]  # the number of each system call that it has


# Each system call's number on x86_64 and on aarch64. The second lacks the older calls.
_NUMBERS: Final[Mapping[str, tuple[int, int | None]]] = {
    "read": (0, 63),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "bind": (49, 200),
    "listen": (50, 201),
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "kill": (62, 129),
    "pidfd_send_signal": (424, 424),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
    "truncate": (76, 45),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "mq_open": (240, 180),
    "io_uring_setup": (425, 425),
    "seccomp": (317, 277),
    "landlock_create_ruleset": (444, 444),
    "landlock_add_rule": (445, 445),
    "landlock_restrict_self": (446, 446),
}
_ARCHITECTURES: Final = {
    machine: _Architecture(
        audit_number, {name: number for name, numbers in _NUMBERS.items() if (number := numbers[column]) is not None}
    )
    for column, (machine, audit_number) in enumerate((("x86_64", 0xC000003E), ("aarch64", 0xC00000B7)))
}
OPENING_CALLS: Final = ("open", "creat", "openat", "openat2")
_NETWORK_CALLS: Final = ("connect", "sendmsg", "sendmmsg", "listen")
_EXECUTING_CALLS: Final = ("execve", "execveat")
# Changes of modes, owners, times and attributes, which Landlock does not cover.
_METADATA_CALLS: Final = tuple(name for name in _NUMBERS if re.search("chmod|chown|utime|attr", name))
_REFUSED_CALLS: Final = (
    *("ptrace", "process_vm_writev", "pidfd_send_signal", "truncate"),
    *("shmget", "semget", "msgget", "msgsnd", "mq_open"),
)

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _TRAP, _ERRNO, _NOTIFY = 0x7FFF0000, 0x00030000, 0x00050000, 0x7FC00000
_FOR_ALL_THREADS, _WITH_A_LISTENER, _UNINTERRUPTED = 1, 8, 32  # the flags of a new filter
_CLONE_THREAD: Final = 0x10000
_FIRST_KERNEL_WITH_A_WITNESS: Final = (5, 5)  # an older one cannot let a call go on once the host has seen it

NETWORK, PROGRAMS, WRITES = "network", "new programs", "writes outside the scratch folder"
WITNESS_VARIABLE: Final = "_BACKTRAIL_WITNESS"  # the descriptor of the socket on which the host awaits the listener
OWN_VARIABLE: Final = "_BACKTRAIL_OWN"  # which of the next two the process has to itself
LOOPBACK, SHARED_MEMORY = "loopback", "memory"
_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000

Instruction = tuple[int, int, int, int]


def _architecture() -> _Architecture | None:
    return _ARCHITECTURES.get(platform.machine()) if sys.platform == "linux" and sys.maxsize > 2**32 else None


def call_numbers() -> Mapping[str, int]:
    """This machine's system calls by name. It is empty on a platform that has no sandbox."""
    architecture = _architecture()
    return architecture.calls if architecture else {}


def _syscall(name: str, *arguments: object) -> int:
    call, number = ctypes.CDLL(None, use_errno=True).syscall, call_numbers()[name]
    return int(call(*(ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments))))


def _on(name: str, *body: Instruction) -> list[Instruction]:
    number = call_numbers().get(name)
    return [] if number is None else [(_IF_EQUAL, 0, len(body), number), *body]


def _answer(action: int) -> Instruction:
    return _RETURN, 0, 0, action


def _argument(index: int, high: bool = False) -> Instruction:
    return _LOAD, 0, 0, 16 + 8 * index + 4 * high


def _barring_filter(
    audit_number: int, *, network: bool, programs: bool, forks: bool, loopback: bool
) -> list[Instruction]:
    allow, trap, deny = _answer(_ALLOW), _answer(_TRAP), _answer(_ERRNO | errno.EACCES)
    absent = _answer(_ERRNO | errno.ENOSYS)
    # A call in another architecture's numbering would pass every test below.
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, audit_number), trap]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, 2**30), trap]
    answers = dict.fromkeys(_REFUSED_CALLS, deny) | {"io_uring_setup": absent}
    # These calls report success and do nothing, so that copying files within the scratch folder still works.
    answers |= dict.fromkeys(_METADATA_CALLS, _answer(_ERRNO))
    if not network:
        # libc opens local sockets unasked (nscd, netlink), and carries on if it is refused.
        is_internet = (_IF_EQUAL, 1, 0, socket.AF_INET), (_IF_EQUAL, 0, 1, socket.AF_INET6)
        program += _on("socket", _argument(0), *is_internet, allow, deny)
    if loopback:
        # Its own network leads nowhere. But one of a pair of datagram sockets could write to any local socket's file.
        program += _on("socketpair", _argument(1), (_IF_ANY_BIT, 0, 1, socket.SOCK_DGRAM), deny, allow)
    elif not network:
        answers |= dict.fromkeys(_NETWORK_CALLS, trap) | {"bind": deny}
        # With no address, `sendto` is a plain send, which an event loop makes to wake itself.
        has_no_address = _argument(4), (_IF_EQUAL, 0, 3, 0), _argument(4, high=True), (_IF_EQUAL, 0, 1, 0)
        program += _on("sendto", *has_no_address, allow, trap)
    if not programs:
        answers |= dict.fromkeys(_EXECUTING_CALLS, trap)
    if not (programs or forks):
        answers |= {"fork": trap, "vfork": trap, "clone3": absent}
        program += _on("clone", _argument(0), (_IF_ANY_BIT, 0, 1, _CLONE_THREAD), allow, trap)
        program += _on("kill", _argument(0), (_IF_EQUAL, 0, 1, os.getpid()), allow, deny)
    for name, answer in answers.items():
        program += _on(name, answer)
    return [*program, allow]


def _witnessing_filter() -> list[Instruction]:
    """Hands the host every opening of a file, every connection, and every read of the standard input."""
    allow, notify = _answer(_ALLOW), _answer(_NOTIFY)
    openings = [instruction for name in (*OPENING_CALLS, "connect") for instruction in _on(name, notify)]
    return [(_LOAD, 0, 0, 0), *openings, *_on("read", _argument(0), (_IF_EQUAL, 0, 1, 0), notify), allow]


def _add_filter(program: Sequence[Instruction], flags: int) -> int:
    """Returns -1 on failure, and otherwise the listener's descriptor if one was asked for."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    set_filter = 1
    return _syscall("seccomp", set_filter, flags, struct.pack("HP", len(program), ctypes.addressof(code)))


def _landlock_version() -> int:
    ask_for_the_version = 1
    return _syscall("landlock_create_ruleset", None, 0, ask_for_the_version)


def _landlock(writable: Sequence[str]) -> bool:
    version = _landlock_version()
    if version < 1:
        return False
    write_file, truncate = 1 << 1, (version >= 3) << 14
    rights = write_file | 0b1_1111_1111 << 4 | (version >= 2) << 13 | truncate  # remove, make and refer, too
    signals = struct.pack("QQ", 0, 0b10) if version >= 6 else b""
    attributes = struct.pack("Q", rights) + signals
    ruleset = _syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    if ruleset < 0:
        return False
    for path in (*writable, os.devnull):
        place = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights if os.path.isdir(path) else write_file | truncate, place)
        _syscall("landlock_add_rule", ruleset, 1, rule, 0)
        os.close(place)
    restricted = _syscall("landlock_restrict_self", ruleset, 0) == 0
    os.close(ruleset)
    return restricted


def _give_up_new_privileges() -> bool:
    """The kernel takes a filter only from a process that has done this."""
    no_new_privileges = 38
    return not ctypes.CDLL(None).prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _drop_capabilities() -> None:
    """Root keeps its reach over files, which Landlock bounds, and loses the rest: mounts, clocks, modules, reboots."""
    kept = 0b110 if os.geteuid() == 0 else 0
    ctypes.CDLL(None).capset(
        ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), struct.pack("6I", kept, kept, 0, 0, 0, 0)
    )


def is_available() -> bool:
    """Whether this machine's kernel can confine a replay's writes. Every kernel that can also has seccomp."""
    return _architecture() is not None and _landlock_version() >= 1


def end_with_parent() -> None:
    """This process leads its own session, so nothing else ends it if the command that started it is killed."""
    if sys.platform == "linux":
        set_death_signal = 1
        ctypes.CDLL(None).prctl(set_death_signal, ctypes.c_ulong(signal.SIGKILL))


def admit_the_witness() -> None:
    """Give the host a listener, on which the kernel reports the files that this process and its children open.

    Call it before `confine`, which bars the sending of a descriptor. If the kernel gives no listener, as when a
    container's runtime already has one, the host is sent nothing.
    """
    if (descriptor := os.environ.pop(WITNESS_VARIABLE, None)) is None:
        return
    with socket.socket(fileno=int(descriptor)) as host:
        kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        if _architecture() is None or kernel < _FIRST_KERNEL_WITH_A_WITNESS or not _give_up_new_privileges():
            return
        for flags in (_WITH_A_LISTENER | _UNINTERRUPTED, _WITH_A_LISTENER):  # the first needs kernel 5.19
            if (listener := _add_filter(_witnessing_filter(), flags)) >= 0:
                # Until the host has the listener, opening any file would wait for ever. So this must import nothing.
                host.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
                os.close(listener)
                return


def _enter_namespaces(kinds: int) -> bool:
    """A user namespace is needed only by someone who may not make the others, and it narrows which files root can read."""
    libc, user, group = ctypes.CDLL(None), os.geteuid(), os.getegid()
    if libc.unshare(kinds) == 0:
        return True
    if libc.unshare(kinds | _NEW_USERS) != 0:
        return False
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return True


def isolate(*, loopback: bool, shared_memory: bool) -> list[str]:
    """Give this process a network, or shared memory, of its own. Returns which it got. Call it before any thread starts."""
    own: list[str] = []
    with suppress(OSError):
        kinds = _NEW_NETWORK * loopback | _NEW_MOUNTS * shared_memory
        if not (kinds and _architecture() and _enter_namespaces(kinds)):
            return own
        mount, all_private = ctypes.CDLL(None).mount, ctypes.c_ulong(0x44000)
        if shared_memory and mount(None, b"/", None, all_private, None) == 0:
            own += [SHARED_MEMORY] * (mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), None) == 0)
        if loopback:
            set_flags, up = 0x8914, 1
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
            own.append(LOOPBACK)
    return own


def devices_for(*, terminal: bool, own: Sequence[str]) -> list[str]:
    """Where else a replay must be able to write."""
    paths = ["/dev/ptmx", "/dev/pts"] * terminal + ["/dev/shm"] * (SHARED_MEMORY in own)
    return list(filter(os.path.exists, paths))


def confine(
    writable: Sequence[str], *, network: bool, programs: bool, forks: bool = False, loopback: bool = False
) -> list[str]:
    """Call it before any thread starts. Returns what the kernel now bars, which on other platforms is nothing.

    With `forks`, the process may copy itself even if it may start no program. Each copy can then confine itself further.
    With `loopback`, it is in a network of its own, which it may use.
    """
    architecture = _architecture()
    if architecture is None or not _give_up_new_privileges():
        return []
    _drop_capabilities()
    barred = [WRITES] if _landlock(writable) else []
    program = _barring_filter(
        architecture.audit_number, network=network, programs=programs, forks=forks, loopback=loopback
    )
    if _add_filter(program, _FOR_ALL_THREADS) == 0:
        barred = [NETWORK] * (not network) + [PROGRAMS] * (not programs) + barred
    return barred


if __name__ == "__main__":
    # A command is confined before it starts, so that one which skips the start-up hook still cannot run live.
    options = json.loads(sys.argv[1])
    isolated = isolate(loopback=options["loopback"], shared_memory=options["workers"])
    os.environ[OWN_VARIABLE] = " ".join(isolated)
    admit_the_witness()
    devices = devices_for(terminal=options["terminal"], own=isolated)
    confine([*options["writable"], *devices], network=options["network"], programs=True, loopback=LOOPBACK in isolated)
    os.execvp(sys.argv[2], sys.argv[2:])
