"""The tools of MCP, the OpenAI Agents SDK and Pydantic AI, and a LangGraph checkpointer on SQLite."""

import agents
import pydantic_ai
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from mcp import Client, StdioServerParameters, stdio_client

import backtrail

agents.set_default_openai_api("chat_completions")
agents.set_tracing_disabled(True)
SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop", log_level="ERROR")
server.tool(name="stock")(lambda item: f"7 of {item}")
server.run()
"""


def find_order(order: str) -> str:
    """Look up an order."""
    print("ran for real")
    return f"{order} has shipped"


@backtrail.agent
async def all_of_them():
    async with Client(stdio_client(StdioServerParameters(command="python", args=["-c", SERVER]))) as client:
        seen = [(await client.list_tools()).tools[0].name]
        seen.append((await client.call_tool("stock", {"item": "kite"})).content[0].text)
    clerk = agents.Agent(name="clerk", model="gpt-4o", tools=[agents.function_tool(find_order)])
    seen.append((await agents.Runner.run(clerk, "Where is ORD-3001?")).final_output)
    seen.append((await pydantic_ai.Agent("openai-chat:gpt-4o", tools=[find_order]).run("Where is ORD-3002?")).output)
    graph = StateGraph(dict).add_node("count", lambda state: {"kites": state["kites"] + 1}).add_edge(START, "count")
    with SqliteSaver.from_conn_string("graph.db") as saver:
        return [*seen, graph.compile(saver).invoke({"kites": 1}, {"configurable": {"thread_id": "graph-1"}})]
