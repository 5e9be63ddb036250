"""Records a week of the returns agent's traffic, scores it, and looks for what changed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final
from unittest import mock

from backtrail import score
from backtrail.demo import returns
from backtrail.deployment.base import Deployment
from backtrail.forensics.drift.changes import Drift
from backtrail.forensics.evaluating.history import Question
from backtrail.producers.log import writer
from backtrail.reading.asker import Asker
from backtrail.reading.service import Reading
from backtrail.watching.alerts import Alerting
from backtrail.watching.checks import checks_of
from backtrail.watching.outlets import ToTheRoutes

_DAYS: Final = 7
_RUNS: Final = 140
_OF_THE_SECOND_RELEASE: Final = 40
_EVALUATORS: Final = ("backtrail.demo.returns:checked_the_window", "no_dropped_effect")


@contextmanager
def _days_ago(days: float) -> Iterator[None]:
    """The runs are real. Only the clock that dates their events is put back."""
    now_ns = vars(writer)["time_ns"]  # a call of `time.time_ns` would itself be recorded
    with mock.patch.object(writer, "time_ns", lambda: now_ns() - int(days * 24 * 3600e9)):
        yield


def record_a_week() -> list[str]:
    """The warehouse rates some returns, and marks down those that it should not have taken back."""
    for number in range(_RUNS):
        parcel_id, is_second = f"PCL-{2000 + 7 * number}", number >= _RUNS - _OF_THE_SECOND_RELEASE
        with _days_ago(_DAYS * (1 - (number + returns.drawn("hour", parcel_id) / 110) / _RUNS)):
            answer = ""
            with suppress(TimeoutError):
                answer = (returns.second_release if is_second else returns.first_release)(
                    f"I want to return {parcel_id}"
                )
            if returns.drawn("rated", parcel_id) < 70:
                is_right = bool(answer) and not ("label" in answer and returns.is_too_late(parcel_id))
                score(returns.run_ids[-1], "accepted", is_right, author="warehouse")
    return returns.run_ids[-_RUNS:]


def watch_the_week(deployment: Deployment) -> Drift:
    """Alerts are raised only where that pages nobody."""
    settings = deployment.settings
    reading = Reading(deployment, Asker.operator(settings), "the demo")
    for spec in _EVALUATORS:
        reading.evaluate(Question(spec=spec, where="agent = 'returns'", save=True))
    deployment.catch_up()
    if not (settings.kafka or settings.alerts):
        Alerting(deployment, checks_of(deployment), ToTheRoutes(settings)).make_due_checks()
    return reading.drift("returns")
