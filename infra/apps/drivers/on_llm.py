# /// script
# dependencies = ["llm==0.36"]
# [tool.trial]
# needs = "an installed command that migrates its database, and runs a file of tools"
# command = "llm --model gpt-4o --functions on_llm.py 'Please lend me the blue atlas.'"
# script = [{ tool = "find_book" }, { after = "G-12", text = "{answer}" }]
# ///
def find_book() -> str:
    """Read the catalogue."""
    with open("catalogue.txt") as catalogue:
        return catalogue.read()
