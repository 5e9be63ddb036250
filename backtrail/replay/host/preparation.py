"""Completes a plan from the settings, and refuses one that does not fit its run."""

import os
from collections.abc import Sequence
from pathlib import Path

from backtrail.errors import InputError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.producers.node.protocol import check_the_version, is_node, names_a_script
from backtrail.replay.plan import MODEL, Plan
from backtrail.schemas.bodies import BOUNDARY_ROLES, DECLARED, NODE, OBSERVED, Task, ToolAction
from backtrail.schemas.keys import StreamKey
from backtrail.settings import Settings


def completed(plan: Plan, settings: Settings, record: StreamKey) -> Plan:
    from_settings = {
        name: list(getattr(settings, name))
        for name in ("redact_fields", "redact_env", "release_files", "effects", "tools", "disabled_integrations")
    }
    writable = [os.path.abspath(path) for path in plan.allow_write]
    return plan.model_copy(
        update={
            **from_settings,
            "redact_hook": settings.redact_hook,
            "record_id": record.run_id,
            "allow_write": writable,
        }
    )


def runs_node(plan: Plan) -> bool:
    return is_node(plan.command) or names_a_script(plan.function)


def _check_the_language(plan: Plan, task: Task) -> None:
    if runs_node(plan) != (NODE in task.captured):
        raise InputError(
            "this run is a Node.js program's, so give `-- node agent.ts`, or `--agent FILE.ts:FUNCTION`"
            if NODE in task.captured
            else "this run is a Python program's, so Node.js cannot replay it"
        )
    if runs_node(plan):
        if plan.mode != "logical" or (plan.command and task.entry != "command"):
            raise InputError("this run is a Node.js service's, so give its function: `--agent FILE.ts:FUNCTION`")
        check_the_version(plan.command[0] if plan.command else "node")


def check_plan(plan: Plan, graph: Lineage, steps: Sequence[Step]) -> None:
    if plan.mode != "artifact" and graph.task and graph.task.body.source == "native":
        _check_the_language(plan, graph.task.body)
    effects = {event.body.name for event in graph.of(ToolAction) if event.body.effect == DECLARED} | set(plan.effects)
    effects |= {step.name for step in steps if step.effect == OBSERVED and step.role not in BOUNDARY_ROLES}
    if refused := sorted(effects & set(plan.live)):
        raise InputError(f"{refused[0]} is a side effect, and never runs live in a replay; route it to a --double")
    if twice := sorted({*plan.rerun} & {*plan.live, *plan.doubles}):
        raise InputError(f"{twice[0]} cannot both be run again on its recording and be live or doubled")
    if (refused := sorted(effects & set(plan.rerun))) and (plan.live or not plan.sandbox):
        raise InputError(
            f"{refused[0]} is a side effect, so it is run again only while the kernel bars the network; "
            "leave out --live and --no-sandbox, or route it to a --double"
        )
    if plan.fork_at is not None and not (MODEL in plan.live and 1 <= plan.fork_at <= len(steps) + 1):
        raise InputError(f"--fork-at needs --live model, and a step from 1 to {len(steps) + 1}")
    if beyond := [name for name in plan.overrides if name.isdecimal() and not 1 <= int(name) <= len(steps)]:
        raise InputError(f"the run has no step {beyond[0]}; `backtrail show` numbers its {len(steps)} steps")
    for step in steps:
        body = plan.overrides.get(str(step.number), plan.overrides.get(MODEL))
        if (
            step.kind == "model"
            and isinstance(body, str)
            and not body.lstrip().startswith(("{", "[", "data:", "event:"))
        ):
            raise InputError(f"step {step.number} is a model call, so its override must be a whole response body")
    if plan.mode == "logical" and plan.function and graph.task and graph.task.body.entry == "command":
        raise InputError(
            "this run is a whole program's, so give a command such as `-- python agent.py`, not a function"
        )


def create_writable(plan: Plan) -> None:
    """The kernel can allow only what exists, and on a fresh checkout a log file does not."""
    for path in (path for path in plan.allow_write if not os.path.exists(path)):
        if not (os.path.splitext(path)[1] and os.path.isdir(os.path.dirname(path))):
            raise InputError(f"--allow-write {path}: no such file or folder")
        Path(path).touch()
