"""A small bug-fixing agent with a scripted model, for `backtrail demo`. It needs no key and no network."""
