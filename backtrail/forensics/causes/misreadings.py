"""Tools that misread a whole kind of request, and so give each run another wrong value."""

from collections.abc import Sequence

from backtrail.evidence.contents import Scalar
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.dates import Reading, reading_behind
from backtrail.forensics.causes.encounters import Encounter, Encounters, Exposure, Linker, Reach
from backtrail.forensics.causes.following import Follower
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.namesakes import namesakes_in
from backtrail.forensics.causes.sightings import Sighting


class _Misreading(Exposure):
    def __init__(self, call: Call, title: str) -> None:
        self._name, self.title, self.reach = call.name, title, Reach(tool=call.step.name)
        self._wrong: dict[str, list[Scalar]] = {}  # by run

    def _wrong_parts(self, call: Call, result: Sequence[Sighting]) -> list[Sighting]:
        raise NotImplementedError

    def encounters_in(self, history: History) -> list[Encounter]:
        encounters = []
        for call in (call for call in history.calls if call.name == self._name):
            if wrong := self._wrong_parts(call, history.at(call.step.end)):
                self._wrong.setdefault(history.run_id, []).extend(each.value for each in wrong)
                encounters.append(Encounter(history.run_id, call, wrong))
        return encounters

    def linker(self, encounters: Encounters) -> Linker:
        values = dict.fromkeys(value for run_id in encounters.run_ids for value in self._wrong.get(run_id, ()))
        return Follower(encounters, wrong=list(values)).link_to


class MisreadDate(_Misreading):
    """A tool took a date's day and month the wrong way round. It does so with any date that can be read both ways."""

    def __init__(self, call: Call, reading: Reading) -> None:
        first = "month" if reading.is_month_first else "day"
        super().__init__(call, f"a date that {call.title} read with the {first} first")
        self._is_month_first = reading.is_month_first

    def _wrong_parts(self, call: Call, result: Sequence[Sighting]) -> list[Sighting]:
        readings = ((each, reading_behind(each.value, call.arguments)) for each in result)
        return [each for each, found in readings if found and found.is_month_first == self._is_month_first]


class MisreadName(_Misreading):
    """A tool took a name for the start of a longer one."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, f"an answer of {call.title} about a longer name than it was asked for")

    def _wrong_parts(self, call: Call, result: Sequence[Sighting]) -> list[Sighting]:
        namesakes = namesakes_in(call, result)
        return [each for each in result if not each.is_a_name and any(other.is_about(each) for other in namesakes)]
