"""What somebody says is wrong with a stored run, and the diagnosis that the rest of the store helps to make of it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from backtrail.errors import InputError
from backtrail.evidence.steps import Step, step_named
from backtrail.forensics.causes.chains import Tracer
from backtrail.forensics.causes.encounters import Exposure
from backtrail.forensics.causes.exposure import exposure_at, exposure_of
from backtrail.forensics.causes.history import History
from backtrail.forensics.investigation.context import good_runs, other_runs
from backtrail.forensics.investigation.diagnosis import Diagnosis, diagnose
from backtrail.forensics.investigation.writers import Writers
from backtrail.forensics.search.finder import Finder
from backtrail.schemas.findings import Finding


class Complaint(NamedTuple):
    step: str | None = None  # its number, or the id of one of its events
    value: str | None = None
    good: str | None = None  # the score of the runs to compare with

    def step_in(self, history: History) -> Step | None:
        return None if self.step is None else step_named(history.graph, self.step)

    @property
    def as_options(self) -> list[str]:
        return [word for name, given in self._asdict().items() if given is not None for word in (f"--{name}", given)]


def diagnose_stored(finder: Finder, history: History, findings: Sequence[Finding], complaint: Complaint) -> Diagnosis:
    """`finder` is held to the run's tenant."""
    return diagnose(
        history,
        findings,
        step=complaint.step_in(history),
        value=complaint.value,
        good=() if complaint.good is None else good_runs(finder, history, complaint.good),
        others=partial(other_runs, finder, history),
        store=Writers(finder),
    )


def fault_at(finder: Finder, history: History, step: str, value: str | None) -> Exposure:
    return exposure_at(history, step_named(history.graph, step), value, Tracer(Writers(finder)))


def fault_of(diagnosis: Diagnosis, place: int = 0) -> Exposure:
    """That of the suspect in this place."""
    if not 0 <= place < len(diagnosis.suspects):
        raise InputError("the diagnosis has no such suspect; say what is wrong with --step and --value")
    return exposure_of(diagnosis.suspects[place])
