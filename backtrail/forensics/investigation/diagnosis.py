"""Names the earliest wrong step of a run: by its values, by contrast with good runs, and by experiment."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.evidence.steps import Step
from backtrail.forensics.causes.by_signs import odd_values, suspects_for_call, suspects_in_run
from backtrail.forensics.causes.by_values import hidden_failures, suspects_for_value
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.contrast import Profile, contrast
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.knowledge import Known
from backtrail.forensics.causes.matching import Needle
from backtrail.forensics.causes.origins import Origin, origins_of, origins_of_value, trace, values_of
from backtrail.forensics.causes.suspects import Suspect, Weight, ranked
from backtrail.forensics.investigation.experiment import Trial
from backtrail.forensics.reports.explain import kind_in_words
from backtrail.schemas.findings import Finding

MAX_SUSPECTS: Final = 10
_CAUSES: Final = {
    "input": "what the user or the task said",
    "data": "the data that a tool returned",
    "tool": "a call that failed",
    "model": "the model",
    "code": "the agent's code",
    "release": "the release",
}
_PLACES: Final = {"TASK": "the task", "OUTCOME": "the ending"}


@dataclass(frozen=True)
class Diagnosis:
    run_id: str
    suspects: Sequence[Suspect]
    compared_with: Sequence[str] = ()
    trial: Trial | None = None

    @property
    def is_inconclusive(self) -> bool:
        """A diagnosis concludes only if its first suspect is shown. If an experiment was asked for, that alone decides."""
        if self.trial:
            return self.trial.step is None
        return not (self.suspects and self.suspects[0].shown)

    def label_of(self, suspect: Suspect) -> str:
        """How far a report may stand behind a suspect that was not tested."""
        if not suspect.shown:
            return "A guess"
        return "Most likely" if suspect is self.suspects[0] and not self.trial else "With evidence"

    def place_of(self, suspect: Suspect) -> str:
        """Such as `step 4, the data that a tool returned`."""
        turn = "" if suspect.run_id == self.run_id else f" of the earlier turn {suspect.run_id[:12]}"
        place = f"step {suspect.step}" if suspect.step else suspect.place
        return f"{place}{turn}, {_CAUSES[suspect.cause]}"

    def describe(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "result": "inconclusive" if self.is_inconclusive else "tested" if self.trial else "observed",
            "suspects": [suspect.describe() for suspect in self.suspects],
            "compared_with": self.compared_with,
            "experiment": self.trial and self.trial.describe(),
        }


def locate(history: History, step: Step | None, value: str) -> tuple[Call | None, list[Origin]]:
    """The call that used a value, and where the value came from. With no step, side effects are looked at first."""
    if not value.strip():
        raise InputError("the value is empty")
    needle = Needle(value)
    calls = [call for call in history.calls if (call.step.number == step.number if step else call.is_effect)]
    for call in calls:
        if origins := origins_of_value(history, call, needle):
            return call, origins
    near = [*values_of(history, step), *history.at(step.end)] if step else history.before()
    here = next((sighting for sighting in near if needle.span_in(sighting.value)), None)
    if here is None:
        if step is None:
            raise InputError(f"the run does not hold {value!r}; whole words and numbers are matched")
        raise InputError(
            f"step {step.number} does not hold {value!r}; `backtrail why --step {step.number}` lists its values"
        )
    here = here._replace(value=here.value if needle.equals(here.value) else value)
    known = history.before(here.event) if step else Known.of([])
    return history.call_at.get(step.number) if step else None, [trace(known, here)]


def _observed(history: History, findings: Sequence[Finding], step: Step | None, value: str | None) -> Iterator[Suspect]:
    if value is not None:
        call, origins = locate(history, step, value)
        effect = call.step.number if call and call.is_effect else None
        found = [suspect for origin in origins for suspect in suspects_for_value(history, origin, call)]
        hidden = list(hidden_failures(history, call))
        if any(suspect.shown and suspect.cause in ("input", "data", "release") for suspect in found):
            # The value has a source, so a failure that merely came before it is beside the point.
            hidden = [dataclasses.replace(suspect, weight=Weight.DOUBTFUL, shown=False) for suspect in hidden]
        for suspect in (*found, *hidden):
            yield dataclasses.replace(suspect, effect_step=effect)
    elif step and (call := history.call_at.get(step.number)):
        yield from hidden_failures(history, call)
        yield from suspects_for_call(history, call)
        for altered in (origin for origin in origins_of(history, step) if origin.is_altered):
            yield from suspects_for_value(history, altered, call)
    elif step:
        yield Suspect(
            history.run_id, step.start.id, step.number, "model", "The model gave this answer.", Weight.DECISION
        )
        yield from odd_values(history, origins_of(history, step), None)
    else:
        yield from suspects_in_run(history, findings)


def _with_contrast(
    observed: Sequence[Suspect], compared: Sequence[Suspect], focus: Step | None, is_of_a_value: bool
) -> list[Suspect]:
    """Contrast can clear a decision. Where a wrong value has been named, it adds weight only to that value's sources."""
    cleared = {suspect.event: suspect for suspect in compared if suspect.weight == Weight.CLEARED}
    kept = [cleared.get(s.event, s) if s.weight <= Weight.DOUBTFUL and not is_of_a_value else s for s in observed]
    sources = {suspect.event for suspect in observed if suspect.weight >= Weight.DOUBTFUL}
    for suspect in (suspect for suspect in compared if not focus or (suspect.step or 0) <= focus.number):
        is_beside_the_point = is_of_a_value and suspect.event not in sources
        kept.append(
            dataclasses.replace(suspect, weight=min(suspect.weight, Weight.DECISION))
            if is_beside_the_point
            else suspect
        )
    return kept


def _described(history: History, suspect: Suspect) -> Suspect:
    """Adds the suspect's tool and place. Where part of the run cannot be read, a value may have entered there unseen."""
    turn = history.turn_named(suspect.run_id)
    call, event = turn.call_at.get(suspect.step or 0), turn.graph.by_id[suspect.event]
    reason = suspect.reason
    if suspect.shown and history.lacks_payloads:
        reason += " Part of the run is not kept, so the fault may have entered there."
    return dataclasses.replace(
        suspect,
        name=suspect.name or (call.name if call else ""),
        place=_PLACES.get(event.kind) or f"the {kind_in_words(event).lower()} {event.body.name}".strip(),
        reason=reason,
        shown=suspect.shown and not history.lacks_payloads,
    )


def diagnose(
    history: History,
    findings: Sequence[Finding] = (),
    *,
    step: Step | None = None,
    value: str | None = None,
    good: Sequence[Profile] = (),
) -> Diagnosis:
    """Diagnoses a run from observations alone, with no experiment."""
    peers, compared = contrast(history, good) if good else ([], [])
    suspects = _with_contrast(list(_observed(history, findings, step, value)), compared, step, value is not None)
    described = [_described(history, suspect) for suspect in ranked(suspects)[:MAX_SUSPECTS]]
    return Diagnosis(history.run_id, described, [peer.run_id for peer in peers])


def with_trial(diagnosis: Diagnosis, trial: Trial) -> Diagnosis:
    suspects = list(diagnosis.suspects)
    if step := trial.step:
        suspects.append(
            Suspect(
                diagnosis.run_id,
                step.start.id,
                step.number,
                "model",
                trial.summary,
                Weight.TESTED,
                tested=True,
                shown=True,
            )
        )
    return dataclasses.replace(diagnosis, suspects=ranked(suspects)[:MAX_SUSPECTS], trial=trial)
