import asyncio
import sys

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from weather import forecast

model = ChatOpenAI(model="gpt-4o", streaming=True).bind_tools([forecast])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([forecast]))
graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
question = {"messages": [("user", "Weather?")]}
state = asyncio.run(graph.compile().ainvoke(question)) if sys.argv[1:] else graph.compile().invoke(question)
print("ANSWER", state["messages"][-1].content)
