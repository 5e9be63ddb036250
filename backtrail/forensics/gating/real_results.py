"""Checks a run with its tools' real results, where the recorded ones would leave something out.

A recorded result shares nothing, though the real one may hold one object twice or be the tool's own cache. A recorded
exception lacks its cause, and a library's object keeps only its main fields. Like a probe, this can only take a verdict away.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.evidence.steps import Step, steps_of
from backtrail.forensics.gating.own_source import replayed_on_its_own_source
from backtrail.forensics.gating.probes import can_be_probed, with_tools_run
from backtrail.forensics.gating.rehearsing.sides import ReleasedCode
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Plan
from backtrail.schemas.bodies import RAISED
from backtrail.schemas.keys import StreamKey

Tools = Mapping[StreamKey, Sequence[str]]
_PARTIAL_FORMS: Final = (b'"$":"library"', b'"$":"exception"')


def tools_kept_in_part(replayed: Replayed, plan: Plan) -> list[str]:
    graph = replayed.verified.graph

    def is_kept_in_part(tool: Step) -> bool:
        result = (tool.end and graph.payloads.get(tool.end, "result")) or b""
        return tool.ending == RAISED or any(form in result for form in _PARTIAL_FORMS)

    steps = steps_of(graph) if can_be_probed(replayed) else ()
    names = {step.name for step in steps if step.role == "tool" and is_kept_in_part(step)}
    return sorted(names - {*plan.rerun, *plan.doubles, *plan.live, *plan.overrides})


class RealResults:
    def __init__(self, deployment: Deployment, plan: Plan, is_the_same: Callable[[Replayed], bool], jobs: int) -> None:
        self._deployment, self._plan, self._is_the_same, self._jobs = deployment, plan, is_the_same, jobs

    def _not_the_same(self, tools: Tools) -> list[StreamKey]:
        rerun = with_tools_run(self._deployment, tools, self._plan, self._jobs) if tools else ()
        cleared = {each.verified.graph.key for each in rerun if self._is_the_same(each)}
        return [key for key in tools if key not in cleared]

    def doubts_from_changes_in_place(self, tools: Tools) -> dict[StreamKey, str]:
        """`tools` are those whose results the code changes otherwise than the recorded release did."""
        return {
            key: f"it now changes the result of {tools[key][0]} in place, which may be shared, {_advice(tools[key])}"
            for key in self._not_the_same(tools)
        }

    def doubts_from_what_was_not_kept(self, tools: Tools) -> dict[StreamKey, str]:
        """Nothing points to the edit here, so a difference counts only if the recorded release shows none."""
        doubts = {}
        with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
            code = ReleasedCode(self._deployment, Path(scratch))
            for key in self._not_the_same(tools):
                plan = self._plan.model_copy(update={"rerun": [*self._plan.rerun, *tools[key]]})
                then = replayed_on_its_own_source(self._deployment, code, key, plan)
                if then and self._is_the_same(then):
                    doubts[key] = f"what {tools[key][0]} gave is recorded only in part, {_advice(tools[key])}"
        return doubts


def _advice(tools: Sequence[str]) -> str:
    flags = " ".join(f"--rerun {name}" for name in tools)
    return f"and the run is not the same when that tool is run; pass {flags} to see it, or --trust-tools"
