"""Holds each session's takes, draws them in rounds, and comes to a finding on each. It runs nothing itself."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from backtrail.forensics.gating.rehearsing.chance import (
    BY_BEHAVIOUR,
    BY_SCORES,
    Suspicion,
    Table,
    Test,
    chance_of_so_many,
    lower_scores,
    round_sizes,
    unlike_behaviour,
)
from backtrail.forensics.gating.rehearsing.takes import Take

BEHAVIOUR: Final = ""  # in place of an evaluator's name


@dataclass(eq=False)
class Case:
    """One session."""

    recording: Take
    may_change: bool = False
    candidate: list[Take] = field(default_factory=list)
    control: list[Take] = field(default_factory=list)

    def is_known(self, take: Take) -> bool:
        """A doubt may hide a change, but cannot explain away one that is seen. One that was expected must be seen whole."""
        has_changed = take.behaviour != self.recording.behaviour if take.is_whole else take.has_left(self.recording)
        has_changed &= not take.lacks_history
        return not take.doubt or take.is_blocked or (has_changed and not (self.may_change and take.is_whole))

    def is_seen(self, take: Take) -> bool:
        """Whether what it did is counted. To count a doubted take only if it changed would make noise look like a habit."""
        is_as_recorded = take.is_whole and not take.lacks_history and take.behaviour == self.recording.behaviour
        return is_as_recorded or self.is_known(take)

    def values(self, question: str, takes: Sequence[Take]) -> list[Hashable]:
        if question == BEHAVIOUR:
            return [take.behaviour for take in takes if self.is_seen(take)]
        return [result.value for take in takes if (result := take.scores.get(question)) and result.value is not None]

    def suspicion(self, question: str) -> Suspicion:
        suspect = unlike_behaviour if question == BEHAVIOUR else lower_scores
        return suspect(self.values(question, self.candidate), self.values(question, self.control))  # type: ignore[arg-type]

    def novel(self, takes: Sequence[Take], others: Sequence[Take]) -> list[Hashable]:
        """The behaviours among `takes` that neither `others` nor the recording has."""
        seen = {self.recording.behaviour, *self.values(BEHAVIOUR, others)}
        return [each for each in self.values(BEHAVIOUR, takes) if each not in seen]

    @property
    def is_mostly_known(self) -> bool:
        """If the candidate often goes where the recording has no answer, the takes that are known do not speak for it."""
        known = [sum(map(self.is_known, takes)) for takes in (self.candidate, self.control)]
        return 3 * known[0] >= 2 * len(self.candidate) > 0 and 2 * known[1] >= len(self.control)

    @property
    def has_a_habit(self) -> bool:
        """Whether unchanged code ever did the same twice. If not, no change could be told from it."""
        counts = Counter([self.recording.behaviour, *self.values(BEHAVIOUR, self.control)])
        return max(counts.values()) > 1


Draw = Callable[[Sequence[Case], int], None]  # adds so many takes to both sides of each case


@dataclass
class Trial:
    cases: Sequence[Case]
    evaluators: Sequence[str]
    shown: dict[str, list[Case]] = field(
        default_factory=dict
    )  # by question: the cases that showed a difference together

    def _test(self, question: str, tests: dict[Case, Test], size: int, limit: float) -> None:
        """On the round's own takes."""
        tables = {
            case: Table.of(
                test, case.values(question, case.candidate[-size:]), case.values(question, case.control[-size:])
            )
            for case, test in tests.items()
            if not (case.may_change and question == BEHAVIOUR)
        }
        if question not in self.shown and chance_of_so_many(tables.values()) <= limit:
            self.shown[question] = [case for case, table in tables.items() if table.gap > 0]

    def _first_tests(self, question: str) -> dict[Case, Test]:
        if question == BEHAVIOUR:
            return {
                case: partial(lambda recorded, each: each != recorded, case.recording.behaviour) for case in self.cases
            }
        return {case: case.suspicion(question).test for case in self.cases}

    def is_changed(self, case: Case) -> bool:
        return (case.may_change or BEHAVIOUR in self.shown) and case.suspicion(BEHAVIOUR).is_singled_out

    def _with_new_ways(self) -> Collection[Case]:
        """A real model may take up a new way only one time in four, which is too small a gap to be suspect by itself.

        So it is suspect if it comes twice in a session, or once while the candidate has far more new ways than the control.
        """
        own = {case: case.novel(case.candidate, case.control) for case in self.cases if not case.may_change}
        others = sum(len(case.novel(case.control, case.candidate)) for case in own)
        least = 1 if sum(map(len, own.values())) > 2 * others + 1 else 2
        return {case for case, ways in own.items() if max(Counter(ways).values(), default=0) >= least}

    def _suspects(self, question: str) -> dict[Case, Test]:
        if question != BEHAVIOUR and question in self.shown:
            return {}
        novel = self._with_new_ways() if question == BEHAVIOUR else ()
        open_cases = (case for case in self.cases if question != BEHAVIOUR or not self.is_changed(case))
        suspicions = {case: case.suspicion(question) for case in open_cases}
        return {
            case: suspicion.test
            for case, suspicion in suspicions.items()
            if suspicion.is_strong or (question == BEHAVIOUR and case in novel)
        }

    def run(self, draw: Draw, samples: int, goes_on: Callable[[], bool] = lambda: True) -> None:
        sizes, questions = round_sizes(samples), [BEHAVIOUR, *self.evaluators]
        limits = {
            q: (BY_BEHAVIOUR if q == BEHAVIOUR else BY_SCORES / len(self.evaluators)) / len(sizes) for q in questions
        }
        draw(self.cases, samples)
        for question in questions:
            self._test(question, self._first_tests(question), samples, limits[question])
        for size in sizes[1:]:
            tests = {question: self._suspects(question) for question in questions}
            is_erratic = {
                case: case.is_mostly_known and not case.has_a_habit and len(case.control) < sizes[1]
                for case in self.cases
            }
            wanted = [case for case in self.cases if is_erratic[case] or any(case in each for each in tests.values())]
            if not (wanted and goes_on()):
                return
            draw(wanted, size)
            for question in questions:
                self._test(question, tests[question], size, limits[question])

    def changed(self) -> list[Case]:
        """Where no one session stands out, the difference is spread over all that showed some of it."""
        singled_out = list(filter(self.is_changed, self.cases))
        has_an_unexpected_one = any(not case.may_change for case in singled_out)
        return singled_out if has_an_unexpected_one else [*singled_out, *self.shown.get(BEHAVIOUR, ())]
