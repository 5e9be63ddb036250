"""Later releases of the airline agent."""

import airline
from airline_agent import change, client, listen, look_up

import backtrail


@backtrail.tool
def ask_customer(question):
    raise AssertionError("a replay must not run this")


@backtrail.agent
def asks_before_cancelling(task):
    def careful(index, position, name, arguments):
        if name == "cancel_reservation":
            ask_customer("Shall I cancel it?")
        return change(index, position, name, arguments)

    return airline.converse(task, client, listen, look_up, careful)


@backtrail.agent
def last_word_changed(task):
    start, _, _ = task["policy"].rstrip().rpartition(" ")
    return airline.converse({**task, "policy": f"{start} zeppelin.\n"}, client, listen, look_up, change)
