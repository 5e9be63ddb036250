# /// script
# dependencies = ["llama-index-core==0.14.26", "llama-index-llms-openai==0.9.1", "openai==3.76.1"]
# ///
import asyncio
import os

from library import QUESTION, find_book, lend
from llama_index.core.agent.workflow import AgentWorkflow
from llama_index.llms.openai import OpenAI


async def serve_reader():
    model = OpenAI("gpt-4o", api_base=os.environ["OPENAI_BASE_URL"])
    return await AgentWorkflow.from_tools_or_functions([find_book, lend], llm=model).run(QUESTION)


print(asyncio.run(serve_reader()))
