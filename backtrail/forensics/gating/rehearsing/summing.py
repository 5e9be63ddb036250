"""Sums up a trial: each run's verdict, the rates, the scores, and what would settle it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Final

from backtrail.forensics.gating.gate import Comparison
from backtrail.forensics.gating.rehearsing.chance import interval_of_the_mean, share_with_interval
from backtrail.forensics.gating.rehearsing.scripts import Script
from backtrail.forensics.gating.rehearsing.takes import Take
from backtrail.forensics.gating.rehearsing.trial import BEHAVIOUR, Case, Trial
from backtrail.forensics.gating.rehearsing.verdicts import (
    Pair,
    as_changed,
    as_the_same,
    as_unknown,
    options_between,
    pair_of,
    with_conversations,
)
from backtrail.forensics.gating.study import Noise, Rate, Scored, Shift, Usage
from backtrail.schemas.unscored import IN_WORDS, Unscored

_MORE_SAMPLES: Final = "--samples {}"
_MAX_UNSCORED_SHARE: Final = 0.1
_LEAST_SHIFT: Final = 0.25  # in the share of sessions that call a tool


class Summing:
    def __init__(self, trial: Trial, scripts: Sequence[Script], samples: int, *, has_a_control: bool) -> None:
        """Without a control, each case has one take, and the recording is what it is compared with."""
        self._trial, self._samples, self._has_a_control = trial, samples, has_a_control
        self._scripts = dict(zip(trial.cases, scripts, strict=True))
        self.options = Counter[str]()

    def _advise(self, options: Iterable[str]) -> None:
        """Each counts once for a session."""
        self.options.update(list(dict.fromkeys(options)))

    def _unchanged(self, case: Case) -> Sequence[Take]:
        return case.control if self._has_a_control else [case.recording]

    def _changed(self) -> Collection[Case]:
        cases = self._trial.cases
        blocked = [case for case in cases if any(take.is_blocked for take in case.candidate)]
        if self._has_a_control:
            return {*blocked, *self._trial.changed()}
        return {
            *blocked,
            *(case for case in cases if set(case.values(BEHAVIOUR, case.candidate)) - {case.recording.behaviour}),
        }

    def _why_unknown(self, case: Case) -> str:
        if not case.is_mostly_known:
            takes = [take for take in (*case.candidate, *case.control) if not case.is_known(take)]
            self._advise(option for take in takes for option in take.options)
            is_the_controls = bool(takes) and not any(take is takes[0] for take in case.candidate)
            return (
                ("with unchanged code, " * is_the_controls + takes[0].doubt) if takes else "the gate stopped before it"
            )
        if not self._has_a_control:
            return ""
        if not case.has_a_habit:
            self._advise(option for take in case.control for option in options_between(case.recording, take))
            return "unchanged code never did the same twice, so no change could be told from it"
        if case.suspicion(BEHAVIOUR).is_strong:
            self.options[_MORE_SAMPLES.format(max(2 * self._samples, 8))] += 1
            return "it may have changed, but chance is not ruled out"
        return ""

    def _scored_lower(self, case: Case, names: Collection[str]) -> Pair | None:
        for name in names:
            own, others = (self._scored(name, takes) for takes in (case.candidate, self._unchanged(case)))
            if own and others and fmean(value for value, _ in own) < fmean(value for value, _ in others):
                return Pair(max(others, key=lambda pair: pair[0])[1], min(own, key=lambda pair: pair[0])[1])
        return None

    def comparisons(self, expected_errors: Collection[str], worse: Collection[str]) -> Iterator[Comparison]:
        """`worse` names the evaluators by which the candidate is worse."""
        changed = self._changed()
        for case, script in self._scripts.items():
            if case in changed:
                blocked = next((take for take in case.candidate if take.is_blocked), None)
                pair = Pair(case.recording, blocked) if blocked else pair_of(case)
                if not case.may_change:
                    self._advise(options_between(pair.before, pair.after))
                yield from as_changed(script, case, pair, expected_errors)
                continue
            own = as_unknown(script, why) if (why := self._why_unknown(case)) else as_the_same(script)
            lower = self._scored_lower(case, worse)
            yield from with_conversations(own, lower, case.recording) if lower else own

    def oddities(self) -> tuple[int, int]:
        """The sessions called the same in which one side did what the other and the recording never did: the control's
        count, and the candidate's."""
        same = set(self._trial.cases).difference(self._changed()) if self._has_a_control else ()
        return sum(bool(c.novel(c.control, c.candidate)) for c in same), sum(
            bool(c.novel(c.candidate, c.control)) for c in same
        )

    def noise(self) -> Noise | None:
        """From the first round alone, in which every session had the same say."""

        def rate(side: str) -> Rate | None:
            known = [
                each != case.recording.behaviour
                for case in self._trial.cases
                for each in case.values(BEHAVIOUR, getattr(case, side)[: self._samples])
            ]
            return Rate(*share_with_interval(sum(known), len(known)), len(known)) if known else None

        control, candidate = rate("control"), rate("candidate")
        return Noise(control, candidate) if control and candidate else None

    def _scored(self, name: str, takes: Sequence[Take]) -> list[tuple[float, Take]]:
        return [
            (result.value, take) for take in takes if (result := take.scores.get(name)) and result.value is not None
        ]

    def shares_a_new_prompt(self) -> bool:
        """Whether, in most sessions, both sides gave the model the same instructions, and never the recorded ones."""
        told = [
            (
                {take.instructions for take in case.control},
                {take.instructions for take in case.candidate},
                case.recording,
            )
            for case in self._trial.cases
        ]
        shared = [bool(old & new - {0}) and recording.instructions not in old for old, new, recording in told]
        return 2 * sum(shared) > len(shared)

    def _stopped_unscored(self) -> str:
        """An evaluator reads only whole sessions, and a change is just where the candidate is likely to stop."""
        changed = self._changed()
        stops = [
            fmean(not t.is_whole for t in case.candidate) - fmean(not t.is_whole for t in self._unchanged(case))
            for case in changed
        ]
        if sum(stops) <= _MAX_UNSCORED_SHARE * len(changed):
            return ""
        self._advise(option for case in changed for take in case.candidate for option in take.options)
        return f"in {sum(share > 0 for share in stops)} of the {len(changed)} that changed, the candidate stopped before it could be scored"

    def _trouble_with(self, name: str) -> str:
        takes = (take for case in self._trial.cases for take in (*case.candidate, *self._unchanged(case)))
        results = [take.scores[name] for take in takes if name in take.scores]
        failed = [each for each in results if each.unscored not in ("", Unscored.NOT_APPLICABLE, Unscored.UNCLEAR)]
        if len(failed) <= _MAX_UNSCORED_SHARE * len(results):
            return self._stopped_unscored()
        return (
            f"{len(failed)} of {len(results)} got no score: {IN_WORDS[failed[0].unscored]} ({failed[0].comment[:200]})"
        )

    def scores(self) -> Iterator[Scored]:
        """Each session counts once, and only if both sides have a score for it."""
        for name in self._trial.evaluators:
            sides = (
                (self._scored(name, self._unchanged(case)), self._scored(name, case.candidate))
                for case in self._trial.cases
            )
            means = [tuple(fmean(value for value, _ in side) for side in pair) for pair in sides if all(pair)]
            if not means:
                yield Scored(
                    name,
                    None,
                    None,
                    None,
                    0,
                    False,
                    self._trouble_with(name) or "it applied to no session on both sides",
                )
                continue
            control, candidate = map(fmean, zip(*means, strict=True))
            is_worse = name in self._trial.shown if self._has_a_control else candidate < control - 1e-9
            interval = interval_of_the_mean([new - old for old, new in means])
            yield Scored(name, control, candidate, interval, len(means), is_worse, self._trouble_with(name))

    def _whole_takes(self) -> list[tuple[list[Take], list[Take]]]:
        """For each session that has some on both sides: the control's, and the candidate's."""
        sides = (
            ([t for t in self._unchanged(case) if t.is_whole], [t for t in case.candidate if t.is_whole])
            for case in self._trial.cases
        )
        return [pair for pair in sides if all(pair)]

    def shifts(self) -> Iterator[Shift]:
        """The tools that the candidate calls in clearly fewer sessions. A skipped check changes no side effect."""
        pairs = self._whole_takes()
        for tool in sorted({tool for unchanged, _ in pairs for take in unchanged for tool in take.tools}):
            shares = [tuple(fmean(tool in take.tools for take in takes) for takes in pair) for pair in pairs]
            control, candidate = map(fmean, zip(*shares, strict=True))
            interval = interval_of_the_mean([new - old for old, new in shares])
            if control - candidate >= _LEAST_SHIFT and (interval is None or interval[1] < 0):
                yield Shift(tool, control, candidate)

    def usage(self) -> tuple[Usage, Usage] | None:
        """Of a session, on average: the control's and the candidate's."""
        pairs = self._whole_takes()

        def of(side: int) -> Usage:
            def mean(figure: str) -> float | None:
                figures = [[getattr(take, figure) for take in pair[side]] for pair in pairs]
                return None if any(None in each for each in figures) else fmean(map(fmean, figures))

            return Usage(mean("cost_usd"), mean("tokens"), mean("latency_s") or 0)

        return (of(0), of(1)) if pairs else None
