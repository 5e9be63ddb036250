"""The process that runs one evaluator of the user's, so that it can be ended if it hangs. `runners` starts it."""

import dataclasses
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from backtrail.errors import BacktrailError, LoadError
from backtrail.forensics.evaluating.definition import Evaluator, evaluated, evaluator
from backtrail.forensics.evaluating.judges import Judge
from backtrail.settings import load_object

_GRACE_S = 10


def _load(spec: str) -> Evaluator | Judge:
    found = load_object(spec)
    if isinstance(found, Judge):
        name = found.terms.name or spec.rpartition(":")[2]
        return dataclasses.replace(found, terms=dataclasses.replace(found.terms, name=name))
    if not callable(found):
        raise LoadError(f"{spec} is a {type(found).__name__}, and not a function or a judge")
    return found if isinstance(found, Evaluator) else evaluator(found)


def serve(spec: str, parent: Connection) -> None:
    """Answers first with the evaluator's terms, a judge, or why it cannot be loaded."""
    try:
        found = _load(spec)
    except BacktrailError as error:
        parent.send(str(error))
        return
    parent.send(found if isinstance(found, Judge) else found.terms)
    while isinstance(found, Evaluator):
        turns = parent.recv()
        signal.alarm(int(found.terms.timeout) + _GRACE_S)  # ends this process if its parent is no longer there to
        result = evaluated(found, turns)
        signal.alarm(0)
        parent.send(result)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(sys.argv[1], Connection(int(sys.argv[2])))
