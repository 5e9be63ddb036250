"""What a replay has observed so far, and the ways in which it stops.

A stop is raised as a `BaseException` and is also remembered, because frameworks swallow errors or retry them.
"""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from typing import Any, Final, Literal, NoReturn

import orjson

from backtrail.errors import FormatError
from backtrail.evidence.integrity import artifact_name
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, calls_inside, steps_of
from backtrail.producers.capture.file_rules import looks_like_settings, portable
from backtrail.producers.capture.places import PLACE_CALLS
from backtrail.producers.log.writer import value_content
from backtrail.producers.port.gateway import FILE_CHANGES
from backtrail.producers.port.origins import call_site
from backtrail.producers.port.scope import entered, outside_run
from backtrail.producers.recording.late_modules import recorded_modules
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.values.restoration import Restorer
from backtrail.providers.reading import read_answer
from backtrail.replay.child.openings import PythonWitness, reading_for_backtrail
from backtrail.replay.child.overlay import Overlay, is_a_real_file
from backtrail.replay.child.queued_work import QueuedWork
from backtrail.replay.child.schedule import Schedule
from backtrail.replay.matching.divergences import diverged
from backtrail.replay.matching.effects import effect_of
from backtrail.replay.matching.needs import needs_of
from backtrail.replay.matching.printing import no_longer_prints, printed_otherwise
from backtrail.replay.matching.prompt_files import is_a_prompt
from backtrail.replay.matching.relocation import Relocation
from backtrail.replay.matching.requests import Request
from backtrail.replay.plan import MODEL, Blocked, Divergence, Observed, Plan, Reason, Why
from backtrail.schemas.bodies import CAPTURE_V2, CIRCUMSTANCES, Body, ToolAction
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members
from backtrail.schemas.wire.payloads import Absent

_MAX_STOPS: Final = 100  # an agent that swallows even this would otherwise loop for ever
_MAX_REASONS: Final = 100  # of each kind
_MAX_NEW_FILES: Final = 1000
_STOP_GRACE_S: Final = 3.0  # an agent may be waiting for the very thread that was stopped


class ReplayStopped(BaseException):
    """The replay cannot go on. It is no `Exception`, so that retry loops and error handlers let it through."""


class ReplayState:
    def __init__(self, graph: Lineage, plan: Plan, redactor: Redactor, give_up: Callable[[], NoReturn]) -> None:
        """`give_up` ends the process, if the agent does not end by itself once it has been stopped."""
        self.key, self.graph, self.plan, self.redactor = graph.key, graph, plan, redactor
        self.observed = Observed()
        self.steps = steps_of(graph)
        # Other processes' calls are served if they are asked for. Only the starting process's calls must be repeated.
        self.own_steps = [step for step in self.steps if graph.task and step.start.writer == graph.task.writer]
        # Whether a file is read again depends on what the program has cached, so no read must be repeated.
        self.own_steps = [step for step in self.own_steps if step.role != "file" or step.effect]
        self.has_begun = False  # until then the program is only starting up
        self.is_cut_off = False  # whether the kernel bars the network
        self.has_native_copies = False  # whether native code was given a path in the scratch copy
        self.has_compared_printing = False
        self.has_given_a_placeholder = False  # to the code, in place of a secret
        self.overlay: Overlay | None = None
        self.relocation = Relocation()
        self.playing = threading.RLock()  # held while the messages of channels are given out
        self.last_asked_s = 0.0  # when the code last asked for a step, by the monotonic clock
        self.is_behind: Callable[[Step], bool] = lambda step: False  # see `Player.is_behind`
        self.on_result: Callable[[str, Any], None] = lambda tool, result: None  # as a recorded one is handed out
        self.hand_out: Callable[[Step, Sequence[Any]], Iterable[Any]] = lambda tool, items: items  # a generator's
        self.on_stop: Callable[[], object] = lambda: None
        self.needs = needs_of(graph)
        self.has_own_loopback = False
        self.carried: dict[str, Any] | None = None
        self.witness = PythonWitness()
        self.queued_work = QueuedWork()
        self.schedule = Schedule(graph, self.own_steps, plan.order)
        self.restorer = Restorer(lambda name: self.lack(f"a value of type {name}, which could not be restored"))
        self.declared_tools: list[tuple[str, Callable[[], str]]] = []  # each name, and what gives its version
        self.shared_reads = lru_cache(maxsize=16)(self._shared_reads)
        self._new_files: set[str] = set()  # that were served as absent
        self._give_up, self._stops = give_up, 0

    @property
    def has_stopped(self) -> bool:
        return self._stops > 0

    @property
    def calls_anything_live(self) -> bool:
        return self.plan.calls_anything_live

    @property
    def runs_tools_live(self) -> bool:
        return any(name != MODEL for name in self.plan.live)

    @property
    def is_the_same_release(self) -> bool:
        return self.graph.task is not None and self.observed.release == self.graph.task.body.release

    @cached_property
    def has_circumstances(self) -> bool:
        """Whether the run's recorder stored them."""
        return self.graph.task is not None and CAPTURE_V2 in self.graph.task.body.captured

    @cached_property
    def calls_inside(self) -> Mapping[str, Sequence[Step]]:
        return calls_inside(self.graph)

    def circumstances_of(self, action: Event[Any]) -> Mapping[str, Any]:
        """As they were recorded."""
        return members(self.graph.payloads.json(action, CIRCUMSTANCES)) if CIRCUMSTANCES in action.refs else {}

    def doubt(self, what: str) -> None:
        """This is no divergence, but a gate cannot call the run the same."""
        self.note_reason(Why.EFFECT_NOT_COMPARED, what)

    def tool_declared(self, name: str, version: Callable[[], str]) -> None:
        self.declared_tools.append((name, version))

    def release_differs(self, what: str) -> None:
        if what not in self.observed.changed_files:
            self.observed.changed_files.append(what)

    def scratch_copy(self, path: str, content: bytes | None = None) -> str:
        self.has_native_copies |= content is None
        return self.overlay.place(path, content) if self.overlay else path

    def need_loopback(self) -> None:
        if not self.has_own_loopback:
            if not self.needs.loopback:
                self.block("listen on a port")
            self.lack(
                "a network of its own, in which its server can listen. That needs Linux with user namespaces, the "
                "sandbox, and no --live"
            )

    def scratch_store(self, path: str, files: Mapping[str, bytes], *, is_a_folder: bool, can_change: bool) -> str:
        if can_change:
            self.note_reason(Why.EFFECT_NOT_COMPARED, f"what it wrote to the store {portable(path)} was not compared")
        return self.overlay.place_store(path, files, is_a_folder=is_a_folder) if self.overlay else path

    def had_a_tool(self, name: str) -> bool:
        return any(step.name == name for step in self.steps)

    def make_absent(self, path: str) -> None:
        if self.overlay:
            self.overlay.hide(path)

    def make_present(self, path: str, kind: str) -> None:
        if self.overlay:
            self.overlay.stand_in(path, is_a_folder=kind == "folder")

    @cached_property
    def _code(self) -> Mapping[str, str]:
        return recorded_modules(self.graph)

    def hash_of_code(self, name: str) -> str:
        return self._code.get(name, "")

    def relocate(self, places: Mapping[str, str], *, in_answers: bool = True) -> None:
        self.relocation.add(places, in_answers=in_answers)

    def compare_printing(self, recorded: str, replayed: str) -> None:
        self.has_compared_printing = True
        as_recorded = self.relocation.as_here(self.redacted(replayed.encode("utf-8", "replace")))
        printed = as_recorded.decode("utf-8", "replace")
        if not self.has_stopped and (found := printed_otherwise(recorded, printed)):
            self.note_reason(Why.PRINTED_OTHERWISE, found)
        if not self.calls_anything_live and no_longer_prints(answer := self._last_answer(), recorded, printed):
            self.observed.answer_not_printed = answer

    def _last_answer(self) -> str:
        """The model's, in the original."""
        step = next((step for step in reversed(self.own_steps) if step.kind == "model"), None)
        response = self.graph.payloads.get(step.end, "response") if step and step.end else None
        return read_answer(getattr(step.start.body, "api", ""), response).text if step and response else ""

    def is_in_scratch(self, path: str) -> bool:
        return self.overlay is not None and self.overlay.holds(path)

    def may_write(self, path: str) -> bool:
        """A link counts as the place that it leads to."""
        target, *allowed = (
            outside_run(os.path.realpath, each) for each in (os.path.expanduser(path), *self.plan.allow_write)
        )
        return os.path.join(target, "").startswith(tuple(os.path.join(each, "") for each in allowed))

    def note_reason(self, why: Why, text: str) -> None:
        reason, of_its_kind = Reason(why=why, text=text), [known for known in self.observed.reasons if known.why is why]
        if reason not in of_its_kind and len(of_its_kind) < _MAX_REASONS:
            self.observed.reasons.append(reason)

    def assume(self, assumption: str, *, degrades: bool = False) -> None:
        self.note_reason(Why.STOOD_IN if degrades else Why.ASSUMED, assumption)

    def substituted(self, what: str) -> None:
        self.note_reason(Why.SUBSTITUTED, what)

    def cannot_compare(self, what: str) -> None:
        self.note_reason(Why.EFFECT_NOT_COMPARED, f"{what} was not compared")

    def served_as_it_was(self, path: str, content: bytes, *, still_exists: bool) -> None:
        what = f"{portable(path)} was served as it was; on disk it is now {'different' if still_exists else 'absent'}"
        may_be_the_releases = still_exists and (looks_like_settings(path) or is_a_prompt(self.graph, path, content))
        self._note_moved_on(what, may_be_the_releases=may_be_the_releases)

    def _note_moved_on(self, what: str, *, may_be_the_releases: bool) -> None:
        self.note_reason(Why.FILE_MOVED_ON, what)
        if may_be_the_releases:
            remedy = "if it is part of the release, list it in `release_files` and record again"
            self.note_reason(Why.EFFECT_NOT_COMPARED, f"{what}; {remedy}")

    def served_as_absent(self, path: str) -> None:
        if path not in self._new_files and len(self._new_files) < _MAX_NEW_FILES and is_a_real_file(path):
            self._new_files.add(path)

    def note_new_files(self) -> None:
        """Those that the original looked for in vain, and that are there today although it did not make them."""
        changes = (each for each in self.graph.of(ToolAction) if each.body.role == "file")
        made = {
            members(self.graph.value(each, "arguments")).get("path")
            for each in (changes if self._new_files else ())
            if each.body.effect or each.body.name in FILE_CHANGES
        }
        for path in sorted(self._new_files.difference(self.overlay.written if self.overlay else ())):
            if portable(path) not in made:
                what = f"{portable(path)} was served as absent; on disk it now exists"
                self._note_moved_on(what, may_be_the_releases=looks_like_settings(path))

    def read_from_today(self, path: str) -> None:
        self.witness.read_from_today(path)

    def account_for(self, path: str) -> None:
        self.witness.seen.accounted_for.add(path)

    def comparing(self) -> AbstractContextManager[None]:
        return reading_for_backtrail()

    def propose(self, request: Request) -> None:
        """Note a side effect that the original did not make."""
        if not self.has_stopped:
            self.observed.effects.append(effect_of(request, None))

    def _stop(self, reason: str) -> NoReturn:
        self._stops += 1
        self.schedule.release_all()
        self.on_stop()
        if self._stops == 1:
            timer = threading.Timer(_STOP_GRACE_S, self._give_up)
            timer.daemon = True
            with entered(None):
                timer.start()
        if self._stops > _MAX_STOPS:
            self._give_up()
        raise ReplayStopped(reason)

    def lack(self, what: str) -> NoReturn:
        if not self.has_stopped:
            self.observed.missing.append(what)
        self._stop(f"REPLAY_INCOMPLETE: {what}")

    def hook_failed(self, hook: str, error: Exception) -> NoReturn:
        self.lack(f"an answer for {hook}: Backtrail's own hook raised {type(error).__name__}")

    def miss(self, divergence: Divergence) -> NoReturn:
        if not self.has_stopped:
            self.observed.stopped = divergence
        self._stop(divergence.message)

    def beyond(self, step: Step, why: str) -> NoReturn:
        self.miss(diverged("unrecorded", why, step, site=call_site()))

    def block(self, what: str, kind: Literal["write", "side effect", "program", "other"] = "other") -> NoReturn:
        site = call_site()
        if len(self.observed.blocked) < _MAX_STOPS:
            self.observed.blocked.append(Blocked(kind=kind, attempt=f"{what} at {site}" if site else what))
        self._stop(f"a replay may not {what}")

    def payload(
        self, event: Event[Body], name: str, *, as_recorded: bool = False, graph: Lineage | None = None
    ) -> bytes:
        """Its paths are spelled as they are here, unless it is wanted `as_recorded`. `graph` is another run's."""
        data = (graph or self.graph).payloads.read(event, name)
        if isinstance(data, Absent):
            self.lack(f"{artifact_name(event, name)} of {event.body.name or 'event'} ({event.id})")
        self.has_given_a_placeholder |= b"[REDACTED:" in data
        # The names of the original's own places are what the others are respelled from.
        return data if as_recorded or event.body.name in PLACE_CALLS else self.relocation.as_here(data)

    def restore(self, event: Event[Body], name: str, *, as_recorded: bool = False, data: bytes | None = None) -> Any:
        """`data` stands in for the payload."""
        try:
            tree = orjson.loads(self.payload(event, name, as_recorded=as_recorded) if data is None else data)
            value = outside_run(self.restorer.restore, tree)  # making a value may use a library that is itself recorded
        except (FormatError, orjson.JSONDecodeError):
            self.lack(f"{artifact_name(event, name)} ({event.id}), which does not decode")
        if event.refs[name]["lossy"]:
            self.substituted(f"part of the {name} of {event.body.name or event.id} was not recorded")
        return value

    def _shared_reads(self, start: str, end: str) -> tuple[Any, Any]:
        """The arguments and the result of a step that holds many reads."""
        return self.restore(self.graph.by_id[start], "arguments"), self.restore(self.graph.by_id[end], "result")

    def encoded(self, value: Any) -> bytes:
        return self.redacted(value_content("", value, self.redactor).data)

    def redacted(self, data: bytes) -> bytes:
        try:
            return self.redactor.redact(self.relocation.as_recorded(data))
        except Exception as error:
            self.lack(f"a redacted request: the redaction hook raised {type(error).__name__}")
