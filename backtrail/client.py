"""`Client`: recorded runs from a notebook or a script. Lists come as dictionaries, which `pandas.DataFrame` takes."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

from backtrail.common.files import write_private
from backtrail.deployment import open_deployment
from backtrail.errors import InputError
from backtrail.forensics.reports.datasets import format_of, left_out_in_words
from backtrail.queries.filters import RunFilter, checked_filter
from backtrail.reading.asker import Asker
from backtrail.reading.service import Reading
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.keys import StreamKey


class Hits(list[dict[str, Any]]):
    not_searched = 0  # the runs that could not be searched in full, counted up to 101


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

    def export(
        self, file: str | os.PathLike[str], *, format: str = "", where: str = "", sessions: bool = False, **filters: Any
    ) -> int:
        """Writes runs to a file, as `backtrail export` does, and returns how many. Pick them by filters or by `where`.

        `format` is `jsonl`, `csv`, `parquet` or `chat`; by default it goes by the file's ending.
        """
        if where and filters:
            raise InputError("pick the runs by `where` or by filters, and not by both")
        with self._up_to_date():
            form = format or format_of(os.fspath(file))
            dataset = self._reading.export(where or _filter_of(filters), form, sessions=sessions)
            write_private(Path(file), dataset)
        if left_out := dataset.counts["left_out"]:
            logging.getLogger("backtrail").warning("%s", left_out_in_words(left_out))
        return dataset.counts["runs"]

    def _read(self, key: StreamKey) -> RecordedRun:
        return self._reading.recorded(self._reading.verified(key, so_far=True))
