"""Notices that the code now looks at a file before a change that it used to follow, or the reverse.

A replay gives each look its recorded answer, which may then be wrong. So each look is given the number of changes
that may bear on it and that its thread or task has made so far, once as the original went and once as the replay goes.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Final

from backtrail.evidence.contents import leaves
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, calls_inside, incidental_calls
from backtrail.producers.port.gateway import FILE_CHANGES
from backtrail.schemas.loose_json import members, text_of

# What a change may bear on: a path, the listing of a folder, any file of some name, or whatever is read.
Subject = tuple[str, str]
_ANY_READ: Final[Subject] = ("read", "")
_LOOKS: Final = ("read", "list", "stat", "lstat", "access", "readlink")
_NAME: Final = re.compile(r"[\w.-]+")


def _changed_by_a_file_call(arguments: Mapping[str, Any]) -> Iterator[Subject]:
    for path in filter(None, (text_of(arguments.get("path")), text_of(arguments.get("source")))):
        yield from (("path", path), ("listing", os.path.dirname(path) or "."))


class MovedFileReads:
    def __init__(self, graph: Lineage, steps: Sequence[Step]) -> None:
        self._graph, self._steps = graph, steps
        self._changes = Counter[tuple[str, Subject]]()  # that the replay has made, by lane

    @cached_property
    def _inside(self) -> Mapping[str, Sequence[Step]]:
        return calls_inside(self._graph)

    def _with_those_inside(self, step: Step) -> Iterator[Step]:
        yield step
        for inner in self._inside.get(step.start.id, ()):
            yield from self._with_those_inside(inner)

    def _arguments(self, call: Step) -> Mapping[str, Any]:
        return members(self._graph.value(call.start, "arguments"))

    def _changed_by(self, step: Step) -> Iterator[Subject]:
        for call in self._with_those_inside(step):
            if call.role == "file" and (call.effect or call.name in FILE_CHANGES):
                yield from _changed_by_a_file_call(self._arguments(call))
            elif call.role == "program" and call.effect:
                yield _ANY_READ
                texts = (str(value) for _, value in leaves(self._arguments(call)))
                yield from {("name", name) for text in texts for name in _NAME.findall(text)}

    def _looks_of(self, step: Step) -> Iterator[tuple[str, Subject]]:
        """Each path that it looks at, with each subject whose change would bear on that."""
        for call in self._with_those_inside(step):
            if call.role == "file" and call.name.partition(" ")[0] in _LOOKS:
                path = text_of(self._arguments(call).get("path"))
                yield path, ("listing" if call.name == "list" else "path", path)
                yield path, _ANY_READ if call.number > 0 else ("name", os.path.basename(path))

    def _count(self, step: Step, changes: Counter[tuple[str, Subject]]) -> list[tuple[str, int]]:
        """Returns the changes before each of its looks, and then adds its own."""
        lane = step.start.lane
        before = [(path, changes[lane, subject]) for path, subject in self._looks_of(step)]
        changes.update((lane, subject) for subject in self._changed_by(step))
        return before

    @cached_property
    def _recorded(self) -> dict[str, list[tuple[str, int]]]:
        """By the event that began each call of the starting process."""
        task, changes = self._graph.task, Counter[tuple[str, Subject]]()
        calls = (*self._steps, *incidental_calls(self._graph))
        own = (call for call in calls if task and call.start.writer == task.writer)
        return {call.start.id: self._count(call, changes) for call in sorted(own, key=lambda call: call.began_at)}

    def note_change(self, lane: str, arguments: Mapping[str, Any]) -> None:
        """One that is no step, such as the closing of a file."""
        self._changes.update((lane, subject) for subject in _changed_by_a_file_call(arguments))

    def moved_by(self, step: Step) -> str | None:
        """Call this for each recorded call as it is asked for. Returns a path at which it looks too early or too late."""
        now = self._count(step, self._changes)
        then = self._recorded.get(step.start.id, now) if now else now
        return next((old[0] for old, new in zip(then, now, strict=True) if old != new), None)
