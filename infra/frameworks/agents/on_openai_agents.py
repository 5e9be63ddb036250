# /// script
# dependencies = ["openai-agents==0.28.0", "openai==3.76.1"]
# ///
import agents
from library import QUESTION, find_book, lend

librarian = agents.Agent("librarian", model="gpt-4o", tools=list(map(agents.function_tool, (find_book, lend))))
print(agents.Runner.run_sync(librarian, QUESTION).final_output)
