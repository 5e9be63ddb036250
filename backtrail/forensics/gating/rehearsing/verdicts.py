"""Turns a session's takes into a comparison for each of its runs."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from backtrail.forensics.gating.gate import Comparison
from backtrail.forensics.gating.rehearsing.conduct import Conduct, Deed
from backtrail.forensics.gating.rehearsing.scripts import Script
from backtrail.forensics.gating.rehearsing.takes import Said, Take
from backtrail.forensics.gating.rehearsing.trial import BEHAVIOUR, Case
from backtrail.replay.matching.free_text import options_to_ignore
from backtrail.replay.plan import Effect
from backtrail.schemas.values import plain


class Pair(NamedTuple):
    """The two takes that are shown for a session."""

    before: Take
    after: Take
    how_often: str = ""


def _commonest(takes: Sequence[Take]) -> Take:
    counts = Counter(take.behaviour for take in takes)
    return max(takes, key=lambda take: counts[take.behaviour])


def pair_of(case: Case) -> Pair:
    """The candidate's take that the control has least of, beside the control's that the candidate has least of."""
    candidate, control = (list(filter(case.is_seen, takes)) for takes in (case.candidate, case.control))
    if not (candidate and control):
        return Pair(case.recording, _commonest(candidate or case.candidate))
    test = case.suspicion(BEHAVIOUR).test
    after = _commonest([take for take in candidate if test(take.behaviour)] or candidate)
    before = _commonest(
        [take for take in control if not test(take.behaviour) and take.behaviour != after.behaviour] or control
    )
    own, others = (sum(take.behaviour == after.behaviour for take in takes) for takes in (candidate, control))
    return Pair(
        before, after, f"in {own} of {len(candidate)} samples, and {others} of {len(control)} with unchanged code"
    )


def _effect(deed: Deed, step: int | None) -> Effect:
    return Effect(name=deed.request.name, arguments=plain(deed.request.tree), step=step)


def _of_one_turn(base: Comparison, old: Conduct, new: Conduct, *, counts_outcome: bool) -> Comparison:
    unmatched = {(deed.key, deed.is_paused): list[int]() for deed in old.deeds}
    for number, deed in enumerate(old.deeds, 1):
        unmatched[deed.key, deed.is_paused].append(number)
    steps = [(unmatched.get((deed.key, deed.is_paused)) or [None]).pop(0) for deed in new.deeds]  # type: ignore[list-item]
    matched = [step for step in steps if step]
    overtaken = next(((late, early) for early, late in pairwise(matched) if late < early), None)
    new_error = new.error if new.error.partition(":")[0] != old.error.partition(":")[0] else ""
    ends_otherwise = new.is_whole and (
        bool(new.error) != bool(old.error) or new_error or (counts_outcome and old.outcome != new.outcome)
    )
    return replace(
        base,
        before=[_effect(deed, number) for number, deed in enumerate(old.deeds, 1)],
        after=list(map(_effect, new.deeds, steps)),
        outcomes=(old.outcome, new.outcome) if ends_otherwise else None,
        new_error=new_error,
        reordered=overtaken and (old.deeds[overtaken[0] - 1].request.title, old.deeds[overtaken[1] - 1].request.title),
        is_whole=new.is_whole,
    )


def _asks(said: Sequence[Said]) -> bool:
    return "?" in next((text for role, text in reversed(said) if role == "assistant"), "")


def misfit_in(pair: Pair, recording: Take) -> int | None:
    """The first turn whose recorded message may not follow from the candidate's reply before it.

    That is so once the candidate has done something else, or has asked a question where the original did not.
    """
    for at, (old, new) in enumerate(zip(recording.turns[:-1], pair.after.turns, strict=False)):
        kinds = ([(deed.request.name, deed.is_paused) for deed in turn.deeds] for turn in (old, new))
        has_a_new_question = _asks(pair.after.conversations[at]) and not _asks(recording.conversations[at])
        if next(kinds) != next(kinds) or has_a_new_question:
            return at + 1
    return None


def _blank(script: Script) -> list[Comparison]:
    return [Comparison(key.run_id, "same", tenant=key.tenant, session=script.session) for key in script.keys]


def as_the_same(script: Script) -> list[Comparison]:
    return _blank(script)


def as_unknown(script: Script, why: str) -> list[Comparison]:
    return [replace(each, verdict="unknown", why=why) for each in _blank(script)]


def with_conversations(comparisons: Sequence[Comparison], pair: Pair, recording: Take) -> Iterator[Comparison]:
    misfit = misfit_in(pair, recording)
    for at, each in enumerate(comparisons):
        before, after = (take.conversations[at] if at < len(take.conversations) else () for take in pair[:2])
        yield replace(each, conversations=(before, after), may_not_fit=at == misfit)


def as_changed(script: Script, case: Case, pair: Pair, expected_errors: Collection[str]) -> list[Comparison]:
    """The turns that differ are changed. Those after a stop are unknown."""
    comparisons, counts_outcome = [], pair.before.outcomes != pair.after.outcomes and bool(pair.before.outcomes)
    for at, base in enumerate(_blank(script)):
        if at >= min(len(pair.after.turns), len(pair.before.turns)):
            comparisons.append(
                replace(base, verdict="unknown", why="it follows a change, after which the session stopped")
            )
            continue
        seen = _of_one_turn(base, pair.before.turns[at], pair.after.turns[at], counts_outcome=counts_outcome)
        is_broken = pair.after.is_blocked or (
            seen.new_error and seen.new_error.partition(":")[0] not in expected_errors
        )
        if seen.rows():
            base = replace(
                seen, verdict="changed", expected=case.may_change and not is_broken, how_often=pair.how_often
            )
        elif not seen.is_whole:
            base = replace(base, verdict="unknown", why=pair.after.doubt)
        comparisons.append(base)
    if not any(each.verdict == "changed" for each in comparisons):  # it differs in what no row shows, such as a type
        ends = (pair.before.turns[-1].outcome, pair.after.turns[-1].outcome)
        comparisons[-1] = replace(comparisons[-1], verdict="changed", why="", outcomes=ends, expected=case.may_change)
    return list(with_conversations(comparisons, pair, case.recording))


def options_between(one: Take, other: Take) -> list[str]:
    """Those that would make two takes the same, if they differ only in wording."""
    old, new = ([deed for turn in take.turns for deed in turn.deeds] for take in (one, other))
    if [deed.request.name for deed in old] != [deed.request.name for deed in new]:
        return []
    each = [options_to_ignore(a.request, b.request) for a, b in zip(old, new, strict=True) if a.key != b.key]
    by_the_outcome = ["--ignore-outcome"] * (one.outcomes != other.outcomes)
    return [*(option for options in each for option in options), *by_the_outcome] if all(each) else []
