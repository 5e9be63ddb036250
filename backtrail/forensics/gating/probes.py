"""Runs a run's tools in the sandbox, to check one that would otherwise be called the same.

A tool can change through state that its source does not lead to: a table, a client that it is handed, a context. A probe
can only take a verdict away. A tool that raises proves nothing, unless on the run's own source it does not.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.evidence.contents import leaves, spelled
from backtrail.evidence.effect_names import sounds_like_an_effect
from backtrail.evidence.steps import Step, calls_inside, steps_of
from backtrail.forensics.gating.own_source import OwnSource
from backtrail.forensics.gating.times import Clock, without_times
from backtrail.replay.child.sandbox import NETWORK, PROGRAMS, WRITES
from backtrail.replay.host.cohorts import Replayed, replay_each
from backtrail.replay.matching.effects import is_a_librarys_write
from backtrail.replay.plan import Divergence, Effect, Plan, Why
from backtrail.schemas.bodies import NODE
from backtrail.schemas.keys import StreamKey

Finding = tuple[str, str]  # what differs, in words; and the value that it now has


class _Probed(NamedTuple):
    findings: list[Finding]
    release: str
    failures: dict[int, str]  # by their steps, the tools that raised where the original's had not


def results_count(replayed: Replayed) -> bool:
    """In a service, what a tool returns may depend on what earlier runs left in the process, so as a rule they do not.

    But a whole program began afresh, and a package of another version can change the answer of any tool.
    """
    task, changes = replayed.verified.graph.task, replayed.experiment.report.release_changes
    return (task is not None and task.body.entry == "command") or any(each.startswith("packages/") for each in changes)


def _can_be_probed(replayed: Replayed) -> bool:
    """False if the code and the files that it read are the recorded ones, or if the kernel would not hold a tool back."""
    graph, experiment = replayed.verified.graph, replayed.experiment
    may_differ = experiment.report.release_changes or any(r.why is Why.READ_TODAYS for r in experiment.report.reasons)
    # Node.js is itself a program. The package stops any that it would start, and the kernel's other bars pass on to them.
    is_of_node = graph.task is not None and NODE in graph.task.body.captured
    return bool(may_differ) and {NETWORK, WRITES, *[PROGRAMS] * (not is_of_node)} <= set(experiment.observed.sandbox)


def _tools_with_their_calls(replayed: Replayed, plan: Plan) -> Iterator[tuple[Step, list[Step]]]:
    """Not one with a program inside, which would end the replay, nor one that the plan already deals with."""
    graph = replayed.verified.graph
    inside, planned = calls_inside(graph), {*plan.rerun, *plan.doubles, *plan.live, *plan.overrides}

    def calls_within(step: Step) -> list[Step]:
        return [each for inner in inside.get(step.start.id, ()) for each in (inner, *calls_within(inner))]

    for tool in (step for step in steps_of(graph) if step.role == "tool" and step.name not in planned):
        calls = calls_within(tool)
        if all(call.role != "program" for call in calls):
            yield tool, calls


def tools_that_can_be_run(replayed: Replayed, plan: Plan) -> list[str]:
    tools = _tools_with_their_calls(replayed, plan) if _can_be_probed(replayed) else ()
    return sorted({tool.name for tool, _ in tools})


def tools_to_probe(replayed: Replayed, plan: Plan) -> list[str]:
    def is_an_effect(tool: Step, calls: Sequence[Step]) -> bool:
        may_be_one = tool.name in plan.known_effects or sounds_like_an_effect(tool.name)
        return may_be_one or any(c.effect or is_a_librarys_write(replayed.verified.graph, c) for c in (tool, *calls))

    tools = _tools_with_their_calls(replayed, plan) if _can_be_probed(replayed) else ()
    return sorted({tool.name for tool, calls in tools if results_count(replayed) or is_an_effect(tool, calls)})


def _values_of(effect: Effect | None) -> dict[str, str]:
    found = leaves(effect.arguments) if effect else ()
    return {spelled(path): str(value) for path, value in found}


def _beyond_times(found: Divergence, clock: Clock) -> Iterator[Finding]:
    then, now = ("".join(text for change, text in found.words if change != other) for other in ("added", "removed"))
    if not clock.explains(then, now):
        yield found.message, without_times(now)


def _findings(replayed: Replayed) -> Iterator[Finding]:
    graph, observed = replayed.verified.graph, replayed.experiment.observed
    times_s = [event.time_us / 1e6 for event in graph.events]
    clock = Clock(min(times_s), max(times_s) - min(times_s), time.time())
    yield from observed.other_circumstances.items()
    for found in observed.differences if results_count(replayed) else ():
        # A tool that now raises more likely lacks something that production has.
        if found.kind == "observation" and found.step not in observed.tools_that_failed:
            yield from _beyond_times(found, clock)
    # A read that the original never made may only be filling a cache. One that it made otherwise is a change.
    is_stopped_at_a_read = observed.stopped_inside and not observed.stopped_at_effect
    if is_stopped_at_a_read and observed.stopped and observed.stopped.kind == "changed":
        yield from _beyond_times(observed.stopped, clock)
    gone = list(observed.effects_left_out)
    for new in (effect for effect in observed.effects if effect.proposed):
        if old := next((effect for effect in gone if effect.name == new.name), None):
            gone.remove(old)
        then, now = _values_of(old), _values_of(new)
        for path in then | now:
            if not (path in then and path in now and clock.explains(then[path], now[path])):
                what = f"{new.name} is sent another {path}" if old else f"there is a new side effect, {new.name}"
                yield what, without_times(now.get(path, ""))
    has_ended_alike = graph.outcome is not None and observed.ending == graph.outcome.body.ending
    if has_ended_alike and not (observed.stopped or observed.missing or observed.blocked):
        yield from ((f"the side effect {old.name} is left out", "") for old in gone)


def with_tools_run(
    deployment: Deployment, tools: Mapping[StreamKey, Sequence[str]], plan: Plan, jobs: int
) -> Iterator[Replayed]:
    """Those of the runs that could be replayed so. Nothing is live."""
    results = replay_each(
        deployment,
        list(tools),
        lambda verified: plan.harmless(rerun=[*plan.rerun, *tools[verified.graph.key]]),
        jobs=jobs,
        keeps=False,
    )
    return (each for each in results if isinstance(each, Replayed))


def _probe(
    deployment: Deployment, tools: Mapping[StreamKey, Sequence[str]], plan: Plan, jobs: int
) -> dict[StreamKey, _Probed]:
    return {each.verified.graph.key: _probed(each) for each in with_tools_run(deployment, tools, plan, jobs)}


def _probed(replayed: Replayed) -> _Probed:
    graph, observed = replayed.verified.graph, replayed.experiment.observed
    failures = {step.number: step.name for step in steps_of(graph) if step.number in observed.tools_that_failed}
    return _Probed(list(_findings(replayed)), replayed.experiment.report.release, failures)


def _new_failures(
    own_source: OwnSource, probed: Mapping[StreamKey, _Probed], tools: Mapping[StreamKey, Sequence[str]]
) -> dict[StreamKey, str]:
    """A tool may raise for want of something that production has. One run stands for all of its release that fail alike."""
    groups, found = defaultdict[object, list[StreamKey]](list), dict[StreamKey, str]()
    for key in (key for key in probed if probed[key].failures):
        groups[probed[key].release, frozenset(probed[key].failures.values())].append(key)
    for first, *others in groups.values():
        then = own_source.replayed(first, tools[first])
        returned = then.experiment.observed.tools_that_returned if then else ()
        new = [name for step, name in probed[first].failures.items() if step in returned]
        if new:
            found |= dict.fromkeys((first, *others), f"{new[0]} raises, and in the recorded release it does not")
    return found


def doubts_from_probes(
    deployment: Deployment, own_source: OwnSource, tools: Mapping[StreamKey, Sequence[str]], plan: Plan, *, jobs: int
) -> dict[StreamKey, str]:
    """A difference counts only if a second probe finds the very same, since a tool may draw ids."""
    first = _probe(deployment, tools, plan, jobs) if tools else {}
    found = _new_failures(own_source, first, tools)
    again = {key: tools[key] for key in first if first[key].findings and key not in found}
    for key, second in _probe(deployment, again, plan, jobs).items() if again else ():
        if what := next((finding[0] for finding in second.findings if finding in first[key].findings), ""):
            found[key] = what
    flags = {key: " ".join(f"--rerun {name}" for name in tools[key]) for key in found}
    return {
        key: f"when its tools are run, {what}; pass {flags[key]} to see it, or --trust-tools"
        for key, what in found.items()
    }
