"""The recorded sessions that a gate rehearses: read from the store, or kept in a file."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Final, Literal, NamedTuple

from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.deployment.linked_runs import runs_called_by
from backtrail.errors import EvidenceMissingError, FormatError, InputError
from backtrail.evidence.gathering import Evidence, gather
from backtrail.evidence.links import called_by
from backtrail.evidence.verification import Verification, verify
from backtrail.forensics.evaluating.subjects import Subject, sessions_among
from backtrail.forensics.search.finder import key_of
from backtrail.queries.impact import tools_with_side_effects
from backtrail.queries.scoring import ended_runs, with_their_sessions
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.manifests import Format, validate
from backtrail.schemas.wire.bundle import MAX_BUNDLE_BYTES, pack, unpack

MAX_EVENTS: Final = 2_000_000  # of all the sessions of one gate, which are held in memory
_MAX_SET_BYTES: Final = 4 * 1024**3


def agent_of(run: Verification) -> str:
    return run.graph.task.body.name if run.graph.task else ""


@dataclass(frozen=True, eq=False)
class Script:
    session: str
    turns: Sequence[Verification]
    called: Sequence[Verification] = ()  # by the turns, directly or not

    @property
    def keys(self) -> list[StreamKey]:
        return [turn.evidence.key for turn in self.turns]

    @cached_property
    def called_by_link(self) -> dict[str, Verification]:
        return {links[0]: run for run in self.called if (links := called_by(run.graph))}


class Scripts(NamedTuple):
    each: Sequence[Script]
    known_effects: Sequence[str]  # the tools that were side effects in any run of these tenants
    are_whole_sessions: bool


def _verified(deployment: Deployment, key: StreamKey) -> Verification:
    try:
        return deployment.reader.verify(key)
    except EvidenceMissingError:
        return verify(Evidence(key=key), {}, require_trust=False)


def stored_scripts(deployment: Deployment, keys: Sequence[StreamKey], *, whole_sessions: bool, purpose: str) -> Scripts:
    """A run that another of them called is part of that one, and an open run is left out."""
    with deployment.warehouse() as warehouse:
        runs, effects = ended_runs(warehouse, keys), tools_with_side_effects(warehouse, {key.tenant for key in keys})
        runs = list(with_their_sessions(warehouse, runs)) if whole_sessions else runs
    sent = {(run.key.tenant, link) for run in runs for link in run.links}
    runs = [run for run in runs if not any((run.key.tenant, link) in sent for link in run.called_by)]
    runs = [run._replace(called_by=()) for run in runs]
    subjects = list(sessions_among(runs)) if whole_sessions else [Subject([run]) for run in runs]
    if not subjects:
        raise InputError("no run that has ended meets that condition")
    if (events := sum(run.events for run in runs)) > MAX_EVENTS:
        raise InputError(
            f"these runs have {events:,} events, and a gate with a live model takes {MAX_EVENTS:,}; pick fewer"
        )
    deployment.journal.log_access([run.key for run in runs], "replay", purpose)
    scripts = []
    for subject in tracked(subjects, "reading", "sessions"):
        turns = [_verified(deployment, turn.key) for turn in subject.turns]
        called = list(map(key_of, runs_called_by(deployment, [turn.graph for turn in turns])))
        deployment.journal.log_access(called, "replay", purpose)
        scripts.append(Script(subject.session, turns, [_verified(deployment, key) for key in called]))
    return Scripts(scripts, effects, whole_sessions)


class _Listed(Format):
    session: str
    turns: list[str]  # this and the next are names of members
    called: list[str]


class _Index(Format):
    """The member `index.json` of a set. A set is a ZIP archive, whose other members are exported runs."""

    format: Literal["backtrail.set.v1"] = "backtrail.set.v1"
    sessions: list[_Listed]
    known_effects: list[str]
    are_whole_sessions: bool


def _name_of(run: Verification) -> str:
    return f"{run.evidence.key}.btb"


def as_a_set(scripts: Scripts) -> bytes:
    listed = [
        _Listed(session=each.session, turns=list(map(_name_of, each.turns)), called=list(map(_name_of, each.called)))
        for each in scripts.each
    ]
    index = _Index(
        sessions=listed, known_effects=sorted(scripts.known_effects), are_whole_sessions=scripts.are_whole_sessions
    )
    runs = {_name_of(run): run for each in scripts.each for run in (*each.turns, *each.called)}
    with zipfile.ZipFile(written := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("index.json"), index.model_dump_json())
        for name, run in runs.items():
            archive.writestr(zipfile.ZipInfo(name), pack(run.evidence.bundle()))
    return written.getvalue()


def _scripts_in(archive: zipfile.ZipFile, deployment: Deployment) -> Iterator[tuple[_Index, Script]]:
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > _MAX_SET_BYTES or max(sizes, default=0) > 2 * MAX_BUNDLE_BYTES:
        raise FormatError("it is larger than a set may be")
    index, trust = validate(_Index, archive.read("index.json")), deployment.keyring.trust()

    def run_in(name: str) -> Verification:
        bundle = unpack(archive.read(name))
        return verify(gather(bundle.key, [bundle]), trust, require_trust=False)

    for each in (each for each in index.sessions if each.turns):
        yield index, Script(each.session, list(map(run_in, each.turns)), list(map(run_in, each.called)))


def scripts_in_a_set(path: Path, deployment: Deployment) -> Scripts:
    """No member is ever written to disk."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = list(_scripts_in(archive, deployment))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, KeyError, FormatError) as error:
        raise FormatError(f"{path} is no set that `gate --keep` wrote, or is damaged: {error}") from None
    if not found:
        raise FormatError(f"{path} holds no session")
    return Scripts([script for _, script in found], found[0][0].known_effects, found[0][0].are_whole_sessions)
