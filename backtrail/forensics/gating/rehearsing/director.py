"""Runs one rehearsal, and answers what it asks of its host: the later turns, the model, loans and linked runs."""

import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Final

from backtrail.errors import EvidenceMissingError, InputError, LoadError
from backtrail.evidence.links import calls_by_link
from backtrail.evidence.steps import steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.gating.rehearsing.linking import response_for, task_for
from backtrail.forensics.gating.rehearsing.loans import Loans
from backtrail.forensics.gating.rehearsing.model_relay import ModelRelay, with_another_model
from backtrail.forensics.gating.rehearsing.scripts import Script, agent_of
from backtrail.forensics.gating.rehearsing.sides import Side
from backtrail.producers.log.documents import new_record_key
from backtrail.replay.host.forks import ForkServer, ForkServers
from backtrail.replay.host.launch import observe
from backtrail.replay.host.preparation import check_plan, completed, create_writable
from backtrail.replay.line import Message
from backtrail.replay.plan import Observed, Plan, Rehearsal
from backtrail.schemas.keys import StreamKind
from backtrail.schemas.wire.bundle import pack
from backtrail.settings import Settings

_MAX_DEPTH: Final = 8  # of runs that call runs
_MAX_MODEL_CALLS: Final = 500  # of one turn


@dataclass
class Rehearsed:
    recorded: Sequence[Verification]
    turns: list[Observed] = field(default_factory=list)  # as far as it came
    called: dict[str, "Rehearsed"] = field(default_factory=dict)  # by the link in a `Made`
    costs: list[float | None] = field(default_factory=list)  # of its own calls of the live model
    obstacle: str = ""  # why it could not be run


class _Servers(ForkServers):
    """A server ends with the thread that started it, so one thread starts them all."""

    def __init__(self, starter: ThreadPoolExecutor) -> None:
        super().__init__()
        self._starter = starter

    def server_for(self, verified: Verification, plan: Plan, variables: Mapping[str, str]) -> ForkServer | None:
        return self._starter.submit(super().server_for, verified, plan, variables).result()


class _GateError(Exception):
    """Carries what must end the whole gate past the handler of one rehearsal's own obstacles."""


def _as_text(run: Verification) -> str:
    return pack(run.evidence.bundle()).decode("latin-1")


def obstacle_in(run: Verification, side: Side) -> str:
    task = run.graph.task
    if task is None or not run.intact:
        return "its evidence is missing or was altered"
    if task.body.source != "native" or run.graph.outcome is None:
        return "it was imported, or did not end, so the code could not be run on it"
    if not (side.command or side.function_for(run)):
        return f"no code is given for {agent_of(run)}; pass --agent {agent_of(run)}=MODULE:FUNCTION"
    return ""


class Director(ExitStack):
    def __init__(self, settings: Settings, plan: Plan, terms: Rehearsal, relay: ModelRelay, loans: Loans) -> None:
        super().__init__()
        self._settings, self._plan, self._terms, self._relay, self._loans = settings, plan, terms, relay, loans
        self._starter = self.enter_context(ThreadPoolExecutor(1))
        self._servers: dict[object, ForkServers] = {}
        self._lock, self._links = threading.Lock(), count(1)
        create_writable(plan)

    def _plan_for(self, side: Side, script: Script, runs: Sequence[Verification], task: str | None) -> Plan:
        functions = [side.function_for(run) for run in runs]
        linked = [link for link, run in script.called_by_link.items() if side.function_for(run, is_called=True)]
        terms = self._terms.model_copy(update={"functions": functions, "linked": linked, "task": task})
        if side.released and not (self._plan.sandbox and sys.platform == "linux"):
            raise _GateError(
                InputError("code from the store runs only in the sandbox; name the unchanged code with --control")
            )
        try:
            release = side.released.of(runs[0]) if side.released else None
        except InputError as error:
            raise _GateError(error) from None
        own = {"function": functions[0], "command": [] if functions[0] else list(side.command), "rehearsal": terms}
        plan = self._plan.model_copy(update={**own, "release": release, "timeout_s": self._plan.timeout_s * len(runs)})
        key = runs[0].evidence.key
        return completed(plan, self._settings, new_record_key(key.tenant, StreamKind.REPLAY, key.run_id))

    def _linked_run(self, side: Side, script: Script, caller: Rehearsed, sample: str, asked: Message) -> Message:
        link = next(link for link in asked["links"] if link in script.called_by_link)
        run, name = script.called_by_link[link], agent_of(script.called_by_link[link])
        if (task := task_for(run.graph, asked["old"], asked["new"])) is None or sample.count(">") > _MAX_DEPTH:
            return {"lacks": f"a task for {name}: the request changed in a part that its recorded task does not hold"}
        own_link = f"{next(self._links):016x}"
        caller.called[own_link] = served = self._rehearse(side, script, [run], f"{sample}>{len(caller.called)}", task)
        last = served.turns[-1] if served.turns else Observed()
        if not last.ending or last.stopped or last.missing or last.blocked:
            return {"lacks": f"the answer of {name}, which did not reach its end"}
        sender = next(each.graph for each in caller.recorded if link in calls_by_link(each.graph))
        response = response_for(sender, link, run.graph, last)
        if response is None:
            return {
                "lacks": f"the answer of {name}: its outcome changed in a part that the recorded response does not hold"
            }
        return response | {"link": own_link}

    def _model(self, side: Side, rehearsed: Rehearsed, sample: str, repeats: Counter[str], asked: Message) -> Message:
        if len(rehearsed.costs) >= _MAX_MODEL_CALLS * len(rehearsed.recorded):
            return {"lacks": f"an end: the model was asked {len(rehearsed.costs):,} times"}
        repeats[asked["body"]] += 1
        answer = self._relay.ask(with_another_model(asked, side.models), f"{sample} {repeats[asked['body']]}")
        rehearsed.costs.append(answer.get("usd", 0))
        return answer

    def _answer(
        self, side: Side, script: Script, own: Rehearsed, sample: str, repeats: Counter[str], asked: Message
    ) -> Message:
        try:
            if asked["wants"] == "turns":
                return {"bundles": list(map(_as_text, own.recorded[1:]))}
            if asked["wants"] == "model":
                return self._model(side, own, sample, repeats, asked)
            if asked["wants"] == "credentials":
                return self._relay.send(asked)
            if asked["wants"] == "run":
                return self._linked_run(side, script, own, sample, asked)
            lender = self._loans.lender(
                own.recorded[asked["turn"]], asked["name"], asked["key"], any_call=asked["any_call"]
            )
            return {"bundle": _as_text(lender) if lender else ""}
        except InputError as error:
            raise _GateError(error) from None

    def _rehearse(
        self, side: Side, script: Script, runs: Sequence[Verification], sample: str, task: str | None = None
    ) -> Rehearsed:
        rehearsed = Rehearsed(runs, obstacle=next(filter(None, (obstacle_in(run, side) for run in runs)), ""))
        if rehearsed.obstacle:
            return rehearsed
        plan = self._plan_for(side, script, runs, task)
        with self._lock:
            if (code := (plan.function, plan.release and plan.release.folder)) not in self._servers:
                self._servers[code] = self.enter_context(_Servers(self._starter))
        try:
            for run in runs:
                check_plan(plan, run.graph, steps_of(run.graph))
            answer = partial(self._answer, side, script, rehearsed, sample, Counter())
            last = observe(runs[0], plan, self._servers[code], answer=answer)
            rehearsed.turns = [*last.earlier_turns, last]
        except LoadError as error:
            if side.released:
                raise LoadError(
                    f"{error}, in the source that the runs had; name the unchanged code with --control"
                ) from None
            raise
        except (InputError, EvidenceMissingError) as error:
            rehearsed.obstacle = str(error)
        return rehearsed

    def rehearse(self, side: Side, script: Script, number: int) -> Rehearsed:
        """Raises only what would be the same for every session, such as code that cannot be loaded."""
        try:
            return self._rehearse(side, script, script.turns, f"{side.name} {script.keys[0]} {number}")
        except _GateError as carried:
            raise carried.args[0] from None
