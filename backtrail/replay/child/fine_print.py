"""Notes what matching ignores in each call and in the process, such as credentials and a connection's settings.

A recording leaves these out, as secrets or as things that differ between machines. Two replays on one machine have no
such excuse, so a gate compares them with a replay on the run's own source. Only keyed hashes leave this process.
"""

import asyncio
from collections.abc import Iterable
from itertools import chain
from typing import Any, Final

from backtrail.evidence.steps import Step
from backtrail.producers.port.gateway import HttpRequest, ToolCall
from backtrail.producers.port.scope import entered
from backtrail.replay.child.library_use.tracer import tracer
from backtrail.replay.child.pieces import pieces_of
from backtrail.replay.child.process_parts import ProcessParts
from backtrail.replay.child.state import ReplayState
from backtrail.replay.child.unmatched_parts import (
    Part,
    Parts,
    parts_of_a_call,
    parts_of_a_request,
    parts_of_the_connections,
    parts_of_the_framing,
)
from backtrail.replay.matching.requests import Request
from backtrail.replay.plan import OF_THE_PROCESS, Term

_MAX_CALLS: Final = 20_000


def _is_to_a_server(call: ToolCall) -> bool:
    return call.role == "database" and call.name != "sqlite"


class FinePrint:
    def __init__(self, replay: ReplayState) -> None:
        self._replay = replay
        self._statements: list[str] = []  # by their recorded events
        self._event_loops: list[object] = []
        self.of_the_process = ProcessParts(replay)

    def _hash_of(self, value: object) -> str:
        return self._replay.redactor.fingerprint(repr(value))[:16]

    @property
    def _is_wanted(self) -> bool:
        return bool(self._replay.plan.fingerprint_key) and not self._replay.plan.rehearsal

    def _note(self, step: Step | None, parts: Iterable[Part], place: str = OF_THE_PROCESS) -> None:
        """`step` is the recorded call that answers this one. Working the parts out may run the user's adapters."""
        if not self._is_wanted:
            return
        terms = {}
        with entered(None):
            for part in parts:
                name = self._replay.redactor.label(f"{part.what} of {step.title}" if step else part.what)
                pieces = " ".join(self._hash_of(each)[:6] for each in pieces_of(repr(part.value)))
                terms[name] = Term(digest=self._hash_of(part.value), pieces=pieces, is_secret=part.may_be_secret)
        if len(self._replay.observed.fine_print) < _MAX_CALLS or step is None:
            self._replay.observed.fine_print[f"{step.start.id} {step.part} {place}" if step else place] = terms

    def _of_its_event_loop(self) -> Parts:
        """A client's connections die with the loop in which they were made, and a replay's clients have none."""
        loop = asyncio._get_running_loop()
        self._event_loops += [loop] if loop and loop not in self._event_loops else []
        yield Part("the event loop", self._event_loops.index(loop) if loop else 0)

    def saw(self, call: ToolCall) -> None:
        """Any call, even an attempt to connect."""
        if _is_to_a_server(call) and self._is_wanted and call.incidental and call.effect and self._replay.has_begun:
            self.of_the_process.note_a_librarys_write(call)

    @staticmethod
    def _count(step: Step) -> None:
        if step.effect and (tracing := tracer()):
            tracing.note_effect()

    def note_request(self, request: HttpRequest, asked: Request, step: Step) -> None:
        self._count(step)
        self._note(step, chain(parts_of_a_request(request, asked), self._of_its_event_loop()))
        # Each library has its own defaults for these, so they are compared only if the library is the same.
        library = dict(request.headers).get("user-agent", "").partition("/")[0]
        self._note(step, parts_of_the_framing(request), place=f"sent by {library}")

    def note_call(self, call: ToolCall, asked: Request, step: Step) -> None:
        self._count(step)
        is_to_a_server = _is_to_a_server(call)
        self._note(step, chain(parts_of_a_call(call, asked), self._of_its_event_loop() if is_to_a_server else ()))
        self._statements += [step.start.id] if is_to_a_server else []

    def finish(self, file_changes: list[Any]) -> None:
        """`file_changes` are the arguments of each."""
        if tracing := tracer():
            self._replay.observed.library_uses = tracing.so_far()
            self._replay.observed.durations = tracing.durations.model_copy(deep=True)
            self._replay.observed.untraced_files = tracing.loading.left_as_they_are
        if self._replay.has_stopped:  # as a further replay does, where the first went on with a live call
            return
        self._note(None, self.of_the_process.at_the_end(file_changes))
        # Code that leaves out a read may open fewer for that reason. It has another place, and so is not compared.
        self._note(None, parts_of_the_connections(), self._hash_of(sorted(self._statements)))
