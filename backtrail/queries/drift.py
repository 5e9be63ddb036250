"""The sample of runs that `drift` compares.

Each release's runs are cut into stretches that grow longer with age, and about as many are taken from each. So the last
few minutes of a large fleet are seen as well as its last week is. Sessions are taken whole.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

DAY_US: Final = 24 * 3600 * 10**6
BASELINE_US: Final = 14 * DAY_US  # how far before the period the runs to compare with may lie
DEFAULT_PERIOD_US: Final = 14 * DAY_US
_SAMPLED: Final = 20_000
_LEAST_OF_A_STRETCH: Final = 10
_MAX_ROWS: Final = 200_000
_MAX_SKEW_US: Final = 3600 * 10**6

# Rows that await a merge are few and only repeat a run, so the whole table is read without FINAL.
_ENDED: Final = """state != 'open' AND NOT erased AND position(run_id, ':') = 0 AND {tenant:String} IN ('', tenant)
    AND ({agent:String} = '' OR lowerUTF8(agent) = lowerUTF8({agent:String}))"""
_LATEST: Final = f"""
    SELECT maxIf(started_us, started_us <= {{credible:Int64}}) AS newest, maxIf(started_us, NOT has_behaviour) AS newest_old
    FROM run_rows WHERE {_ENDED}"""
_IN_THE_PERIOD: Final = f"{_ENDED} AND has_behaviour AND started_us BETWEEN {{earliest:Int64}} AND {{newest:Int64}}"
_STRETCH: Final = "cityHash64(tenant, agent, release, toUInt8(2 * log2({newest:Int64} - started_us + 1000000)))"
_SIZES: Final = f"SELECT {_STRETCH} AS stretch, count() AS size FROM run_rows WHERE {_IN_THE_PERIOD} GROUP BY stretch"
_TAKEN: Final = f"""
    FROM (SELECT *, {_STRETCH} AS stretch,
                 if(session = '', cityHash64(run_id), cityHash64(session, intDiv(started_us, {DAY_US}))) AS drawn
          FROM run_rows WHERE {_IN_THE_PERIOD}) AS r
    JOIN ({_SIZES}) AS sizes USING stretch
    WHERE drawn / exp2(64) * size <= {{each:UInt32}}"""
_RUNS: Final = f"""
    SELECT tenant, run_id, agent, release, release_name, started_us, ended_us, state, ending, verdict, tier, cost_usd,
           tools_called, tools_failed, tools_refused, models, toString(drawn) AS cluster,
           greatest(1, size / {{each:UInt32}}) AS weight
    {_TAKEN} ORDER BY version DESC LIMIT 1 BY tenant, run_id LIMIT {_MAX_ROWS}"""
_SCORES: Final = f"""
    SELECT tenant, run_id, lowerUTF8(name) AS score, avg(value) AS mean, argMax(version, time) AS its_version,
           toUnixTimestamp64Micro(max(time)) AS scored_us
    FROM scores WHERE run_id IN (SELECT run_id {_TAKEN}) GROUP BY tenant, run_id, score LIMIT {10 * _MAX_ROWS}"""


class Sample(NamedTuple):
    runs: Sequence[Row]
    scores: Sequence[Row]
    since_us: int  # the start of the period asked about
    undescribed: int  # runs in the period that an earlier Backtrail processed, and that cannot be compared


def _taken_of_each(sizes: Sequence[int]) -> int:
    """The most that can be taken of each stretch, given that small ones leave their share to the others."""
    left = _SAMPLED
    for at, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - at)):
            return max(share, _LEAST_OF_A_STRETCH)
        left -= size
    return _SAMPLED


def sample_of(warehouse: Warehouse, tenant: str | None, agent: str, since_us: int | None, now_us: int) -> Sample:
    """By default the period ends at the newest run, so that old recordings can be compared too."""
    asked: dict[str, object] = {"tenant": tenant or "", "agent": agent}
    (latest,) = warehouse.query(_LATEST, **asked, credible=now_us + _MAX_SKEW_US)
    newest_us = latest["newest"]
    since_us = newest_us - DEFAULT_PERIOD_US if since_us is None else since_us
    asked |= {"earliest": since_us - BASELINE_US, "newest": newest_us}
    old = f"{_ENDED} AND NOT has_behaviour AND started_us >= {{earliest:Int64}}"
    is_any_old = latest["newest_old"] >= since_us - BASELINE_US
    undescribed = (
        warehouse.query(f"SELECT count() AS runs FROM run_rows FINAL WHERE {old}", **asked) if is_any_old else []
    )
    asked["each"] = _taken_of_each([row["size"] for row in warehouse.query(_SIZES, **asked)])
    runs, scores = (warehouse.query(sql, **asked) for sql in (_RUNS, _SCORES))
    return Sample(runs, scores, since_us, sum(row["runs"] for row in undescribed))
