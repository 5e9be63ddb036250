"""What is shown of a run's links: the run that called it, and those that it called. It is all metadata."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.deployment.linked_runs import runs_called_by
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.links import called_by
from backtrail.queries.filters import RunFilter, Selection
from backtrail.sinks.clickhouse.warehouse import Row


class Linked(NamedTuple):
    own: Row | None = None  # the run's own row if it has a caller, with the session and labels that it counts under
    called: Sequence[Row] = ()  # directly or through others

    def at(self, step: int | None) -> list[Row]:
        """The runs that this step called directly. None stands for no known step, as while the run is open."""
        inner = {row["run_id"] for row in self.called}
        return [row for row in self.called if row["caller_step"] == step and row["caller_run"] not in inner]

    def cost_usd(self, own: float | None) -> float | None:
        """Of the run and all that it called."""
        costs = [own, *(row["cost_usd"] for row in self.called)]
        return None if None in costs else sum(cost or 0 for cost in costs)

    def describe(self) -> dict[str, Any]:
        names, own = ("run_id", "agent", "caller_run", "caller_step", "cost_usd"), self.own or {}
        return {
            **{name: own[name] for name in ("session", "labels") if own},
            "caller_run": own.get("caller_run", ""),
            "caller_step": own.get("caller_step"),
            "called": [{name: row[name] for name in names} for row in self.called],
        }


NOT_LINKED: Final = Linked()


def linked_to(deployment: Deployment, graph: Lineage) -> Linked:
    itself = ("run_id = {own:String}", {"own": graph.key.run_id})
    rows = deployment.runs(Selection(graph.key.tenant, RunFilter(), also=[itself]), 1) if called_by(graph) else []
    return Linked(next((row for row in rows if row["caller_run"]), None), runs_called_by(deployment, [graph]))
