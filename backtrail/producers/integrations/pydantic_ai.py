"""Makes Pydantic AI's tools into boundaries. Its own hook would have to be passed by the agent's author."""

from typing import Any, Final

from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import tool_scope
from backtrail.producers.port.functions import framework_call
from backtrail.producers.tool_finding.tool_state import through_with_context
from backtrail.schemas.bodies import PAUSED


def patch(module: Any) -> None:
    @replace(module.FunctionToolset, "call_tool")
    def _(call_tool: Function) -> Function:
        async def captured(self: Any, name: str, tool_args: dict[str, Any], ctx: Any, tool: Any) -> Any:
            if (scope := tool_scope()) is None:
                return await call_tool(self, name, tool_args, ctx, tool)
            function = getattr(self.tools.get(name), "function", None)
            call = framework_call(
                name, tool_args, ctx.tool_call_id, function=function, schema=tool.tool_def.parameters_json_schema
            )._replace(context=ctx.deps)
            return await through_with_context(scope, call, lambda: call_tool(self, name, tool_args, ctx, tool))

        return captured


INTEGRATION: Final = Integration(
    name="pydantic_ai",
    versions="pydantic-ai 2",
    is_in_version_1=True,
    patches={"pydantic_ai.toolsets.function": patch},
    endings={f"pydantic_ai.exceptions:{name}": PAUSED for name in ("ApprovalRequired", "CallDeferred")},
    stamped_types=["pydantic_ai."],
)
