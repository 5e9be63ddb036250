"""The agents of `backtrail demo`: one that refunds orders, and one that fixes bugs. Their models are scripted, so they
need no key and no network.
"""
