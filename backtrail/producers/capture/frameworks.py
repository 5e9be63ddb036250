"""Makes the tools of LangGraph and LangChain, the OpenAI Agents SDK and Pydantic AI into boundaries.

Each framework's hook must be passed by the agent's author, so the method that it wraps is patched instead. What the
framework injects (state, context, dependencies) is left out of the arguments: it is not what the model asked for.
"""

import sys
from typing import Any

from backtrail.producers.boundary import through, through_async, tool_scope
from backtrail.producers.capture.patching import Function, replace
from backtrail.producers.gateway import ToolCall
from backtrail.producers.identity import content_sha256
from backtrail.producers.tools import source_version
from backtrail.schemas.model_calls import parse


def _call(name: str, arguments: Any, call_id: Any, function: Any, schema: Any = None) -> ToolCall:
    version = source_version(function) if function else content_sha256(schema)[:16] if schema else ""
    named = arguments if isinstance(arguments, dict) else {"input": arguments}
    return ToolCall(name, named, version=version, call_id=str(call_id or ""))


def patch_langchain(module: Any) -> None:
    def describe(tool: Any, given: Any, options: dict[str, Any]) -> ToolCall:
        arguments = tool._filter_injected_args(given) if isinstance(given, dict) else given
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or type(tool)._run
        return _call(tool.name, arguments, options.get("tool_call_id"), function)

    if not hasattr(module.BaseTool, "_filter_injected_args"):
        raise AttributeError("langchain-core 1 is needed")

    @replace(module.BaseTool, "run")
    def _(run: Function) -> Function:
        def captured(self: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
            if (scope := tool_scope()) is None:
                return run(self, tool_input, *args, **options)
            call = describe(self, tool_input, options)
            return through(scope, call, lambda _: run(self, tool_input, *args, **options)).value

        return captured

    @replace(module.BaseTool, "arun")
    def _(run: Function) -> Function:
        async def captured(self: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
            if (scope := tool_scope()) is None:
                return await run(self, tool_input, *args, **options)
            call = describe(self, tool_input, options)
            return (await through_async(scope, call, lambda _: run(self, tool_input, *args, **options))).value

        return captured


def patch_agents_sdk(module: Any) -> None:
    tools = sys.modules["agents.tool"]
    result_type = tools._FunctionToolInvocationResult

    def wrap(invoke: Function) -> Function:
        async def captured(*, function_tool: Any, context: Any, arguments: str) -> Any:
            if (scope := tool_scope()) is None:
                return await invoke(function_tool=function_tool, context=context, arguments=arguments)

            async def run(_: object) -> Any:
                result = await invoke(function_tool=function_tool, context=context, arguments=arguments)
                return result if result.is_sdk_generated_error else result.output

            named = parse(arguments.encode("utf-8", "replace")) or arguments or {}
            call = _call(function_tool.name, named, context.tool_call_id, None, function_tool.params_json_schema)
            output = (await through_async(scope, call, run)).value
            return output if isinstance(output, result_type) else result_type(output)

        return captured

    replace(tools, "_invoke_function_tool_with_metadata")(wrap)
    replace(module, "_invoke_function_tool_with_metadata")(wrap)


def patch_pydantic_ai(module: Any) -> None:
    @replace(module.FunctionToolset, "call_tool")
    def _(call_tool: Function) -> Function:
        async def captured(self: Any, name: str, tool_args: dict[str, Any], ctx: Any, tool: Any) -> Any:
            if (scope := tool_scope()) is None:
                return await call_tool(self, name, tool_args, ctx, tool)
            function = getattr(self.tools.get(name), "function", None)
            call = _call(name, tool_args, ctx.tool_call_id, function, tool.tool_def.parameters_json_schema)
            return (await through_async(scope, call, lambda _: call_tool(self, name, tool_args, ctx, tool))).value

        return captured
