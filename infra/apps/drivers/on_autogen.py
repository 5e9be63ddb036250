# /// script
# dependencies = ["autogen-agentchat==0.7.5", "autogen-ext[openai]==0.7.5"]
# [tool.trial]
# needs = "a program that it writes, and runs by its full path"
# script = [{ text = "```sh\ncat ../catalogue.txt\n```" }, { after = "G-12", text = "{answer}" }]
# ///
import asyncio

from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
from autogen_ext.models.openai import OpenAIChatCompletionClient

librarian = AssistantAgent("librarian", OpenAIChatCompletionClient(model="gpt-4o"))
clerk = CodeExecutorAgent("clerk", LocalCommandLineCodeExecutor(work_dir="data"))
desk = RoundRobinGroupChat([librarian, clerk], max_turns=3)
print(asyncio.run(desk.run(task="Please lend me the blue atlas.")).messages[-1].to_text())
