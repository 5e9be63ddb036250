"""A verified run as JSON, for `--json` and the console's API. It holds no payloads."""

from pydantic import BaseModel

from backtrail.evidence.description import description_of
from backtrail.evidence.verification import Verification
from backtrail.schemas.bodies import Task


class FindingModel(BaseModel):
    id: str
    code: str
    severity: str
    detail: str
    remedy: str
    events: list[str]


class RunSummary(BaseModel):
    run_id: str
    tenant: str
    state: str
    erased: bool
    held: bool
    agent: str
    release: str
    release_name: str
    session: str
    labels: dict[str, str]
    manifest: str
    intact: bool
    signed: bool
    complete: bool
    completeness: float
    findings: list[FindingModel]


def summarise(verified: Verification) -> RunSummary:
    evidence, task = verified.evidence, verified.graph.task.body if verified.graph.task else Task()
    about = description_of(verified.graph)
    return RunSummary(
        run_id=evidence.key.run_id,
        tenant=evidence.key.tenant,
        state=verified.state,
        erased=evidence.erased,
        held=evidence.held,
        agent=task.name,
        release=task.release,
        release_name=task.release_name,
        session=about.session,
        labels=dict(about.labels),
        manifest=evidence.seal.sha256 if evidence.seal else "",
        intact=verified.intact,
        signed=verified.signed,
        complete=verified.complete,
        completeness=verified.assessment.completeness,
        findings=[FindingModel(**finding.describe(evidence.key)) for finding in verified.findings],
    )
