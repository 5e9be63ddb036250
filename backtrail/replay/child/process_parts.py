"""Gathers the fine print that belongs to no one call: what the code sets in its process, and what a replay passes over."""

import ast
import os
import re
from collections import Counter
from functools import partial
from typing import Any, Final

import orjson

from backtrail.producers.capture.connection_settings import statements_so_far
from backtrail.producers.capture.file_askers import is_temporary
from backtrail.producers.integration import stamped_types
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.origins import callers, is_called_from, is_users_frame, origin
from backtrail.producers.release.attachments import last_name
from backtrail.producers.release.helpers import version_of_all
from backtrail.replay.child.secret_uses import uses_of_secrets
from backtrail.replay.child.state import ReplayState
from backtrail.replay.child.unmatched_parts import Part, Parts, placeholders_in
from backtrail.replay.matching.comparison import without_stamps
from backtrail.schemas.loose_json import kept_json

_MAX_PLACES: Final = 20_000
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


class ProcessParts:
    def __init__(self, replay: ReplayState) -> None:
        self._replay = replay
        self._librarys_writes = Counter[str]()  # to a server, by their statements
        self._variables: dict[bytes, bytes | None] = {}  # as each was before the user's own code touched it
        self._kept: dict[str, dict[str, Any]] = {}  # by what it is in words, and then by its place
        self._files: set[str] = set()  # what was done to each, other than to its contents
        self._seeds: list[str] = []  # the parameters of the statements by which its start-up writes
        self.of_its_answer: list[Part] = []

    def take_over_from(self, earlier: "ProcessParts") -> None:
        """What its start-up did."""
        self._files, self._variables, self._kept = earlier._files, earlier._variables, earlier._kept
        self._seeds = earlier._seeds

    def note_a_librarys_write(self, call: ToolCall) -> None:
        self._librarys_writes[f"{call.name} {str(call.arguments.get('statement'))[:_MAX_CHARS]}"] += 1

    def note_a_start_up_write(self, call: ToolCall) -> None:
        data = {name: value for name, value in call.arguments.items() if name != "statement" and value}
        if call.role == "database" and data and len(self._seeds) < _MAX_PLACES:
            self._seeds.append(self._replay.encoded(data).decode())

    def keep(self, what: str, place: str, value: Any) -> None:
        """See `Replaying.passed_over`."""
        if len(kept := self._kept.setdefault(what, {})) < _MAX_PLACES:
            kept[place] = value

    def note_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """`event` is one of `AUDITED`."""
        if event in _OF_A_FILE:
            self._note_file(event, arguments)
        elif not origin().library and any(map(is_users_frame, callers())):
            self._variables.setdefault(name := os.fsencode(arguments[0]), os.environb.get(name))

    def _variables_set(self) -> list[tuple[bytes, bytes | None]]:
        """Drivers and the C library read these. The stored source runs in another folder."""
        now = ((name, os.environb.get(name)) for name in sorted(self._variables))
        changed = ((name, value) for name, value in now if value != self._variables[name])
        return [(name, value and value.replace(os.getcwdb(), b".")) for name, value in changed]

    def _note_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        """The overlay has already put its copy in place of the path."""
        is_usual = event == "os.mkdir" and arguments[1] == _USUAL_MODE
        if is_usual or isinstance(arguments[0], int) or len(self._files) >= _MAX_FILES:
            return
        overlay, path = self._replay.overlay, os.path.abspath(os.fsdecode(arguments[0]))
        original = overlay.original_of(path) if overlay else None
        if original and not (is_temporary(original) or origin().library or is_called_from("shutil", ["copystat"])):
            # A file's new times are as a rule the clock's, or those of a copy that this replay has made.
            details = arguments[1:2] if event == "os.mkdir" else () if event == "os.utime" else arguments[1:]
            self._files.add(f"{event} {os.path.basename(original)} {details}")

    def at_the_end(self, file_changes: list[Any]) -> Parts:
        os.umask(mask := os.umask(0o077))
        yield Part("its umask", mask)
        yield Part("what it sets in os.environ", self._variables_set(), may_be_secret=True)
        yield Part("what a library writes to PostgreSQL or Redis", sorted(self._librarys_writes.items()))
        yield Part("what its start-up writes to a database", self._seeds, may_be_secret=True)
        yield Part("what it sets with PRAGMA, SET or BEGIN", statements_so_far())
        yield Part("what it does to a folder's mode, or to a file's owner, times or attributes", sorted(self._files))
        yield Part("the code that it gives to a database's driver", version_of_all(_given_to_a_driver))
        if self._replay.has_given_a_placeholder:
            uses = version_of_all(partial(uses_of_secrets, self._replay.plan.redact_fields))
            yield Part("the code that tests or reshapes a secret, of which a replay has only a placeholder,", uses)
        for what, tree in (("its outcome", self._replay.observed.outcome), ("a file that it writes", file_changes)):
            yield Part(f"a redacted value in {what}", placeholders_in(tree), may_be_secret=True)
        yield from self.of_its_answer
        for what, by_place in list(self._kept.items()):
            encoded = (orjson.loads(self._replay.encoded(by_place[place])) for place in sorted(by_place))
            values = [kept_json(without_stamps(each, stamped_types()), orjson.OPT_SORT_KEYS) for each in encoded]
            yield Part(what, values, may_be_secret=True)
