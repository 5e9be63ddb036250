"""What the turns of one rehearsal share: the recorded session, the line to the host, and the code's own state."""

import asyncio
import contextvars
import json
import re
from collections.abc import Coroutine, Iterable
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from backtrail.evidence.contents import leaves
from backtrail.evidence.gathering import gather
from backtrail.evidence.lineage import Lineage
from backtrail.producers.port.gateway import FILE_CHANGES
from backtrail.producers.port.scope import outside_run
from backtrail.providers.reading import read_answer
from backtrail.replay.line import Line, Message
from backtrail.replay.matching.session_calls import SessionCalls
from backtrail.replay.matching.substitution import Swap, swaps_between
from backtrail.replay.plan import Observed, Plan, Rehearsal
from backtrail.schemas.bodies import ModelOutput, ToolAction
from backtrail.schemas.loose_json import members, text_of
from backtrail.schemas.values import plain
from backtrail.schemas.wire.bundle import unpack

if TYPE_CHECKING:
    from backtrail.replay.child.own_tables import OwnTables

_MIN_SAID_CHARS: Final = 8
_MIN_REPLY_CHARS: Final = 16


def graph_in(text: str) -> Lineage:
    bundle = unpack(text.encode("latin-1"))
    return Lineage(bundle.key, gather(bundle.key, [bundle]).events)


def _words_of_models(graph: Lineage) -> list[str]:
    answers = (read_answer(e.body.api, graph.payloads.get(e, "response") or b"") for e in graph.of(ModelOutput))
    return [answer.text for answer in answers if answer.text]


class Stage:
    def __init__(self, folder: Path, plan: Plan, rehearsal: Rehearsal, first: Lineage) -> None:
        self.rehearsal, self._folder, self._line = rehearsal, folder, outside_run(Line, folder)
        self.graphs = [first, *map(graph_in, self.ask({"wants": "turns"})["bundles"])]
        self.calls = SessionCalls(self.graphs, rehearsal.ignore, {*plan.effects, *plan.known_effects}, rehearsal.linked)
        self.ended: list[Observed] = []  # a turn each
        self.state: dict[str, Any] = {}  # that integrations keep, such as checkpoints
        self.written_files: set[str] = set()
        self.served_events: set[tuple[str, str]] = set()
        self.swaps: list[Swap] = []  # what the code has answered so far, in place of what the original did
        self.application: AsyncExitStack | None = None  # once it has started; it is never shut down
        self._tables: OwnTables | None = None

    def ask(self, message: Message) -> Message:
        answer: Message = outside_run(self._line.ask, message)
        return answer

    @property
    def turn(self) -> int:
        return len(self.ended)

    @cached_property
    def _runner(self) -> asyncio.Runner:
        return asyncio.Runner()

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Every turn runs in one event loop, as in a server."""
        return self._runner.run(work, context=contextvars.copy_context())

    @property
    def tables(self) -> "OwnTables":
        from backtrail.replay.child.own_tables import OwnTables  # only code that uses sqlite3 gets here

        self._tables = self._tables or OwnTables(self.graphs, str(self._folder / "out"))
        return self._tables

    def end_the_turn(self, observed: Observed, last_words: str) -> None:
        """A client may send the history back with its next message, and that history is now another."""
        graph, swaps = self.graphs[self.turn], list[Swap]()
        if graph.outcome and "result" in graph.outcome.refs and observed.has_outcome:
            swaps += swaps_between(graph.value(graph.outcome, "result"), plain(observed.outcome))
        if (said := _words_of_models(graph)) and last_words:
            swaps += swaps_between(said[-1], last_words)
        # The user's own words stay as they were, though they may share some with a reply.
        telling = (swap for swap in swaps if swap.key or len(str(swap.old)) >= _MIN_REPLY_CHARS)
        self.swaps += (swap._replace(least_quoted=_MIN_REPLY_CHARS) for swap in telling)
        self.ended.append(observed)

    @cached_property
    def _said(self) -> list[str]:
        """The longest stretch of each answer that is spelled the same inside JSON."""
        texts = (text for graph in self.graphs for text in _words_of_models(graph))
        stretches = (max(re.split(r'["\\/]|[^ -~]', text), key=len) if text.isascii() else text for text in texts)
        return [stretch[:60] for stretch in stretches if len(stretch) >= _MIN_SAID_CHARS]

    def _quotes_the_model(self, values: Iterable[Any]) -> bool:
        texts = (text for value in values for _, text in leaves(value) if isinstance(text, str))
        return any(said in text or json.dumps(said)[1:-1] in text for text in texts for said in self._said)

    def history_tables(self) -> list[str]:
        """Those in which the session keeps its conversation."""
        tables = self._tables
        return sorted(name for name in tables.names if self._quotes_the_model(tables.writes_to(name))) if tables else []

    @cached_property
    def history_files(self) -> set[str]:
        """Those in which the session keeps its conversation: it looks for them, and writes the model's words there."""
        looked_for, quoting = set(), set()
        for graph in self.graphs:
            for call in (each for each in graph.of(ToolAction) if each.body.role == "file" and not each.parent):
                arguments = members(graph.value(call, "arguments"))
                if call.body.name not in FILE_CHANGES and not call.body.effect:
                    looked_for.add(text_of(arguments.get("path")))
                elif self._quotes_the_model([arguments]):
                    quoting.add(text_of(arguments.get("path")))
        return looked_for & quoting
