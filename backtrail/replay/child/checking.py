"""Asks the operator's own function whether a replay ended well."""

from collections.abc import Callable
from typing import Any

from backtrail.producers.port.functions import signature_of
from backtrail.replay.plan import Observed
from backtrail.schemas.bodies import RAISED


def judge(check: Callable[..., Any], observed: Observed, outcome: Any, task: Any) -> None:
    """The function is given the outcome and, if it has parameters of those names, `effects` and `task`.

    A replay that stopped at a side effect has no outcome, so only a function that takes `effects` can judge it.
    """
    signature = signature_of(check)
    names = list(signature.parameters) if signature else ["outcome"]
    if observed.ending == RAISED:
        observed.passed = False
    elif observed.ending or (observed.stopped_at_effect and "effects" in names):
        offered = {"effects": observed.effects, "task": task}
        try:
            named = {name: value for name, value in offered.items() if name in names}
            observed.passed = bool(check(*([outcome] if len(names) > len(named) else []), **named))
        except AssertionError:
            observed.passed = False
        except Exception as error:
            observed.check_error = f"{type(error).__name__}: {error}"
