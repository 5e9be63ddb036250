"""Runs a gate that rehearses its sessions."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from backtrail.common.progress import progress
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.forensics.evaluating.definition import Result
from backtrail.forensics.evaluating.runners import Runner, load_runner
from backtrail.forensics.gating.gate import Gate, Terms, stored_releases
from backtrail.forensics.gating.rehearsing.conduct import Rules
from backtrail.forensics.gating.rehearsing.director import Director
from backtrail.forensics.gating.rehearsing.loans import Loans
from backtrail.forensics.gating.rehearsing.model_relay import ModelRelay
from backtrail.forensics.gating.rehearsing.scripts import Script, Scripts, agent_of
from backtrail.forensics.gating.rehearsing.sides import ReleasedCode, Side
from backtrail.forensics.gating.rehearsing.summing import Summing
from backtrail.forensics.gating.rehearsing.takes import Take, Taker
from backtrail.forensics.gating.rehearsing.trial import Case, Trial
from backtrail.forensics.gating.study import Study
from backtrail.queries.scoring import keys_meeting
from backtrail.recorded_run import RecordedRun
from backtrail.replay.plan import MODEL, Plan, Rehearsal
from backtrail.schemas.bodies import ToolAction
from backtrail.schemas.keys import StreamKey
from backtrail.stream_processors.pricing import Pricer

log = logging.getLogger("backtrail")


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What the operator asks of such a gate, beyond a replay's plan and any gate's terms."""

    functions: Mapping[str, str]
    controls: Mapping[str, str] = field(default_factory=dict)
    may_share_a_prompt: bool = False
    models: Mapping[str, str] = field(default_factory=dict)
    evaluators: Sequence[str] = ()
    ignore: Sequence[str] = ()
    borrow: Sequence[str] = ()
    samples: int = 1
    per_minute: int | None = None
    max_cost: float | None = None
    jobs: int = 1
    purpose: str = ""
    has_a_store: bool = True

    @property
    def has_a_control(self) -> bool:
        return bool(self.controls) or self.samples > 1


def _check(scripts: Scripts, plan: Plan, asked: Asked) -> None:
    runs = [run for script in scripts.each for run in (*script.turns, *script.called)]
    agents, tools = set(map(agent_of, runs)), {call.body.name for run in runs for call in run.graph.of(ToolAction)}
    if strangers := sorted({*asked.functions, *asked.controls} - agents - {""}):
        raise InputError(f"no run here is of an agent named {strangers[0]}; they are of {', '.join(sorted(agents))}")
    if asked.controls and (odd := sorted({*asked.functions} ^ {*asked.controls})):
        raise InputError(f"--agent and --control must name the same agents, and only one names {odd[0] or 'none'}")
    if plan.command and any(script.turns[1:] for script in scripts.each):
        raise InputError("--sessions runs a session's turns in one process, so it needs --agent MODULE:FUNCTION")
    if steps := [name for name in plan.overrides if name.isdecimal()]:
        raise InputError(f"with a live model the steps vary, so --override needs a tool's name, and not {steps[0]}")
    for item in (item for item in asked.ignore if not any(item.startswith(f"{tool}.") for tool in tools)):
        log.warning("--ignore %s names no tool that these runs called; it takes TOOL.ARGUMENT", item)


def _together(results: Sequence[Result]) -> Result:
    """Of one session's runs. A failure on any of them stands for all."""
    values = [each.value for each in results if each.value is not None]
    failed = next((each for each in results if each.has_failed), None)
    return failed or (Result(fmean(values)) if values else results[0])


class _Drawing:
    """Rehearsals and their reading run on threads. Evaluators run on the caller's."""

    def __init__(self, director: Director, taker: Taker, relay: ModelRelay, sides: Sequence[Side], jobs: int) -> None:
        self._director, self._taker, self._relay, self._sides, self._jobs = director, taker, relay, sides, jobs
        self.scripts: dict[Case, Script] = {}
        self.evaluators: dict[Runner, Collection[StreamKey] | None] = {}  # each with the runs that its `where` leaves

    def _scored(self, take: Take, views: Sequence[RecordedRun]) -> Take:
        for runner, keys in self.evaluators.items() if take.is_whole else ():
            own = [view for view in views if keys is None or StreamKey(view.tenant, view.id) in keys]
            groups = ([views] if runner.terms.of == "session" else [[view] for view in own]) if own else []
            if results := [
                runner.evaluate(group) for group in groups if not (runner.sends_to and self._relay.is_capped)
            ]:
                take.scores[runner.terms.name] = _together(results)
                self._relay.charge(sum(each.cost_usd or 0 for each in results))
        return take

    def _rehearse(self, side: Side, script: Script, number: int) -> tuple[Take, list[RecordedRun]] | None:
        if self._relay.is_capped or self._relay.is_stopping:
            return None
        return self._taker.of_a_rehearsal(
            self._director.rehearse(side, script, number), is_a_control=side is not self._sides[0]
        )

    def _takes(self, cases: Sequence[Case], size: int) -> Iterator[tuple[Case, Side, int, Take]]:
        wanted = [(case, side, len(case.candidate) + n) for case in cases for n in range(size) for side in self._sides]
        with progress("rehearsing", "sessions", len(wanted)) as advance, ThreadPoolExecutor(self._jobs) as pool:
            running = {
                pool.submit(self._rehearse, side, self.scripts[case], n): (case, side, n) for case, side, n in wanted
            }
            try:
                for done in as_completed(running):
                    case, side, number = running.pop(done)
                    if (taken := done.result()) and (taken[0].is_whole or not self._relay.is_capped):
                        yield case, side, number, self._scored(*taken)
                    advance(1)
            except BaseException:
                self._relay.is_stopping = True
                raise

    def draw(self, cases: Sequence[Case], size: int) -> None:
        """Where the cap cut a round short, the takes that it lacks are unknown."""
        is_first = {case: not case.candidate for case in cases}
        taken = {(case, side, number): take for case, side, number, take in self._takes(cases, size)}
        for case in cases:
            numbers = range(len(case.candidate), len(case.candidate) + size)
            for side, takes in zip(self._sides, (case.candidate, case.control), strict=False):
                takes += [taken.get((case, side, n)) or Take(doubt="--max-cost was reached") for n in numbers]
            if is_first[case]:  # only a rehearsal shows which tables keep the conversation
                tables = sorted({name for take in (*case.candidate, *case.control) for name in take.history_tables})
                case.recording, views = self._taker.of_the_recording(self.scripts[case], self._sides[0], tables)
                if len(self._sides) == 1:
                    self._scored(case.recording, views)


def _runs_for(deployment: Deployment, runner: Runner, scripts: Scripts, asked: Asked) -> Collection[StreamKey] | None:
    keys = [key for script in scripts.each for key in script.keys]
    if runner.sends_to and asked.has_a_store:
        deployment.journal.log_listing(
            keys, "judge", "; ".join(filter(None, (asked.purpose, f"sent to {runner.sends_to}")))
        )
    if not (runner.terms.where and asked.has_a_store):
        return None
    with deployment.warehouse() as warehouse:
        return set(keys_meeting(warehouse, deployment.settings.tenant, [runner.terms.where], keys))


def _assumptions(asked: Asked, cases: Sequence[Case], sides: Sequence[Side]) -> Iterator[str]:
    yield from (f"{item} was ignored" for item in asked.ignore)
    yield from (f"the candidate asked {new} in place of {old or 'its own model'}" for old, new in asked.models.items())
    if sides[-1].released:
        yield "the control is each session's own source, with today's packages"
    yield from sorted({text for case in cases for take in case.candidate for text in take.assumed})


def _summed_up(
    deployment: Deployment,
    trial: Trial,
    scripts: Scripts,
    terms: Terms,
    asked: Asked,
    *,
    sides: Sequence[Side],
    relay: ModelRelay,
    is_live: bool,
) -> Gate:
    summing = Summing(trial, scripts.each, asked.samples, has_a_control=asked.has_a_control)
    scores = list(summing.scores())
    comparisons = list(summing.comparisons(terms.expected_errors, [each.name for each in scores if each.is_worse]))
    has_failed = any(each.is_worse for each in scores) or any(
        c.verdict == "changed" and not c.expected for c in comparisons
    )
    options = [option for option, _ in summing.options.most_common()]
    options += ["--samples 4"] * (has_failed and is_live and not asked.has_a_control)
    oddities = summing.oddities()
    options += [f"--samples {max(2 * asked.samples, 8)}"] * (oddities[1] > oddities[0] and not has_failed)
    study = Study(
        oddities=oddities,
        shares_a_new_prompt=summing.shares_a_new_prompt(),
        may_share_a_prompt=asked.may_share_a_prompt,
        sessions=len(scripts.each) if scripts.are_whole_sessions else None,
        noise=summing.noise(),
        scores=scores,
        shifts=list(summing.shifts()),
        usage=summing.usage(),
        cost_usd=relay.spent_usd,
        reused=relay.reused,
        is_capped=relay.is_capped,
        assumptions=list(_assumptions(asked, trial.cases, sides)),
        options=[each for each in dict.fromkeys(options) if not (relay.is_capped and each.startswith("--samples"))],
    )
    takes = [
        (script.keys[0].tenant, take)
        for script, case in zip(scripts.each, trial.cases, strict=True)
        for take in case.candidate
    ]
    documents = {(tenant, document) for tenant, take in takes for document in take.releases}
    changed_tools = sorted({name for _, take in takes for name in take.changed_tools})
    return Gate(comparisons, terms.min_coverage, stored_releases(deployment, documents), changed_tools, study)


def run_rehearsals(deployment: Deployment, scripts: Scripts, plan: Plan, terms: Terms, asked: Asked) -> Gate:
    _check(scripts, plan, asked)
    settings, is_live = deployment.settings, MODEL in plan.live or bool(asked.models)
    plan = plan.model_copy(
        update={"live": [name for name in plan.live if name != MODEL], "known_effects": list(scripts.known_effects)}
    )
    rehearsal = Rehearsal(
        asks_the_model=is_live,
        carries_state=scripts.are_whole_sessions,
        ignore=list(asked.ignore),
        borrow=list(asked.borrow),
    )
    relay = ModelRelay(settings, per_minute=asked.per_minute, max_cost=asked.max_cost)
    loans = Loans(deployment if asked.has_a_store else None, scripts.each, asked.ignore, asked.purpose)
    rules = Rules(asked.ignore, {*scripts.known_effects, *settings.effects}, plan.rerun)
    taker = Taker(rules, deployment.journal.redactor, Pricer(settings.prices), ignores_outcome=terms.ignores_outcome)
    with ExitStack() as stack:
        sides = [Side("candidate", asked.functions, plan.command, models=asked.models)]
        if asked.has_a_control:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="backtrail-control-")))
            released = None if asked.controls else ReleasedCode(deployment, scratch)
            sides.append(Side("control", asked.controls or asked.functions, plan.command, released))
        runners = [stack.enter_context(closing(load_runner(spec, deployment))) for spec in asked.evaluators]
        drawing = _Drawing(
            stack.enter_context(Director(settings, plan, rehearsal, relay, loans)), taker, relay, sides, asked.jobs
        )
        drawing.evaluators = {runner: _runs_for(deployment, runner, scripts, asked) for runner in runners}
        drawing.scripts = {Case(Take(), any(key in terms.expected for key in each.keys)): each for each in scripts.each}
        trial = Trial(list(drawing.scripts), [runner.terms.name for runner in runners])
        if asked.has_a_control:
            trial.run(drawing.draw, asked.samples, lambda: not relay.is_capped)
        else:
            drawing.draw(trial.cases, 1)
    if not relay.is_capped:
        relay.forget()
    return _summed_up(deployment, trial, scripts, terms, asked, sides=sides, relay=relay, is_live=is_live)
