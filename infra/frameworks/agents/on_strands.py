# /// script
# dependencies = ["strands-agents==1.70.0", "openai==3.76.1"]
# ///
import strands
from library import QUESTION, find_book, lend
from strands.models.openai import OpenAIModel

librarian = strands.Agent(OpenAIModel(model_id="gpt-4o"), tools=list(map(strands.tool, (find_book, lend))))
print(librarian(QUESTION))
