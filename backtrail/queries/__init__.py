"""The questions that commands and pages ask about many runs, and the filters that pick those runs.

They check no role and no tenant of their own accord: `backtrail.reading` does, and gives them the tenant to keep to.
"""
