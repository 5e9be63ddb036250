"""Compares what a replay wrote into files, moved and removed with what the original did."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, Final, NamedTuple

from backtrail.evidence.steps import Step
from backtrail.producers.capture.file_rules import is_a_log_or_a_cache, portable
from backtrail.producers.port.gateway import FILE_CHANGES, FileChange, Scope
from backtrail.producers.port.scope import current_lane
from backtrail.replay.child.reruns import Reruns
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.comparison import differ_only_in_measurements, difference
from backtrail.replay.matching.divergences import diverged
from backtrail.replay.matching.order import Repeated, Span, span_of
from backtrail.replay.matching.requests import Request, normalised, recorded_request, same, tool_request
from backtrail.replay.plan import Effect, Why
from backtrail.schemas.bodies import ToolAction
from backtrail.schemas.loose_json import members
from backtrail.schemas.values import plain

_INTEGRATION: Final = "writes"


class _Change(NamedTuple):
    request: Request
    span: Span
    step: Step | None = None  # if it is a recorded change
    is_users: bool = True

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(members(self.request.tree))

    @property
    def title(self) -> str:
        return f"the change to {self.arguments.get('path')}"

    def effect(self) -> Effect:
        number = self.step.number if self.step else None
        return Effect(name=self.request.name, arguments=plain(self.request.tree), step=number)


def _by_path(changes: Sequence[_Change]) -> dict[bytes, list[_Change]]:
    grouped = defaultdict(list)
    for change in changes:
        grouped[normalised(change.arguments.get("path"))].append(change)
    return grouped


def _paired(recorded: list[_Change], made: list[_Change]) -> Iterator[tuple[_Change | None, _Change | None]]:
    """In order. But threads that all append to one file may come in any order, so theirs are paired by content first."""
    only_appends = all("gains" in change.arguments for change in (*recorded, *made))
    if only_appends and len({change.span.lane for change in recorded}) > 1:
        unpaired, made = [], list(made)
        for old in recorded:
            if new := next((each for each in made if same(old.request.text, each.request.text)), None):
                made.remove(new)
                yield old, new
            else:
                unpaired.append(old)
        recorded = unpaired
    yield from zip_longest(recorded, made)


class FileChanges:
    def __init__(self, replay: ReplayState, reruns: Reruns) -> None:
        self._replay, self._reruns = replay, reruns
        self._made: list[_Change] = []

    def note(self, scope: Scope, change: FileChange) -> None:
        """What a live tool or a double writes is no part of the comparison."""
        if not scope.parent or scope.is_rerun:
            moment = next(self._replay.schedule.moments)
            request = tool_request(change.name, self._replay.encoded(change.arguments), "file")
            self._made.append(_Change(request, Span(current_lane(scope).name, moment, moment), None, change.is_users))

    @property
    def is_any_made(self) -> bool:
        return bool(self._made)

    def made(self) -> list[Any]:
        """The arguments of each change."""
        return [change.request.tree for change in self._made]

    def _recorded(self) -> Iterator[_Change]:
        """Those of the starting process, outside any tool or inside one that was run again."""
        graph = self._replay.graph
        for number, action in enumerate(graph.of(ToolAction), 1):
            is_a_change = action.body.role == "file" and action.body.incidental and action.body.name in FILE_CHANGES
            is_own = graph.task is not None and action.writer == graph.task.writer
            if is_a_change and not (is_own or action.parent):
                self._replay.note_reason(Why.EFFECT_NOT_COMPARED, "what a worker wrote into files was not compared")
            if is_a_change and is_own and (not action.parent or self._reruns.has_run(action.parent)):
                step = Step(-number, "tool", action, graph.endings.get(action.id))
                if request := recorded_request(graph, step):
                    is_users = getattr(step.end.body if step.end else None, "source", "") != "library"
                    yield _Change(request, span_of(step), step, is_users)
                else:
                    self._replay.note_reason(Why.EFFECT_NOT_COMPARED, "what was written into a file is no longer kept")

    def compare(self) -> list[Repeated]:
        """Notes every difference in what the replay has observed, and returns the changes that were repeated."""
        replay = self._replay
        for path in replay.overlay.opened_early.written_since() if replay.overlay else ():
            what = f"what was written to {portable(path)} was not compared: it was opened as the program started"
            replay.note_reason(Why.EFFECT_NOT_COMPARED, what)
        if replay.graph.task is None or _INTEGRATION not in replay.graph.task.body.captured:
            self._note_that_nothing_was_recorded()
            return []
        recorded, made, repeated = _by_path(list(self._recorded())), _by_path(list(self._made)), []
        for key in recorded | made:
            for old, new in _paired(recorded.get(key, []), made.get(key, [])):
                if unknown := next((each for each in (new, old) if each and "unknown" in each.arguments), None):
                    what = f"what was written to {unknown.arguments['path']} was not compared"
                    replay.note_reason(Why.EFFECT_NOT_COMPARED, f"{what}: {unknown.arguments['unknown']}")
                elif old and new and same(old.request.text, new.request.text):
                    repeated.append(Repeated(old.title, old.span, new.span, waits_its_turn=False))
                elif (
                    old and new and not new.is_users and differ_only_in_measurements(old.request.text, new.request.text)
                ):
                    what = f"what a library wrote to {new.arguments['path']} has other times or measurements"
                    replay.note_reason(Why.EFFECT_NOT_COMPARED, what)
                elif new or not replay.has_stopped:
                    self._note_difference(old, new, is_new_path=key not in recorded)
        return repeated

    def _note_difference(self, old: _Change | None, new: _Change | None, *, is_new_path: bool) -> None:
        replay, either = self._replay, new or old
        if either is None:
            return
        path = either.arguments["path"]
        if replay.may_write(path) and (is_new_path or is_a_log_or_a_cache(path)):
            return
        replay.observed.effects_left_out += [old.effect()] if old else []
        replay.observed.effects += [new.effect()] if new else []
        if not either.is_users:
            # A library's own files often hold the time, so a replay does not fail for them. A gate does.
            replay.note_reason(
                Why.WROTE_OTHERWISE, f"what a library wrote to {path} is not what it wrote in the original"
            )
        elif old and new:
            found = difference(old.request.tree, new.request.tree)
            message = f"what was written to {path} differs"
            replay.observed.differences.append(diverged("changed", message, old.step and old.step.start, found))
        elif old:
            message = f"the original's change to {path} was never made"
            replay.observed.differences.append(diverged("never_made", message, old.step and old.step.start))
        else:
            message = f"{path} was changed in a way in which the original did not change it"
            replay.observed.differences.append(
                diverged("unrecorded", message, None, difference(None, either.arguments))
            )

    def _note_that_nothing_was_recorded(self) -> None:
        overlay = self._replay.overlay
        steps = (step for step in self._replay.own_steps if step.role == "file")
        paths = [members(self._replay.graph.value(step.start, "arguments")).get("path") for step in steps]
        paths += [
            portable(path) for path in (overlay.written_files() if overlay else ()) if not is_a_log_or_a_cache(path)
        ]
        for path in paths:
            what = f"what was written to {path} was not compared: the run was recorded without files' contents"
            self._replay.note_reason(Why.EFFECT_NOT_COMPARED, what)
