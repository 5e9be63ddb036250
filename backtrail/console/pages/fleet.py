"""What is firing and what has changed, how the agents are doing, and then how well their runs replay."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import Any, Final, NamedTuple

from fastapi import APIRouter

from backtrail.console.charts import Bar, Chart, Stretches
from backtrail.console.dependencies import Days, Read, Who
from backtrail.console.rendering import address, render
from backtrail.forensics.scores import NOTE
from backtrail.queries.metric_names import METRICS, metric_in_words
from backtrail.queries.traits import TRAITS
from backtrail.reading.results import Overview, Row
from backtrail.wording import dollars, duration

_MAX_LISTED: Final = 10
_CHARTED_SCORES: Final = 4
# The runs behind each metric. A replay counts on its own day, whenever its run began.
_OF_RUNS: Final = {
    "manifest_completeness": "incomplete",
    "artifact_availability_rate": "unavailable",
    "hash_verification_rate": "altered",
}
_OF_REPLAYS: Final = {
    "full_replay_success_rate": "not_in_full",
    "partial_replay_rate": "partial",
    "missing_artifact_rate": "replay_lacked",
    "schedule_sensitivity_rate": "schedule",
    "counterfactual_coverage": "uncovered",
    "verifier_replay_agreement": "disagreed",
    "replay_cost_cpu_ms": "replayed",
    "replay_cost_tokens": "replayed",
    "replay_latency_ms": "replayed",
}

routes = APIRouter()


class Quality(NamedTuple):
    title: str
    figure: str
    runs: int
    trait: str
    link: str


def _charts(runs: Overview, stretches: Stretches, scores: Sequence[Row]) -> Iterator[Chart]:
    rows = runs.by_time(stretches.width_us)

    def of(figure: str, counted_by: str = "runs") -> dict[int, float | None]:
        return {number: row[figure] for number, row in rows.items() if row[counted_by]}

    whole = "{:,.0f}".format
    yield Chart.over(stretches, "Runs", of("runs"), whole)
    yield Chart.over(stretches, "Failed", of("failed"), whole, having="failed")
    yield Chart.over(stretches, "With a violation", of("violated"), whole, having="violation")
    cost = "Cost, at least" if any(row["unpriced"] for row in rows.values()) else "Cost"
    yield Chart.over(stretches, cost, of("dollars", "priced"), dollars, having="cost")
    yield Chart.over(stretches, "Duration, 95th percentile", of("p95_s", "timed"), duration, having="duration")
    by_time = runs.scores(stretches.width_us) if scores else []
    for name in (score["name"] for score in scores[:_CHARTED_SCORES]):
        means = {row["at"]: row["mean"] for row in by_time if row["name"] == name}
        yield Chart.over(stretches, f"Mean {name}", means, "{:.3g}".format, score=name)


def _quality_by_day(days: Sequence[Row]) -> Iterator[Chart]:
    for metric in ("manifest_completeness", "artifact_availability_rate", "full_replay_success_rate"):
        bars = [Bar(day["day"], day[metric], metric_in_words(metric, day[metric]), "") for day in days]
        yield Chart(f"{METRICS[metric]}, on the last {len(days)} days with runs", bars)


def _quality(figures: dict[str, Any], runs: Overview, replayed: Overview, since: str) -> Iterator[Quality]:
    for traits, overview, period in ((_OF_RUNS, runs, "since"), (_OF_REPLAYS, replayed, "replayed_since")):
        counts = overview.having(set(traits.values()))
        for metric, trait in traits.items():
            link = address("runs", having=trait, **{period: since})
            yield Quality(
                METRICS[metric], metric_in_words(metric, figures[metric]), counts[trait], TRAITS[trait].title, link
            )


@routes.get("/")
def fleet_page(who: Who, read: Read, days: Days = 0) -> str:
    midnight = datetime.combine(datetime.now(UTC), time(), UTC) - timedelta(days=days - 1)
    since, earliest_us = (f"{midnight:%Y-%m-%d}", int(midnight.timestamp() * 1e6)) if days else ("", 0)
    drift = read.drift()
    with read.figures() as figures:
        runs, replayed = (figures.overview(**{period: since}) for period in ("since", "replayed_since"))
        total, report = runs.total(), figures.report(days)
        scores = [row for row in runs.scores() if row["name"] != NOTE]
        stretches = Stretches.covering(runs.bulk_began_us(), total["last_us"], earliest_us)
        releases = runs.by_release(_MAX_LISTED)
        first_runs = figures.overview().first_runs_us([row["release"] for row in releases]) if days else {}
        return render(
            "fleet",
            who=who,
            tab="fleet",
            days=days,
            since=since,
            drift=drift,
            firing=figures.firing(_MAX_LISTED),
            total=total,
            scores=scores,
            stretch=stretches.name,
            charts=list(_charts(runs, stretches, scores)) if total["last_us"] > 0 else [],
            findings=runs.findings(),
            missing=runs.missing(_MAX_LISTED),
            releases=[r | {"first_us": first_runs.get((r["tenant"], r["release"]), r["first_us"])} for r in releases],
            has_older_runs=total["first_us"] < stretches.numbers.start * stretches.width_us,
            quality=list(_quality(report["fleet"], runs, replayed, since)),
            quality_charts=list(_quality_by_day(report["by_day"])) if report["by_day"][1:] else [],
        )
