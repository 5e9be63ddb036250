# /// script
# dependencies = ["claude-agent-sdk==0.2.205"]
# [tool.trial]
# needs = "a child program that calls the model itself"
# script = [{ tool = "Read", arguments = { file_path = "{here}/catalogue.txt" } }, { after = "G-12", text = "{answer}" }]
# ///
import asyncio

from claude_agent_sdk import ClaudeAgentOptions, query


async def ask() -> None:
    options = ClaudeAgentOptions(model="claude-sonnet-4-5", allowed_tools=["Read"])
    async for message in query(prompt="Please lend me the blue atlas.", options=options):
        print(getattr(message, "result", ""), end="")


asyncio.run(ask())
