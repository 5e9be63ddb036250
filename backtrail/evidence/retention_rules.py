"""What retention and erasure decide. These functions take values and do no I/O; `governance` acts on their answers.

- A run is lowered to the lowest tier of the rules that it is old enough for, and is never raised.
- A run counts as erased only once the store holds nothing of it but markers, and no listing shows it as live.
- A marker that is restored from the log never deletes anything that the store still holds.
"""

from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import Protocol

from backtrail.evidence.description import Description
from backtrail.evidence.gathering import Evidence, Marked
from backtrail.schemas.manifests import Marker


class AgeRule(Protocol):
    """A `[[retention]]` table of the settings."""

    @property
    def after_days(self) -> float: ...

    @property
    def tier(self) -> int: ...

    @property
    def tenant(self) -> str | None:
        """None: every tenant."""


def tier_due(rules: Iterable[AgeRule], *, tenant: str, age_days: float, tier: int, state: str) -> int | None:
    """The tier to which a run must now be lowered, or None if it stays as it is. An open run is never lowered."""
    applying = [rule.tier for rule in rules if rule.after_days <= age_days and rule.tenant in (None, tenant)]
    lowest = min(applying, default=tier)
    return lowest if lowest < tier and state != "open" else None


def names_subject(run: Description, fingerprints: Collection[str]) -> bool:
    return any(fingerprint in fingerprints for fingerprint in (*run.subjects, *run.folded_subjects))


class Erasure(StrEnum):
    ERASED = "erased"
    HELD = "held"  # a legal hold keeps the run
    LEFT = "left"  # something of the run is still stored or listed


def erasure_of(marked: Marked, *, has_content: bool, is_listed: bool) -> Erasure:
    """`has_content`: the store holds more of the run than markers. `is_listed`: the filter still shows it as live."""
    if marked.erased and not has_content and not is_listed:
        return Erasure.ERASED
    return Erasure.HELD if marked.held and not marked.erased else Erasure.LEFT


def row_is_behind(marked: Marked, row_tier: int) -> bool:
    """Whether a run's row still shows it as it was before its markers, as it does after an interrupted command."""
    return marked.erased or (marked.lowered_to is not None and marked.lowered_to < row_tier)


def is_left_out_on_purpose(*, payload_tier: int, run_tier: int, lowered_to: int | None) -> bool:
    """Whether a payload is above the tier at which its run was recorded, or to which the run was lowered."""
    return payload_tier > run_tier or (lowered_to is not None and payload_tier > lowered_to)


def _holds_payloads_above(stored: Evidence, tier: int) -> bool:
    return any(
        ref["tier"] > tier for event in stored.events for name, ref in event.refs.items() if name in event.payloads
    )


def should_restore(marker: Marker, stored: Evidence) -> bool:
    """Whether a marker that the log or ClickHouse remembers must be written again before the run's events are.

    Anyone who can write to the log could forge such a memory, so it may only keep lost content from coming back.
    """
    if stored.erased or stored.damage or stored.unread:
        return False
    if marker.action == "lower":
        is_in_force = stored.lowered_to is not None and stored.lowered_to <= marker.tier
        return not is_in_force and not _holds_payloads_above(stored, marker.tier)
    return not stored.events
