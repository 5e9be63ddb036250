"""The golden home's framework run: a LangChain tool in a LangGraph graph with a checkpointer. It never changes."""

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

import backtrail


@tool
def status(order: int) -> str:
    """Look up an order."""
    print("status ran")
    return f"order {order} has shipped"


graph = StateGraph(MessagesState).add_node("tools", ToolNode([status])).add_edge(START, "tools")


@backtrail.agent(release=backtrail.Release("framework-1", derive=False))
def tracker(order):
    asked = AIMessage("", tool_calls=[{"name": "status", "args": {"order": order}, "id": "call_1"}])
    state = graph.compile(InMemorySaver()).invoke({"messages": [asked]}, {"configurable": {"thread_id": "chat-1"}})
    return state["messages"][-1].content
