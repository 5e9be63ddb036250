"""Works the demo's incident with the functions that the commands use. Nothing here knows the answer beforehand."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.evidence.steps import step_named
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.exposure import exposure_at
from backtrail.forensics.causes.history import History
from backtrail.forensics.gating.gate import Gate, Terms, run_gate
from backtrail.forensics.gating.records import keep_gate
from backtrail.forensics.investigation.diagnosis import Diagnosis, diagnose
from backtrail.forensics.investigation.harm import exposed_runs
from backtrail.forensics.search.finder import Finder
from backtrail.queries.filters import RunFilter
from backtrail.queries.runs import runs_where
from backtrail.replay.host.incidents import Incidents
from backtrail.replay.plan import MODEL, Plan
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.bundle import pack
from backtrail.sinks.clickhouse.warehouse import Row

COMPLAINT: Final = "ORD-1012"
OWED_CENTS: Final = 8384  # as the customer says
MAY_CHANGE: Final = "labels['item']='opened'"
OLD_AGENT: Final = "backtrail.demo.refunds:support"
FIXED_AGENT: Final = "backtrail.demo.refunds_fixed:support"


class Story(NamedTuple):
    run_id: str
    refund: Call
    diagnosis: Diagnosis
    exposure: str
    exposed: list[Row]
    gate: Gate
    refunded: list[int]  # as a test sees it: by the old code, and by the fix

    def describe(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "suspects": [suspect.describe() for suspect in self.diagnosis.suspects],
            "harmed": [run["run_id"] for run in self.exposed if run["harmed"]],
            "gate": self.gate.counts(),
            "test_passes": [cents == OWED_CENTS for cents in self.refunded],
        }


def _give_up(message: str) -> None:
    raise InputError(message)


def _as_a_test_sees_it(verified: Verification, tool: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "incident.btb").write_bytes(pack(verified.evidence.bundle()))
        incidents = Incidents(Path(folder), _give_up)
        replays = (incidents.what_if("incident.btb", code, rerun=tool, live=MODEL) for code in (OLD_AGENT, FIXED_AGENT))
        return [replayed.effect("refund").arguments["cents"] for replayed in replays]


def work_the_incident(deployment: Deployment, run_ids: Sequence[str]) -> Story:
    """Only these runs count, since the demo may have been run before."""
    tenant = deployment.settings.own_tenant
    finder = Finder(deployment, tenant, purpose="the demo")
    key = StreamKey(tenant, finder.search([COMPLAINT], RunFilter(agent="refunds"), 1).hits[0]["run_id"])
    verified = deployment.reader.verify(key)
    history = History(verified.graph)
    refund = next(call for call in history.calls if call.is_effect)
    cents = str(refund.arguments["cents"])
    diagnosis = diagnose(history, verified.findings, step=refund.step, value=cents)
    exposure = exposure_at(history, step_named(verified.graph, diagnosis.suspects[0].event), cents)
    exposed = [run for run in exposed_runs(finder, exposure, verified.graph) if run["run_id"] in run_ids]
    tool = diagnosis.suspects[0].name
    keys = [StreamKey(tenant, run_id) for run_id in run_ids]
    deployment.journal.log_access(keys, "replay", "the demo")
    plan = Plan(mode="logical", function=FIXED_AGENT, rerun=[tool], live=[MODEL], quiet=True)
    with deployment.warehouse() as warehouse:
        terms = Terms(expected=runs_where(warehouse, tenant, MAY_CHANGE))
    gate = run_gate(deployment, keys, plan, terms, jobs=2)
    keep_gate(deployment, gate)
    return Story(
        run_id=key.run_id,
        refund=refund,
        diagnosis=diagnosis,
        exposure=exposure.title,
        exposed=exposed,
        gate=gate,
        refunded=_as_a_test_sees_it(verified, tool),
    )
