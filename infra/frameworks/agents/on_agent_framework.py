# /// script
# dependencies = ["agent-framework-core==1.26.0", "agent-framework-openai==1.18.2"]
# ///
import asyncio

from agent_framework import Agent
from agent_framework.openai import OpenAIChatClient
from library import QUESTION, find_book, lend

librarian = Agent(OpenAIChatClient("gpt-4o"), tools=[find_book, lend])
print(asyncio.run(librarian.run(QUESTION, options={"store": False})))
