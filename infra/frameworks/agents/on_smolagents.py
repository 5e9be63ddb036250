# /// script
# dependencies = ["smolagents[openai]==1.26.0", "openai==3.76.1"]
# ///
import smolagents
from library import QUESTION, find_book, lend

librarian = smolagents.CodeAgent(list(map(smolagents.tool, (find_book, lend))), smolagents.OpenAIModel("gpt-4o"))
print(librarian.run(QUESTION))
