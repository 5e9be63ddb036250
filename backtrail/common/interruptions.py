"""Tells an error of ours from one that the program raised on purpose, from a signal handler, while our code ran."""

import signal
import traceback
from inspect import unwrap


def is_interruption(error: BaseException) -> bool:
    """A time limit, such as Celery's, is an ordinary exception. Code that must never break the agent must not eat it."""
    if not isinstance(error, Exception):
        return True
    handlers = [getattr(h, "func", h) for h in map(signal.getsignal, signal.valid_signals()) if callable(h)]
    codes = {getattr(unwrap(h), "__code__", None) or getattr(type(h).__call__, "__code__", None) for h in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def pass_on_interruption(error: BaseException) -> None:
    if is_interruption(error):
        raise error
