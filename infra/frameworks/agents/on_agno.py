# /// script
# dependencies = ["agno==3.1.10", "openai==3.76.1"]
# ///
from agno.agent import Agent
from agno.models.openai import OpenAIChat
from library import QUESTION, find_book, lend

librarian = Agent(model=OpenAIChat("gpt-4o"), tools=[find_book, lend], add_datetime_to_context=True, telemetry=False)
print(librarian.run(QUESTION).content)
