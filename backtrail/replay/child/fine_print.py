"""Notes what matching ignores in each call, and in the process: its settings, its umask, and its files' attributes.

A recording leaves these out, as secrets or as things that differ between machines. Two replays on one machine have no
such excuse, so a gate compares them with a replay on the run's own source. Only keyed hashes leave this process.
"""

import ast
import asyncio
import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any, Final

import orjson

from backtrail.evidence.steps import Step
from backtrail.producers.capture.connection_settings import statements_so_far
from backtrail.producers.capture.file_askers import is_temporary
from backtrail.producers.integration import stamped_types
from backtrail.producers.port.gateway import HttpRequest, ToolCall
from backtrail.producers.port.origins import callers, is_called_from, is_users_frame, origin
from backtrail.producers.port.scope import entered
from backtrail.producers.release.attachments import last_name
from backtrail.producers.release.helpers import version_of_all
from backtrail.replay.child.driver_use import DriverUse
from backtrail.replay.child.pieces import pieces_of
from backtrail.replay.child.secret_uses import uses_of_secrets
from backtrail.replay.child.state import ReplayState
from backtrail.replay.child.unmatched_parts import (
    Part,
    Parts,
    parts_of_a_call,
    parts_of_a_request,
    parts_of_the_connections,
    parts_of_the_framing,
)
from backtrail.replay.matching.comparison import without_stamps
from backtrail.replay.matching.requests import Request
from backtrail.replay.plan import OF_THE_PROCESS, Term
from backtrail.schemas.events import PLACEHOLDER
from backtrail.schemas.loose_json import kept_json

_MAX_CALLS: Final = 20_000
_MAX_CHARS: Final = 200  # of a statement
_MAX_FILES: Final = 200
_EXTENDS_A_DRIVER: Final = re.compile(
    r"create_(?:(?:window_)?function|aggregate|collation)|register_(?:adapter|converter|loader|dumper)"
    r"|set_(?:type_codec|authorizer|json_(?:dumps|loads)|response_callback)"
)
_OF_A_FILE: Final = frozenset(("os.mkdir", "os.chown", "os.utime", "os.setxattr", "os.removexattr"))
AUDITED: Final = _OF_A_FILE | {"os.putenv", "os.unsetenv"}
_USUAL_MODE: Final = 0o777  # of a new folder, before the umask


def _given_to_a_driver(node: ast.AST) -> list[ast.AST]:
    """A replay's statements reach no database, so they never call it."""
    if isinstance(node, ast.Call) and _EXTENDS_A_DRIVER.fullmatch(last_name(node)):
        return [*node.args, *node.keywords]
    return []


def _is_to_a_server(call: ToolCall) -> bool:
    return call.role == "database" and call.name != "sqlite"


class FinePrint:
    def __init__(self, replay: ReplayState) -> None:
        self._replay = replay
        self._driver_use, self._statements = DriverUse(), list[str]()  # the latter by their recorded events
        self._event_loops: list[object] = []
        self._librarys_writes = Counter[str]()  # to a server, by their statements
        self._variables: dict[bytes, bytes | None] = {}  # that the user's own code has set, or removed
        self._kept: dict[str, dict[str, Any]] = {}  # by what it is in words, and then by its place
        self.of_its_answer: list[Part] = []
        self._files: set[str] = set()  # what was done to each, other than to its contents

    def take_over_from(self, earlier: "FinePrint") -> None:
        """What belongs to the process, and so to its start-up too."""
        self._files, self._variables, self._kept = earlier._files, earlier._variables, earlier._kept

    def _hash_of(self, value: object) -> str:
        return self._replay.redactor.fingerprint(repr(value))[:16]

    @property
    def _is_wanted(self) -> bool:
        return bool(self._replay.plan.fingerprint_key) and not self._replay.plan.rehearsal

    def _note(self, step: Step | None, parts: Iterable[Part], place: str = OF_THE_PROCESS) -> None:
        """`step` is the recorded call that answers this one. Working the parts out may run the user's adapters."""
        if not self._is_wanted:
            return
        terms = {}
        with entered(None):
            for part in parts:
                name = self._replay.redactor.label(f"{part.what} of {step.title}" if step else part.what)
                shape = self._hash_of(part.value if part.shape is None else part.shape)
                pieces = " ".join(self._hash_of(each)[:6] for each in pieces_of(repr(part.value)))
                terms[name] = Term(
                    digest=self._hash_of(part.value), pieces=pieces, shape=shape, is_secret=part.may_be_secret
                )
        if len(self._replay.observed.fine_print) < _MAX_CALLS or step is None:
            self._replay.observed.fine_print[f"{step.start.id} {step.part} {place}" if step else place] = terms

    def _of_its_event_loop(self) -> Parts:
        """A client's connections die with the loop in which they were made, and a replay's clients have none."""
        loop = asyncio._get_running_loop()
        self._event_loops += [loop] if loop and loop not in self._event_loops else []
        yield Part("the event loop", self._event_loops.index(loop) if loop else 0)

    def saw(self, call: ToolCall) -> None:
        """Any call, even an attempt to connect."""
        if _is_to_a_server(call) and self._is_wanted:
            self._driver_use.begin()
            if call.incidental and call.effect and self._replay.has_begun:
                self._librarys_writes[f"{call.name} {str(call.arguments.get('statement'))[:_MAX_CHARS]}"] += 1

    def note_request(self, request: HttpRequest, asked: Request, step: Step) -> None:
        self._note(step, chain(parts_of_a_request(request, asked), self._of_its_event_loop()))
        # Each library has its own defaults for these, so they are compared only if the library is the same.
        library = dict(request.headers).get("user-agent", "").partition("/")[0]
        self._note(step, parts_of_the_framing(request), place=f"sent by {library}")

    def note_call(self, call: ToolCall, asked: Request, step: Step) -> None:
        is_to_a_server = _is_to_a_server(call)
        self._note(step, chain(parts_of_a_call(call, asked), self._of_its_event_loop() if is_to_a_server else ()))
        self._statements += [step.start.id] if is_to_a_server else []

    def keep(self, what: str, place: str, value: Any) -> None:
        """See `Replaying.passed_over`."""
        if self._is_wanted and len(kept := self._kept.setdefault(what, {})) < _MAX_CALLS:
            kept[place] = value

    def note_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """`event` is one of `AUDITED`."""
        if event in _OF_A_FILE:
            self._note_file(event, arguments)
        elif self._is_wanted and not origin().library and any(map(is_users_frame, callers())):
            # Drivers and the C library read these. The stored source runs in another folder.
            value = os.fsencode(arguments[1]).replace(os.getcwdb(), b".") if arguments[1:] else None
            self._variables[os.fsencode(arguments[0])] = value

    def _note_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The overlay has already put its copy in place of the path."""
        if isinstance(arguments[0], int) or len(self._files) >= _MAX_FILES:
            return
        overlay, path = self._replay.overlay, os.path.abspath(os.fsdecode(arguments[0]))
        original = overlay.original_of(path) if overlay else None
        is_usual = event == "os.mkdir" and arguments[1] == _USUAL_MODE
        if original and not (
            is_usual or is_temporary(original) or origin().library or is_called_from("shutil", ["copystat"])
        ):
            # A file's new times are as a rule the clock's, or those of a copy that this replay has made.
            details = arguments[1:2] if event == "os.mkdir" else () if event == "os.utime" else arguments[1:]
            self._files.add(f"{event} {os.path.basename(original)} {details}")

    def _parts_of_the_process(self, file_changes: list[Any]) -> Parts:
        os.umask(mask := os.umask(0o077))
        yield Part("its umask", mask)
        yield Part("what it sets in os.environ", sorted(self._variables.items()), True, shape=sorted(self._variables))
        writes = sorted(self._librarys_writes.items())
        yield Part("what a library writes to PostgreSQL or Redis", [statement for statement, _ in writes])
        yield Part("how often a library writes to PostgreSQL or Redis", writes, shape="")
        yield Part("what it sets with PRAGMA, SET or BEGIN", statements_so_far())
        yield Part("what it does to a folder's mode, or to a file's owner, times or attributes", sorted(self._files))
        yield Part("the code that it gives to a database's driver", version_of_all(_given_to_a_driver))
        if self._replay.has_given_a_placeholder:
            uses = version_of_all(partial(uses_of_secrets, self._replay.plan.redact_fields))
            yield Part("the code that tests or reshapes a secret, of which a replay has only a placeholder,", uses)
        for what, tree in (("its outcome", self._replay.observed.outcome), ("a file that it writes", file_changes)):
            found = PLACEHOLDER.findall(kept_json(tree, orjson.OPT_SORT_KEYS))
            yield Part(f"a redacted value in {what}", found, may_be_secret=True, shape=len(found))
        yield from self.of_its_answer
        for what, by_place in list(self._kept.items()):
            encoded = (orjson.loads(self._replay.encoded(by_place[place])) for place in sorted(by_place))
            values = [kept_json(without_stamps(each, stamped_types()), orjson.OPT_SORT_KEYS) for each in encoded]
            yield Part(what, values, may_be_secret=True, shape=len(values))

    def finish(self, file_changes: list[Any]) -> None:
        """`file_changes` are the arguments of each."""
        if self._replay.has_stopped:  # as a further replay does, where the first went on with a live call
            return
        self._note(None, self._parts_of_the_process(file_changes))
        if calls := self._driver_use.so_far():
            what = "its use of the driver of PostgreSQL or Redis, which a replay cannot test without a server,"
            shape = sorted({call.partition("=")[0] for each in calls for call in each})
            # Code that leaves out a read has other calls for that reason. It has another place, and so is not compared.
            self._note(
                None,
                [Part(what, calls, shape=shape), *parts_of_the_connections()],
                self._hash_of(sorted(self._statements)),
            )
