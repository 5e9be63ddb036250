"""The rules by which a gate tells a change from chance, and carries a value from one form into another."""

import dataclasses
import random

import pytest
from scipy import stats

from backtrail.forensics.evaluating.definition import Result
from backtrail.forensics.gating.rehearsing.chance import Table, chance_of_so_many
from backtrail.forensics.gating.rehearsing.takes import Take
from backtrail.forensics.gating.rehearsing.trial import BEHAVIOUR, Case, Trial
from backtrail.replay.matching.free_text import options_to_ignore, without_ignored
from backtrail.replay.matching.requests import http_request, tool_request
from backtrail.replay.matching.substitution import carried_into, swaps_between


def take(did, score=1.0):
    return Take(outcomes=[did], is_whole=True, scores={"good": Result(score)})


def trial_of(seed, sessions, candidate, control, samples=2):
    """Each side is a function of a source of chance and the session's number."""
    draws, cases = random.Random(seed), [Case(take(b"paid")) for _ in range(sessions)]

    def draw(wanted, size):
        for case in wanted:
            case.candidate += [candidate(draws, cases.index(case)) for _ in range(size)]
            case.control += [control(draws, cases.index(case)) for _ in range(size)]

    (trial := Trial(cases, ["good"])).run(draw, samples)
    return trial


def erring(rate):
    return lambda draws, _: take(
        draws.choice([b"asked", b"refused"]) if draws.random() < rate else b"paid", draws.random() > rate
    )


def test_a_doubt_on_one_side_does_not_turn_noise_into_a_change():
    def doubted(draws, number):
        return dataclasses.replace(erring(0.3)(draws, number), doubt="a tool was edited")

    for seed in range(3):
        trial = trial_of(seed, 12, erring(0.3), doubted)
        assert trial.changed() == []
        assert not all(case.is_mostly_known for case in trial.cases)


def test_one_table_is_fishers_test_and_several_add_up():
    assert chance_of_so_many([Table(7, 8, 2, 9)]) == pytest.approx(
        stats.fisher_exact([[7, 1], [2, 7]], "greater").pvalue
    )
    assert chance_of_so_many([Table(1, 1, 0, 1)] * 6 + [Table(1, 1, 1, 1), Table(0, 0, 1, 2)]) == pytest.approx(1 / 64)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_unchanged_code_seldom_fails_however_noisy(rate):
    assert sum(bool(trial_of(seed, 12, erring(rate), erring(rate)).shown) for seed in range(40)) <= 2


def test_one_harmed_session_is_named_and_the_others_get_few_samples():
    def harmful(draws, number):
        return take(b"overpaid") if number == 7 else erring(0.1)(draws, number)

    for seed in range(8):
        trial = trial_of(seed, 30, harmful, erring(0.1))
        assert trial.changed() == [trial.cases[7]]
        assert sorted(len(case.candidate) for case in trial.cases)[12] == 2


def test_a_harm_that_is_spread_thin_is_found_and_a_better_score_is_not_worse():
    assert sum(BEHAVIOUR in trial_of(seed, 50, erring(0.35), erring(0.1), 4).shown for seed in range(5)) == 5
    assert "good" not in trial_of(0, 20, lambda *_: take(b"paid", 5), lambda *_: take(b"paid", 3)).shown
    assert "good" in trial_of(0, 2, lambda *_: take(b"paid", 3), lambda *_: take(b"paid", 5)).shown


def test_a_changed_value_is_put_where_the_old_one_stood_or_is_said_to_have_no_place():
    task = {"ask": {"$": "model", "type": "app:Ask", "v": {"question": "Is 5 fine?", "count": 2}}, "retries": 2}
    swaps = list(swaps_between({"question": "Is 5 fine?", "count": 2}, {"question": "Is 6 fine?", "count": 3}))
    carried = carried_into(task, swaps)
    assert (carried.tree["ask"]["v"], carried.tree["retries"], carried.is_whole) == (
        {"question": "Is 6 fine?", "count": 3},
        2,
        True,
    )
    assert carried_into("Q: Is 5 fine?", swaps) == ("Q: Is 6 fine?", False)


def test_only_the_named_argument_is_ignored_and_only_prose_is_suggested():
    def pay(arguments):
        return tool_request("pay", arguments.encode())

    one, other = (
        pay('{"to": "A1", "lines": [{"memo": "a taxi", "n": 1}]}'),
        pay('{"to": "A1", "lines": [{"memo": "the cab", "n": 1}]}'),
    )
    assert options_to_ignore(one, other) == ["--ignore pay.lines.memo"]
    assert options_to_ignore(one, pay('{"to": "B2", "lines": [{"memo": "the cab", "n": 1}]}')) == []
    for ignored, are_equal in ((["pay.lines.memo"], True), (["pay.memo"], False), (["payer.lines"], False)):
        assert (without_ignored(one, ignored).key == without_ignored(other, ignored).key) is are_equal
    posts = (
        http_request("POST", "https://api.example.com/notes", b'{"text": "%s"}' % text) for text in (b"a b", b"c d")
    )
    assert len({without_ignored(post, ["api.example.com.text"]).key for post in posts}) == 1


def test_a_new_habit_of_one_time_in_four_is_mostly_found_where_unchanged_code_is_steady():
    def fickle(draws, _):
        return take(b"overpaid" if draws.random() < 0.25 else b"paid")

    assert sum(BEHAVIOUR in trial_of(seed, 8, fickle, erring(0)).shown for seed in range(20)) >= 16
