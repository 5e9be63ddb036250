"""Makes the function tools of the OpenAI Agents SDK into boundaries. Its own hooks can only observe."""

import sys
from typing import Any, Final

from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import tool_scope
from backtrail.producers.port.functions import framework_call
from backtrail.producers.tool_finding.tool_state import through_with_context
from backtrail.schemas.loose_json import parse


def patch(module: Any) -> None:
    tools = sys.modules["agents.tool"]
    result_type = tools._FunctionToolInvocationResult

    def wrap(invoke: Function) -> Function:
        async def captured(*, function_tool: Any, context: Any, arguments: str, **more: Any) -> Any:
            if (scope := tool_scope()) is None:
                return await invoke(function_tool=function_tool, context=context, arguments=arguments, **more)

            async def run() -> Any:
                result = await invoke(function_tool=function_tool, context=context, arguments=arguments, **more)
                return result if result.is_sdk_generated_error else result.output

            named = parse(arguments.encode("utf-8", "replace")) or arguments or {}
            call = framework_call(
                function_tool.name, named, context.tool_call_id, schema=function_tool.params_json_schema
            )._replace(function=getattr(function_tool, "__wrapped__", None), context=context.context)
            output = await through_with_context(scope, call, run)
            return output if isinstance(output, result_type) else result_type(output)

        return captured

    replace(tools, "_invoke_function_tool_with_metadata")(wrap)
    replace(module, "_invoke_function_tool_with_metadata")(wrap)


INTEGRATION: Final = Integration(
    name="openai_agents",
    versions="openai-agents 0.28 to 0.30",
    is_in_version_1=True,
    patches={"agents.run_internal.tool_execution": patch},
    stamped_types=["agents."],
)
