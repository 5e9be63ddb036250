"""Where alerts go: in a fleet to the violations topic, and otherwise straight to the routes."""

import time
from collections.abc import Sequence
from typing import Any, Final

from backtrail.common.files import write_private
from backtrail.deployment.base import Deployment
from backtrail.errors import ServiceError
from backtrail.forensics.evaluating.definition import digest_of
from backtrail.settings import Settings
from backtrail.sinks.alerts.alerter import Alerter
from backtrail.sinks.alerts.formats import Violation

_LAST_TRY_S: Final = 10


class ToTheTopic:
    """`backtrail alerts` delivers them, and remembers by itself what is firing."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def tell(self, violations: Sequence[dict[str, Any]], *, was_told: bool = False) -> None:
        if not was_told:
            self._deployment.alert(violations)

    def deliver(self) -> None:
        """Kafka has acknowledged each as it was told."""

    def finish(self) -> None:
        """Nothing waits here."""


class ToTheRoutes:
    """A file names the routes that have had every alert. Any others are told again of all that is firing."""

    def __init__(self, settings: Settings) -> None:
        self._alerter = Alerter(settings.alerts, 0, settings.console_url)
        self._file, self._routes = settings.home / "routes-told", digest_of(settings.alerts).encode()
        self._are_told = self._file.is_file() and self._file.read_bytes() == self._routes
        self._has_recalled = False

    def tell(self, violations: Sequence[dict[str, Any]], *, was_told: bool = False) -> None:
        self._has_recalled |= was_told
        if violations and not was_told:
            self._file.unlink(missing_ok=True)
            self._are_told = False
        for fields in violations:
            self._alerter.accept(Violation(**fields), "here", 0, time.time(), was_delivered=self._are_told)

    def deliver(self) -> None:
        self._alerter.deliver(time.time())
        if self._has_recalled and not (self._are_told or self._alerter.floor()):
            write_private(self._file, self._routes)
            self._are_told = True

    def finish(self) -> None:
        deadline = time.monotonic() + _LAST_TRY_S
        self.deliver()
        while self._alerter.floor() or self._alerter.is_sending:
            if time.monotonic() > deadline:
                raise ServiceError("a route did not take every alert; the `alerts` view has them all")
            time.sleep(0.01)
            self.deliver()
