"""The line by which a rehearsal asks its host for what it cannot do in the sandbox: two named pipes in its folder."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Final

Message = dict[str, Any]  # bytes travel in it as Latin-1

_MAX_BYTES: Final = 1024**3


class Line:
    """The rehearsal's end. Its threads ask one at a time."""

    def __init__(self, folder: Path) -> None:
        self._asks = Connection(os.open(folder / "out" / "asks", os.O_WRONLY), readable=False)
        self._answers = Connection(os.open(folder / "out" / "answers", os.O_RDONLY), writable=False)
        self._lock = threading.Lock()

    def ask(self, message: Message) -> Message:
        with self._lock:
            self._asks.send_bytes(json.dumps(message).encode())
            answer: Message = json.loads(self._answers.recv_bytes())
        return answer


@contextmanager
def answering(folder: Path, answer: Callable[[Message], Message]) -> Iterator[None]:
    """The host's end. Whatever `answer` raises stops the rehearsal, and is raised again when the block ends."""
    asks_path, answers_path = folder / "out" / "asks", folder / "out" / "answers"
    os.mkfifo(asks_path, 0o600), os.mkfifo(answers_path, 0o600)  # type: ignore[func-returns-value]
    # These stand for the rehearsal until it has ended, so that no opening waits, and its end is then seen.
    stand_ins = [os.open(path, os.O_RDWR) for path in (asks_path, answers_path)]
    asks = Connection(os.open(asks_path, os.O_RDONLY), writable=False)
    answers = Connection(os.open(answers_path, os.O_WRONLY), readable=False)
    errors: list[Exception] = []

    def answer_or_stop(message: bytes) -> Message:
        try:
            return answer(json.loads(message))
        except Exception as error:
            errors.append(error)
            return {"lacks": "an answer from the gate"}

    def serve() -> None:
        with asks, answers, suppress(EOFError, OSError):
            while True:
                answers.send_bytes(json.dumps(answer_or_stop(asks.recv_bytes(_MAX_BYTES))).encode())

    (server := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield
    finally:
        for descriptor in stand_ins:
            os.close(descriptor)
    server.join(5)
    if errors:
        raise errors[0]
