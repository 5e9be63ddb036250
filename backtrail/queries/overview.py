"""How a selection of runs is doing: in all, over time, and by release."""

from collections.abc import Iterable, Sequence
from typing import Final

from backtrail.queries.conditions import among, where_of
from backtrail.queries.filters import Selection
from backtrail.queries.runs import mean_of
from backtrail.queries.traits import TRAITS
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

_TIMED, _PRICED = TRAITS["duration"].sql, TRAITS["cost"].sql
_WEEK_US: Final = 7 * 24 * 3600 * 10**6
_SECONDS: Final = "(ended_us - started_us) / 1e6"
_FIGURES: Final = f"""
    count() AS runs, countIf({TRAITS["failed"].sql}) AS failed, countIf({TRAITS["violation"].sql}) AS violated,
    countIf({_PRICED}) AS priced, countIf({TRAITS["no_cost"].sql}) AS unpriced, sumIf(cost_usd, {_PRICED}) AS dollars,
    avgIf(cost_usd, {_PRICED}) AS mean_dollars, varSampIf(cost_usd, {_PRICED}) AS dollars_variance,
    countIf({_TIMED}) AS timed, avgIf({_SECONDS}, {_TIMED}) AS mean_s, varSampIf({_SECONDS}, {_TIMED}) AS s_variance,
    quantileExactIf(0.5)({_SECONDS}, {_TIMED}) AS median_s, quantileExactIf(0.95)({_SECONDS}, {_TIMED}) AS p95_s,
    minIf(started_us, started_us > 0) AS first_us, max(started_us) AS last_us"""
_TO_REVIEW: Final = f"tenant, run_id, agent, started_us, {among('scores', 'name = {review:String}')} AS is_reviewed"


class Overview:
    def __init__(self, warehouse: Warehouse, selection: Selection) -> None:
        where, self._values = where_of(selection)
        self._warehouse, self._runs = warehouse, f"run_rows FINAL WHERE {where}"

    def _query(self, sql: str) -> list[Row]:
        return self._warehouse.query(sql, **self._values)

    def count_and_cost(self) -> Row:
        figures = (
            f"count() AS runs, sumIf(cost_usd, {_PRICED}) AS dollars, countIf({TRAITS['no_cost'].sql}) AS unpriced"
        )
        return self._query(f"SELECT {figures} FROM {self._runs}")[0]

    def bulk_began_us(self) -> int:
        """When the runs began, leaving out a few that are far older than the rest, and would flatten every chart."""
        timed = f"{self._runs} AND started_us > 0"
        (row,) = self._query(
            f"SELECT quantileExactHigh(0.2)(started_us) AS early, max(started_us) AS last FROM {timed}"
        )
        since = row["last"] - max(5 * (row["last"] - row["early"]), _WEEK_US)
        return int(self._query(f"SELECT min(started_us) AS first FROM {timed} AND started_us >= {since:d}")[0]["first"])

    def first_runs_us(self, releases: Sequence[str]) -> dict[tuple[str, str], int]:
        sql = f"""SELECT tenant, release, min(started_us) AS first FROM {self._runs} AND started_us > 0 AND NOT erased
                  AND release IN {{releases:Array(String)}} GROUP BY tenant, release"""
        rows = self._warehouse.query(sql, releases=list(releases), **self._values)
        return {(row["tenant"], row["release"]): row["first"] for row in rows}

    def having(self, traits: Iterable[str]) -> Row:
        """How many runs have each trait."""
        counts = ", ".join(f"countIf({TRAITS[trait].sql}) AS having_{trait}" for trait in traits)
        return {n.removeprefix("having_"): v for n, v in self._query(f"SELECT {counts} FROM {self._runs}")[0].items()}

    def total(self) -> Row:
        return self._query(f"SELECT {_FIGURES} FROM {self._runs}")[0]

    def by_time(self, width_us: int) -> dict[int, Row]:
        """By the number of the stretch of time, counted from 1970."""
        sql = f"SELECT intDiv(started_us, {width_us:d}) AS at, {_FIGURES} FROM {self._runs} AND started_us > 0 GROUP BY at"
        return {row["at"]: row for row in self._query(sql)}

    def by_release(self, limit: int, skip: int = 0) -> list[Row]:
        """The one that began last comes first."""
        return self._query(f"""
            SELECT tenant, release, max(release_name) AS name, arraySort(groupUniqArray(20)(agent)) AS agents,
                   count() OVER () AS releases, {_FIGURES}
            FROM {self._runs} AND NOT erased GROUP BY tenant, release
            ORDER BY first_us DESC, release LIMIT {limit:d} OFFSET {skip:d}""")

    def scores(self, width_us: int = 0) -> list[Row]:
        """Each run counts once for a name, with the mean of its scores. With a width, also by stretch of time."""
        at = f"intDiv(started_us, {width_us:d})" if width_us else "0"
        return self._query(f"""
            SELECT folded AS name, at, count() AS runs, {mean_of("own")} AS mean, varSamp(own) AS variance
            FROM (SELECT tenant, run_id, lowerUTF8(name) AS folded, {mean_of("value")} AS own
                  FROM scores GROUP BY ALL) AS s
            JOIN (SELECT tenant, run_id, {at} AS at FROM {self._runs}) AS r USING (tenant, run_id)
            GROUP BY name, at ORDER BY runs DESC, name""")

    def _groups(self, runs: str, figures: str, review: str, limit: int) -> list[Row]:
        sql = f"""SELECT name, {figures}, count() OVER () AS groups FROM ({runs})
                  GROUP BY name ORDER BY runs DESC, name LIMIT {limit:d}"""
        return self._warehouse.query(sql, review=review, **self._values)

    def flags(self, review: str, limit: int) -> list[Row]:
        """For each evaluator, the runs that it flagged. `review` names the score that marks a run as reviewed."""
        runs = f"""SELECT * FROM (SELECT tenant, run_id, name, flagged FROM scores WHERE version != '') AS s
                   JOIN (SELECT {_TO_REVIEW} FROM {self._runs}) AS r USING (tenant, run_id)"""
        figures = """countIf(flagged) AS runs, count() AS scored, countIf(flagged AND is_reviewed) AS reviewed,
                     maxIf(started_us, flagged) AS last_us, arraySort(groupUniqArray(5)(agent)) AS agents"""
        return self._groups(runs, figures, review, limit)

    def errors(self, review: str, limit: int) -> list[Row]:
        """As `flags`, by the class of the error that ended a run."""
        runs = f"SELECT error AS name, {_TO_REVIEW} FROM {self._runs} AND ending = 'raised' AND state != 'open'"
        figures = """count() AS runs, countIf(is_reviewed) AS reviewed, max(started_us) AS last_us,
                     arraySort(groupUniqArray(5)(agent)) AS agents"""
        return self._groups(runs, figures, review, limit)

    def to_review(self, review: str, limit: int) -> list[Row]:
        """Newest first."""
        sql = f"SELECT {_TO_REVIEW} FROM {self._runs} ORDER BY started_us DESC, run_id DESC LIMIT {limit:d}"
        return self._warehouse.query(sql, review=review, **self._values)

    def findings(self) -> list[Row]:
        return self._query(f"""
            SELECT code, severity, uniqExact(tenant, run_id) AS runs FROM _findings
            WHERE (tenant, run_id) IN (SELECT tenant, run_id FROM {self._runs}) GROUP BY code, severity
            ORDER BY indexOf(['violation', 'incomplete', 'notice'], severity), runs DESC, code""")

    def missing(self, limit: int) -> list[Row]:
        return self._query(f"""
            SELECT arrayJoin(mapKeys(missing)) AS artifact, count() AS runs, count() OVER () AS artifacts
            FROM {self._runs} AND state != 'open' GROUP BY artifact ORDER BY runs DESC, artifact LIMIT {limit:d}""")


def releases_never_run(warehouse: Warehouse, tenant: str | None, limit: int) -> list[Row]:
    """Such as a gate's candidates."""
    sql = f"""
        SELECT tenant, substring(record_id, 9) AS id, count() OVER () AS releases FROM _records
        WHERE kind = 'DOCUMENT' AND startsWith(record_id, 'release:') AND {{tenant:String}} IN ('', tenant)
          AND (tenant, id) NOT IN (SELECT tenant, release FROM run_rows)
        GROUP BY tenant, id ORDER BY id LIMIT {limit:d}"""
    return warehouse.query(sql, tenant=tenant or "")


def latest_gates(warehouse: Warehouse, tenant: str | None, release: str, limit: int) -> list[Row]:
    """Of one release or, if that is empty, of all."""
    sql = f"""
        SELECT tenant, record_id, name AS release, time, JSONExtractBool(body, 'passed') AS passed,
               JSONExtractString(body, 'headline') AS headline, count() OVER () AS gates
        FROM _records WHERE kind = 'GATE_RESULT' AND {{tenant:String}} IN ('', tenant) AND {{id:String}} IN ('', name)
        ORDER BY time DESC LIMIT {limit:d}"""
    return warehouse.query(sql, tenant=tenant or "", id=release)
