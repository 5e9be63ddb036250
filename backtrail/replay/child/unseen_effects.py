"""Notices that a side effect may differ although the agent asked for the same calls, with the same arguments.

None of this is a divergence, since each can be harmless. Each is a reason why a gate cannot call the run the same.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from hashlib import sha256
from itertools import islice, zip_longest
from typing import Any, Final

from backtrail.evidence.contents import leaves
from backtrail.evidence.effect_names import sounds_like_a_read, sounds_like_an_effect
from backtrail.evidence.steps import Step, calls_inside, incidental_calls
from backtrail.producers.capture.circumstances import (
    DATABASE,
    DATABASES_FOLDER,
    EXACT_KEY,
    HELPERS,
    MCP_SERVER,
    NAMED_FILES,
    SET_UP,
    SO_FAR,
    WITHIN_REACH,
    circumstances_of,
    circumstances_within_a_tool,
    of_a_request,
)
from backtrail.producers.capture.file_history import AS_IT_WAS
from backtrail.producers.capture.file_rules import fingerprint_of, looks_like_settings
from backtrail.producers.capture.own_variables import VARIABLE, hash_of_variable, variables_given
from backtrail.producers.capture.scripts import recorded_scripts
from backtrail.producers.capture.statements import is_a_rollback, verb_of
from backtrail.producers.capture.tool_objects import HANDED_CODE
from backtrail.producers.port.gateway import FileChange, Gateway, HttpRequest, ToolCall
from backtrail.producers.port.transactions import BESIDE_ANOTHER, NEVER_COMMITTED
from backtrail.producers.recording.late_modules import recorded_modules
from backtrail.producers.release.helpers import Reach, reach_of
from backtrail.replay.child.generator_tools import GeneratorTools
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.effects import is_a_librarys_write
from backtrail.replay.matching.moved_clock_reads import MovedClockReads
from backtrail.replay.matching.moved_file_reads import MovedFileReads
from backtrail.replay.matching.moved_reads import MovedReads
from backtrail.replay.matching.request_bodies import may_be_read_otherwise
from backtrail.replay.matching.requests import Request, normalised, recorded_request
from backtrail.replay.matching.stored_functions import hidden_write_in
from backtrail.replay.plan import Why
from backtrail.schemas.bodies import ASSUMED, CAPTURE_V2, CIRCUMSTANCES, IN_THE_RELEASE, Ambient, ToolAction
from backtrail.schemas.events import Event
from backtrail.schemas.keys import short_hash
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.values import plain

_NAMED_AGAIN: Final = "what its temporary files hold when a later call is given them"
_TIME: Final = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_NOT_AS_ON_DISK: Final = re.compile(r"\[REDACTED:|\A<\d+ bytes>\Z")  # of a file's recorded content
_SINCE_THE_EPOCH: Final = re.compile(r"1[7-9]\d{8}(?:\d{3}){0,3}")  # in seconds, or any thousandth of them


def _may_be_an_effect(step: Step) -> bool:
    """What a tool did inside is recorded, and what an MCP server did is not."""
    if step.role == "mcp" and not step.name.startswith("mcp."):  # else it is the protocol's own request
        return not sounds_like_a_read(step.name)
    return step.role == "tool" and sounds_like_an_effect(step.name)


def _is_a_time(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_TIME.match(value))
    return isinstance(value, float) or (isinstance(value, int) and bool(_SINCE_THE_EPOCH.fullmatch(str(value))))


def _keys_in(statement: Request) -> list[bytes]:
    values = (value for _, value in leaves(members(statement.tree).get("parameters")))
    return [normalised(value) for value in values if not _is_a_time(value)]


class UnseenEffects:
    def __init__(self, replay: ReplayState, gateway: Gateway) -> None:
        self._replay, self._gateway = replay, gateway
        self._were_recorded = replay.graph.task is not None and CAPTURE_V2 in replay.graph.task.body.captured
        self.helpers: dict[str, str] = {}  # today's hash for each tool that was called
        self._set_up_otherwise: set[str] = set()  # those of them that a module or a file now configures otherwise
        self._moved_reads = MovedReads()
        self._moved_file_reads = MovedFileReads(replay.graph, replay.steps)
        self._moved_clock_reads = MovedClockReads(replay.observed.moved_clock_reads)
        self._generator_tools = GeneratorTools(replay.steps, self._doubt)
        self._reaches: dict[str, Reach] = {}  # by the name of the tool
        self._keys_made_up: set[tuple[bytes | None, bytes | None]] = set()  # as the original stored each, and as now

    def _recorded(self, action: Event[Any]) -> Mapping[str, Any]:
        return members(self._replay.graph.payloads.json(action, CIRCUMSTANCES)) if CIRCUMSTANCES in action.refs else {}

    def _doubt(self, what: str) -> None:
        self._replay.note_reason(Why.EFFECT_NOT_COMPARED, what)

    def compare_request(self, request: HttpRequest, step: Step) -> None:
        if step.kind != "model" and not getattr(step.start.body, "incidental", False):
            circumstances = partial(of_a_request, self._gateway, request)
            self.compare(ToolCall(step.name, {}, role="http", circumstances=circumstances), step)
            recorded = self._replay.graph.payloads.get(step.start, "request") if self._is_of_other_code else None
            if recorded and may_be_read_otherwise(
                recorded, self._replay.redacted(request.body or b""), request.headers
            ):
                self._doubt(f"{step.title} is sent the same JSON in other bytes, which its server may read otherwise")

    def compare(self, call: ToolCall, step: Step | None) -> None:
        """`step` is the recorded call that answers this one."""
        if not self._were_recorded:
            return
        # Whether the call is a side effect goes by what the recorder knew of it when it began.
        effect = getattr(step.start.body, "effect", "") if step else ""
        describe = circumstances_within_a_tool if step and step.start.parent else circumstances_of
        now = members(parse(self._replay.encoded(describe(self._gateway, call._replace(effect=effect)))))
        if now.get(HELPERS):
            self.helpers[self._replay.redactor.label(call.name)] = now[HELPERS]
            if reach := reach_of(call.function, call.validator):
                self._reaches[self._replay.redactor.label(call.name)] = reach
        then = self._recorded(step.start) if step else now
        if step and step.part is not None:  # a read that shares its step has no circumstances of its own
            now.pop(BESIDE_ANOTHER, None)
        if HELPERS in then and (self._is_set_up_otherwise(then, now) or self._rests_on_other_files(then, now)):
            self._set_up_otherwise.add(self._replay.redactor.label(call.name))
        for name in sorted((now.keys() | then.keys()) - {HELPERS, NAMED_FILES, SET_UP, WITHIN_REACH}):
            # An object that is made on first use, or at start-up, may be there on one side alone.
            absent = None if name.startswith((HANDED_CODE, MCP_SERVER, DATABASE, DATABASES_FOLDER, SO_FAR)) else ""
            old, new = then.get(name, absent), now.get(name, absent)
            if name.startswith(EXACT_KEY):
                self._replay.observed.remarks.update({f"the {name}": "another"} if old and old != new else {})
                continue
            if name.startswith(VARIABLE) and name not in now:  # the replay may have been started with it
                new = hash_of_variable(name.removeprefix(VARIABLE))
            if step and None not in (old, new) and normalised(old) != normalised(new):
                self._doubt(what := f"{step.title} has the same arguments, but not the same {name}")
                if step.start.parent:
                    self._replay.observed.other_circumstances[what] = sha256(normalised(new)).hexdigest()
        if step and not self._is_the_same_release:
            self._compare_what_its_programs_inherit(step)

    @property
    def _is_the_same_release(self) -> bool:
        task = self._replay.graph.task
        return task is not None and self._replay.observed.release == task.body.release

    @cached_property
    def _calls_inside(self) -> Mapping[str, Sequence[Step]]:
        return calls_inside(self._replay.graph)

    def _programs_within(self, step: Step) -> Iterator[Step]:
        for inner in self._calls_inside.get(step.start.id, ()):
            yield from [inner] if inner.role == "program" else self._programs_within(inner)

    def _compare_what_its_programs_inherit(self, tool: Step) -> None:
        """The tool is not run. A variable that a tool names, and that no code has set today, may be that tool's own."""
        for program in islice(self._programs_within(tool), 1):
            then, now = self._recorded(program.start), variables_given(None)
            for name in sorted(name for name in then.keys() | now.keys() if name.startswith(VARIABLE)):
                variable = name.removeprefix(VARIABLE)
                is_a_tools = name not in now and any(variable in reach.texts for reach in self._reaches.values())
                if not is_a_tools and then.get(name) != hash_of_variable(variable):
                    self._doubt(f"{tool.title} starts {program.name}, which would not get the same {name}")

    def note_order(self, step: Step) -> None:
        """`step` has just been given out as an answer."""
        if self._is_of_other_code:
            self._moved_clock_reads.note_call(step)
        if crossed := self._moved_reads.crossed_by(step):
            read, effect = (each.title for each in crossed)
            self._doubt(f"{read} and {effect} have changed places, so the recorded answer may not hold")

    @property
    def _is_of_other_code(self) -> bool:
        return self._were_recorded and not self._is_the_same_release

    def hand_out(self, tool: Step, items: Sequence[Any]) -> Iterable[Any]:
        """A generator's recorded items. How far one that only reads is taken makes no difference."""
        acts = tool.number > 0 and (tool.effect or self._has_written(tool) or _may_be_an_effect(tool))
        return self._generator_tools.taking(tool, items) if acts and self._is_of_other_code else items

    def note_ambient_read(self, read: Event[Ambient]) -> None:
        if self._is_of_other_code:
            self._moved_clock_reads.note_read(read)

    def note_place_of(self, step: Step) -> None:
        """`step` has just been asked for, whether or not it is then run."""
        if self._is_of_other_code and step.number > 0:
            self._generator_tools.note_call(step)
        if self._is_of_other_code and (path := self._moved_file_reads.moved_by(step)):
            self._doubt(f"it now looks at {path} on the other side of a change, so the recorded answer may not hold")

    def note_file_change(self, lane: str, change: FileChange) -> None:
        if self._is_of_other_code:
            self._moved_file_reads.note_change(lane, members(parse(self._replay.encoded(change.arguments))))

    def _is_set_up_otherwise(self, then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        """Only the files that this replay has loaded can be compared."""
        was, files = members(then.get(SET_UP)), members(now.get(SET_UP))
        if any(was.get(file, "") != code for file, code in files.items()):
            return True
        old, new = (members(each.get(WITHIN_REACH)) for each in (then, now))
        loaded = set(map(os.path.basename, files))
        # A process that had been running for a while may have held objects which a new one has yet to make.
        gone = [name for name in old.keys() - new.keys() if name.partition(":")[0] in loaded]
        return any(old.get(name) != code for name, code in new.items()) or bool(gone and not self._is_the_same_release)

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
        recorded = ((e.body.name, self._recorded(e).get(HELPERS)) for e in self._replay.graph.of(ToolAction))
        changed = {name for name, version in recorded if version and self.helpers.get(name, version) != version}
        changed |= self._set_up_otherwise
        loaders = {name for name, reach in self._reaches.items() if reach.loads_code_by_name}
        if loaders and self._edited(recorded_modules(self._replay.graph)):
            changed |= loaders
        edited = set(map(os.path.basename, self._replay.observed.changed_files))
        changed |= {name for name, reach in self._reaches.items() if reach.texts & edited}
        inside = self._calls_inside if self._were_recorded else {}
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

    def library_wrote(self, call: ToolCall, *, as_recorded: bool) -> None:
        """A library's own statements are no steps, but it may be storing the agent's data, as pandas does."""
        if self._were_recorded and call.circumstances and call.role == "database" and not as_recorded:
            statement = " ".join(str(call.arguments.get("statement", "")).split())[:60]
            self._doubt(f"a library wrote other rows to {call.name} than it did in the original, with `{statement}`")

    def _found_nothing(self, query: Step) -> bool:
        """It gave no row, or a count of none."""
        rows = members(self._replay.graph.value(query.end, "result")).get("rows") if query.end else None
        return not any(value for _, value in leaves(rows))

    def library_asked_otherwise(self, request: Request, answered_by: Step) -> None:
        """A library's statements may hold another time, or an id that this run has made up, and still mean the same.
        With another key they do not, as when a cache is asked for the answer to a new prompt."""
        if not self._were_recorded or (recorded := recorded_request(self._replay.graph, answered_by)) is None:
            return
        changes = {pair for pair in zip_longest(_keys_in(recorded), _keys_in(request)) if pair[0] != pair[1]}
        if not changes:  # as when only a time differs, which is the usual case
            return
        given = set(map(normalised, (*sys.argv, *os.environ.values())))
        is_a_query = verb_of(text_of(members(request.tree).get("statement"))) == "select"
        if not is_a_query or self._found_nothing(answered_by):
            self._keys_made_up |= {(old, new) for old, new in changes if new not in given}
        if is_a_query and changes - self._keys_made_up:
            what = f"a library asked {request.name} for other keys than it did, and got the original's rows"
            self._replay.note_reason(Why.OTHER_ROWS, what)

    def _hidden_write_of(self, step: Step) -> str:
        if step.role != "database" or getattr(step.start.body, "incidental", False):
            return ""
        statement = members(self._replay.graph.value(step.start, "arguments")).get("statement")
        return hidden_write_in(step.name, text_of(statement))

    def _has_written(self, tool: Step, *, is_named_as_a_read: bool = False) -> bool:
        """A POST or a program may only look something up, which the tool's name can vouch for."""
        is_a_read = is_named_as_a_read or sounds_like_a_read(tool.name)
        return any(
            inner.effect not in ("", ASSUMED)
            or (not is_a_read and bool(inner.effect or self._hidden_write_of(inner)))
            or is_a_librarys_write(self._replay.graph, inner)
            or self._has_written(inner, is_named_as_a_read=is_a_read)
            for inner in self._calls_inside.get(tool.start.id, ())
        )

    def _undid_writes(self, step: Step) -> bool:
        if step.role != "database" or getattr(step.start.body, "incidental", False):
            return False
        return is_a_rollback(text_of(members(self._replay.graph.value(step.start, "arguments")).get("statement")))

    def note_what_only_another_replay_can_judge(self) -> None:
        memo, remarks = self._gateway.memo, self._replay.observed.remarks
        if count := memo.counts[NEVER_COMMITTED] + sum(each.writes for each in list(memo.transactions.values())):
            remarks[NEVER_COMMITTED] = str(count)
        if memo.named_again:
            remarks[_NAMED_AGAIN] = short_hash(" ".join(sorted(memo.named_again)))

    def note_left_out(self, calls: Iterable[Step]) -> None:
        """Of the recorded calls that were never made, those that may have changed something without saying so."""
        for step in (step for step in calls if not step.effect):
            if self._undid_writes(step):
                self._doubt(f"{step.name} is no longer rolled back at step {step.number}, so those writes may be kept")
            elif step.role == "database" and is_a_librarys_write(self._replay.graph, step):
                self._doubt(f"a library no longer writes the rows that it wrote to {step.name}")
            elif what := self._hidden_write_of(step):
                self._doubt(f"it leaves out {what}")
            elif self._has_written(step) or _may_be_an_effect(step):
                self._doubt(f"{step.name} is no longer called, and may be a side effect; say so in `effects` if it is")
