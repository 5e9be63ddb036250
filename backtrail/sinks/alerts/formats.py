"""The request that each kind of route is sent."""

import base64
import html
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Final, Literal, NamedTuple

import orjson
from pydantic import BaseModel, ConfigDict
from standardwebhooks import Webhook

from backtrail.errors import InputError
from backtrail.settings import Route

FIRING_FOR_S: Final = 24 * 3600  # a finding has no heartbeat, and Alertmanager would resolve it within minutes


class Violation(BaseModel):
    """A record of the violations topic."""

    model_config = ConfigDict(frozen=True)
    version: Literal[1]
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


class GroupKey(NamedTuple):
    route: int
    tenant: str
    code: str
    release: str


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
    try:
        secret = route.secret.get_secret_value() if route.secret else ""
        if key := base64.b64decode(secret.removeprefix("whsec_"), validate=True):
            return key
    except ValueError:
        pass
    raise InputError("a webhook route needs a `secret` of the form whsec_BASE64")


def _webhook(route: Route, notice: Notice) -> Request:
    data = {
        **notice.group._asdict(),
        "open": notice.firing,
        "new": notice.new,
        "url": notice.link,
        "findings": [violation.model_dump() for violation in notice.examples],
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
        notice.link or f"backtrail verify {first.tenant}/{first.run_id}",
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
