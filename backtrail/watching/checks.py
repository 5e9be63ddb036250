"""What `watch` looks for, time and again: drift, the rows of each monitor, and evaluators that go wrong."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, Final, NamedTuple
from urllib.parse import quote, urlencode

from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.forensics.drift.finding import find_drift
from backtrail.forensics.evaluating.definition import digest_of
from backtrail.queries.scoring import recent_failures
from backtrail.schemas.bodies import Alert
from backtrail.schemas.keys import is_name
from backtrail.schemas.loose_json import text_of
from backtrail.schemas.unscored import IN_WORDS
from backtrail.settings import Monitor, Settings
from backtrail.sinks.clickhouse.warehouse import Row
from backtrail.wording import counted

if TYPE_CHECKING:
    from backtrail.forensics.drift.changes import Change

DRIFT: Final = "DRIFT"
EVALUATOR_FAILING: Final = "EVALUATOR_FAILING"
MONITOR_FAILING: Final = "MONITOR_FAILING"
# `watch` looks hundreds of times a day, so it needs far better evidence than one `drift` does.
_ALERTING_RATE: Final = 0.002
_NEW_NORMAL_AFTER_S: Final = 7 * 24 * 3600
_MAX_CHANGES_TOLD: Final = 5
_MAX_ROWS: Final = 100
_MAX_QUERY_S: Final = 60
_MAX_DETAIL_CHARS: Final = 1000
_FAILURES_COUNT_FOR_S: Final = 3600
_A_TIME: Final = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")


class Raised(NamedTuple):
    tenant: str
    alert: Alert


class Check(NamedTuple):
    source: str
    every_s: float
    look: Callable[[Collection[str]], list[Raised]]  # is given the ids of the alerts that are firing


def _raised(tenant: str, source: str, identity: object, since_us: int = 0, /, **fields: str) -> Raised:
    name = digest_of(tenant, source, identity)
    return Raised(tenant, Alert(name=name, status="firing", source=source, since_us=since_us, **fields))


def _drift(deployment: Deployment, firing: Collection[str]) -> list[Raised]:
    """The changes of one release of one agent are one alert. Once it fires, the evidence that `drift` needs keeps it up."""
    with deployment.warehouse() as warehouse:
        changes = find_drift(warehouse, deployment.settings.tenant).changes
    grouped: defaultdict[tuple[str, str, str], list[Change]] = defaultdict(list)
    for change in sorted(
        changes, key=lambda change: (change.rate > _ALERTING_RATE, change.measure != "calls", change.rate)
    ):
        if change.status == "ongoing" and change.since_us / 1e6 > time.time() - _NEW_NORMAL_AFTER_S:
            grouped[change.tenant, change.agent, change.release].append(change)
    found = []
    for (tenant, agent, release), own in grouped.items():
        told = [
            f"{change.what}, {change.when}." if not at or change.when != own[at - 1].when else f"{change.what}."
            for at, change in enumerate(own[:_MAX_CHANGES_TOLD])
        ]
        more = [f"And {counted(len(own) - len(told), 'more change')}."] if own[len(told) :] else []
        raised = _raised(
            tenant,
            "drift",
            (agent, release),
            min(change.since_us for change in own),
            code=DRIFT,
            subject=agent,
            release=release,
            detail=" ".join(told + more),
            remedy="`backtrail drift` lists each change with its runs, and `backtrail release diff` what was edited.",
            link=own[0].link,
        )
        if own[0].rate <= _ALERTING_RATE or raised.alert.name in firing:
            found.append(raised)
    return found


def _link_of(tenant: str, row: Row) -> str:
    if is_name(run_id := text_of(row.get("run_id"))):
        return f"/runs/{tenant}/{quote(run_id)}"
    filters = {name: text_of(row[name]) for name in ("agent", "release", "session") if row.get(name)}
    return f"/runs?{urlencode(filters)}" if filters else "/"


def _alerts_of_rows(monitor: Monitor, rows: list[Row], settings: Settings) -> Iterator[Raised]:
    """A row is known by its text. Its numbers and times may change while it fires."""
    seen: Counter[object] = Counter()
    source = f"monitor {monitor.name}"
    for row in rows[:_MAX_ROWS]:
        tenant = named if is_name(named := text_of(row.get("tenant"))) and not settings.tenant else settings.own_tenant
        texts = tuple(value for value in row.values() if isinstance(value, str) and not _A_TIME.fullmatch(value))
        seen[texts] += 1
        yield _raised(
            tenant,
            source,
            (texts, seen[texts]),
            code=monitor.name,
            subject=" ".join([*texts, *([f"(row {seen[texts]})"] if seen[texts] > 1 else [])])[:200],
            release=text_of(row.get("release"))[:128],
            detail=", ".join(f"{name} = {text_of(value) or 'NULL'}" for name, value in row.items())[:_MAX_DETAIL_CHARS],
            link=_link_of(tenant, row),
        )
    if rows[_MAX_ROWS:]:
        detail = f"The query returns more than {_MAX_ROWS} rows, and the rest have no alerts of their own."
        yield _raised(
            settings.own_tenant, source, "more", code=monitor.name, subject="more rows", detail=detail, link="/"
        )


def _rows_of(deployment: Deployment, monitor: Monitor) -> list[Row]:
    sql = f"SELECT * FROM (\n{monitor.query}\n) LIMIT {_MAX_ROWS + 1}"
    with deployment.warehouse() as warehouse:
        return warehouse.users_query(sql, deployment.settings.tenant, max_seconds=_MAX_QUERY_S)


class BrokenMonitorError(InputError):
    """ClickHouse refused its query. Its alerts stay as they are, and this one is added."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised.alert.detail)
        self.raised = raised


def _monitor(deployment: Deployment, monitor: Monitor, _: Collection[str]) -> list[Raised]:
    settings = deployment.settings
    try:
        return list(_alerts_of_rows(monitor, _rows_of(deployment, monitor), settings))
    except InputError as error:
        fields = {
            "code": MONITOR_FAILING,
            "subject": monitor.name,
            "detail": f"The monitor {monitor.name} cannot run. {error}",
        }
        remedy = "Try its query with `backtrail sql`."
        raised = _raised(settings.own_tenant, f"monitor {monitor.name}", "broken", **fields, remedy=remedy, link="/")
        raise BrokenMonitorError(raised) from None


def _failing_evaluators(deployment: Deployment, _: Collection[str]) -> list[Raised]:
    with deployment.warehouse() as warehouse:
        rows = recent_failures(warehouse, deployment.settings.tenant, time.time() - _FAILURES_COUNT_FOR_S)
    return [
        _raised(
            row["tenant"],
            "evaluators",
            row["evaluator"],
            row["since_us"],
            code=EVALUATOR_FAILING,
            subject=row["evaluator"],
            detail=f"{row['evaluator']} left {counted(row['runs'], 'run')} unscored in the last hour: {IN_WORDS[row['last_why']]}.",
            remedy="The `unscored` view lists them, and `backtrail evaluate --save` shows the error and scores them again.",
            link=f"/runs/{row['tenant']}/{quote(row['last_run'])}",
        )
        for row in rows
    ]


def checks_of(deployment: Deployment) -> list[Check]:
    settings = deployment.settings
    checks = [Check("evaluators", min(settings.drift_every_s or 60, 60), partial(_failing_evaluators, deployment))]
    checks += [Check("drift", settings.drift_every_s, partial(_drift, deployment))] if settings.drift_every_s else []
    return checks + [
        Check(f"monitor {each.name}", each.every, partial(_monitor, deployment, each)) for each in settings.monitors
    ]
