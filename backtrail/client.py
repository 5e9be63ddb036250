"""`Client`: recorded runs from a notebook or a script. Lists come as dictionaries, which `pandas.DataFrame` takes."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from backtrail.deployment import open_deployment
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.results import result_of
from backtrail.evidence.steps import Step, steps_of
from backtrail.forensics.reports.summary import summarise
from backtrail.providers.reading import read_answer
from backtrail.queries.filters import RunFilter, checked_filter
from backtrail.reading.asker import Asker
from backtrail.reading.service import Reading
from backtrail.schemas.bodies import Body, ModelOutput
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import parse


@dataclass(frozen=True)
class RecordedRun:
    """A run's values as ordinary JSON. A value that is not kept is None, and `findings` says why."""

    id: str
    tenant: str
    agent: str
    state: str
    release: str
    session: str
    labels: Mapping[str, str]
    task: Any
    outcome: Any
    steps: Sequence[dict[str, Any]] = field(repr=False)
    scores: Sequence[dict[str, Any]] = field(repr=False)
    findings: Sequence[dict[str, Any]] = field(repr=False)


class Hits(list[dict[str, Any]]):
    not_searched = 0  # the runs that could not be searched in full, counted up to 101


def _first_value(graph: Lineage, event: Event[Body] | None, *names: str) -> Any:
    return next((graph.value(event, name) for name in names if event and name in event.refs), None)


def _described(graph: Lineage, step: Step) -> dict[str, Any]:
    result = result_of(graph, step.end, or_error=False)
    if isinstance(step.start.body, ModelOutput) and (response := graph.payloads.get(step.start, "response")):
        answer = read_answer(step.start.body.api, response)
        calls = [{"name": c.name, "arguments": parse(c.arguments.encode()) or c.arguments} for c in answer.tool_calls]
        result = {"text": answer.text, "tool_calls": calls}
    return {
        "step": step.number,
        "event": step.start.id,
        "role": step.role,
        "name": step.name,
        "effect": step.effect,
        "ending": step.ending,
        "latency_ms": step.latency_s * 1000,
        "request": _first_value(graph, step.start, "arguments", "request"),
        "result": result,
        "error": _first_value(graph, step.end, "error"),
    }


def _filter_of(given: dict[str, Any]) -> RunFilter:
    if isinstance(labels := given.pop("labels", None), Mapping):
        given["label"] = [f"{name}={value}" for name, value in labels.items()]
    given |= {name: value.isoformat() for name, value in given.items() if isinstance(value, date)}
    given |= {name: [given[name]] for name in ("label", "score") if isinstance(given.get(name), str)}
    return checked_filter(**given)


class Client:
    """Reads the deployment that the settings name. Reading payloads goes into the access log, with `purpose`.

    Filters are the flags of `backtrail runs`, as keywords: `session`, `subject`, `score`, `agent`, `release`, `code`,
    `since` and `until`, and `labels` as a dictionary.
    """

    def __init__(self, *, purpose: str = "") -> None:
        self._deployment = open_deployment()
        self._reading = Reading(self._deployment, Asker.operator(self._deployment.settings), purpose)

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        self._deployment.catch_up()
        yield
        self._deployment.deliver()

    def runs(self, *, limit: int = 1000, **filters: Any) -> list[dict[str, Any]]:
        """Newest first, as `backtrail runs --json` gives them."""
        with self._up_to_date():
            return self._reading.runs(_filter_of(filters), limit)

    def search(self, *words: str, limit: int = 50, **filters: Any) -> Hits:
        """The newest runs that hold every one of these words or phrases. It warns if some could not be searched."""
        with self._up_to_date():
            searched = self._reading.search(list(map(str, words)), _filter_of(filters), limit)
        if searched.caveat:
            logging.getLogger("backtrail").warning("%s", searched.caveat)
        hits = Hits(searched.hits)
        hits.not_searched = len(searched.unsearched)
        return hits

    def run(self, run_id: str) -> RecordedRun:
        """By its id or the start of that, or `latest`. It may still be open."""
        with self._up_to_date():
            return self._read(self._reading.resolve(run_id))

    def session(self, session: str) -> list[RecordedRun]:
        """Every turn, in order."""
        with self._up_to_date():
            return list(map(self._read, self._reading.turns(session)))

    def sql(self, query: str) -> list[dict[str, Any]]:
        with self._up_to_date():
            return self._reading.sql(query)

    def _read(self, key: StreamKey) -> RecordedRun:
        verified = self._reading.verified(key, so_far=True)
        graph, run = verified.graph, summarise(verified)
        counted_under = self._reading.linked(graph).own or {"session": run.session, "labels": run.labels}
        return RecordedRun(
            id=run.run_id,
            tenant=run.tenant,
            agent=run.agent,
            state="erased" if run.erased else run.state,
            release=run.release,
            session=counted_under["session"],
            labels=counted_under["labels"],
            task=_first_value(graph, graph.task, "task"),
            outcome=result_of(graph, graph.outcome),
            steps=[_described(graph, step) for step in steps_of(graph)],
            scores=[score.model_dump() for score in self._reading.scores(key)],
            findings=[finding.model_dump() for finding in run.findings],
        )
