"""Makes the tools of LangChain and LangGraph into boundaries. Their own hook would have to be passed by the author."""

import re
from collections.abc import Mapping
from typing import Any, Final

from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import through, through_async, tool_scope
from backtrail.producers.port.functions import framework_call
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current_replay, process
from backtrail.producers.redaction.secret_names import is_secret_name

# What LangGraph itself puts into a run's configuration, and the ids that say whose run it is.
_NOT_A_SETTING: Final = re.compile(r"__|checkpoint_|(?:thread|run)_id$")


def _configured(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.get("configurable", {}).items() if not _NOT_A_SETTING.match(name)}


def _injected(given: Any, asked: Any) -> dict[str, Any]:
    """A `ToolRuntime` stands for the state and the context that it holds."""
    found: dict[str, Any] = {}
    for name in given.keys() - asked.keys() if isinstance(given, dict) else ():
        is_a_runtime = type(value := given[name]).__name__ == "ToolRuntime"
        found |= {"state": value.state, "context": value.context} if is_a_runtime else {name: value}
    return {name: found[name] for name in sorted(found) if not (is_secret_name(name) or name.endswith("call_id"))}


def patch(module: Any) -> None:
    def describe(tool: Any, given: Any, options: dict[str, Any]) -> ToolCall:
        arguments = tool._filter_injected_args(given) if isinstance(given, dict) else given
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
        call = framework_call(tool.name, arguments, options.get("tool_call_id"), function=function)
        validator = tool.args_schema if isinstance(tool.args_schema, type) else None
        context = _configured(options.get("config") or {})
        call = call._replace(holder=tool, validator=validator, injected=_injected(given, arguments))
        return call._replace(context=context, context_is_its_own=bool(context))

    def as_output(tool: Any, value: Any, options: dict[str, Any]) -> Any:
        """An override or a double gives what the tool's function would, and the framework expects a message."""
        if current_replay() is None:
            return value
        return module._format_output(value, None, options.get("tool_call_id"), tool.name, "success")

    if not hasattr(module.BaseTool, "_filter_injected_args"):
        if process.replays_an_older_run:
            raise AttributeError("langchain-core 1 is needed")
        return  # an earlier version's tools are found as any function is, or else their own calls are recorded

    @replace(module.BaseTool, "run")
    def _(run: Function) -> Function:
        def captured(self: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
            if (scope := tool_scope()) is None:
                return run(self, tool_input, *args, **options)
            call = describe(self, tool_input, options)
            return as_output(
                self, through(scope, call, lambda _: run(self, tool_input, *args, **options)).value, options
            )

        return captured

    @replace(module.BaseTool, "arun")
    def _(run: Function) -> Function:
        async def captured(self: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
            if (scope := tool_scope()) is None:
                return await run(self, tool_input, *args, **options)
            call = describe(self, tool_input, options)
            crossed = await through_async(scope, call, lambda _: run(self, tool_input, *args, **options))
            return as_output(self, crossed.value, options)

        return captured


INTEGRATION: Final = Integration(
    name="langchain",
    versions="langchain-core 1",
    is_in_version_1=True,
    patches={"langchain_core.tools.base": patch},
    stamped_types=["langchain_core.messages."],
)
