"""Runs the checks, and raises, repeats and resolves their alerts.

An alert is told to the routes, and kept as a record for the console and for SQL. A rebuild reads those records again,
and so tells nobody anything.
"""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any, Final, Protocol

from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.queries.alerts import firing_alerts
from backtrail.schemas.bodies import Alert
from backtrail.schemas.keys import StreamKind
from backtrail.watching.checks import BrokenMonitorError, Check, Raised

_REPEAT_S: Final = 3600
_UPDATE_S: Final = 300  # at most this often, an alert whose figures have moved is kept again
_RETRY_S: Final = 15
_MAX_FIRING: Final = 100_000

log = logging.getLogger("backtrail.alerts")


class Outlet(Protocol):
    def tell(self, violations: Sequence[dict[str, Any]], *, was_told: bool = False) -> None:
        """With `was_told`, an earlier process told of them, and they are only to be remembered."""


def _as_a_violation(raised: Raised) -> dict[str, Any]:
    """Version 2 of the violations topic's record."""
    fields = ("status", "code", "subject", "release", "detail", "remedy", "link", "since_us")
    own = {"version": 2, "id": raised.alert.name, "tenant": raised.tenant, "run_id": ""}
    return own | {name: getattr(raised.alert, name) for name in fields}


class Alerting:
    def __init__(self, deployment: Deployment, checks: Sequence[Check], outlet: Outlet) -> None:
        self._deployment, self._checks, self._outlet = deployment, checks, outlet
        self._firing: dict[str, tuple[Raised, float]] | None = None  # by id, each with when it was last kept
        self._due_s: dict[str, float] = {}
        self.errors: dict[str, BacktrailError] = {}  # of the checks that could not be made, by source

    @property
    def firing(self) -> list[Raised]:
        return [raised for raised, _ in (self._firing or {}).values()]

    def forget(self) -> None:
        """Another process makes the checks now."""
        self._firing, self._due_s, self.errors = None, {}, {}

    def _recalled(self) -> dict[str, tuple[Raised, float]]:
        with self._deployment.warehouse() as warehouse:
            rows = firing_alerts(warehouse, self._deployment.settings.tenant, _MAX_FIRING, or_lapsed=True)
        names = [field.name for field in dataclasses.fields(Alert) if field.name not in ("name", "status")]
        recalled = {
            row["alert_id"]: (
                Raised(row["tenant"], Alert(row["alert_id"], "firing", **{name: row[name] for name in names})),
                row["time_us"] / 1e6,
            )
            for row in rows
        }
        self._outlet.tell([_as_a_violation(raised) for raised, _ in recalled.values()], was_told=True)
        return recalled

    def _settle(self, firing: dict[str, tuple[Raised, float]], source: str, found: Sequence[Raised]) -> None:
        now_s, news, label = time.time(), list[Raised](), self._deployment.journal.redactor.label
        for tenant, alert in found:
            before, kept_s = firing.get(alert.name, (None, 0.0))
            since_us = before.alert.since_us if before else alert.since_us or int(now_s * 1e6)
            raised = Raised(tenant, dataclasses.replace(alert, since_us=since_us, subject=label(alert.subject)))
            if now_s - kept_s >= (_REPEAT_S if raised == before else _UPDATE_S):
                news.append(raised)
        still = {raised.alert.name for raised in found}
        ended = (raised for name, (raised, _) in firing.items() if raised.alert.source == source and name not in still)
        news += (Raised(tenant, dataclasses.replace(alert, status="resolved")) for tenant, alert in ended)
        if not news:
            return
        self._outlet.tell(list(map(_as_a_violation, news)))
        with self._deployment.journal.spooling() as sink:
            for tenant, alert in news:
                self._deployment.journal.record(sink, tenant, StreamKind.ALERT, alert)
        self._deployment.deliver()
        for raised in news:
            alert = raised.alert
            if alert.status == "resolved" or alert.name not in firing:
                log.warning("%s: %s %r: %r", alert.status, alert.code, alert.subject, alert.detail)
            firing[alert.name] = raised, now_s
            if alert.status == "resolved":
                del firing[alert.name]

    def _make(self, check: Check) -> None:
        if self._firing is None:
            firing = self._recalled()
            for gone in {raised.alert.source for raised, _ in firing.values()} - {each.source for each in self._checks}:
                self._settle(firing, gone, [])
            self._firing = firing
        try:
            found = check.look(self._firing.keys())
        except BrokenMonitorError as broken:
            found = [*(raised for raised in self.firing if raised.alert.source == check.source), broken.raised]
            found = list({raised.alert.name: raised for raised in found}.values())
        self._settle(self._firing, check.source, found)

    def make_due_checks(self) -> None:
        """A check that cannot be made resolves nothing."""
        for check in (check for check in self._checks if time.monotonic() >= self._due_s.get(check.source, 0)):
            try:
                self._make(check)
                self.errors.pop(check.source, None)
            except BacktrailError as error:
                if check.source not in self.errors:
                    log.error("the check of %s is waiting: %s", check.source, error)
                self.errors[check.source] = error
            pause_s = min(_RETRY_S, check.every_s) if check.source in self.errors else check.every_s
            self._due_s[check.source] = time.monotonic() + pause_s
