"""Puts `watch` together: a lane for each evaluator, the checks, and the metrics."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Final, NamedTuple

from backtrail.common.files import make_home, try_lock
from backtrail.deployment.base import Deployment
from backtrail.deployment.embedded import Embedded
from backtrail.errors import InputError, ServiceError
from backtrail.forensics.evaluating.built_in import BUILT_IN
from backtrail.forensics.evaluating.runners import Runner, load_runner
from backtrail.forensics.evaluating.scoring import Scorer
from backtrail.forensics.evaluating.views import Views
from backtrail.operations.services import STUCK_S, pipeline_module
from backtrail.queries.scoring import keys_meeting
from backtrail.schemas.findings import Code
from backtrail.watching.alerts import Alerting
from backtrail.watching.checks import DRIFT, EVALUATOR_FAILING, MONITOR_FAILING, Raised, checks_of
from backtrail.watching.feeds import Election, Feed, IndexFeed, KafkaFeed
from backtrail.watching.lanes import Lane
from backtrail.watching.outlets import ToTheRoutes, ToTheTopic

FIRST_START_S: Final = 24 * 3600  # a new evaluator begins this far back
_TICK_S: Final = 0.2
_CATCH_UP_S: Final = 1
_LAST_BATCH_S: Final = 5

log = logging.getLogger("backtrail")


class Watched(NamedTuple):
    totals: dict[str, Counter[str]]  # by evaluator
    firing: Sequence[Raised]


def _check_the_sql(deployment: Deployment, runners: Sequence[Runner]) -> None:
    """A mistake is found at the start, while somebody is looking."""
    for runner in (runner for runner in runners if runner.terms.where):
        try:
            with deployment.warehouse() as warehouse:
                keys_meeting(warehouse, deployment.settings.tenant, [runner.terms.where], among=[])
        except InputError as error:
            raise InputError(f"the `where` of {runner.terms.name}: {error}") from None
    for monitor in deployment.settings.monitors:
        try:
            with deployment.warehouse() as warehouse:  # not run, since today's data must not keep `watch` from starting
                warehouse.users_query(f"DESCRIBE (\n{monitor.query}\n)", deployment.settings.tenant)
        except InputError as error:
            if ";" not in monitor.query:  # with one, even in a text, a query is only ever run whole
                raise InputError(f"the monitor {monitor.name}: {error}") from None
    known = {
        *Code.__members__,
        DRIFT,
        EVALUATOR_FAILING,
        MONITOR_FAILING,
        *(m.name for m in deployment.settings.monitors),
    }
    for code in (code for route in deployment.settings.alerts for code in route.codes if code not in known):
        log.warning("a route asks for the code %r, which is no alert's, and no finding's unless it is your own", code)


@contextmanager
def _alone_in_its_home(deployment: Deployment) -> Iterator[None]:
    make_home(deployment.settings.home)
    if (lock := try_lock(deployment.settings.home / "watch.lock")) is None:
        raise InputError(f"another `backtrail watch` is running on {deployment.settings.home}")
    try:
        yield
    finally:
        os.close(lock)


class Watcher:
    def __init__(
        self, deployment: Deployment, stack: ExitStack, stopping: threading.Event, since_s: float | None
    ) -> None:
        """All that it opens is closed with `stack`. With `since_s`, each evaluator goes back to that time."""
        self._deployment, self._stopping, settings = deployment, stopping, deployment.settings
        if not settings.kafka:
            stack.enter_context(_alone_in_its_home(deployment))
        specs = dict.fromkeys([*(BUILT_IN if settings.built_in_evaluators else ()), *settings.evaluators])
        runners = [stack.enter_context(closing(load_runner(spec, deployment))) for spec in specs]
        names = Counter(runner.terms.name.lower() for runner in runners)
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"two evaluators are named {twice[0]}; give one another `name`")
        deployment.catch_up()
        _check_the_sql(deployment, runners)
        views = Views(deployment, settings.own_actor, "watch")
        feeds = (stack.enter_context(closing(self._feed(runner.terms.name, since_s))) for runner in runners)
        self.lanes = [
            Lane(deployment, Scorer(deployment, runner, views), feed, stopping)
            for runner, feed in zip(runners, feeds, strict=True)
        ]
        self._election = stack.enter_context(closing(Election(settings))) if settings.kafka else None
        self._outlet = ToTheTopic(deployment) if settings.kafka else ToTheRoutes(settings)
        self._alerting = Alerting(deployment, checks_of(deployment), self._outlet)
        self._active_s = self._caught_up_s = time.monotonic()

    def _feed(self, evaluator: str, since_s: float | None) -> Feed:
        start_s, rewinds = time.time() - FIRST_START_S if since_s is None else since_s, since_s is not None
        if isinstance(self._deployment, Embedded):
            return IndexFeed(self._deployment, evaluator, start_s, rewinds=rewinds)
        return KafkaFeed(self._deployment.settings, evaluator, start_s, rewinds=rewinds)

    def reading(self) -> Any:
        """For `serve_monitoring`."""
        monitoring = pipeline_module("operations.monitoring")
        problems = [*(lane.problem for lane in self.lanes), *map(str, list(self._alerting.errors.values()))]
        problem = next(filter(None, problems), "")
        gauges = {"blocked": ("1 while a service is waited for", bool(problem))}
        lags = {lane.name: lag for lane in self.lanes if (lag := lane.feed.lag_now()) is not None}
        by_evaluator = [monitoring.Labelled("watch_lag_runs", "Runs that wait for an evaluator", "evaluator", lags)]
        for name, text in (("scored", "given a score"), ("flagged", "flagged"), ("failed", "that it failed on")):
            counts = {lane.name: lane.totals[name] for lane in self.lanes}
            by_evaluator.append(
                monitoring.Labelled(f"watch_{name}", f"Runs {text}", "evaluator", counts, is_a_counter=True)
            )
        return monitoring.Reading(gauges, {}, {}, problem, time.monotonic() - self._active_s > STUCK_S, by_evaluator)

    def _catch_up(self) -> None:
        try:
            self._deployment.catch_up()
        except ServiceError as error:
            log.warning("waiting: %s", error)
        self._caught_up_s = time.monotonic()

    def _check(self) -> bool:
        """False while it is not settled which process makes the checks."""
        is_leader = self._election.poll() if self._election else True
        if is_leader:
            self._alerting.make_due_checks()
        elif is_leader is False:
            self._alerting.forget()
        self._outlet.deliver()
        return is_leader is not None

    def _for_ever(self, threads: Sequence[threading.Thread]) -> None:
        while not self._stopping.wait(_TICK_S):
            if not all(thread.is_alive() for thread in threads) and not self._stopping.is_set():
                raise ServiceError("an evaluator's thread has ended; its error is above")
            if time.monotonic() - self._caught_up_s > _CATCH_UP_S:
                self._catch_up()
            self._check()
            self._active_s = time.monotonic()

    def _once(self, threads: Sequence[threading.Thread]) -> None:
        while any(thread.is_alive() for thread in threads) and not self._stopping.wait(_TICK_S / 10):
            self._active_s = time.monotonic()
        self._catch_up()
        while not (self._stopping.is_set() or self._check()):
            self._stopping.wait(_TICK_S)
        for error in (*(lane.error for lane in self.lanes), *self._alerting.errors.values()):
            if error:
                raise error
        if not self._stopping.is_set() and any(lane.feed.lag != 0 for lane in self.lanes):
            raise ServiceError("an evaluator's thread has ended; its error is above")

    def run(self, *, once: bool) -> Watched:
        """With `once`, it scores the runs that wait, makes each check, and returns."""
        threads = [threading.Thread(target=lane.run, kwargs={"once": once}, daemon=True) for lane in self.lanes]
        for thread in threads:
            thread.start()
        try:
            (self._once if once else self._for_ever)(threads)
        finally:
            self._stopping.set()
            deadline = time.monotonic() + _LAST_BATCH_S
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
        self._outlet.finish()
        return Watched({lane.name: lane.totals for lane in self.lanes}, self._alerting.firing)
