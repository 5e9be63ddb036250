"""Runs an evaluator of any kind: a built-in one here, a user's function in a process of its own, a judge by its model."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from typing import Final, Protocol

from backtrail.deployment.base import Deployment
from backtrail.errors import LoadError
from backtrail.forensics.evaluating.built_in import BUILT_IN
from backtrail.forensics.evaluating.definition import Evaluator, Result, Terms, evaluated
from backtrail.forensics.evaluating.judges import Judge
from backtrail.forensics.evaluating.judging import Judging
from backtrail.producers.log.scores import checked_score
from backtrail.queries.scoring import paid_since
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.unscored import Unscored

_LOAD_S: Final = 120


class Runner(Protocol):
    terms: Terms
    concurrency: int  # how many threads may call `evaluate` at once
    sends_to: str  # a judge's model and host; empty for a function

    def evaluate(self, turns: Sequence[RecordedRun]) -> Result: ...

    def close(self) -> None: ...


class _InThisProcess:
    concurrency, sends_to = 1, ""

    def __init__(self, function: Evaluator) -> None:
        self.terms, self._function = function.terms, function

    def evaluate(self, turns: Sequence[RecordedRun]) -> Result:
        return evaluated(self._function, turns)

    def close(self) -> None:
        """It holds nothing."""


class _Child:
    """What the evaluator prints goes to standard error, and any agent that its module defines records nothing."""

    def __init__(self, spec: str) -> None:
        self.pipe, theirs = Pipe()
        self._ending = threading.Lock()  # a stop comes from another thread than the one that waits for a result
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uP", "-m", f"{__package__}.child", spec, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env={**os.environ, "BACKTRAIL_ENABLED": "false"},
                start_new_session=True,
            )
        self.loaded: Terms | Judge = self._handshake(spec)

    def _handshake(self, spec: str) -> Terms | Judge:
        try:
            answer = self.pipe.recv() if self.pipe.poll(_LOAD_S) else f"{spec} did not load within {_LOAD_S} s"
        except (EOFError, ConnectionError):
            answer = f"cannot load {spec}: its module ended the process"
        if isinstance(answer, Terms | Judge):
            return answer
        self.end()
        raise LoadError(answer)

    def end(self) -> int:
        """Ends it, with whatever it started, and gives its exit status."""
        with self._ending:
            if self._process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self.pipe.close()
            return self._process.wait()


class _InAChild:
    concurrency, sends_to = 1, ""

    def __init__(self, spec: str, child: _Child, terms: Terms) -> None:
        self.terms, self._spec = terms, spec
        self._child: _Child | None = child

    def evaluate(self, turns: Sequence[RecordedRun]) -> Result:
        try:
            child = self._child = self._child or self._started_again()
        except LoadError as error:
            return Result.without_a_value(Unscored.RAISED, str(error))
        try:
            child.pipe.send(list(turns))
            if child.pipe.poll(self.terms.timeout):
                return Result(*child.pipe.recv())
            failure = Result.without_a_value(Unscored.TIMED_OUT, f"it gave no result in {self.terms.timeout:g} s")
        except RecursionError:
            return Result.without_a_value(Unscored.TOO_LONG, "a value is nested too deeply")
        except (EOFError, OSError):
            failure = Result.without_a_value(Unscored.RAISED, f"its process ended with status {child.end()}")
        self.close()
        return failure

    def _started_again(self) -> _Child:
        child = _Child(self._spec)
        if child.loaded != self.terms:  # its scores would be stored under the old version
            child.end()
            raise LoadError(f"{self._spec} was edited after it was loaded; start the command again")
        return child

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.end()


def _paid_since(deployment: Deployment, name: str, since_s: float) -> float:
    with deployment.warehouse() as warehouse:
        return paid_since(warehouse, name, since_s)


def load_runner(spec: str, deployment: Deployment) -> Runner:
    """`spec` is MODULE:FUNCTION, or the name of a built-in evaluator. The caller closes the runner."""
    if spec in BUILT_IN:
        return _InThisProcess(BUILT_IN[spec])
    if ":" not in spec:
        raise LoadError(f"{spec!r} is not of the form MODULE:FUNCTION, and is none of {', '.join(BUILT_IN)}")
    child = _Child(spec)
    loaded = child.loaded
    name = (loaded if isinstance(loaded, Terms) else loaded.terms).name
    checked_score("any", name, 0, author="")
    if isinstance(loaded, Terms):
        return _InAChild(spec, child, loaded)
    child.end()
    return Judging(loaded, deployment.settings, deployment.journal.redactor, partial(_paid_since, deployment, name))
