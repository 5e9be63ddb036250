"""The request that each kind of route is sent."""

import base64
import html
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from typing import Any, Final, Literal, NamedTuple
from urllib.parse import quote

import orjson
from pydantic import BaseModel, ConfigDict

from backtrail.errors import InputError, MissingExtraError
from backtrail.settings import Route

FIRING_FOR_S: Final = 24 * 3600  # a finding has no heartbeat, and Alertmanager would resolve it within minutes


class Violation(BaseModel):
    """A record of the violations topic. Version 1 is a finding in a run; version 2 is an alert that `watch` raised."""

    model_config = ConfigDict(frozen=True)
    version: Literal[1, 2]
    status: Literal["firing", "resolved"]
    id: str
    code: str
    tenant: str
    run_id: str
    release: str = ""
    severity: str = ""
    detail: str = ""
    remedy: str = ""
    events: tuple[str, ...] = ()
    subject: str = ""  # this and the rest are only in version 2
    link: str = ""  # a path in the console
    since_us: int = 0

    @property
    def path(self) -> str:
        return self.link if self.version > 1 else f"/runs/{quote(self.tenant)}/{quote(self.run_id)}#{quote(self.id)}"

    def describe(self) -> dict[str, Any]:
        return self.model_dump(exclude={"subject", "link", "since_us"} if self.version == 1 else None)


class GroupKey(NamedTuple):
    route: int
    tenant: str
    code: str
    release: str
    subject: str = ""


class Notice(NamedTuple):
    id: str
    group: GroupKey
    examples: Sequence[Violation]
    new: int
    firing: int
    since_s: float
    last_s: float
    link: str
    now_s: float

    @property
    def summary(self) -> str:
        if self.examples[0].version > 1:
            about = "".join(
                f", {part}"
                for part in (self.group.subject, self.group.release and f"release {self.group.release[:12]}")
                if part
            )
            return f"{self.group.code} for tenant {self.group.tenant}{about}: {'firing' if self.firing else 'resolved'}"
        state = f"{self.firing} open" if self.firing else "resolved"
        return (
            f"{self.group.code} for tenant {self.group.tenant}, release {self.group.release[:12] or 'unknown'}: {state}"
        )


Request = tuple[str, dict[str, str], bytes]


def _timestamp(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).isoformat()


def _alertmanager(route: Route, notice: Notice) -> Request:
    first, group = notice.examples[0], notice.group
    alert = {
        "labels": {
            "alertname": group.code,
            "service": "backtrail",
            "tenant": group.tenant,
            "release": group.release or "unknown",
            **({"subject": group.subject} if group.subject else {}),
        },
        "annotations": {
            "summary": notice.summary,
            "description": first.detail,
            "remedy": first.remedy,
            "run_id": first.run_id,
            "finding_id": first.id,
        },
        "startsAt": _timestamp(min(notice.since_s, notice.now_s)),
        "endsAt": _timestamp(max(notice.last_s + FIRING_FOR_S, notice.now_s + 60) if notice.firing else notice.now_s),
        **({"generatorURL": notice.link} if notice.link else {}),
    }
    headers = {"Authorization": f"Bearer {route.secret.get_secret_value()}"} if route.secret else {}
    return f"{route.url.rstrip('/').removesuffix('/api/v2/alerts')}/api/v2/alerts", headers, orjson.dumps([alert])


def signing_key(route: Route) -> bytes:
    if route.kind != "webhook":
        return b""
    if not find_spec("standardwebhooks"):
        raise MissingExtraError("pipeline", "a webhook route")
    try:
        secret = route.secret.get_secret_value() if route.secret else ""
        if key := base64.b64decode(secret.removeprefix("whsec_"), validate=True):
            return key
    except ValueError:
        pass
    raise InputError("a webhook route needs a `secret` of the form whsec_BASE64")


def _webhook(route: Route, notice: Notice) -> Request:
    from standardwebhooks import Webhook

    data = {
        **{name: value for name, value in notice.group._asdict().items() if name != "subject" or value},
        "open": notice.firing,
        "new": notice.new,
        "url": notice.link,
        "findings": [violation.describe() for violation in notice.examples],
    }
    del data["route"]
    kind = "backtrail.finding." + ("firing" if notice.firing else "resolved")
    body = orjson.dumps({"type": kind, "timestamp": _timestamp(notice.now_s), "data": data})
    sent = datetime.fromtimestamp(int(notice.now_s), UTC)
    headers = {
        "webhook-id": notice.id,
        "webhook-timestamp": str(int(notice.now_s)),
        "webhook-signature": Webhook(signing_key(route)).sign(notice.id, sent, body),
    }
    return route.url, headers, body


def _slack(route: Route, notice: Notice) -> Request:
    first = notice.examples[0]
    lines = (
        notice.summary,
        first.detail,
        first.remedy,
        notice.link or (f"backtrail verify {first.tenant}/{first.run_id}" if first.run_id else ""),
    )
    return (
        route.url,
        {},
        orjson.dumps({"text": html.escape("\n".join(filter(None, lines)), quote=False), "mrkdwn": False}),
    )


FORMATS: Final[dict[str, Callable[[Route, Notice], Request]]] = {
    "alertmanager": _alertmanager,
    "webhook": _webhook,
    "slack": _slack,
}
