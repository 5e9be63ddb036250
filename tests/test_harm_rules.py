"""When a run counts as harmed, cleared or unknown, with no store and no database."""

import pytest

from backtrail.forensics.causes.harm_rules import (
    OTHER_SOURCES,
    Reason,
    Verdict,
    counts_of,
    effect_verdict,
    gravest,
    may_be_derived,
    run_verdict,
)

RESTS = Verdict(Reason.RESTS_ON_FAULT, "cents 500 came from price")
LOST = Verdict(Reason.VALUE_NOT_FOLLOWED, "cents 7 has no known source")
UNREAD = Verdict(Reason.PAYLOAD_NOT_KEPT, "its results are not kept")
NOT_MADE = Verdict(Reason.EFFECT_NOT_MADE, "it failed")


def test_one_reason_shows_harm_three_clear_and_every_other_is_unknown():
    def reasons(harmed):
        return {reason.value for reason in Reason if Verdict(reason, "").harmed is harmed}

    assert reasons(True) == {"rests_on_fault"}
    assert reasons(False) == {"no_side_effect", "effect_not_made", "other_sources"}
    assert len(reasons(None)) == len(Reason) - 4


@pytest.mark.parametrize(
    ("link", "state", "reason"),
    [
        (RESTS, "committed", Reason.RESTS_ON_FAULT),
        (RESTS, "failed", Reason.EFFECT_NOT_MADE),
        (RESTS, "paused", Reason.EFFECT_NOT_MADE),
        (RESTS, "rolled back", Reason.EFFECT_NOT_MADE),
        (RESTS, "unknown", Reason.EFFECT_OUTCOME_UNKNOWN),
        (RESTS, "uncommitted", Reason.EFFECT_OUTCOME_UNKNOWN),
        (RESTS, "a state of a later release", Reason.EFFECT_OUTCOME_UNKNOWN),
        (LOST, "committed", Reason.VALUE_NOT_FOLLOWED),
        (LOST, "unknown", Reason.VALUE_NOT_FOLLOWED),
        (LOST, "failed", Reason.EFFECT_NOT_MADE),
        (OTHER_SOURCES, "committed", Reason.OTHER_SOURCES),
        (OTHER_SOURCES, "unknown", Reason.OTHER_SOURCES),
    ],
)
def test_a_side_effect_is_harm_only_if_it_rests_on_the_fault_and_went_through(link, state, reason):
    assert effect_verdict(link, state, fault_is_traceable=True).reason is reason


def test_a_value_that_no_run_passed_on_clears_only_side_effects_that_failed():
    links = ((OTHER_SOURCES, "committed"), (OTHER_SOURCES, "failed"), (LOST, "committed"))
    assert [effect_verdict(*each, fault_is_traceable=False).reason for each in links] == [
        Reason.MAY_HAVE_DECIDED,
        Reason.EFFECT_NOT_MADE,
        Reason.VALUE_NOT_FOLLOWED,
    ]


def test_a_side_effect_of_unknown_outcome_still_says_what_it_rests_on():
    assert effect_verdict(RESTS, "unknown", fault_is_traceable=True).because.startswith(RESTS.because)


@pytest.mark.parametrize(
    ("effects", "gaps", "reason"),
    [
        ([], [], Reason.NO_SIDE_EFFECT),
        ([OTHER_SOURCES], [], Reason.OTHER_SOURCES),
        ([OTHER_SOURCES, NOT_MADE], [], Reason.EFFECT_NOT_MADE),
        ([], [UNREAD], Reason.PAYLOAD_NOT_KEPT),
        ([OTHER_SOURCES, NOT_MADE], [UNREAD], Reason.PAYLOAD_NOT_KEPT),
        ([OTHER_SOURCES, LOST], [], Reason.VALUE_NOT_FOLLOWED),
        ([LOST], [UNREAD], Reason.PAYLOAD_NOT_KEPT),
        ([LOST, RESTS], [UNREAD], Reason.RESTS_ON_FAULT),
    ],
)
def test_a_run_is_cleared_only_if_nothing_about_it_is_unknown(effects, gaps, reason):
    assert run_verdict(effects, gaps).reason is reason


def test_harm_outweighs_doubt_and_doubt_outweighs_clearing():
    assert [gravest(each) for each in ([LOST, RESTS], [NOT_MADE, LOST, UNREAD], [NOT_MADE], [])] == [
        RESTS,
        LOST,
        None,
        None,
    ]


def test_unknown_runs_are_counted_apart_from_cleared_ones():
    assert counts_of([True, None, None, False, False, False])._asdict() == {"harmed": 1, "unknown": 2, "cleared": 3}


@pytest.mark.parametrize(
    ("value", "wrong", "is_from_a_model", "is_possible"),
    [
        (3, 73519, False, True),
        ("give 4 stars", 8, False, True),
        ("checked", 73519, False, False),
        ("POST /v1/refunds", 73519, False, False),
        (True, "Leeds", False, True),
        (1, "Elm Road", False, False),
        ("take 2", "Elm Road", False, False),
        (51.507, "Elm Road", False, True),
        ("ELM rd", "12 Elm Road", False, True),
        ("LEE", "Leeds", False, True),
        ("toleeds", "Leeds", False, True),
        ("helmet", "Elm Road", False, False),
        ("flat 12", "12 Elm Road", False, True),
        ("to=9%20Elm%20Rd", "12 Elm Road", False, True),
        ("up to it", "to Leeds", False, False),
        ("2024-05-22", "2024-05-20", False, True),
        ("TGVlZHM=", "Leeds", False, True),
        ("at 5d41402a", "Leeds", False, True),
        ("confirmation of orderNumber", "Leeds", False, False),
        ("a city in Yorkshire", "Leeds", True, True),
        ("a city in Yorkshire", "Leeds", False, False),
        ("order was checked", "Leeds", True, False),
    ],
)
def test_a_value_with_no_source_is_cleared_only_if_plainly_unrelated(value, wrong, is_from_a_model, is_possible):
    assert may_be_derived(value, ["zzz", wrong], is_from_a_model=is_from_a_model) is is_possible


@pytest.mark.parametrize(
    ("value", "wrong"), [("It costs 47,35 EUR", 4735), ("It comes on Friday", "2027-03-19"), ("On 1.4.", "2027-03-19")]
)
def test_an_amount_or_a_date_in_another_form_may_be_derived(value, wrong):
    assert may_be_derived(value, [wrong], is_from_a_model=False)
    assert not may_be_derived("It is on its way", [wrong], is_from_a_model=False)
