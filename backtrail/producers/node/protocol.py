"""The messages between the Node.js package and Python: a line of JSON, and then `size` bytes. See `docs/formats.md`."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, Final, NamedTuple

import orjson

from backtrail.errors import FormatError, InputError
from backtrail.schemas.loose_json import parse

VERSION: Final = 1
MAX_BYTES: Final = 256 * 1024**2  # of a line, and of a body
PIPES_VARIABLE: Final = "_BACKTRAIL_PIPES"
Message = dict[str, Any]  # its bytes are under "body"


def messages_in(stream: IO[bytes]) -> Iterator[Message]:
    """Until the other side has gone. A message that was cut short is left out."""
    while (line := stream.readline(MAX_BYTES)).endswith(b"\n"):
        message = parse(line)
        size = message.get("size", 0) if isinstance(message, dict) else None
        if type(size) is not int or not 0 <= size <= MAX_BYTES or not isinstance(message.get("op"), str):
            raise FormatError("that is no message of Backtrail's Node.js package")
        if len(body := stream.read(size)) < size:
            return
        yield message | {"body": body}


def framed(message: Message) -> bytes:
    body = message.get("body", b"")
    head = {name: value for name, value in message.items() if name != "body"}
    return orjson.dumps(head | {"size": len(body)}, option=orjson.OPT_APPEND_NEWLINE) + bytes(body)


def is_node(command: Sequence[str]) -> bool:
    return bool(command) and os.path.basename(command[0]) in ("node", "nodejs")


def names_a_script(function: str) -> bool:
    """Whether this MODULE:FUNCTION is of JavaScript or TypeScript."""
    return bool(re.search(r"\.[cm]?[jt]s:[\w$]+$", function))


@cache
def check_the_version(program: str) -> None:
    """An older Node.js would fail on the package, and so never run the agent."""
    try:
        named = subprocess.run(
            [program, "--version"], capture_output=True, text=True, timeout=60, check=False
        ).stdout.strip()
    except OSError as error:
        raise InputError(f"cannot run {program}: {error.strerror}") from None
    version = tuple(int(part) for part in named.lstrip("v").split(".")[:2] if part.isdecimal())
    if version < (22, 18) or (23, 0) <= version < (23, 6):
        raise InputError(f"Backtrail needs Node.js 22.18 or later, and {program} is {named or 'something else'}")


def package_file(name: str) -> Path:
    """A wheel holds the package inside `backtrail`, and a checkout beside it."""
    ours = Path(__file__).parents[2]
    return next(each for each in (ours / "_node", ours.parent / "node") if each.is_dir()) / "src" / name


def with_the_package(command: Sequence[str]) -> list[str]:
    return [command[0], f"--import={package_file('preload.ts').as_uri()}", *command[1:]]


class Pipes(NamedTuple):
    asks: IO[bytes]
    answers: IO[bytes]
    stand_ins: list[int]

    def answer(self, reply: Message) -> None:
        rest = memoryview(framed(reply))
        while rest:
            rest = rest[self.answers.write(rest) :]

    def hang_up(self) -> None:
        """Call it once Node.js has ended. `asks` then ends too, after what is left in it."""
        while self.stand_ins:
            os.close(self.stand_ins.pop())


@contextmanager
def pipes_in(folder: Path) -> Iterator[Pipes]:
    paths = [folder / "node-asks", folder / "node-answers"]
    for path in paths:
        os.mkfifo(path, 0o600)
    stand_ins = [os.open(path, os.O_RDWR) for path in paths]  # for Node.js, so that no opening waits
    with paths[0].open("rb") as asks, paths[1].open("wb", buffering=0) as answers:
        pipes = Pipes(asks, answers, stand_ins)
        try:
            yield pipes
        finally:
            pipes.hang_up()
