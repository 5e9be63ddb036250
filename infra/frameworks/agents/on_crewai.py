# /// script
# dependencies = ["crewai==1.15.44", "openai==2.54.0"]
# ///
import crewai
import crewai.tools
from library import QUESTION, find_book, lend

model = crewai.LLM("openai/gpt-4o")
tools = list(map(crewai.tools.tool, (find_book, lend)))
librarian = crewai.Agent(role="Librarian", goal="Lend books", backstory="You work at the desk.", llm=model, tools=tools)
request = crewai.Task(agent=librarian, description=QUESTION, expected_output="What was done.")
print(crewai.Crew(agents=[librarian], tasks=[request]).kickoff().raw)
