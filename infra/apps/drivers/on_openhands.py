# /// script
# dependencies = ["openhands-sdk==1.58.2", "openhands-tools==1.58.2"]
# [tool.trial]
# needs = "a shell on a pseudo-terminal"
# script = [
#     { tool = "terminal", arguments = { command = "cat {here}/catalogue.txt", security_risk = "LOW" } },
#     { after = "G-12", tool = "terminal", arguments = { command = "echo loan L-$((3 + 4))", security_risk = "LOW" } },
#     { after = "loan L-7", text = "{answer}" },
# ]
# ///
import os

from openhands.sdk import LLM, Agent, Conversation, Tool
from openhands.tools.terminal import TerminalTool

model = LLM(model="openai/gpt-4o", api_key=os.environ["OPENAI_API_KEY"], base_url=os.environ["OPENAI_BASE_URL"])
shell = Tool(name=TerminalTool.name, params={"terminal_type": "subprocess"})
desk = Conversation(Agent(llm=model, tools=[shell]), workspace=os.getcwd())
desk.send_message("Please lend me the blue atlas.")
desk.run()
desk.close()
