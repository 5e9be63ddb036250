"""Gives each of trio's tasks a lane, and notes that an agent was called under trio, so that its replay is too."""

from typing import Any, Final

from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.scope import CURRENT, current, lane_for, process
from backtrail.schemas.bodies import CANCELLED


def _patch(module: Any) -> None:
    def running() -> str:
        return "trio" if module.lowlevel.in_trio_run() else ""

    process.event_loop = running

    @replace(module._core._run.Runner, "spawn_impl")
    def _(spawn: Function) -> Function:
        def laned(self: Any, function: Any, *args: Any, **options: Any) -> Any:
            task, scope = spawn(self, function, *args, **options), current()
            is_trios_own = getattr(function, "__module__", "").startswith("trio._core")
            if scope and not (is_trios_own or options.get("system_task")):
                task.context.run(CURRENT.set, scope._replace(lane=lane_for(scope, function)))
            return task

        return laned


INTEGRATION: Final = Integration(
    name="trio", versions="trio 0.29 or later", patches={"trio": _patch}, endings={"trio:Cancelled": CANCELLED}
)
