"""A result is never recorded as better or surer than it was."""

import asyncio
import contextlib
import signal
import urllib.error

import pytest

import backtrail
from backtrail.schemas.bodies import SideEffect, VerifierEvidence
from tests.replaying import edit_app, record_app, replay_app
from tests.support import codes, verified


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (True, "PASS"),
        ((True, "fine"), "PASS"),
        ((False, "two tests fail"), "FAIL"),
        ([True, False], "FAIL"),
        ("FAIL", "FAIL"),
        ({"passed": False}, "FAIL"),
        ("two tests fail", ""),
        ({"errors": 2}, ""),
    ],
    ids=str,
)
def test_a_verifiers_result_is_a_pass_only_if_it_says_so(result, verdict):
    with backtrail.run():
        backtrail.verifier(version="1")(lambda patch: result)("a patch")
    assert [event.body.verdict for event in verified().graph.of(VerifierEvidence)] == [verdict]


def caused_by(cause):
    error = RuntimeError("the payment failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (urllib.error.URLError(TimeoutError()), "unknown"),
        (caused_by(ConnectionResetError()), "unknown"),
        (ExceptionGroup("several", [ValueError(), TimeoutError()]), "unknown"),
        (caused_by(ConnectionRefusedError()), "failed"),
        (ValueError("no such account"), "failed"),
    ],
    ids=repr,
)
def test_an_effect_that_may_have_arrived_is_unknown_however_its_error_is_wrapped(error, state):
    @backtrail.tool(effect=True)
    def pay():
        raise error

    with backtrail.run(), contextlib.suppress(Exception):
        pay()
    assert [event.body.state for event in verified().graph.of(SideEffect)] == [state]


def test_a_time_limit_that_ends_a_precondition_stops_the_effect():
    def expire(*_):
        raise TimeoutError

    paid, previous = [], signal.signal(signal.SIGUSR1, expire)
    pay = backtrail.tool(lambda: paid.append(1), effect=True, precondition=lambda: signal.raise_signal(signal.SIGUSR1))
    try:
        with backtrail.run(), pytest.raises(TimeoutError):
            pay()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert paid == []


def test_an_async_effect_that_raises_still_gets_its_postcondition():
    @backtrail.tool(effect=True, postcondition=lambda: "balance 5")
    async def pay():
        raise ValueError

    with pytest.raises(ValueError):
        asyncio.run(backtrail.agent(pay)())
    graph = verified().graph
    (effect,) = graph.of(SideEffect)
    assert graph.value(graph.by_id[effect.body.postcondition], "result") == "balance 5"


def test_a_lease_is_stale_even_if_the_newer_ones_attempt_was_rejected():
    with backtrail.run(), backtrail.attempt("ship", lease_epoch=1), backtrail.attempt("ship", lease_epoch=2) as newer:
        newer.reject()
    assert codes(verified()) == {"STALE_LEASE_ACCEPTED"}


def test_an_operation_that_looks_like_a_made_up_one_is_compared():
    record_app('main = backtrail.agent(lambda: backtrail.tool(int, effect=True, version="1", operation="op-1")())')
    edit_app("op-1", "op-2")
    assert replay_app()["divergence"]["diff"] == "op-[-1-]{+2+}"
