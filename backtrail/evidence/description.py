"""What a run is about: its session, its labels, and the people whose data it holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from backtrail.evidence.event_set import EventSet
from backtrail.schemas.bodies import Label, Task

MAX_LABELS: Final = 64
MAX_LABEL_NAME_CHARS: Final = 64


class Description(NamedTuple):
    session: str
    labels: Mapping[str, str]
    subjects: Sequence[str]
    folded_subjects: Sequence[str]


def fitting_labels(known: Mapping[str, str], given: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Those of `given` that a run which has `known` still has room for."""
    fitting: dict[str, str] = {}
    room = MAX_LABELS - len(known)
    for name, value in given:
        is_new = name not in known and name not in fitting
        if 0 < len(name) <= MAX_LABEL_NAME_CHARS and (room > 0 or not is_new):
            fitting[name], room = value, room - is_new
    return fitting


def description_of(graph: EventSet) -> Description:
    """The first session counts, so one that the author gave wins over a framework's. Of a label, the last value does."""
    bodies = [event.body for event in graph.events if isinstance(event.body, Task | Label)]
    return Description(
        session=next((body.session for body in bodies if body.session), ""),
        labels=fitting_labels({}, (pair for body in bodies for pair in body.labels.items())),
        subjects=list(dict.fromkeys(subject for body in bodies for subject in body.subjects)),
        folded_subjects=list(dict.fromkeys(subject for body in bodies for subject in body.folded_subjects)),
    )
