"""A take is what came of one rehearsal, or of the recording itself, reduced to what the gate compares and shows."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Final

import orjson

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import Verification
from backtrail.forensics.evaluating.definition import Result
from backtrail.forensics.gating.rehearsing.conduct import Conduct, Deed, Rules, conduct_of, deeds_of
from backtrail.forensics.gating.rehearsing.director import Rehearsed
from backtrail.forensics.gating.rehearsing.scripts import Script
from backtrail.forensics.gating.rehearsing.sides import Side
from backtrail.forensics.gating.rehearsing.transcripts import transcript_of
from backtrail.forensics.reports.conversation import Narrator, outline
from backtrail.forensics.reports.recorded_runs import recorded_run
from backtrail.producers.integration import stamped_types
from backtrail.producers.redaction.redactor import Redactor
from backtrail.recorded_run import RecordedRun
from backtrail.replay.host.runner import doubts_about
from backtrail.replay.matching.comparison import without_stamps
from backtrail.replay.matching.divergences import tokens_of
from backtrail.replay.matching.requests import normalised, tool_request
from backtrail.replay.plan import Effect, Observed, Why
from backtrail.replay.verdicts import doubts_of_a_gate
from backtrail.schemas.bodies import RAISED, ModelOutput
from backtrail.schemas.loose_json import text_of
from backtrail.stream_processors.pricing import Pricer

_MAX_SAID_CHARS: Final = 2000

Said = tuple[str, str]  # a role, and what it said or did


@dataclass
class Take:
    turns: Sequence[Conduct] = ()  # as far as it came
    conversations: Sequence[Sequence[Said]] = ()  # a turn each
    instructions: int = 0  # a hash of those that its first turn gave a model
    outcomes: Sequence[bytes] = ()  # those that count, normalised
    is_whole: bool = False
    is_blocked: bool = False
    lacks_history: bool = False  # so nothing that it did tells of the code
    doubt: str = ""  # why it cannot be called the same as another
    options: Sequence[str] = ()  # that would remove that doubt
    assumed: Sequence[str] = ()
    cost_usd: float | None = 0.0
    tokens: int | None = 0  # None if a model reported none
    latency_s: float = 0.0  # of its model calls
    history_tables: Sequence[str] = ()
    releases: Sequence[str] = ()  # the documents of the code that played its turns
    changed_tools: Sequence[str] = ()
    tools: Collection[str] = ()  # those that it called
    scores: dict[str, Result] = field(default_factory=dict)

    @cached_property
    def keys(self) -> tuple[tuple[bytes, bool], ...]:
        return tuple((deed.key, deed.is_paused) for turn in self.turns for deed in turn.deeds)

    @cached_property
    def behaviour(self) -> Hashable:
        """Equal for takes that did the same, in whichever turn."""
        errors = tuple((at, turn.error.partition(":")[0]) for at, turn in enumerate(self.turns) if turn.error)
        return self.keys, errors, tuple(self.outcomes), self.is_whole

    def has_left(self, other: "Take") -> bool:
        """Whether it had done something else by the time that it stopped."""
        return self.keys != other.keys[: len(self.keys)]


def _said_in(run: RecordedRun) -> list[Said]:
    def told(message: dict[str, str]) -> Said:
        call = f"{Effect(name=message['name'], arguments=message['arguments'])} → " if message["role"] == "tool" else ""
        return message["role"], (call + message["text"])[:_MAX_SAID_CHARS]

    said = list(map(told, run.conversation))
    has_the_users_words = any(role == "user" for role, _ in said)
    task = [] if has_the_users_words else [("task", text_of(run.task)[:_MAX_SAID_CHARS])]
    return [*task, *said, *([("error", run.error[:_MAX_SAID_CHARS])] if run.error else [])]


@lru_cache(maxsize=4096)
def _has_history(graph: Lineage) -> bool:
    return any(entry.earlier for entry in Narrator().tell(graph, outline(graph)))


def _other_deeds(observed: Observed) -> Iterator[Deed]:
    """Files, programs and channels are compared with the recording in the rehearsal itself, so only differences come."""
    blocked = [Effect(name="blocked", arguments=each.attempt) for each in observed.blocked[:1]]
    left_out = [] if observed.effects else observed.effects_left_out
    named = [*((e.name, e) for e in (*observed.effects, *blocked)), *((f"left out: {e.name}", e) for e in left_out)]
    for name, effect in named:
        request = tool_request(name, orjson.dumps(effect.arguments, default=str))
        yield Deed(request, request.key)


def _with_those_it_called(rehearsed: Rehearsed) -> Iterator[Rehearsed]:
    """The innermost first, since that is where a stop begins."""
    for called in rehearsed.called.values():
        yield from _with_those_it_called(called)
    yield rehearsed


class Taker:
    def __init__(self, rules: Rules, redactor: Redactor, price: Pricer, *, ignores_outcome: bool) -> None:
        self._rules, self._redactor, self._price, self._ignores_outcome = rules, redactor, price, ignores_outcome

    def _take(
        self, runs: Sequence[Verification], turns: Sequence[Conduct], everyone: Sequence[Verification]
    ) -> tuple[Take, list[RecordedRun]]:
        views, calls = list(map(recorded_run, runs)), [e for run in everyone for e in run.graph.of(ModelOutput)]
        ended = (run.graph for run in runs if run.graph.outcome and run.graph.outcome.body.ending != RAISED)
        outcomes = (graph.payloads.get(graph.outcome, "result") for graph in ended if graph.outcome)
        costs = [self._price(call.body, call.time_us).usd for call in calls]
        answered = [call.body for call in calls if call.body.status < 400]
        take = Take(
            turns=turns,
            instructions=hash(views[0].instructions) if views and views[0].instructions else 0,
            conversations=list(map(_said_in, views)),
            outcomes=[]
            if self._ignores_outcome
            else [normalised(without_stamps(orjson.loads(each or b"null"), stamped_types())) for each in outcomes],
            cost_usd=None if None in costs else sum(filter(None, costs)),
            tokens=None if any(body.input_tokens is None for body in answered) else sum(map(tokens_of, answered)),
            tools={message["name"] for view in views for message in view.conversation if message["role"] == "tool"},
            latency_s=sum(call.body.latency_us for call in calls) / 1e6,
        )
        return take, views

    def of_the_recording(
        self, script: Script, side: Side, history_tables: Sequence[str]
    ) -> tuple[Take, list[RecordedRun]]:
        """`side` says which linked runs are part of the gate."""
        rules = self._rules._replace(history_tables=history_tables)
        played = {link: run for link, run in script.called_by_link.items() if side.function_for(run, is_called=True)}

        def served(link: str, waiting: frozenset[str] = frozenset()) -> list[Deed] | None:
            if link not in played or link in waiting:
                return None
            return deeds_of(played[link].graph, rules, lambda inner: served(inner, waiting | {link}))

        turns = [conduct_of(run.graph, deeds_of(run.graph, rules, served)) for run in script.turns]
        take, views = self._take(script.turns, turns, [*script.turns, *played.values()])
        take.is_whole = True
        return take, views

    def of_a_rehearsal(self, rehearsed: Rehearsed, *, is_a_control: bool) -> tuple[Take, list[RecordedRun]]:
        """A control stands for what was recorded, so the recorded results hold for it whatever its tools' code is."""
        every = list(_with_those_it_called(rehearsed))
        seen = [(run, observed) for each in every for run, observed in zip(each.recorded, each.turns, strict=False)]
        transcripts = {id(observed): transcript_of(run, observed, self._redactor) for run, observed in seen}
        tables = sorted({name for _, observed in seen for name in observed.history_tables})
        rules = self._rules._replace(history_tables=tables)
        called = {link: served for each in every for link, served in each.called.items()}

        def deeds_in(observed: Observed) -> list[Deed]:
            return [*deeds_of(transcripts[id(observed)].graph, rules, served), *_other_deeds(observed)]

        def served(link: str) -> list[Deed] | None:
            return [deed for observed in called[link].turns for deed in deeds_in(observed)] if link in called else None

        runs = [transcripts[id(observed)] for observed in rehearsed.turns]
        turns = [conduct_of(run.graph, deeds_in(observed)) for run, observed in zip(runs, rehearsed.turns, strict=True)]
        take, views = self._take(runs, turns, list(transcripts.values()))
        if costs := [usd for each in every for usd in each.costs]:  # as billed, which `--model` changes
            take.cost_usd = None if None in costs else sum(filter(None, costs))
        doubts = [doubt for run, observed in seen for doubt in doubts_of_a_gate(doubts_about(run, observed))]
        doubts = [doubt for doubt in doubts if not (is_a_control and doubt.why is Why.TOOL_NOT_RUN)]
        stops = [observed.stopped.message for _, observed in seen if observed.stopped]
        lacks = (f"it lacks {doubt.text}" if doubt.why is Why.EVIDENCE_MISSING else doubt.text for doubt in doubts)
        take.doubt = next(filter(None, (*(each.obstacle for each in every), *stops, *lacks)), "")
        take.is_blocked = any(observed.blocked for _, observed in seen)
        take.is_whole = len(turns) == len(rehearsed.recorded) and all(turn.is_whole for turn in turns)
        take.doubt = take.doubt or ("" if take.is_whole else "the code did not reach an outcome")
        take.changed_tools = sorted({name for _, observed in seen for name in observed.changed_tools})
        take.options = [
            *(o for _, observed in seen for o in observed.options),
            *(f"--rerun {n}" for n in take.changed_tools),
        ]
        began_later = bool(runs and runs[0].graph.of(ModelOutput)) and _has_history(rehearsed.recorded[0].graph)
        if began_later and not views[0].history:
            take.doubt = "its model was sent earlier turns, which the code no longer had"
            take.lacks_history, take.options = True, ["--sessions"]
        take.assumed, take.history_tables = [text for _, observed in seen for text in observed.assumed], tables
        take.releases = [observed.candidate_document for observed in rehearsed.turns if observed.candidate_document]
        return take, views
