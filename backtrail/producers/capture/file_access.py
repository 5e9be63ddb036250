"""Takes one use of a file across the gateway: a read, a question about it, or the first write to it.

While recording, the agent always gets the real thing, and a copy is taken beside it. In a replay an observed file is
put in the scratch copy of the disk as it was, and is then opened like any other. `file_rules.py` says which.
"""

import os
import stat
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from typing import Any, Final, NamedTuple

from backtrail.common.interruptions import pass_on_interruption
from backtrail.common.listings import errors_naming
from backtrail.common.peeking import content_of
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.file_askers import is_temporary, reader
from backtrail.producers.capture.file_history import as_it_was, is_a_librarys_own, is_the_runs_own, keep_until_the_end
from backtrail.producers.capture.uncaptured import notice
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Replaying, Scope, ToolCall
from backtrail.producers.port.origins import Party, is_importing, origin
from backtrail.producers.port.scope import current, current_replay, entered, outside_run, process
from backtrail.schemas.bodies import IN_THE_RELEASE, OBSERVED

# A walk over a large tree must not fill the spool.
_MAX_CALLS: Final = 5000
_MAX_CALLS_OF_AN_APPLICATION: Final = 100_000
_OVER_ITS_CONTENTS: Final = {"way of opening the file": "over what it holds"}


class Access(NamedTuple):
    scope: Scope
    path: str  # absolute
    given: Any  # as the caller spelled it
    is_users: bool  # else a library makes it, as it seems for the user


def _is_only_on_the_way(path: str) -> bool:
    """An environment may lie within the project, whose own folder and home are still asked about in earnest."""
    return rules.leads_to_the_installation(path) and rules.portable(path) not in (".", "~")


def _is_the_agents(party: Party, path: str) -> bool:
    if party is Party.USER:
        return True
    if process.is_the_agent:
        return not rules.may_hold_a_librarys_keys(path)
    return rules.is_the_projects(path) and not origin().is_housekeeping


def access_to(file: Any, *, is_for_its_status: bool = False) -> Access | None:
    """None if this is nothing that the run should record."""
    scope = current()
    if scope is None or not isinstance(file, str | bytes | os.PathLike):
        return None
    party = reader()
    if party is None:
        return None
    with entered(None):
        try:
            path = os.path.abspath(os.fsdecode(file))
        except (OSError, TypeError):  # the current folder is gone, or the real call is about to raise
            return None
        # An older run holds nothing of a file that may hold a secret, not even its name.
        is_left_out = rules.is_never_recorded if process.replays_an_older_run else rules.is_no_input
        if is_left_out(path) or not _is_the_agents(party, path):
            return None
        if is_for_its_status and process.is_the_agent and party is not Party.USER and _is_only_on_the_way(path):
            return None
    scope.gateway.memo.counts["files"] += 1
    if scope.gateway.memo.counts["files"] > (
        limit := _MAX_CALLS_OF_AN_APPLICATION if process.is_the_agent else _MAX_CALLS
    ):
        notice(f"files past the first {limit}")
        return None
    return Access(scope, path, file, party is Party.USER)


def _call(access: Access, name: str, *, incidental: bool = False, effect: str = "") -> ToolCall:
    arguments = {"path": rules.portable(access.path)}
    return ToolCall(name, arguments, role="file", effect=effect, incidental=incidental or not access.is_users)


def note_todays_status(replay: Replaying, path: str) -> None:
    """That a folder exists says little, and resolving any path asks about each folder on the way."""
    with entered(None):
        if rules.portable(path) == os.environ.get("TZ"):  # which a replay sets, and libraries try as a path
            return
        if not (rules.is_no_input(path) or is_temporary(path) or replay.is_in_scratch(path) or os.path.isdir(path)):
            replay.read_from_today(path)


def observe(access: Access, name: str, read: Callable[[], Any], *, incidental: bool = False) -> Any:
    """What `read` gave in the original, or None if the disk is to be asked. An error is raised as it was."""
    if access.path in access.scope.gateway.memo.own_files:
        return None

    def unanswered() -> None:
        replay = current_replay()
        if replay is None or replay.is_in_scratch(access.path) or access.scope.parent or name in ("length", "exists"):
            return
        if name not in ("read", "list"):
            if access.is_users or not rules.is_hidden(access.path):
                note_todays_status(replay, access.path)
        elif access.is_users and not is_importing():
            replay.account_for(access.path)
            replay.substituted(f"{rules.portable(access.path)} is not in the recording, so today's was read")

    call = _call(access, name, incidental=incidental)
    if replay := current_replay():
        try:
            with errors_naming([access.given]):
                return cross(access.scope, call, lambda: None, unanswered)
        except FileNotFoundError:
            replay.served_as_absent(access.path)
            if process.is_the_agent:  # so that the code can go on to make it
                replay.make_absent(access.path)
            raise
    try:
        cross(access.scope, call, partial(outside_run, read))
    except (OSError, ValueError) as error:  # the real call is about to raise the same
        pass_on_interruption(error)
    return None


def _describe(access: Access) -> dict[str, Any]:
    status, run = os.stat(access.path), access.scope.gateway
    if not stat.S_ISREG(status.st_mode):
        return {"kept": "nothing: it is no regular file"}
    if rules.may_hold_secrets(access.path):
        return {"kept": "by its size and times", "stamp": rules.stamp_of(access.path)}
    if rules.is_named_in_the_release(access.path):
        return {"kept": IN_THE_RELEASE, "fingerprint": rules.fingerprint_of(access.path)}
    if rules.is_tracked(access.path) and not is_the_runs_own(run, access.path):
        return {"kept": IN_THE_RELEASE, "fingerprint": keep_until_the_end(run, access.path)}
    if status.st_size > rules.MAX_STORED_BYTES:
        return {"kept": "by its hash", "fingerprint": rules.fingerprint_of(access.path)}
    content = content_of(access.path)
    if process.is_the_agent and access.path.endswith(".py"):
        process.sources_read[sha256(content).hexdigest()] = access.path
    return {"content": rules.without_secret_settings(access.path, content, run.redactor)}


def _restore(access: Access, recorded: Mapping[str, Any], replay: Replaying) -> None:
    name = rules.portable(access.path)
    if recorded.get("kept") == IN_THE_RELEASE and not process.replays_an_older_run:
        recorded = as_it_was(access.scope, name) or recorded
    elif "content" in recorded and process.is_the_agent and (fingerprint := replay.hash_of_code(name)):
        recorded = {"kept": IN_THE_RELEASE, "fingerprint": fingerprint}  # a replay never runs the recording's code
    with entered(None), replay.comparing():
        identify = rules.stamp_of if "stamp" in recorded else rules.fingerprint_of
        now = identify(access.path) if os.path.isfile(access.path) else ""
        content, is_a_folder = recorded.get("content"), os.path.isdir(access.path)
        is_as_it_was = content is not None and now == sha256(content).hexdigest()
        # Once it has a scratch copy, that is what was compared; native code still opens the file on the disk.
        is_the_disks = not replay.is_in_scratch(access.path)
        if (is_as_it_was and is_the_disks) or (content is None and not is_a_folder):  # a folder may yet be listed
            replay.account_for(access.path)
        if content is not None:
            is_comparable = b"[REDACTED:" not in content and is_the_disks
            if is_comparable and not is_as_it_was:
                replay.served_as_it_was(access.path, content, still_exists=bool(now))
            replay.scratch_copy(access.path, content)
        elif "stamp" in recorded:
            if now != recorded["stamp"]:
                what = f"{name} may hold a secret, so it was not recorded, and it may no longer be as it was"
                replay.substituted(what)
        elif "fingerprint" not in recorded:
            if not (process.is_the_agent and is_a_folder):
                replay.substituted(f"{name} is no regular file, so today's was read")
        elif now != recorded["fingerprint"] and recorded["kept"] == IN_THE_RELEASE:
            replay.release_differs(f"files/{name}")
        elif now != recorded["fingerprint"]:
            replay.assume(f"{name} was too large to record, and is no longer as it was", degrades=True)


def read(access: Access, *, incidental: bool = False) -> None:
    """The file is about to be opened. In a replay it then holds what it held in the original."""
    recorded = observe(access, "read", partial(_describe, access), incidental=incidental)
    if recorded and (replay := current_replay()):
        _restore(access, recorded, replay)


def as_it_existed(access: Access, *, fails_without_it: bool = False) -> None:
    """Before a file is made, moved or removed. Whether that succeeds must not depend on what the original left behind."""
    is_wanted = process.is_the_agent or (fails_without_it and access.is_users and not process.replays_an_older_run)
    if is_wanted and not is_temporary(access.path):
        existed = observe(access, "exists", partial(_kind_at, access.path), incidental=True)
        if existed and (replay := current_replay()):
            replay.make_absent(access.path) if existed == "nothing" else replay.make_present(access.path, existed)


def _kind_at(path: str) -> str:
    return "folder" if os.path.isdir(path) else "file" if os.path.lexists(path) else "nothing"


def _is_a_side_effect(access: Access) -> bool:
    if is_temporary(access.path) or is_importing():
        return False
    is_in_a_tool = access.scope.parent and not process.replays_an_older_run
    return access.is_users or (
        bool(process.is_the_agent or is_in_a_tool) and not is_a_librarys_own(access.scope, access.path)
    )


def write(access: Access, name: str, real: Callable[[], Any], *, replaces: bool = False, overlays: bool = False) -> Any:
    """The first write to each path is a side effect. `writes.py` notes what is written.

    One that `overlays` neither empties the file nor appends to it, so what it leaves depends on what was there.
    """
    scope, path, memo = access.scope, access.path, access.scope.gateway.memo
    if not scope.parent and replaces:
        memo.own_files.add(path)
    if (replay := current_replay()) and access.is_users and is_importing() and not is_temporary(path):
        replay.wrote_at_start_up(f"{'replace' if replaces else name} {rules.portable(path)}")
    if not _is_a_side_effect(access) or (path in memo.written_files and not scope.parent):
        return real()
    if not scope.parent:
        memo.written_files.add(path)
    results = []
    call = _call(access, name, effect=OBSERVED)
    cross(
        scope,
        call._replace(circumstances=_OVER_ITS_CONTENTS.copy) if overlays else call,
        lambda: results.append(real()),
    )
    if results:
        return results[0]
    if replay := current_replay():
        replay.make_present(os.path.dirname(path), "folder")  # the original found it there
    return real()  # a replay's goes to the scratch copy
