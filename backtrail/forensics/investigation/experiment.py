"""Tests where a run went wrong: forks it at its model calls, lets the live model go on, and checks how each fork ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from backtrail.common.progress import progress
from backtrail.errors import InputError
from backtrail.evidence.steps import Step, steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.bisection import CONFIDENCE, Bisection, Tally
from backtrail.replay.host.forks import ForkServers
from backtrail.replay.host.runner import Experiment
from backtrail.replay.plan import Plan

_MAX_SAMPLES: Final = 1000
_MAX_UNKNOWN_IN_A_ROW: Final = 12


@dataclass(frozen=True)
class Trial:
    step: Step | None  # after which failure is settled; None if the trial was inconclusive
    summary: str
    forks: Sequence[dict[str, Any]] = ()
    live_calls: int = 0
    unknown: int = 0  # forks whose ending could not be judged

    def describe(self) -> dict[str, Any]:
        result = "found" if self.step else "inconclusive"
        return {**vars(self), "result": result, "step": self.step and self.step.number}


def _rate(tally: Tally) -> str:
    low, high = tally.interval()
    return f"{tally.passed} of {tally.samples} passed ({low:.0%} to {high:.0%})"


def _why_unknown(experiment: Experiment) -> str:
    observed = experiment.observed
    if observed.check_error:
        return f"the check raised {observed.check_error}"
    if observed.stopped:
        return f"{observed.stopped.message}; answer it with --live, --rerun or --double"
    return ([blocked.attempt for blocked in observed.blocked] or observed.missing or ["it did not end"])[0]


def run_trial(replay: Callable[..., Experiment], verified: Verification, plan: Plan, budget: int) -> Trial:
    """`budget` is of calls to the live model, and is never exceeded."""
    steps = steps_of(verified.graph)
    models = [step for step in steps if step.kind == "model"]
    if not models:
        return Trial(None, "The run called no model, so there is nothing to sample.")
    starts = [*(step.number for step in models), len(steps) + 1]
    search, spent, unknown = Bisection(len(models)), 0, list[bool]()
    fork: int | None = len(models)
    with ForkServers() as servers, progress("sampling", "live calls", budget) as advance:
        while fork is not None and spent < budget and len(unknown) < _MAX_SAMPLES:
            forked = plan.model_copy(update={"fork_at": starts[fork], "max_live_calls": budget - spent})
            experiment = replay(verified, forked, servers=servers)
            passed, calls = experiment.observed.passed, experiment.observed.live_model_calls
            spent += calls
            advance(calls)
            if not unknown and passed is None:
                raise InputError(f"the run itself cannot be judged: {_why_unknown(experiment)}")
            if not unknown and passed:
                return Trial(
                    None, "The run itself passes the check, so there is no failure to explain.", live_calls=spent
                )
            unknown.append(passed is None)
            if passed is not None:
                search.add(fork, passed)
            elif sum(unknown[-_MAX_UNKNOWN_IN_A_ROW:]) == _MAX_UNKNOWN_IN_A_ROW:
                break
            fork = search.next_fork()
    forks = [
        {"step": starts[at], **tally._asdict(), "interval": tally.interval()}
        for at, tally in sorted(search.tallies.items())
    ]
    trial = partial(Trial, forks=forks, live_calls=spent, unknown=sum(unknown))
    call, odds = search.leader()
    if call is not None and odds >= CONFIDENCE:
        before, after = search.pooled(range(call + 1)), search.pooled(range(call + 1, len(starts)))
        return trial(
            models[call],
            f"With the live model from this step or earlier, {_rate(before)}. With this answer kept, {_rate(after)}.",
        )
    if odds >= CONFIDENCE:
        return trial(None, f"Where the run is forked makes no difference: {_rate(search.pooled(range(len(starts))))}.")
    if spent < budget and unknown[-1]:
        return trial(None, f"The forks could not be judged: {_why_unknown(experiment)}.")
    leading = "no step stands out" if call is None else f"step {models[call].number} leads, but is not certain"
    return trial(None, f"The budget ran out, and {leading}. Raise --budget.")
