"""The calls in which a session met a fault, and what every kind of fault that runs can share must say of itself."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from backtrail.evidence.contents import Scalar
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.harm_rules import Verdict
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.sightings import Sighting

Linker = Callable[[History, Call], Verdict]  # says whether the arguments of a run's call rest on the fault


class Encounter(NamedTuple):
    """A call in which a run met the fault."""

    run_id: str
    call: Call
    wrong: Sequence[Sighting] = ()  # the parts of the call's result that are wrong
    is_rest_sound: bool = False  # whether the other parts of the result are known not to be affected
    sound: Sequence[Sighting] = ()  # or else just these are
    is_the_whole_answer: bool = False  # the run asked for just this amount or flag, so it must have had a use for it
    is_in_the_result: bool = True  # else the fault lies behind the call, as in a run that it called


class Encounters:
    """Those of one session so far, in order. A long session has many, so each question has its own index."""

    def __init__(self) -> None:
        self.first: Encounter | None = None
        self.first_for_a_whole_answer: Encounter | None = None
        self.is_any_seen = False  # else they are only calls that cannot be read
        self._by_run: defaultdict[str, list[Encounter]] = defaultdict(list)
        self._by_step: defaultdict[tuple[str, int], list[Encounter]] = defaultdict(list)

    def __bool__(self) -> bool:
        return self.first is not None

    def add(self, encounter: Encounter) -> None:
        """A turn's own are added before those of the runs that it called."""
        self.first = self.first or encounter
        if encounter.is_the_whole_answer and self.first_for_a_whole_answer is None:
            self.first_for_a_whole_answer = encounter
        self._by_run[encounter.run_id].append(encounter)
        self._by_step[encounter.run_id, encounter.call.step.number].append(encounter)

    @property
    def run_ids(self) -> Collection[str]:
        return self._by_run.keys()

    def in_run(self, run_id: str) -> Sequence[Encounter]:
        return self._by_run.get(run_id, ())

    def in_step(self, run_id: str, number: int) -> Sequence[Encounter]:
        return self._by_step.get((run_id, number), ())


class Reach(NamedTuple):
    """The runs that can have met a fault. One of these is given."""

    tool: str | None = None  # those that called it
    release: str | None = None
    agent: str | None = None
    run_ids: Collection[str] | None = None


class Exposure:
    title: str  # completes "12 runs met …"
    reach: Reach
    is_a_guess = False  # the step that was named only passed the value on, and its source is not shown
    may_miss = ""  # which harmed runs cannot be found in this way, and what finds them
    # The wrong values that would seldom turn up by chance, so that a run which holds one may have got it from there.
    telling_values: Sequence[Scalar] = ()

    def encounters_in(self, history: History) -> list[Encounter]:
        """The calls in which this run is seen to have met the fault."""
        return []

    def holds_throughout(self, history: History) -> bool:
        """Whether the fault is in this run from its start."""
        return history.graph.task is not None and history.release == self.reach.release

    def linker(self, encounters: Encounters) -> Linker:
        """For the later calls of a turn. `encounters` include the earlier turns', and those that cannot be read."""
        raise NotImplementedError


def is_among(sighting: Sighting, others: Sequence[Sighting]) -> bool:
    return any(other.event is sighting.event and other.path == sighting.path for other in others)
