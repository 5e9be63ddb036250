"""What one score is about: a run, or a session's turns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from backtrail.queries.scoring import EndedRun
from backtrail.schemas.keys import StreamKey


class Subject(NamedTuple):
    turns: Sequence[EndedRun]  # oldest first
    called: Sequence[EndedRun] = ()  # the session's runs that another of its runs called, and that so are no turns

    @property
    def key(self) -> StreamKey:
        """A session's score is kept on its latest turn."""
        return self.turns[-1].key

    @property
    def session(self) -> str:
        return self.turns[-1].session


def _as_a_session(runs: Sequence[EndedRun]) -> Subject:
    senders = {link: run.key for run in runs for link in run.links}
    called = {run.key for run in runs if any(senders.get(link, run.key) != run.key for link in run.called_by)}
    turns = [run for run in runs if run.key not in called]
    return Subject(turns, [run for run in runs if run.key in called]) if turns else Subject(runs)


def sessions_among(runs: Iterable[EndedRun]) -> Iterator[Subject]:
    """A run that names no session is one by itself, unless another run called it."""
    sessions: defaultdict[object, list[EndedRun]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: (run.started_us, run.key)):
        if run.session or not run.called_by:
            sessions[run.key.tenant, run.session, "" if run.session else run.key.run_id].append(run)
    return map(_as_a_session, sessions.values())
