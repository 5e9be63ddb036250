"""Finds the runs that a run called in other services, and the one that called it. Both are of its own tenant."""

from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.links import MAX_LINKS, called_by, calls_by_link
from backtrail.queries.conditions import with_a_link
from backtrail.queries.filters import RunFilter, Selection
from backtrail.sinks.clickhouse.warehouse import Row

_LINKS_A_QUERY: Final = 500


def _runs_with(deployment: Deployment, tenant: str, view: str, links: Sequence[str]) -> Iterator[Row]:
    for start in range(0, len(links), _LINKS_A_QUERY):
        condition = with_a_link(view, links[start : start + _LINKS_A_QUERY])
        yield from deployment.runs(Selection(tenant, RunFilter(), also=[condition]), MAX_LINKS)


def runs_called_by(deployment: Deployment, graphs: Sequence[Lineage]) -> list[Row]:
    """By any of these runs of one tenant, directly or through others. Oldest first."""
    links = [link for graph in graphs for link in calls_by_link(graph)]
    rows = _runs_with(deployment, graphs[0].key.tenant, "_links_received", links) if links else ()
    own = {graph.key.run_id for graph in graphs}
    found = {row["run_id"]: row for row in rows if row["run_id"] not in own}
    return sorted(found.values(), key=lambda row: row["started"])


def runs_above(deployment: Deployment, graph: Lineage) -> list[Row]:
    """The run's caller, that run's caller, and so on. The first to begin comes first."""
    rows = _runs_with(deployment, graph.key.tenant, "_links_sent", called_by(graph))
    others = [row for row in rows if row["run_id"] != graph.key.run_id]
    ids = {row["run_id"] for row in others}
    return sorted(others, key=lambda row: (row["caller_run"] in ids, row["started"]))
