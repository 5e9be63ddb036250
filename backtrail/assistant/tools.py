"""The tools that read. Their names, arguments and docstrings are what an assistant sees, and are part of the public surface."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate
from typing import Annotated, Any, Final

from pydantic import BeforeValidator, Field

from backtrail.assistant.pages import CHARS_A_TOKEN, TOKENS, Budget, Cursor, as_data, compact, page, place_of
from backtrail.errors import InputError
from backtrail.evidence.steps import step_named
from backtrail.forensics.causes.exposure import names_a_fault
from backtrail.forensics.causes.harm_rules import counts_of
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.origins import MAX_VALUES, origins_of, origins_of_the_outcome, values_of
from backtrail.forensics.causes.wording import origin_in_words
from backtrail.forensics.investigation.complaint import Complaint, diagnose_stored, fault_at, fault_of
from backtrail.forensics.investigation.context import check_values_can_be_followed, history_with_earlier_turns
from backtrail.forensics.investigation.harm import exposed_runs
from backtrail.forensics.reports.conversation import answer_parts, request_turns
from backtrail.forensics.reports.explain import headline
from backtrail.forensics.reports.story import Story
from backtrail.forensics.reports.transcripts import entry, transcript_of
from backtrail.forensics.scores import NOTE
from backtrail.producers.log.spool import Spool
from backtrail.providers.messages import Turn
from backtrail.queries.filters import RunFilter, checked_filter, cursor_of
from backtrail.queries.moments import read_period
from backtrail.reading.results import Row
from backtrail.reading.service import Reading
from backtrail.schemas.bodies import ModelOutput
from backtrail.schemas.findings import Finding
from backtrail.schemas.wire.payloads import Absent
from backtrail.wording import counted

RunId = Annotated[str, Field(max_length=300, description="A run's id or its start, or `latest`")]
StepNumber = Annotated[int, Field(ge=1, description="As the transcript numbers it")]
Value = Annotated[str | int | float | None, Field(description="The value that is wrong, as the run has it")]
Good = Annotated[str, Field(description="A test of a score, such as rating>=4, which picks good runs to compare with")]
Time = Annotated[str, Field(description="Such as 2026-12-01, yesterday or 3d")]
Limit = Annotated[int, Field(ge=1, le=200)]
_MAX_SUSPECTS: Final = 3


def _short(run_id: str) -> str:
    """An id from another tool may begin with a time, which many runs share."""
    return run_id[:12] if len(run_id) == 32 else run_id


def _listed(row: Row) -> str:
    return compact(
        {
            "run_id": _short(row["run_id"]),
            "tenant": "" if row["tenant"] == "default" else row["tenant"],
            "started": row["started"][:19],
            **{name: row.get(name, "") for name in ("agent", "session", "labels", "step", "snippet", "task")},
            "release": row.get("release", "")[:12],
            "state": "erased" if row.get("erased") else row.get("state", "").replace("sealed", ""),
            "ending": row.get("ending", "").replace("returned", ""),
            "violations": row.get("violations") or "",
        }
    )


def _fitting(lines: Sequence[str]) -> int:
    """How many of these lines a page has room for."""
    sizes = accumulate(len(line) + 1 for line in lines)
    return max(sum(size <= TOKENS * CHARS_A_TOKEN for size in sizes), 1)


def _list_of(rows: Sequence[Row], limit: int, note: str = "") -> str:
    lines = list(map(_listed, rows[:limit]))
    count = _fitting(lines)
    return as_data("\n".join(lines[:count]), cursor=cursor_of(rows[count - 1]) if rows[count:] else "", notes=[note])


def _filter(**given: Any) -> RunFilter:
    return checked_filter(**{name: value for name, value in given.items() if value})


def _complaint(step: int | None, value: object, good: str) -> Complaint:
    return Complaint(str(step) if step else None, None if value is None else str(value), good or None)


@dataclass(frozen=True)
class Tools:
    """One call's view of the evidence."""

    _reading: Reading
    _assistant: str  # the name that its client gave
    _spool: Spool | None = None

    def _history(self, run_id: str) -> tuple[History, Sequence[Finding]]:
        verified = self._reading.verified(self._reading.resolve(run_id))
        check_values_can_be_followed(verified)
        finder = self._reading.finder(verified.graph.key.tenant)
        return history_with_earlier_turns(finder, verified.graph), verified.findings

    def list_runs(
        self,
        agent: str = "",
        session: str = "",
        subject: Annotated[str, Field(description="A person whom the runs were about, such as an email address")] = "",
        label: Annotated[Sequence[str], Field(description="Each is NAME=VALUE")] = (),
        score: Annotated[Sequence[str], Field(description="Each is a test, such as thumbs<1")] = (),
        release: str = "",
        code: Annotated[str, Field(description="A finding's code, or `violation` for any")] = "",
        since: Time = "",
        until: Time = "",
        limit: Limit = 20,
        cursor: Cursor = "",
    ) -> str:
        """List runs, newest first, each with the start of its task. A run is one turn of a session."""
        wanted = _filter(
            agent=agent, session=session, subject=subject, label=list(label), score=list(score), release=release,
            code=code, since=since, until=until, before=cursor,
        )  # fmt: skip
        rows = self._reading.runs(wanted, limit + 1)
        rows = self._reading.with_tasks(rows) if self._reading.asker.may_read_payloads else rows
        return _list_of(rows, limit, "" if rows else "No run matches. Try fewer filters, or `search`.")

    def search(
        self,
        words: Annotated[
            Sequence[str],
            BeforeValidator(lambda given: given.split() if isinstance(given, str) else given),
            Field(description="Words or phrases. A run must hold them all", min_length=1),
        ],
        agent: str = "",
        session: str = "",
        since: Time = "",
        until: Time = "",
        limit: Limit = 20,
        cursor: Cursor = "",
    ) -> str:
        """Find the runs whose messages, arguments or results hold whole words, such as an order's id or an amount."""
        wanted = _filter(agent=agent, session=session, since=since, until=until, before=cursor)
        searched = self._reading.search(words, wanted, limit + 1)
        advice = "" if searched.hits else "No run holds them all. Try fewer words, or `list_runs` with a subject."
        return _list_of(searched.hits, limit, " ".join(filter(None, (advice, searched.caveat))))

    def transcript(
        self,
        run_id: RunId = "",
        session: Annotated[str, Field(description="In place of run_id: every turn of this session")] = "",
        max_tokens: Budget = TOKENS,
        cursor: Cursor = "",
    ) -> str:
        """Read a run or a whole session: each message, tool call and result once, whole, with its step's number."""
        if bool(run_id) == bool(session):
            raise InputError("give either run_id or session; `list_runs` and `search` show both")
        reading = self._reading
        runs = (
            reading.verified_turns(session)[1] if session else [reading.verified(reading.resolve(run_id), so_far=True)]
        )
        return page(transcript_of(map(reading.recorded, runs)), cursor, max_tokens)

    def step(self, run_id: RunId, step: StepNumber, max_tokens: Budget = TOKENS, cursor: Cursor = "") -> str:
        """Read one step whole: all that a model was sent, or a tool's arguments, result, and the calls inside it."""
        graph = self._reading.verified(self._reading.resolve(run_id), so_far=True).graph
        found = step_named(graph, str(step))

        def lines() -> Iterator[str]:
            ends = {event.id: event for event in (found.start, found.end) if event}
            yield entry(f"step {found.number}", f"{found.title}, {found.ending or 'no ending recorded'}")
            sent = request_turns(graph, found.start) if isinstance(found.start.body, ModelOutput) else []
            for turn in [*sent, Turn("answer", answer_parts(graph, found.start))] if sent else ():
                for part in turn.parts:
                    yield entry(
                        " ".join(filter(None, (turn.role, part.kind.replace("text", ""), part.name))), part.value
                    )
            for event in graph.events:
                if event.parent in ends and event.id not in ends:
                    ends[event.id] = event
                    yield entry("inside it", headline(event))
                for name in event.refs if event.id in ends and not (sent and event is found.start) else ():
                    data = graph.payloads.read(event, name)
                    yield entry(
                        name, f"not kept: {data.reason}" if isinstance(data, Absent) else graph.value(event, name)
                    )
            yield from [entry("messages", said)] if (said := Story(graph).transcript(found.start)) else ()

        return page(lines(), cursor, max_tokens)

    def why(self, run_id: RunId, step: StepNumber | None = None, cursor: Cursor = "") -> str:
        """Say where each value of a step, or of the outcome, was first seen: the user, a tool, an earlier turn or the model."""
        history, _ = self._history(run_id)
        found = step_named(history.graph, str(step)) if step else None
        origins = origins_of(history, found) if found else origins_of_the_outcome(history)
        left_out = max(len(values_of(history, found)) - MAX_VALUES, 0) if found else 0
        lines = (
            entry(
                each.cause if each.is_sure else "unsure",
                f"{each.name} = {each.value}: {origin_in_words(history, each)}",
            )
            for each in origins
        )
        note = f"{left_out:,} more values were not followed." if left_out else ""
        return page(lines, cursor, notes=[note if origins else "It has no values to follow. Try a side effect's step."])

    def diagnose(
        self, run_id: RunId, step: StepNumber | None = None, value: Value = None, good: Good = "", cursor: Cursor = ""
    ) -> str:
        """Rank the steps where a run went wrong, with the evidence. Give the wrong step and value: it follows that
        value through earlier turns, other services and stored notes. It works by rule, so read the transcript too."""
        history, findings = self._history(run_id)
        finder = self._reading.finder(history.graph.key.tenant)
        diagnosis = diagnose_stored(finder, history, findings, _complaint(step, value, good))
        lines = [
            entry(
                f"suspect {place}",
                "\n".join(
                    [f"{diagnosis.label_of(each)}: {diagnosis.place_of(each)}.", *(link.says for link in each.chain)]
                ),
            )
            for place, each in enumerate(diagnosis.suspects[:_MAX_SUSPECTS], 1)
        ]
        notes = [
            "Inconclusive: these are only places to look." if diagnosis.is_inconclusive else "Observed, and not tested."
        ]
        if diagnosis.suspects and names_a_fault(diagnosis.suspects[0]):
            notes.append("`impact` with the same arguments lists who else met the first suspect.")
        return page(lines, cursor, notes=notes)

    def impact(
        self,
        run_id: RunId,
        step: StepNumber | None = None,
        value: Value = None,
        good: Good = "",
        is_the_cause: Annotated[bool, Field(description="The step is the fault itself, and not its symptom")] = False,
        cursor: Cursor = "",
    ) -> str:
        """List the runs and sessions that met the same fault, and the side effects that rest on it. Give what you gave
        `diagnose`; or, if you know the step that brought the wrong value in, give that with is_the_cause."""
        history, findings = self._history(run_id)
        finder, complaint, notes = self._reading.finder(history.graph.key.tenant), _complaint(step, value, good), []
        if is_the_cause and complaint.step is None:
            raise InputError("is_the_cause needs the step")
        if is_the_cause and complaint.step:
            exposure = fault_at(finder, history, complaint.step, complaint.value)
        else:
            diagnosis = diagnose_stored(finder, history, findings, complaint)
            exposure = fault_of(diagnosis)
            exposure.is_a_guess = diagnosis.is_inconclusive
        notes += ["The cause is only a guess, so these are harmed only if it is right."] * exposure.is_a_guess
        runs = exposed_runs(finder, exposure, history.graph)
        counts = counts_of(run["harmed"] for run in runs)
        notes.append(
            f"{counted(len(runs), 'run')} met the fault: {counts.harmed:,} harmed, {counts.unknown:,} not known, "
            f"{counts.cleared:,} cleared. Cleared means that no side effect rests on it; a wrong answer leaves none."
        )
        return page(_harm(exposure.title, runs), cursor, notes=notes)

    def drift(self, agent: str = "", since: Time = "", cursor: Cursor = "") -> str:
        """Say what has changed in how the agents behave, since when and in which release. Each change has an SQL
        condition on the `runs` view that picks its runs."""
        since_us = int(max(read_period(since, datetime.now(UTC)).first.timestamp(), 0) * 1e6) if since else None
        found = self._reading.drift(agent, since_us)
        lines = [
            entry(
                each.status,
                f"{each.agent} {each.when} {each.what}, over {counted(each.runs, 'run')}.\nwhere {each.describe()['where']}",
            )
            for each in found.changes
        ]
        lines += [entry("compared", ", ".join(found.compared) or "no agent")]
        lines += [entry("too few runs to tell", ", ".join(found.too_few))] * bool(found.too_few)
        lines += [entry("not compared", f"{found.undescribed:,} runs from before the upgrade")] * bool(
            found.undescribed
        )
        return page(lines, cursor, notes=[since and "Only changes that began in that period are shown."])

    def sql(self, query: Annotated[str, Field(max_length=20_000)], limit: Limit = 100, cursor: Cursor = "") -> str:
        """Run one ClickHouse SELECT on the views, which hold metadata and no messages, arguments or results.
        All but sessions have run_id. The main columns:
        runs(agent, session, labels, release, release_name, started, ending, error, tools_called, cost_usd, caller_run);
        sessions(session, runs, run_ids, started); tool_calls(name, effect, ending, time); side_effects(name, state, time);
        model_calls(model, input_tokens, cost_usd, system_sha256); scores(name, value, author, step, flagged);
        findings(code, severity, detail). Also alerts, replays, events and access_log. To page, give an ORDER BY."""
        start = place_of(cursor)
        rows = self._reading.vetted_sql(query, limit + 1, start)
        lines = [compact(list(row.values()))[: TOKENS * CHARS_A_TOKEN] for row in rows[:limit]]
        count, header = _fitting(lines), [compact(list(rows[0]))] if rows else []
        is_cut = any(len(line) == TOKENS * CHARS_A_TOKEN for line in lines[:count])
        note = "The row is cut; select less of it." if is_cut else "" if rows else "No rows."
        return as_data(
            "\n".join(header + lines[:count]), cursor=str(start + count) if rows[count:] else "", notes=[note]
        )

    def score(
        self,
        run_id: RunId,
        name: Annotated[str, Field(description="Such as root_cause. Leave out name and value for a note")] = "",
        value: float | None = None,
        comment: Annotated[str, Field(description="What you found, and the evidence")] = "",
        step: StepNumber | None = None,
    ) -> str:
        """Save a finding on a run or one of its steps, under your own name. People see it in the console."""
        if bool(name) != (value is not None) or not (name or comment):
            raise InputError("give a name and a value, or only a comment to leave a note")
        self._reading.asker.require("scores")
        score = {"name": name or NOTE, "value": value or 0, "comment": comment, "step": step}
        saved = self._reading.add_score(self._reading.resolve(run_id), self._spool, by=self._assistant, **score)
        return f"Saved: {compact({field: given for field, given in saved.items() if given is not None})}"


def _harm(fault: str, runs: Sequence[Row]) -> Iterator[str]:
    def place(run: Row) -> str:
        return f"run {_short(run['run_id'])}" + (f", session {run['session']}" if run["session"] else "")

    yield entry("fault", fault)
    for run in (run for run in runs if run["harmed"]):
        effects = (each for each in run["effects"] if each["harmed"])
        told = (
            f"step {each['step']} {each['name']} {compact(each['arguments'])}: {each['because']}" for each in effects
        )
        yield entry("harmed", "\n".join([place(run), *told]))
    yield from (entry("not known", f"{place(run)}: {run['because']}") for run in runs if run["harmed"] is None)
    yield from (entry("cleared", place(run)) for run in runs if run["harmed"] is False)
