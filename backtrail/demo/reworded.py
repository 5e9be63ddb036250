"""The demo's next release: the same agent, with one word of its prompt changed."""

from backtrail.demo.agent import PROMPT, fix
from backtrail.producers.api.agents import agent


@agent(release="demo-2")
def repair(ticket: str) -> str:
    return fix(ticket, PROMPT.replace("Never", "Rarely"))
