# /// script
# dependencies = ["haystack-ai==3.4.1"]
# ///
from haystack.components.agents import Agent
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.dataclasses import ChatMessage
from haystack.tools import create_tool_from_function
from library import QUESTION, find_book, lend

tools = list(map(create_tool_from_function, (find_book, lend)))
librarian = Agent(chat_generator=OpenAIChatGenerator(model="gpt-4o"), tools=tools)
print(librarian.run(messages=[ChatMessage.from_user(QUESTION)])["last_message"].text)
