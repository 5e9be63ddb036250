"""Finds, through the search index, the side effect of another session that stored a value which a run then read.

It also finds the call that may have left an answer in a cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Final

from backtrail.errors import ServiceError
from backtrail.evidence.contents import Scalar, leaves
from backtrail.evidence.phrases import is_searchable
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.chains import Store
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, is_distinctive
from backtrail.forensics.causes.origins import origins_of_value
from backtrail.forensics.causes.sightings import Sighting
from backtrail.forensics.causes.stores import (
    access_of,
    may_write,
    only_passes_on,
    value_set_for,
    was_read_from,
    write_of,
    written_by,
)
from backtrail.forensics.causes.usual import is_a_change
from backtrail.forensics.investigation.context import graphs_of, history_with_earlier_turns
from backtrail.forensics.search.finder import Finder, key_of
from backtrail.schemas.keys import StreamKey

_MAX_SEARCHES: Final = 12  # for one diagnosis
_MAX_LISTED: Final = 20_000
_MAX_READ: Final = 60  # of the newest runs that hold the value, and again of the oldest
_MAX_TRIED: Final = 8  # writers whose sessions are read
_MAX_TERMS: Final = 5
_MAX_TERM_CHARS: Final = 200

Found = tuple[History, Call, bool]


class Writers(Store):
    """For one diagnosis, which may make only so many searches."""

    def __init__(self, finder: Finder) -> None:
        self._finder = finder
        self._found: dict[tuple[str, int, Scalar], Found | None] = {}
        self._overwrites: dict[tuple[str, int, str], tuple[History, Call, Scalar] | None] = {}
        self._fetchers: dict[tuple[str, int], tuple[History, Call] | None] = {}

    def writer_of(self, turn: History, read: Call, value: Scalar) -> Found | None:
        slot = (turn.run_id, read.step.number, value)
        if slot not in self._found and len(self._found) < _MAX_SEARCHES:
            try:
                self._found[slot] = self._writer_of(turn, read, value)
            except ServiceError:
                self._found[slot] = None
        return self._found.get(slot)

    def overwriter_of(self, turn: History, read: Call, field: Sighting) -> tuple[History, Call, Scalar] | None:
        slot = (turn.run_id, read.step.number, field.key)
        if slot not in self._overwrites and len(self._overwrites) < _MAX_SEARCHES:
            self._overwrites[slot] = None
            with suppress(ServiceError):
                last = next(self._sets_of(turn, read, field), None)
                self._overwrites[slot] = last if last and not Needle(last[2]).equals(field.value) else None
        return self._overwrites.get(slot)

    def fetcher_of(self, turn: History, read: Call, value: Scalar) -> tuple[History, Call] | None:
        slot = (turn.run_id, read.step.number)
        if slot not in self._fetchers and len(self._fetchers) < _MAX_SEARCHES and is_distinctive(value):
            self._fetchers[slot] = None
            with suppress(ServiceError):
                fetches = list(self._fetches_of(turn, read, value))
                if fetches and all(call.intent != read.intent for _, call in fetches):
                    self._fetchers[slot] = fetches[0]
        return self._fetchers.get(slot)

    def _fetches_of(self, turn: History, read: Call, value: Scalar) -> Iterator[tuple[History, Call]]:
        for graph in graphs_of(self._finder, self._holders(turn, read, value)):
            other = History(graph)
            other.put_in_question(None)
            alike = (call for call in other.calls if (call.name, call.result) == (read.name, read.result))
            yield from ((other, call) for call in alike if other.calls_within(call))

    def _sets_of(self, turn: History, read: Call, field: Sighting) -> Iterator[tuple[History, Call, Scalar]]:
        """The latest first. A side effect that merely used what the same tool had answered did not set the field."""
        about = [str(value)[:_MAX_TERM_CHARS] for _, value in islice(leaves(read.arguments), _MAX_TERMS)]
        terms = list(filter(is_searchable, about)) if is_searchable(field.key) else []
        rows = self._finder.candidates([*terms, field.key], until_us=read.step.start.time_us) if terms else ()
        for graph in graphs_of(
            self._finder, [key_of(row) for row in islice(rows, 2 * _MAX_READ) if row["run_id"] != turn.run_id]
        ):
            writer = History(graph)
            writer.put_in_question(None)
            for write in (
                call
                for call in reversed(writer.calls)
                if is_a_change(call) and call.step.start.time_us < read.step.start.time_us
            ):
                value = value_set_for(field, turn, read, writer, write)
                if value is not None and not self._had_it_from_a_read(writer, write, value):
                    yield writer, write, value

    def _had_it_from_a_read(self, alone: History, write: Call, value: Scalar) -> bool:
        """Or worked it out from one: such a value is a result of the run's own work, as an order's total is."""
        writer = history_with_earlier_turns(self._finder, alone.graph)
        origins = origins_of_value(writer, writer.call_at[write.step.number], Needle(value))
        return any(source.cause == "data" for origin in origins for source in origin.sources)

    def _holders(self, turn: History, read: Call, value: Scalar) -> Sequence[StreamKey]:
        """Newest first. Where a value is read often, its writer is among the oldest."""
        keys = [] if is_distinctive(value) else sorted(access_of(turn, read, of_a_write=False).keys, key=len)[-2:]
        text = str(value) if len(str(value)) <= _MAX_TERM_CHARS else str(value)[:_MAX_TERM_CHARS].rpartition(" ")[0]
        terms = list(filter(is_searchable, (text, *keys))) if keys or is_distinctive(value) else []
        until_us = (read.step.end or read.step.start).time_us
        rows = islice(self._finder.candidates(terms, until_us=until_us), _MAX_LISTED) if terms else ()
        found = [key_of(row) for row in rows if not turn.knows(row["run_id"])]
        return found if len(found) <= 2 * _MAX_READ else found[:_MAX_READ] + found[-_MAX_READ:]

    def _writes(self, turn: History, read: Call, value: Scalar) -> Iterator[Found]:
        needle = Needle(value)
        for graph in graphs_of(self._finder, self._holders(turn, read, value)):
            alone = History(graph)
            for call in (call for call in reversed(alone.calls) if may_write(call) and call.name != read.name):
                was_read = needle.is_in(written_by(alone, call)) and was_read_from(
                    write_of(alone, call, value), turn, read
                )
                if was_read is not False and not only_passes_on(alone, call, value, read):
                    yield alone, call, bool(was_read)

    def _writer_of(self, turn: History, read: Call, value: Scalar) -> Found | None:
        """The latest that is sure and shares the most keys with the read or, failing that, the earliest that is possible."""
        writes = list(self._writes(turn, read, value))
        keys = access_of(turn, read, of_a_write=False).keys

        def keys_shared(found: Found) -> int:
            return len(keys & access_of(found[0], found[1], of_a_write=True).keys)

        sure = sorted((each for each in writes if each[2]), key=keys_shared, reverse=True)
        writes = sure + [each for each in reversed(writes) if not each[2]]
        for alone, call, is_sure in writes[:_MAX_TRIED]:
            writer = history_with_earlier_turns(self._finder, alone.graph)
            writer.put_in_question(None)
            if not only_passes_on(writer, write := writer.call_at[call.step.number], value, read):
                return writer, write, is_sure
        return None
