"""Tells which tools and scripts rest on other code or files than they did, so that their recorded results may not hold."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Any, Final

from backtrail.evidence.steps import Step, incidental_calls
from backtrail.producers.capture.circumstances import (
    HELPERS,
    NAMED_FILES,
    SET_UP,
    WITHIN_REACH,
)
from backtrail.producers.capture.file_history import AS_IT_WAS
from backtrail.producers.capture.file_rules import fingerprint_of, looks_like_settings
from backtrail.producers.capture.own_variables import VARIABLE, hash_of_variable, variables_given
from backtrail.producers.capture.scripts import recorded_scripts
from backtrail.producers.port.gateway import Gateway, ToolCall
from backtrail.producers.recording.late_modules import recorded_modules
from backtrail.producers.release.helpers import Reach, reach_of
from backtrail.replay.child.state import ReplayState
from backtrail.replay.plan import Why
from backtrail.schemas.bodies import IN_THE_RELEASE, ToolAction
from backtrail.schemas.loose_json import members, text_of
from backtrail.schemas.values import plain

_NOT_AS_ON_DISK: Final = re.compile(r"\[REDACTED:|\A<\d+ bytes>\Z")  # of a file's recorded content


class ChangedTools:
    def __init__(self, replay: ReplayState, gateway: Gateway) -> None:
        self._replay, self._gateway = replay, gateway
        self.helpers: dict[str, str] = {}  # today's hash for each tool that was called
        self._set_up_otherwise: set[str] = set()  # those of them that a module or a file now configures otherwise
        self._reaches: dict[str, Reach] = {}  # by the name of the tool

    def note(self, call: ToolCall, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """`then` and `now` are the call's circumstances."""
        if now.get(HELPERS):
            self.helpers[self._replay.redactor.label(call.name)] = now[HELPERS]
            if reach := reach_of(call.function, call.validator):
                self._reaches[self._replay.redactor.label(call.name)] = reach
        if HELPERS in then and (self._is_set_up_otherwise(then, now) or self._rests_on_other_files(then, now)):
            self._set_up_otherwise.add(self._replay.redactor.label(call.name))

    def _programs_within(self, step: Step) -> Iterator[Step]:
        for inner in self._replay.calls_inside.get(step.start.id, ()):
            yield from [inner] if inner.role == "program" else self._programs_within(inner)

    def compare_what_its_programs_inherit(self, tool: Step) -> None:
        """The tool is not run. A variable that a tool names, and that no code has set today, may be that tool's own."""
        for program in islice(self._programs_within(tool), 1):
            then, now = self._replay.circumstances_of(program.start), variables_given(None)
            for name in sorted(name for name in then.keys() | now.keys() if name.startswith(VARIABLE)):
                variable = name.removeprefix(VARIABLE)
                is_a_tools = name not in now and any(variable in reach.texts for reach in self._reaches.values())
                if not is_a_tools and then.get(name) != hash_of_variable(variable):
                    self._replay.doubt(f"{tool.title} starts {program.name}, which would not get the same {name}")

    def _is_set_up_otherwise(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        """Only the files that this replay has loaded can be compared."""
        was, files = members(then.get(SET_UP)), members(now.get(SET_UP))
        if any(was.get(file, "") != code for file, code in files.items()):
            return True
        old, new = (members(each.get(WITHIN_REACH)) for each in (then, now))
        loaded = set(map(os.path.basename, files))
        # A process that had been running for a while may have held objects which a new one has yet to make.
        gone = [name for name in old.keys() - new.keys() if name.partition(":")[0] in loaded]
        return any(old.get(name) != code for name, code in new.items()) or bool(
            gone and not self._replay.is_the_same_release
        )

    def _rests_on_other_files(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        """A file that the run itself used is its data. One that it did not was read at import, or into a cache."""
        old, new = (dict(plain(each.get(NAMED_FILES)) or ()) for each in (then, now))
        edited = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        graph = self._replay.graph
        uses = (
            call for call in graph.of(ToolAction) if call.body.role == "file" and call.body.name in ("read", "write")
        )
        paths = (text_of(members(graph.value(call, "arguments")).get("path")) for call in uses)
        return HELPERS in now and bool(edited) and bool(edited.difference(map(os.path.basename, paths)))

    def tools_with_other_helpers(self) -> set[str]:
        recorded = (
            (e.body.name, self._replay.circumstances_of(e).get(HELPERS)) for e in self._replay.graph.of(ToolAction)
        )
        changed = {name for name, version in recorded if version and self.helpers.get(name, version) != version}
        changed |= self._set_up_otherwise
        loaders = {name for name, reach in self._reaches.items() if reach.loads_code_by_name}
        if loaders and self._edited(recorded_modules(self._replay.graph)):
            changed |= loaders
        edited = set(map(os.path.basename, self._replay.observed.changed_files))
        changed |= {name for name, reach in self._reaches.items() if reach.texts & edited}
        inside = self._replay.calls_inside if self._replay.has_circumstances else {}
        served = (step for step in self._replay.steps if step.start.id in inside and step.name in self.helpers)
        return changed | {step.name for step in served if any(map(self._is_edited, inside[step.start.id]))}

    def _edited(self, hashes: Mapping[str, str]) -> list[str]:
        """Of these files of code. One outside the project that is absent may only be elsewhere on this machine."""

        def is_edited(name: str) -> bool:
            try:
                path = os.path.join(self._gateway.memo.first_folder, os.path.expanduser(name))
                return fingerprint_of(path) != hashes[name]
            except OSError:
                return not name.startswith(("/", "~"))

        return list(filter(is_edited, hashes))

    def note_edited_scripts(self) -> None:
        for name in self._edited(recorded_scripts(self._replay.graph)):
            what = f"{name} has changed, and the program that runs it was not started, so its recorded result was used"
            self._replay.note_reason(Why.TOOL_NOT_RUN, what)

    @cached_property
    def _edited_by_the_run(self) -> set[str]:
        graph = self._replay.graph
        kept = (call for call in incidental_calls(graph) if call.name == AS_IT_WAS)
        return {text_of(members(graph.value(call.start, "arguments")).get("path")) for call in kept}

    def _is_edited(self, read: Step) -> bool:
        """Whether a tool read a file of the release, such as a template, that now holds something else."""
        graph = self._replay.graph
        kept = members(graph.value(read.end, "result")) if read.role == "file" and read.end else {}
        name = text_of(members(graph.value(read.start, "arguments")).get("path")) if kept else ""
        path, content = os.path.expanduser(name), kept.get("content")
        if (
            isinstance(content, str)
            and not _NOT_AS_ON_DISK.search(content)
            and looks_like_settings(os.path.abspath(path))
        ):
            with suppress(OSError):  # git did not track it, so it was kept as data
                return fingerprint_of(path) != sha256(content.encode()).hexdigest()
        if kept.get("kept") != IN_THE_RELEASE or name in self._edited_by_the_run:
            return False
        try:
            return bool(fingerprint_of(path) != kept.get("fingerprint"))
        except OSError:
            return True
