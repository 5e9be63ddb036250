"""Finds runs: by what is known about them, by their words, and by their session."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Final, NamedTuple

from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.evidence.contents import opening_words, task_words
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.phrases import Phrase, find, lacks_payloads, phrases_of, snippet_holding
from backtrail.evidence.steps import step_numbers
from backtrail.forensics.scores import scores_of
from backtrail.governance.subjects import fingerprints_of_subject
from backtrail.queries.conditions import LACKS_PAYLOADS
from backtrail.queries.filters import RunFilter, Selection, checked_filter
from backtrail.queries.runs import latest_scores
from backtrail.schemas.bodies import Score
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import text_of
from backtrail.sinks.clickhouse.warehouse import Row
from backtrail.stream_processors.policy import word_hasher_of
from backtrail.wording import counted

MAX_TURNS: Final = 10_000
_TASK_CHARS: Final = 200
MAX_COMMENTS_READ: Final = 300
_PAGE: Final = 1000
_MAX_COUNTED: Final = 100  # runs that could not be searched
# A larger run is listed without its task, since all of it would have to be read.
_MAX_GLANCED_EVENTS: Final = 5000
_MAX_GLANCED_BYTES: Final = 16 * 1024**2


def key_of(row: Row) -> StreamKey:
    return StreamKey(row["tenant"], row["run_id"])


def turns_among(rows: Sequence[Row]) -> list[Row]:
    """Of one session's runs. A run that another of them called is part of that turn."""
    keys = set(map(key_of, rows))
    return [row for row in rows if (row["tenant"], row["caller_run"]) not in keys]


class Searched(NamedTuple):
    hits: list[Row]
    # Runs that the filters leave, that are no hits, and that may have held the words in payloads which could not be read.
    unsearched: Sequence[StreamKey]

    @property
    def caveat(self) -> str:
        """Empty if every run was searched in full."""
        if not (count := len(self.unsearched)):
            return ""
        runs = f"More than {_MAX_COUNTED} runs" if count > _MAX_COUNTED else counted(count, "run")
        example = f"{', such as' if count > 1 else ','} {self.unsearched[0].run_id[:12]},"
        return f"{runs}{example} could not be searched in full: payloads were not kept, or cannot be read."


@dataclass(frozen=True)
class Finder:
    """Whatever reads payloads is logged, under `actor` and `purpose`, before it is handed over."""

    deployment: Deployment
    tenant: str | None  # None: every tenant
    actor: str = ""
    purpose: str = ""

    def _tenants(self) -> list[str]:
        return [self.tenant] if self.tenant else sorted({*self.deployment.reader.tenants(), self._own_tenant})

    @property
    def _own_tenant(self) -> str:
        return self.tenant or self.deployment.settings.own_tenant

    def prints_of(self, subject: str) -> list[str]:
        return fingerprints_of_subject(self.deployment, self._tenants(), subject)

    def selection(self, wanted: RunFilter) -> Selection:
        prints = self.prints_of(wanted.subject) if wanted.subject else []
        return Selection.of(self.tenant, wanted, datetime.now(UTC), prints)

    def runs(self, wanted: RunFilter, limit: int) -> list[Row]:
        return self.deployment.runs(self.selection(wanted), limit)

    def with_tasks(self, rows: Sequence[Row]) -> list[Row]:
        """Adds `task`, the start of what each run was asked."""

        def fits(events: int, size: int) -> bool:
            return events <= _MAX_GLANCED_EVENTS and size <= _MAX_GLANCED_BYTES

        store, keys = self.deployment.store, [key_of(row) for row in rows if not row["erased"]]
        if keys:
            self.deployment.journal.log_listing(keys, "list", self.purpose, self.actor)
        graphs = {each.key: Lineage(each.key, each.events) for each in store.beginnings(keys, fits, count=1)}
        unsaid = [key for key, graph in graphs.items() if not task_words(graph)]
        tasks = {key: task_words(graph) for key, graph in graphs.items()}
        tasks |= {each.key: opening_words(Lineage(each.key, each.events)) for each in store.load_each(unsaid, fits)}
        tasks = {key: " ".join(text[: 4 * _TASK_CHARS].split())[:_TASK_CHARS] for key, text in tasks.items()}
        return [row | {"task": tasks.get(key_of(row), "")} for row in rows]

    def turns(self, session: str) -> list[StreamKey]:
        """A session's runs, oldest first. Letter case matters only where two sessions differ by it."""
        if not (name := session.strip()):
            raise InputError("the session's name is empty")
        rows = self.runs(checked_filter(session=name), MAX_TURNS + 1)
        rows = turns_among([row for row in rows if row["session"] == name] or rows)
        if not rows:
            raise InputError(f"no run is in the session {name!r}; `backtrail runs` shows each run's")
        if len(rows) > MAX_TURNS:
            raise InputError(f"the session has more than {MAX_TURNS:,} runs; pick some with `backtrail runs --session`")
        if len(named := sorted({f"{row['session']} of tenant {row['tenant']}" for row in rows})) > 1:
            raise InputError(f"that could be {' or '.join(named[:4])}; spell it exactly, or set BACKTRAIL_TENANT")
        return list(map(key_of, reversed(rows)))

    def every(self, selection: Selection) -> Iterator[Row]:
        while page := self.deployment.runs(selection, _PAGE):
            yield from page
            if len(page) < _PAGE:
                return
            selection = selection.after(page[-1])

    def _candidates(self, phrases: Sequence[Phrase], selection: Selection) -> Iterator[Row]:
        """The runs that may hold the phrases, newest first. With no index, that is every run."""
        if (hasher := word_hasher_of(self.deployment.settings)) is None:
            return self.every(selection)
        words, tenants = {word for phrase in phrases for word in phrase.words}, set(self._tenants())
        if self.tenant is None:  # a new tenant is not in the store until its first run is archived
            tenants.update(row["tenant"] for row in self.every(Selection(None, RunFilter(state="open"))))
        each = (selection._replace(tenant=tenant, words=hasher.hashed(tenant, words)) for tenant in sorted(tenants))
        return heapq.merge(*map(self.every, each), key=lambda row: row["started"], reverse=True)

    def candidates(self, terms: Sequence[str], *, until_us: int = 2**62) -> Iterator[Row]:
        """The runs that may hold every term, and that began no later than `until_us`. None of them is read."""
        return self._candidates(phrases_of(terms), self.selection(RunFilter())._replace(started_us=(0, until_us)))

    def search(self, terms: Sequence[str], wanted: RunFilter, limit: int) -> Searched:
        """The newest runs that hold every term, each with the place of the first.

        The terms are not logged: they are often personal, and the access log outlives an erasure.
        """
        phrases, selection, deployment = phrases_of(terms), self.selection(wanted), self.deployment
        hits, unreadable = list[Row](), list[StreamKey]()
        for row in tracked(self._candidates(phrases, selection), "reading runs that may match"):
            load = deployment.reader.load_so_far if row["state"] == "open" else deployment.store.load
            stored = load(key_of(row))
            graph = Lineage(stored.key, stored.events)
            if match := find(graph, phrases):
                place = {"event": match.event.id, "step": step_numbers(graph).get(match.event.id)}
                about = {name: row[name] for name in ("run_id", "tenant", "started", "agent", "session")}
                hits.append(about | place | {"snippet": match.snippet})
            elif not stored.erased and (stored.damage or not stored.events or lacks_payloads(graph)):
                unreadable.append(stored.key)
            if len(hits) >= limit:
                break
        found = list(map(key_of, hits))
        lacking = deployment.runs(selection._replace(also=[LACKS_PAYLOADS]), len(hits) + _MAX_COUNTED + 1)
        unsearched = {*unreadable, *map(key_of, lacking)} - set(found)
        deployment.journal.log_listing(found or [StreamKey(self._own_tenant, "")], "search", self.purpose, self.actor)
        return Searched(hits, sorted(unsearched)[: _MAX_COUNTED + 1])

    def in_comments(self, terms: Sequence[str]) -> tuple[list[Row], bool]:
        """The runs on which a score's comment holds every term, and whether older scores went unread: they have no index."""
        with self.deployment.warehouse() as warehouse:
            records = latest_scores(warehouse, self.tenant, MAX_COMMENTS_READ + 1)
        phrases, hits = phrases_of(terms), list[Row]()
        for stored in self.deployment.store.load_each(records[:MAX_COMMENTS_READ], lambda *_: True):
            graph = Lineage(stored.key, stored.events)
            for score in graph.of(Score):
                if snippet := snippet_holding(text_of(graph.value(score, "comment")), phrases):
                    hits.append(
                        {"tenant": stored.key.tenant, "run_id": score.body.name, "event": "", "snippet": snippet}
                    )
        counting = [
            hit
            for hit in hits
            if any(
                snippet_holding(s.comment or "", phrases)
                for s in scores_of(self.deployment, key_of(hit), with_comments=True)
            )
        ]
        self.deployment.journal.log_listing(list(map(key_of, counting)), "search", self.purpose, self.actor)
        return counting, len(records) > MAX_COMMENTS_READ
