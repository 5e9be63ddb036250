"""The processor's policy, from the settings."""

from backtrail.settings import Settings, load_object
from backtrail.stream_processors.processor import Policy
from backtrail.stream_processors.rules import Invariant


def invariants_of(settings: Settings) -> list[Invariant]:
    return [load_object(spec) for spec in settings.invariants]


def policy_of(settings: Settings, *, once: bool = False) -> Policy:
    """`once` is for a command that reads to the end and exits: it has no clock, and judges a run of any size."""
    memory_bytes = settings.memory_mb * 1024**2
    if once:
        return Policy(memory_bytes, invariants=invariants_of(settings), judges_any_size=True)
    return Policy(memory_bytes, settings.idle_s, settings.archive_after_s, invariants_of(settings))
