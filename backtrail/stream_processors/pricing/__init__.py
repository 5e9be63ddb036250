"""What a run cost. A cost is known only by a price for every unit that was reported, or because it was stated.

`charges` finds what a run was billed for, `pricer` prices one call, and `runs` adds them up. `price_lists` finds the
seller and the model in genai-prices, and `units` reads a provider's usage as the units that are priced there. Nothing
here uses the network.
"""

from backtrail.stream_processors.pricing.pricer import Pricer

__all__ = ["Pricer"]
