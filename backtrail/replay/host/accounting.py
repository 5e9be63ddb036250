"""Accounts for each file that a witness saw a replay open.

A file is accounted for if it belongs to the recording, the release or the system. Every other one is a reason why the
replay is not full.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

from backtrail.common.ownership import is_backtrails
from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.evidence.verification import Verification
from backtrail.producers.capture import file_rules as rules
from backtrail.producers.capture.own_servers import is_on_loopback
from backtrail.producers.node.protocol import package_file
from backtrail.producers.recording.late_modules import recorded_modules
from backtrail.replay.host.released import stored_source
from backtrail.replay.host.witness import Sightings
from backtrail.replay.matching.needs import needs_of
from backtrail.replay.plan import STANDARD_INPUT, Observed, Plan, Reason, Why
from backtrail.schemas.bodies import CAPTURE_V2, NODE
from backtrail.schemas.loose_json import members, parse

Hashes = Callable[[], Mapping[str, str]]  # gives the SHA-256 of files, by their names

_BYTECODE: Final = re.compile(r"/__pycache__/([^/.]+)\.[^/]+\.pyc$")
_OF_AN_INSTALLATION: Final = ("lib", "lib64", "bin", "share", "ssl", "etc", "conda-meta", "pyvenv.cfg")
_OF_NODE: Final = re.compile(r"/node_modules/|/package\.json$")  # installed packages, and what says how to load a file
_MAX_NAMED: Final = 5  # files in one reason
_INSTALLING_S: Final = 5  # for which an installer may go on writing after a package's list of files
_MAX_HASHED: Final = 5000  # files of one replay


def stored_hashes_of(deployment: Deployment, verified: Verification) -> Hashes:
    def hashes() -> Mapping[str, str]:
        try:
            return {name: file.sha256 for name, file in stored_source(deployment, verified).files.items()}
        except BacktrailError:  # then those files stay unaccounted for
            return {}

    return hashes


def _is_within(path: str, folders: Sequence[str]) -> bool:
    return any(path == folder or path.startswith(os.path.join(folder, "")) for folder in folders)


def _listed(paths: Collection[str]) -> str:
    names = sorted(map(rules.portable, paths))
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if names[_MAX_NAMED:] else "")


def _hash_of(path: str) -> str:
    with suppress(OSError):
        return rules.fingerprint_of(path) if os.path.isfile(path) else ""
    return ""


class _Release:
    """The files of the code that ran, by their hashes."""

    def __init__(self, observed: Observed, verified: Verification, stored_hashes: Hashes) -> None:
        manifest = members(parse(observed.release_document.encode()))
        self._is_declared = not manifest.get("code")  # its owner vouches for the code, by an id or with derive=False
        self._in_the_manifest = {
            digest for table in manifest.values() if isinstance(table, dict) for digest in table.values()
        }
        # The original's other files: the program that called the agent, and modules that were imported by name.
        self._originals = cache(lambda: {**stored_hashes(), **recorded_modules(verified.graph)})

    def holds(self, path: str) -> bool:
        if self._is_declared and path.endswith(".py"):
            return True
        digest = _hash_of(path)
        return bool(digest) and (digest in self._in_the_manifest or digest in self._hashes_of_namesakes(path))

    def had_otherwise(self, path: str) -> bool:
        """Whether the original had this file, with other content."""
        return rules.portable(path) in self._originals() and os.path.isfile(path)

    def _hashes_of_namesakes(self, path: str) -> list[str]:
        name, originals = rules.portable(path), self._originals()
        if name in originals:
            return [originals[name]]
        return [digest for other, digest in originals.items() if os.path.basename(other) == os.path.basename(path)]


def _source_of(path: str) -> str:
    return _BYTECODE.sub(r"/\1.py", path)


def _is_a_probe(path: str) -> bool:
    """Libraries look for their settings in many hidden places, and a traceback for source that was never installed."""
    is_for_a_traceback = os.path.basename(path).startswith("<") or path.endswith((".pyx", ".pxd", ".pxi"))
    is_for_settings = rules.is_hidden(path) or rules.holds_keys(path) or os.path.basename(path) == "pyproject.toml"
    return not os.path.lexists(path) and (is_for_settings or is_for_a_traceback)


def _edited_since(time_us: int, paths: Iterable[str]) -> Iterator[str]:
    """Of installed packages' files, which a release knows only by their version. Installing anew is no edit."""

    @cache
    def last_install_s(folder: str) -> float:
        return max((os.path.getmtime(record) for record in Path(folder).glob("*.dist-info/RECORD")), default=math.inf)

    for path in paths:
        with suppress(OSError):
            folder, is_installed, _ = path.rpartition("/site-packages/")
            changed_s = os.path.getmtime(path) if is_installed and os.path.isfile(path) else 0
            if changed_s * 1e6 > time_us and changed_s > last_install_s(folder + is_installed) + _INSTALLING_S:
                yield path


def account_for_reads(
    observed: Observed,
    sightings: Sightings | None,
    verified: Verification,
    plan: Plan,
    own_folder: str,
    stored_hashes: Hashes,
    is_piped: bool,
) -> None:
    """Adds to `observed` which witness it had, and a reason for whatever that witness saw and nothing accounts for."""
    openings, seen = observed.openings, sightings or Sightings()
    observed.witness = "kernel" if sightings else "python"
    installed = [os.path.join(prefix, name) for prefix in openings.prefixes for name in _OF_AN_INSTALLATION]
    ours = [
        own_folder,
        *openings.own_folders,
        os.path.realpath(own_folder),
        *([plan.release.folder] if plan.release else ()),
    ]

    def is_the_worlds(path: str) -> bool:
        if rules.is_the_systems(path) or is_backtrails(path) or _is_within(path, [*ours, *installed]):
            return False
        return not rules.is_the_systems(os.path.realpath(path))

    opened = openings.for_the_agent | (seen.read - Counter(openings.for_backtrail)).keys()
    read = {_source_of(path) for path in opened - {STANDARD_INPUT} if is_the_worlds(path)} - openings.accounted_for
    read = {path for path in read if not _is_a_probe(path)}
    task = verified.graph.task
    if task and NODE in task.body.captured:
        read = {path for path in read if not (_OF_NODE.search(path) or path.startswith(f"{package_file('')}/"))}
    is_an_application = task is not None and task.body.entry == "command" and CAPTURE_V2 in task.body.captured
    keys = set(filter(rules.may_hold_a_librarys_keys if is_an_application else rules.holds_keys, read))
    release, unaccounted = _Release(observed, verified, stored_hashes), set()
    for number, path in enumerate(sorted(read - keys)):
        if number < _MAX_HASHED and release.holds(path):
            continue
        if release.had_otherwise(path):
            observed.changed_files.append(f"files/{rules.portable(path)}")
        else:
            unaccounted.add(path)
    if outcome := verified.graph.outcome:
        edited = _edited_since(outcome.time_us, sorted(set(map(_source_of, opened))))
        observed.changed_files += [f"files/{rules.portable(path)}" for path in edited if not is_backtrails(path)]
    written = {path for path in seen.written if is_the_worlds(path) and not _is_within(path, plan.allow_write)}
    is_whole = seen.is_whole and openings.is_whole
    observed.reasons += _reasons(unaccounted, written, keys, openings.variables, is_whole=is_whole)
    # In a network of its own a connection fails, and native code could hide that.
    strays = (to for to in seen.reached if to[1] and not (to[1] in openings.ports and is_on_loopback(to[0])))
    if needs_of(verified.graph).loopback and not plan.live and (stray := min(strays, default=None)):
        text = f"native code tried to reach {stray[0]} on port {stray[1]}, which is not recorded"
        observed.reasons.append(Reason(why=Why.NOT_CAPTURED, text=text))
    if STANDARD_INPUT in opened:
        why, whose = (Why.ASSUMED, "what you piped in") if is_piped else (Why.READ_TODAYS, "nothing")
        observed.reasons.append(Reason(why=why, text=f"the standard input is not recorded, so the code read {whose}"))


_LET_IT_WRITE = "put the library's uses in a tool, or let it write to that folder with --allow-write"


def _reasons(
    read: Collection[str],
    written: Collection[str],
    keys: Collection[str],
    variables: Collection[str],
    *,
    is_whole: bool,
) -> Iterator[Reason]:
    if read:
        text = f"read from today's disk, and in neither the recording nor the release: {_listed(read)}"
        yield Reason(why=Why.READ_TODAYS, text=text)
    if data := [path for path in written if not rules.is_a_log_or_a_cache(path)]:
        yield Reason(
            why=Why.WROTE_OTHERWISE, text=f"native code tried to write to {_listed(data)}, which is not recorded"
        )
    if caches := [path for path in written if path not in data and os.path.isfile(path)]:
        yield Reason(why=Why.READ_TODAYS, text=f"native code tried to open today's {_listed(caches)}; {_LET_IT_WRITE}")
    if not is_whole:
        yield Reason(why=Why.NOT_WITNESSED, text="the witness could not name every file that was opened")
    if keys:
        yield Reason(why=Why.ASSUMED, text=f"keys are never recorded, so today's were read: {_listed(keys)}")
    if variables:
        text = f"variables are not recorded, so the code got today's {', '.join(sorted(variables))}"
        yield Reason(why=Why.ASSUMED, text=text)
