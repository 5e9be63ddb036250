"""A tool that leaves a trace. None of the programs in this folder knows of Backtrail."""

import dataclasses
import random
import time


@dataclasses.dataclass
class Forecast:
    city: str
    degrees: int


def forecast(city: str) -> Forecast:
    """The weather in a city."""
    with open("tools.ledger", "a") as ledger:
        ledger.write(f"{city}\n")
    time.sleep(random.uniform(0, 0.05))
    return Forecast(city, random.randint(0, 10**9))
