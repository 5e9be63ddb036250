"""A candidate for the gate: it refunds half of what `chat` does."""

from chat import converse

import backtrail


@backtrail.agent(release="chat-2")
def turn(chat, email, text):
    return converse(text, percent=50)
