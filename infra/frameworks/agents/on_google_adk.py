# /// script
# dependencies = ["google-adk==2.17.1", "litellm==1.114.2"]
# ///
import asyncio

from google.adk.agents import Agent
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from library import QUESTION, find_book, lend

librarian = Agent(name="librarian", model=LiteLlm(model="openai/gpt-4o"), tools=[find_book, lend])
asyncio.run(InMemoryRunner(librarian).run_debug(QUESTION))
