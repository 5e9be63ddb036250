"""Finds the changes in a sample of runs, and puts each into words."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final, Literal, NamedTuple
from urllib.parse import urlencode

from backtrail.forensics.drift.chance import false_discovery_rates
from backtrail.forensics.drift.comparing import AgentRuns, Comparison
from backtrail.forensics.drift.measures import Kind, series_of
from backtrail.queries.drift import Sample
from backtrail.queries.showing import showing, where_showing
from backtrail.sinks.clickhouse.warehouse import Row
from backtrail.wording import dollars, duration

MAX_FALSE_DISCOVERY_RATE: Final = 0.05
_WHAT: Final = {
    "calls": "Runs that call {}",
    "fails": "Of the runs that call {}, those in which it fails",
    "refused": "Of the runs that call {}, those in which it answers with an error",
    "endings": "Runs that end as {}",
    "model": "Runs served by {}",
    "score": "The mean of {}",
    "cost": "The median cost of a run",
    "latency": "The median duration of a run",
}

Status = Literal["ongoing", "over", "recovery"]  # a recovery undoes an earlier change


@dataclass(frozen=True, kw_only=True)
class Change:
    tenant: str
    agent: str
    measure: str
    name: str
    kind: Kind
    before: float
    after: float
    release: str
    release_name: str
    is_by_release: bool  # otherwise it came while the release was running
    since_us: int
    runs: int  # since then; an estimate if the runs were sampled
    status: Status
    rate: float  # of false discoveries, at which it would just be reported
    or_earlier: Sequence[str] = ()  # the names of the releases just before, which had too few runs to clear them
    latest_release: str = ""  # its name, if the change goes on in later releases

    @property
    def since(self) -> str:
        return f"{datetime.fromtimestamp(self.since_us // 10**6, UTC):%Y-%m-%d %H:%M:%S}"

    @property
    def shown_by(self) -> str:
        if self.measure == "score" and self.kind == "share" and self.after < self.before:
            return showing("zero", self.name)
        return showing(self.measure, self.name, has_it=self.after > self.before or self.measure == "score")

    @property
    def link(self) -> str:
        """The console's list of the runs that show it."""
        asked = {"agent": self.agent, "showing": self.shown_by}
        asked |= {"tenant": self.tenant} if self.latest_release else {"of_release": f"{self.tenant}/{self.release}"}
        asked["since"] = self.since if self.since_us else ""
        return "/runs?" + urlencode({name: value for name, value in asked.items() if value})

    def _figure(self, value: float) -> str:
        if self.kind == "median":
            return (
                (dollars(value) if value >= 0.01 else f"${value:.{1 - math.floor(math.log10(value))}f}")
                if self.measure == "cost"
                else duration(value)
            )
        if self.measure == "score":
            return f"{value:.2f}" if 0.01 <= abs(value) < 1000 else f"{value:.3g}"
        is_near_an_end = 0 < value < 0.03 or 0.97 < value < 1
        return f"{value:.1%}" if is_near_an_end else f"{value:.0%}"

    @property
    def what(self) -> str:
        verb = "rose" if self.after > self.before else "fell"
        return f"{_WHAT[self.measure].format(self.name)} {verb} from {self._figure(self.before)} to {self._figure(self.after)}"

    @property
    def when(self) -> str:
        release = " ".join(dict.fromkeys(filter(None, (self.release_name, self.release[:12]))))
        cause = f"with release {release}" if self.is_by_release else f"within release {release}"
        if self.or_earlier:
            others = ", ".join(self.or_earlier[:3]) + " and more" * bool(self.or_earlier[3:])
            cause += f" or just before it ({others} had too few runs to tell)"
        still = self.latest_release and f"and still in {self.latest_release}"
        return ", ".join(filter(None, (f"since {self.since[:16]} UTC", release and cause, still)))

    def describe(self) -> dict[str, Any]:
        names = ("agent", "measure", "name", "before", "after", "release", "since", "runs", "tenant", "status")
        return {
            **{name: getattr(self, name) for name in names},
            "compared_with": "the release before" if self.is_by_release else "earlier runs",
            "where": where_showing(
                self.shown_by, self.agent, None if self.latest_release else self.release, self.since
            ),
        }


class Drift(NamedTuple):
    changes: Sequence[Change]  # those that go on come first, and then the newest
    compared: Sequence[str]  # the agents that had enough runs for any test
    too_few: Sequence[str]  # the others
    undescribed: int


def _by_agent(sample: Sample) -> Iterator[tuple[AgentRuns, list[Comparison]]]:
    runs: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    scores: defaultdict[str, defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(sample.runs, key=lambda run: (run["started_us"], run["run_id"])):
        runs[run["tenant"], run["agent"]].append(run)
    for score in sample.scores:
        scores[score["tenant"]][score["run_id"]].append(score)
    for (tenant, _), own in runs.items():
        agent = AgentRuns(own)
        yield agent, list(agent.comparisons(list(series_of(own, scores[tenant])), sample.since_us))


def _changes_of(agent: AgentRuns, found: Sequence[tuple[Comparison, float]]) -> Iterator[Change]:
    """Oldest first. A change is told once, though it may show in several comparisons."""
    latest: dict[tuple[str, str], tuple[Comparison, Change]] = {}

    def name_of(release: str) -> str:
        return " ".join(
            dict.fromkeys(filter(None, (agent.runs[agent.releases[release][0]]["release_name"], release[:12])))
        )

    for each, rate in sorted(found, key=lambda pair: (pair[0].after[0], not pair[0].is_pooled)):
        series, first = each.series, agent.runs[(agent.releases[each.release] if each.is_by_release else each.after)[0]]
        before, after = (series.figure(side, agent.weights) for side in (each.before, each.after))
        status: Status = "ongoing" if agent.goes_on(each) else "over"
        if told := latest.get((series.measure, series.name)):
            last = told[1]
            if (after > before) == (last.after > last.before):
                if not series.matters(last.after, after):
                    continue
            elif last.status != "recovery" and abs(after - last.before) < abs(last.after - last.before) / 2:
                status = "recovery"
        later = agent.successors(each.release) if status == "ongoing" else []
        change = Change(
            tenant=first["tenant"],
            agent=first["agent"],
            measure=series.measure,
            name=series.name,
            kind=series.kind,
            before=before,
            after=after,
            release=each.release,
            release_name=first["release_name"],
            is_by_release=each.is_by_release,
            since_us=max(first["started_us"], 0),
            runs=round(agent.weights[each.after].sum()),
            status=status,
            rate=rate,
            or_earlier=list(map(name_of, agent.not_cleared(each))),
            latest_release=name_of(later[-1]) if later else "",
        )
        latest[series.measure, series.name] = each, change
        yield change


def drift_in(sample: Sample) -> Drift:
    """One rate of false discoveries holds over all agents and measures together."""
    agents, changes = list(_by_agent(sample)), list[Change]()
    rates = iter(false_discovery_rates([each.chance for _, comparisons in agents for each in comparisons]))
    for agent, comparisons in agents:
        found = [(each, rate) for each in comparisons if (rate := next(rates)) <= MAX_FALSE_DISCOVERY_RATE]
        changes += (change for change in _changes_of(agent, found) if change.since_us >= sample.since_us)
    changes.sort(key=lambda change: (change.status != "ongoing", -change.since_us, change.rate))
    compared = {agent.runs[0]["agent"] for agent, _ in agents if agent.can_be_compared}
    too_few = {agent.runs[0]["agent"] for agent, _ in agents if not agent.can_be_compared}
    return Drift(changes, sorted(compared), sorted(too_few), sample.undescribed)
