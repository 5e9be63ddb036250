# /// script
# dependencies = ["dspy==3.5.1"]
# ///
import os

import dspy
from library import QUESTION, find_book, lend

librarian = dspy.ReAct("request -> answer", [find_book, lend])
with dspy.context(lm=dspy.LM("openai/gpt-4o", api_base=os.environ["OPENAI_BASE_URL"])):
    print(librarian(request=QUESTION).answer)
