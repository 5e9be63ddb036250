"""The built-in invariants, a module for each subject. Each lists its own as `RULES`.

An invariant is one function that reads like its rule. What was never declared is a notice, not a violation.
"""
