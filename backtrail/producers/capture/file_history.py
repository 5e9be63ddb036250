"""Keeps a tracked file that a run reads and then changes, as a coding agent does, as it was when it was read.

A tracked file that stays as it is belongs to the release, and only its hash is recorded.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any, Final

from backtrail.common.peeking import content_of
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Gateway, Scope, ToolCall
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import entered, process

AS_IT_WAS: Final = "as it was"
_MAX_KEPT_BYTES: Final = 128 * 1024**2  # in memory, for one run


def _call(name: str) -> ToolCall:
    return ToolCall(AS_IT_WAS, {"path": name}, role="file", incidental=True)


def is_the_runs_own(run: Gateway, path: str) -> bool:
    """Whether the run has changed this file. A whole program answers for the programs that it starts, too."""
    if path in run.memo.changed_files:
        return True
    with suppress(OSError):
        return process.is_the_agent and os.stat(path).st_ctime_ns >= process.began_ns
    return process.is_the_agent


def is_a_librarys_own(scope: Scope, path: str) -> bool:
    """Whether a library that writes this file does so for itself. A hidden file that git tracks is the project's."""
    with entered(None):
        if origin().is_housekeeping or not rules.is_a_log_or_a_cache(path):
            return origin().is_housekeeping
        is_tracked = process.is_the_agent and not scope.gateway.replay and rules.is_tracked(path)
    call = ToolCall("is tracked", {"path": rules.portable(path)}, role="file", incidental=True)
    is_asked = is_tracked or (process.is_the_agent and scope.gateway.replay)  # a replay cannot run git
    return not (is_asked and cross(scope._replace(parent=""), call, lambda: True, bool))


def keep_until_the_end(run: Gateway, path: str) -> str:
    """Returns the file's fingerprint."""
    size = os.path.getsize(path)
    if size > rules.MAX_STORED_BYTES or run.memo.counts["kept bytes"] + size > _MAX_KEPT_BYTES:
        return rules.fingerprint_of(path)
    content = content_of(path)
    if (AS_IT_WAS, path) not in run.memo.at_end:
        run.memo.counts["kept bytes"] += size
        run.memo.at_end[AS_IT_WAS, path] = partial(_record_if_changed, run, path, rules.portable(path), content)
    return sha256(content).hexdigest()


def _record_if_changed(run: Gateway, path: str, name: str, content: bytes) -> None:
    with entered(None):
        if not is_the_runs_own(run, path):
            return
        kept = rules.without_secret_settings(path, content, run.redactor)
    cross(Scope(run), _call(name), lambda: {"content": kept})


def as_it_was(scope: Scope, name: str) -> Mapping[str, Any] | None:
    """In a replay: what the file held, if the original went on to change it."""
    found: Mapping[str, Any] | None = cross(scope._replace(parent=""), _call(name), lambda: None, lambda: None)
    return found
