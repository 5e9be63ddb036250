"""What a worker spends on one run that stays open for hours, with a turn a minute. The clock is simulated."""

import os
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from backtrail.producers.log.writer import Content, Writer, json_content
from backtrail.schemas.bodies import Observation, Outcome, SideEffect, Task, ToolAction
from backtrail.schemas.events import EdgeKind, link
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Record
from backtrail.settings import Settings
from backtrail.sinks.store.blobs import LocalBlobs
from backtrail.sinks.store.keyring import Keyring
from backtrail.sinks.store.run_store import RunStore
from backtrail.stream_processors.policy import policy_of
from backtrail.stream_processors.processor import Processor
from backtrail.stream_processors.rows import Judged
from benchmarks.harness import Bench, say

KEY = StreamKey("default", "session")
_CALLS_A_TURN = 5


class CountingBlobs(LocalBlobs):
    reads = 0

    def get(self, name: str, max_bytes: int) -> bytes | None:
        self.reads += 1
        return super().get(name, max_bytes)


class Kept:
    """A processor's outputs, kept for counting."""

    def __init__(self) -> None:
        self.written = 0
        self.runs: list[dict[str, Any]] = []
        self.alerts: list[dict[str, Any]] = []

    def rows(self, judged: Sequence[Judged]) -> None:
        self.written += sum(len(item.events) + 1 for item in judged)
        self.runs += [item.run for item in judged]

    def violations(self, judged: Sequence[Judged]) -> None:
        self.alerts += [alert for item in judged for alert in item.alerts]

    def manifests(self, judged: object) -> None:
        """They are in the bundles."""

    dead_letters = manifests


class Session:
    def __init__(self, folder: Path) -> None:
        settings = Settings(home=folder)
        self.blobs, self.kept, self.cpu_s = CountingBlobs(folder / "blobs"), Kept(), 0.0
        self.store = RunStore(self.blobs, Keyring(settings))
        self._processor = Processor(self.store, self.kept, Ed25519PrivateKey.generate(), policy_of(settings))
        self._pending: list[Record] = []
        self._offsets, self._now_s = count(), 0.0
        self.writer = Writer(KEY, self._send, None)
        self.writer.emit(Task("chat"))

    def _send(self, key: bytes, value: bytes, sync: bool) -> None:
        self._pending.append(Record(0, next(self._offsets), self._now_s, key, value))

    def turn(self, operation: str) -> None:
        for number in range(_CALLS_A_TURN):
            is_effect = number == 0
            action = ToolAction(
                "pay" if is_effect else "read",
                version="1",
                effect="declared" * is_effect,
                operation_id=operation * is_effect,
            )
            started = self.writer.emit(action, [json_content("arguments", [operation, number])])
            ending = SideEffect("pay", operation_id=operation) if is_effect else Observation("read", source="read")
            self.writer.emit(
                ending, [Content("result", os.urandom(100).hex().encode())], link(EdgeKind.CAUSED, started)
            )
        self.wait(60)

    def wait(self, seconds: float) -> None:
        started = time.process_time()
        self._processor.accept(self._pending)
        self._pending, self._now_s = [], self._now_s + seconds
        self._processor.advance(0, self._now_s)
        self._processor.flush()
        self.cpu_s += time.process_time() - started

    def end(self) -> None:
        self.writer.emit(Outcome())
        self.writer.close()
        self.wait(0)


def held_for(folder: Path, hours: int) -> Session:
    session = Session(folder)
    for minute in range(60 * hours):
        session.turn(f"payment-{minute}")
    session.end()
    return session


def long_session(bench: Bench) -> None:
    rounds = [{hours: held_for(bench.folder / f"{hours}-{number}", hours) for hours in (1, 16)} for number in range(3)]
    costs: dict[str, Callable[[Session], float]] = {
        "CPU milliseconds": lambda session: session.cpu_s * 1000,
        "rows written": lambda session: session.kept.written,
        "objects read": lambda session: session.blobs.reads,
    }
    for name, cost in costs.items():
        short, long = (median(cost(each[hours]) for each in rounds) for hours in (1, 16))
        say(f"{name}: 1 hour, and 16", f"{short:,.0f} and {long:,.0f}", long / short, "1 hour")
