"""Groups findings and delivers them to Alertmanager, Standard Webhooks and Slack-style hooks.

The first finding of a (route, tenant, code, release) goes out at once. The rest of that group is summed up at most
once an interval, so a bad release pages once, not ten thousand times. A route that is down delays no other.
"""

import dataclasses
import logging
import urllib.error
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Final
from urllib.parse import urlsplit

from cachetools import LRUCache

from backtrail.common.web_requests import post_json
from backtrail.settings import Route
from backtrail.sinks.alerts.formats import FIRING_FOR_S, FORMATS, GroupKey, Notice, Violation, signing_key

MAX_GROUPS: Final = 10_000
_MAX_REMEMBERED: Final = 200_000
_MAX_EXAMPLES: Final = 10
_TIMEOUT_S: Final = 30  # as Standard Webhooks advises
_RESEND_S: Final = 60  # Alertmanager keeps no alert across a restart, so its clients must repeat them
_MAX_BACKOFF_S: Final = 60
_PERMANENT: Final = (400, 404, 405, 410, 413, 422)

log = logging.getLogger("backtrail")


@dataclass
class _Pending:
    examples: list[Violation] = field(default_factory=list)
    count: int = 0
    floors: dict[Hashable, int] = field(default_factory=dict)


@dataclass
class _Group:
    waiting: _Pending = field(default_factory=_Pending)
    sending: _Pending | None = None  # kept whole until it is delivered, so that a retry has the same id
    firing: int = 0
    quiet_until_s: float = 0.0
    last_s: float = 0.0
    since_s: float = 0.0  # when the group began to fire
    example: Violation | None = None  # sent again when the alert is repeated
    resend_at_s: float = 0.0


@dataclass
class _Outlet:
    busy: tuple[GroupKey, Future[bool]] | None = None
    failures: int = 0
    retry_at_s: float = 0.0


class Alerter:
    def __init__(self, routes: Sequence[Route], interval_s: float, console_url: str | None = None) -> None:
        for route in routes:
            signing_key(route)
        self._routes, self._interval_s, self._console_url = routes, interval_s, console_url
        self._groups: dict[GroupKey, _Group] = {}
        self._status: LRUCache[str, str] = LRUCache(_MAX_REMEMBERED)  # by the id of a finding
        self._outlets = [_Outlet() for _ in routes]
        self._pool = ThreadPoolExecutor(max(len(routes), 1))
        self.totals: Counter[str] = Counter()

    @property
    def is_full(self) -> bool:
        return sum(1 for group in self._groups.values() if group.waiting.count or group.sending) >= MAX_GROUPS

    @property
    def is_sending(self) -> bool:
        return any(outlet.busy for outlet in self._outlets)

    def accept(
        self, violation: Violation, partition: Hashable, offset: int, now_s: float, *, was_delivered: bool = False
    ) -> None:
        """With `was_delivered`, an earlier alerter delivered the violation, and this one only remembers it."""
        before = self._status.get(violation.id)
        is_news = (before or "resolved") != violation.status  # after a restart, one cure must not close a whole group
        self._status[violation.id] = violation.status
        for number, route in enumerate(self._routes):
            wants_code = not route.codes or violation.code in route.codes
            wants_tenant = not route.tenants or violation.tenant in route.tenants
            key = GroupKey(number, violation.tenant, violation.code, violation.release, violation.subject)
            if not is_news and violation.version > 1 and (kept_up := self._groups.get(key)):
                kept_up.last_s, kept_up.example = now_s, violation  # `watch` repeats what is still firing
            if is_news and wants_code and wants_tenant:
                group = self._groups.setdefault(key, _Group())
                if not group.firing:
                    group.since_s, group.example = violation.since_us / 1e6 or now_s, violation
                group.firing = max(group.firing + (1 if violation.status == "firing" else -1), 0)
                group.last_s = now_s
                if was_delivered:
                    continue
                group.waiting.count += 1
                group.waiting.floors.setdefault(partition, offset)
                if len(group.waiting.examples) < _MAX_EXAMPLES:
                    group.waiting.examples.append(violation)

    def forget(self) -> None:
        """Partitions have moved. Each alerter reads its new partitions of the violations topic again."""
        self._groups.clear()
        self._status.clear()

    def floor(self) -> dict[Hashable, int]:
        """For each partition, the earliest offset whose violation some route has not had."""
        floors: dict[Hashable, int] = {}
        for group in self._groups.values():
            for pending in filter(None, (group.waiting, group.sending)):
                for partition, offset in pending.floors.items():
                    floors[partition] = min(offset, floors.get(partition, offset))
        return floors

    def deliver(self, now_s: float) -> None:
        for outlet in self._outlets:
            if outlet.busy and outlet.busy[1].done():
                self._finish(outlet, *outlet.busy, now_s)
        for key, group in list(self._groups.items()):
            outlet = self._outlets[key.route]
            has_news = bool(group.waiting.count) and now_s >= group.quiet_until_s
            is_kept_up = self._routes[key.route].kind == "alertmanager" and now_s - group.last_s < FIRING_FOR_S
            is_repeated = is_kept_up and group.firing and now_s >= group.resend_at_s
            if (group.sending or has_news or is_repeated) and not outlet.busy and now_s >= outlet.retry_at_s:
                if group.sending is None and has_news:
                    group.sending, group.waiting = group.waiting, _Pending()
                group.sending = group.sending or _Pending(list(filter(None, [group.example])))
                outlet.busy = key, self._pool.submit(self._send, key, dataclasses.replace(group), now_s)
            elif not (group.sending or group.waiting.count) and now_s - group.last_s > FIRING_FOR_S:
                del self._groups[key]

    def _finish(self, outlet: _Outlet, key: GroupKey, sent: Future[bool], now_s: float) -> None:
        outlet.busy = None
        if sent.result():
            if (group := self._groups.get(key)) and group.sending:
                group.quiet_until_s = now_s + self._interval_s if group.sending.count else group.quiet_until_s
                group.sending, group.resend_at_s = None, now_s + _RESEND_S
            outlet.failures = 0
        else:
            outlet.failures += 1
            outlet.retry_at_s = now_s + min(0.25 * 2 ** min(outlet.failures, 10), _MAX_BACKOFF_S)

    def _send(self, key: GroupKey, group: _Group, now_s: float) -> bool:
        pending = group.sending or _Pending()
        route, first = self._routes[key.route], pending.examples[0]
        link = self._console_url.rstrip("/") + first.path if self._console_url else ""
        identity = f"{key[1:4]} {first.id} {first.status}" + (f" {first.since_us}" if first.since_us else "")
        notice = Notice(
            id="msg_" + sha256(identity.encode()).hexdigest()[:24],
            group=key,
            examples=pending.examples,
            new=pending.count,
            firing=group.firing,
            since_s=group.since_s,
            last_s=group.last_s,
            link=link,
            now_s=now_s,
        )
        return self._post(route, *FORMATS[route.kind](route, notice))

    def _post(self, route: Route, url: str, headers: dict[str, str], body: bytes) -> bool:
        """False asks for a retry. Only the host is logged: a hook's path is its secret."""
        place = f"the {route.kind} route at {urlsplit(route.url).hostname}"
        try:
            post_json(url, body, headers, _TIMEOUT_S, max_bytes=0)
            self.totals["delivered"] += 1
            return True
        except urllib.error.HTTPError as error:
            permanent = error.code in _PERMANENT
            log.error("%s answered %s; the alert is %s", place, error.code, "dropped" if permanent else "kept")
        except Exception as error:
            permanent = False
            log.error("%s cannot be reached (%s); the alert is kept", place, type(error).__name__)
        self.totals["dropped" if permanent else "retried"] += 1
        return permanent
