# /// script
# dependencies = ["langgraph==1.3.6", "langchain==1.7.1", "langchain-openai==1.8.11", "langgraph-checkpoint-sqlite==3.1.2"]
# ///
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from library import QUESTION, find_book, lend

with SqliteSaver.from_conn_string("threads.db") as threads:
    librarian = create_agent("openai:gpt-4o", [find_book, lend], checkpointer=threads)
    state = librarian.invoke({"messages": [QUESTION]}, {"configurable": {"thread_id": "desk-1"}})
print(state["messages"][-1].text)
