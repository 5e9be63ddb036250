"""Suspects in what a session lacks beside others: a call that they always make, and words that their release had."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.instructions import Change, Sentence, instructions_in
from backtrail.forensics.causes.suspects import Suspect, Weight
from backtrail.forensics.causes.usual import Made, Profile, is_a_change, made_in
from backtrail.forensics.causes.wording import run_in_words, step_in_words
from backtrail.wording import counted

_MIN_SESSIONS: Final = 3
_ENOUGH_TO_SHOW: Final = 5
_NEARLY_ALL: Final = 0.9


class Edit(NamedTuple):
    """How one agent's release differs from the latest other one among the sessions that it is compared with."""

    turn: History
    change: Change
    example: str  # a run of that other release
    is_new: bool  # none of those sessions ran this release
    is_since: bool  # the other release came first


def _with_a_sentence_that_it_lacks(
    runs: Sequence[Profile], agent: str, own: Sequence[Sentence]
) -> tuple[list[Profile], bool]:
    """If most of the runs had one, those runs, and whether that is all of them."""
    counts = Counter(sentence for each in runs for sentence in set(each.releases[agent].instructions).difference(own))
    commonest = max(counts, key=counts.__getitem__, default=None)
    having = [each for each in runs if commonest in each.releases[agent].instructions]
    return having if 2 * len(having) > len(runs) else [], len(having) == len(runs)


def edits_in(history: History, others: Sequence[Profile]) -> Iterator[Edit]:
    """A later release is compared with only if none of the others ran this one, or an earlier one.

    A prompt that is fetched at run time can change with no new release.
    """
    in_order = sorted(
        others, key=lambda each: (each.began_us > history.began_us, abs(each.began_us - history.began_us))
    )
    for agent, (turn, sentences) in instructions_in(history).items():
        theirs = [each for each in in_order if agent in each.releases]
        is_new = all(each.releases[agent].id != turn.release for each in theirs)
        rivals = (each for each in theirs if is_new or each.began_us < history.began_us)
        other = next(
            (each.releases[agent].id for each in rivals if each.releases[agent].id != turn.release), turn.release
        )
        runs = [each for each in theirs if each.releases[agent].id == other]
        if other == turn.release:
            runs, is_new = _with_a_sentence_that_it_lacks(runs, agent, sentences)
        told = list(filter(None, (each.releases[agent].instructions for each in runs)))
        change = Change.between(told, sentences) if told and sentences else Change((), ())
        if other != turn.release or (change.removed and len(told) >= _MIN_SESSIONS):
            yield Edit(turn, change, runs[0].run_id, is_new, runs[0].began_us < history.began_us)


def suspect_release(edit: Edit, named: Collection[str], weight: Weight, kind: str) -> Suspect:
    """The sentences that name one of `named` are quoted, if there are any. `kind` says what the other runs are."""
    turn, change = edit.turn, edit.change.about(named) or edit.change
    example, task = edit.example[:12], turn.graph.task or turn.ending
    whose = "This run" if turn.is_in_question else run_in_words(turn)[0].upper() + run_in_words(turn)[1:]
    if change:
        reason = (
            f"{whose} had other instructions than {kind}s such as {example}: {change.in_words(is_since=edit.is_since)}"
        )
    else:
        reason = f"{whose} had another release than {kind}s such as {example}; see `backtrail release diff {example} {turn.run_id[:12]}`."
    return Suspect(turn, task.id, None, "release", reason, weight, change=edit.change or None)


def _calls_before_each(made: Sequence[Made], effect: str) -> Iterator[set[str]]:
    """For each time that the side effect went through, the calls since the last time."""
    names: set[str] = set()
    for each in made:
        if each.is_a_change and each.name == effect:
            yield names
            names = set()
        elif each.name != effect:
            names.add(each.name)


class Habit(NamedTuple):
    """A call that other sessions make with some side effect."""

    name: str
    sessions: Sequence[Profile]  # that made the side effect
    callers: int  # how many of those made the call too
    comes_first: bool


def _habits(sessions: Sequence[Profile], effect: str, *, is_repeated: bool) -> Iterator[Habit]:
    """With `is_repeated`, only a call that is made again before each repeat of the side effect counts."""
    firsts = [list(_calls_before_each(each.made, effect))[is_repeated:] for each in sessions]
    having = [(session, before[0]) for session, before in zip(sessions, firsts, strict=True) if before]
    kept = [session for session, _ in having]
    for name in dict.fromkeys(each.name for session in kept for each in session.made if each.name != effect):
        first = sum(name in before for _, before in having)
        ever = sum(any(each.name == name for each in session.made) for session in kept)
        comes_first = first >= _NEARLY_ALL * len(kept)
        if len(kept) >= _MIN_SESSIONS and (comes_first or (ever >= _NEARLY_ALL * len(kept) and not is_repeated)):
            yield Habit(name, kept, first if comes_first else ever, comes_first)


def _lacked(own: Sequence[Made], sessions: Sequence[Profile], effect: str) -> Iterator[Habit]:
    """A call that is needed for each repeat of a side effect may have been made for all of them at the start."""
    before = list(_calls_before_each(own, effect))
    counts = Counter(each.name for each in own)
    for habit in _habits(sessions, effect, is_repeated=False):
        if habit.name not in (set[str]().union(*before) if habit.comes_first else counts):
            yield habit
    for habit in _habits(sessions, effect, is_repeated=True):
        if habit.name not in before[-1] and 0 < counts[habit.name] < len(before):
            yield habit


def _release_of(profile: Profile, agent: str) -> str | None:
    return profile.releases[agent].id if agent in profile.releases else None


class Omitted(NamedTuple):
    suspect: Suspect
    is_shared: bool  # by some of the other sessions that ran the same release


def _omitted(turn: History, effect: Call, habit: Habit, others: Sequence[Profile], kind: str) -> Omitted:
    top, makers = turn.top, [each for each in others if Made(effect.name, is_a_change=True) in each.made]
    without = [each for each in makers if all(made.name != habit.name for made in each.made)]
    also = [each for each in without if _release_of(each, top.agent) == top.release]
    which = " of other releases" if also and len(habit.sessions) < len(makers) else ""
    reason = (
        f"{effect.title} went through at {step_in_words(turn, effect.step.number)}, with no call of {habit.name} "
        f"{'before' if habit.comes_first else 'beside'} it. Of {counted(len(habit.sessions), kind)}{which} that made "
        f"it, such as {habit.sessions[0].run_id[:12]}, {'all' if habit.callers == len(habit.sessions) else habit.callers} "
        f"called {habit.name}{' first' * habit.comes_first}."
    )
    if also:
        reason += f" {counted(len(also), kind)} of this release did without it too."
    is_shown = habit.comes_first and habit.callers == len(habit.sessions) >= _ENOUGH_TO_SHOW and not without
    decided, step = turn.asker_of(effect) or (turn, effect.step)
    suspect = Suspect(decided, step.start.id, step.number, "omission", reason, Weight.CONTRAST)
    return Omitted(replace(suspect, name=habit.name, effect=effect, shown=is_shown), bool(also))


def omissions(history: History, others: Sequence[Profile], kind: str) -> Iterator[Omitted]:
    """For the last time that the session made each of its side effects. `kind` says what the other runs are."""
    calls, top = made_in(history), history.top
    own = [Made(call.name, is_a_change(call)) for _, call in calls]
    earlier = [each for each in others if _release_of(each, top.agent) not in (None, top.release)]
    last = {call.name: (turn, call) for turn, call in calls if is_a_change(call)}
    for turn, effect in reversed(last.values()):
        lacked = {habit.name: habit for sessions in (earlier, others) for habit in _lacked(own, sessions, effect.name)}
        yield from (_omitted(turn, effect, habit, others, kind) for habit in lacked.values())


def never_called(history: History, peers: Sequence[Profile]) -> Iterator[Suspect]:
    """A call that every similar session made. Why this one did not is open, so it is a weak guess."""
    always = set.intersection(*({each.name for each in peer.made} for peer in peers)) if peers else set()
    for step in [step for step in history.steps if step.kind == "model"][-1:]:
        for name in sorted(always - {call.name for _, call in made_in(history)}):
            reason = f"Every similar good run, such as {peers[0].run_id[:12]}, called {name}. This session never did."
            yield Suspect(history, step.start.id, step.number, "omission", reason, Weight.UNSUPPORTED, name=name)
