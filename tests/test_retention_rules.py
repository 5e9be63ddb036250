"""What retention and erasure decide, with no store and no database."""

import dataclasses

import pytest

from backtrail.evidence.description import Description
from backtrail.evidence.gathering import Evidence
from backtrail.evidence.retention_rules import (
    Erasure,
    erasure_of,
    is_left_out_on_purpose,
    names_subject,
    row_is_behind,
    should_restore,
    tier_due,
)
from backtrail.producers.log.writer import Content
from backtrail.schemas.bodies import Observation
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.manifests import Marker, SignedMarker
from backtrail.settings import RetentionRule
from tests.support import KEY, Chain

RULES = [
    RetentionRule(after_days=30, tier=2),
    RetentionRule(after_days=365, tier=0, tenant="acme"),
    RetentionRule(after_days=90, tier=1),
]


def marker(action, tier=0, time_us=1):
    return Marker(action=action, tier=tier, time_us=time_us, actor="operator", purpose="")


def stored(*markers, payload_tiers=()):
    """A run with one event for each payload, less what its markers forbid."""
    chain = Chain()
    for tier in payload_tiers:
        chain.emit(Observation("read"), [Content("result", b"private", tier=tier)])
    marked = Evidence(key=KEY, markers=[SignedMarker(marker=each, raw=b"") for each in markers])
    return dataclasses.replace(marked, events=marked.obey_markers(chain.events))


@pytest.mark.parametrize(
    ("tenant", "age_days", "tier", "state", "due"),
    [
        ("acme", 29.9, 3, "sealed", None),
        ("acme", 30, 3, "sealed", 2),
        ("acme", 100, 3, "abandoned", 1),
        ("acme", 400, 3, "sealed", 0),
        ("globex", 400, 3, "sealed", 1),
        ("globex", 400, 1, "sealed", None),
        ("globex", 400, 0, "sealed", None),
        ("acme", 400, 3, "open", None),
    ],
)
def test_a_run_is_lowered_to_the_lowest_tier_that_its_age_and_tenant_call_for(tenant, age_days, tier, state, due):
    assert tier_due(RULES, tenant=tenant, age_days=age_days, tier=tier, state=state) == due


def test_a_run_names_a_subject_by_its_exact_or_its_folded_fingerprint():
    run = Description("", {}, subjects=["exact", "other"], folded_subjects=["folded"])
    assert [names_subject(run, [each, "x"]) for each in ("exact", "folded", "stranger")] == [True, True, False]


@pytest.mark.parametrize(
    ("actions", "has_content", "is_listed", "outcome"),
    [
        (["erase"], False, False, Erasure.ERASED),
        (["erase", "hold"], False, False, Erasure.ERASED),
        (["erase"], True, False, Erasure.LEFT),
        (["erase"], False, True, Erasure.LEFT),
        (["erase", "hold"], True, True, Erasure.LEFT),
        ([], False, False, Erasure.LEFT),  # with no marker, a late event or a rebuild would bring it back
        (["hold"], True, True, Erasure.HELD),
        (["hold", "unhold"], True, True, Erasure.LEFT),
    ],
)
def test_a_run_is_erased_only_when_it_is_marked_and_nothing_is_left(actions, has_content, is_listed, outcome):
    marked = stored(*(marker(action, time_us=at) for at, action in enumerate(actions)))
    assert erasure_of(marked, has_content=has_content, is_listed=is_listed) is outcome


def test_a_row_is_behind_while_it_shows_more_than_the_markers_allow():
    assert [row_is_behind(stored(marker("lower", 1)), row_tier) for row_tier in (0, 1, 2)] == [False, False, True]
    assert row_is_behind(stored(marker("lower", 0)), 1)
    assert row_is_behind(stored(marker("erase")), 0)
    assert not row_is_behind(stored(marker("hold")), 3)


@pytest.mark.parametrize(
    ("payload_tier", "run_tier", "lowered_to", "is_intended"),
    [(1, 0, None, True), (1, 1, None, False), (1, 3, 0, True), (1, 3, 1, False), (2, 1, 2, True), (3, 3, None, False)],
)
def test_only_a_payload_above_its_runs_tier_is_missing_on_purpose(payload_tier, run_tier, lowered_to, is_intended):
    assert is_left_out_on_purpose(payload_tier=payload_tier, run_tier=run_tier, lowered_to=lowered_to) is is_intended


@pytest.mark.parametrize("action", ["erase", "lower", "hold", "unhold"])
def test_a_remembered_marker_is_restored_for_a_lost_run_and_never_deletes_a_stored_one(action):
    assert should_restore(marker(action), stored())
    assert should_restore(marker(action), stored(marker("hold")))  # an earlier rebuild was stopped halfway
    assert not should_restore(marker(action), stored(payload_tiers=[1]))
    assert not should_restore(marker(action), stored(marker("erase")))
    assert not should_restore(marker(action), Evidence(key=KEY, damage=[Finding(Code.HASH_MISMATCH)]))
    assert not should_restore(marker(action), Evidence(key=KEY, unread=1))


def test_a_lowering_is_restored_where_only_its_marker_was_lost():
    lowered = dataclasses.replace(stored(marker("lower", 1), payload_tiers=[1, 3]), markers=[])
    assert [should_restore(marker("lower", tier), lowered) for tier in (0, 1)] == [False, True]
    assert [should_restore(marker("lower", tier), stored(marker("lower", 1))) for tier in (0, 1, 2)] == [
        True,
        False,
        False,
    ]
