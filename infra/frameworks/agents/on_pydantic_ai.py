# /// script
# dependencies = ["pydantic-ai-slim[openai]==2.82.0", "openai==3.76.1"]
# ///
import pydantic_ai
from library import QUESTION, find_book, lend

librarian = pydantic_ai.Agent("openai-chat:gpt-4o", tools=[find_book, lend])
print(librarian.run_sync(QUESTION).output)
