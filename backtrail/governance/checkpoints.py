"""Checkpoints: a signed Merkle root over the manifests of runs and logs, to be kept where the store's owner cannot reach.

The file is JSON: a DSSE envelope, and the leaves, each `tenant/run manifest-sha256 events`. One made `after` another
only appends to its tree, and carries the proof of that.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Final, Literal, NamedTuple

import orjson

from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.errors import FormatError, InputError
from backtrail.evidence.gathering import Evidence
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import KEEPING, StreamKey
from backtrail.schemas.manifests import Format, validate
from backtrail.schemas.wire import dsse, merkle

CHECKPOINT_TYPE: Final = "urn:backtrail:checkpoint:v1"
_COVERED: Final = [kind for kind, keeping in KEEPING.items() if keeping.is_checkpointed]


class _Predicate(Format):
    size: int
    time_us: int
    previous_size: int = 0
    consistency: tuple[str, ...] = ()


class _File(Format):
    format: Literal["backtrail.checkpoint.v1"] = "backtrail.checkpoint.v1"
    envelope: dict[str, object]
    leaves: tuple[str, ...]


class Checkpoint(NamedTuple):
    root: bytes
    predicate: _Predicate
    leaves: Sequence[bytes]

    def entries(self) -> dict[StreamKey, list[tuple[str, int]]]:
        """Every manifest hash and event count of each run. The latest alone would let a new checkpoint hide a rollback."""
        found: dict[StreamKey, list[tuple[str, int]]] = {}
        for name, sha256, events in (leaf.decode().split(" ") for leaf in self.leaves):
            found.setdefault(StreamKey.parse(name), []).append((sha256, int(events)))
        return found

    def proves(self, key: StreamKey) -> bool:
        """Whether an audit path leads from the run's latest leaf to the signed root."""
        found = [index for index, leaf in enumerate(self.leaves) if leaf.startswith(f"{key} ".encode())]
        if not found:
            return False
        proof = merkle.inclusion_proof(self.leaves, found[-1])
        return merkle.is_included(
            merkle.leaf_hash(self.leaves[found[-1]]), found[-1], self.predicate.size, proof, self.root
        )


def make_checkpoint(deployment: Deployment, after: Checkpoint | None) -> tuple[bytes, Checkpoint]:
    leaves = list(after.leaves) if after else []
    known = set(leaves)
    for key in tracked((key for kind in _COVERED for key in deployment.reader.keys(kind)), "reading manifests"):
        signed = deployment.store.load(key).seal
        if signed and (leaf := f"{key} {signed.sha256} {signed.seal.manifest.events}".encode()) not in known:
            leaves.append(leaf)
    before = after.predicate.size if after else 0
    proof = tuple(node.hex() for node in merkle.consistency_proof(leaves, before)) if before else ()
    predicate = _Predicate(size=len(leaves), time_us=time.time_ns() // 1000, previous_size=before, consistency=proof)
    root = merkle.root(leaves)
    envelope = dsse.sign_statement(
        "manifests", root.hex(), CHECKPOINT_TYPE, predicate.model_dump(), deployment.keyring.signer
    )
    file = _File(envelope=orjson.loads(envelope), leaves=tuple(leaf.decode() for leaf in leaves))
    return file.model_dump_json(indent=1).encode(), Checkpoint(root, predicate, leaves)


def read_checkpoints(paths: Sequence[Path], trust: dsse.Trust) -> Checkpoint:
    """The last of them, once each is shown to be trusted and to extend the one before."""
    read = [_read(path, trust) for path in paths]
    for path, (old, new) in zip(paths[1:], pairwise(read), strict=True):
        proof = [bytes.fromhex(node) for node in new.predicate.consistency]
        if old.leaves and not merkle.is_consistent(old.predicate.size, new.predicate.size, proof, old.root, new.root):
            raise InputError(
                f"{path} does not extend the checkpoint before it; history was rewritten, or --after was not used"
            )
    return read[-1]


def _read(path: Path, trust: dsse.Trust) -> Checkpoint:
    try:
        file = validate(_File, path.read_bytes())
        envelope = dsse.parse_envelope(orjson.dumps(file.envelope))
        _, root, predicate = dsse.read_statement(envelope, CHECKPOINT_TYPE)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except FormatError as error:
        raise FormatError(f"{path} is not a checkpoint: {error}") from None
    leaves = [leaf.encode() for leaf in file.leaves]
    if dsse.standing(envelope, trust) != "trusted":
        raise InputError(f"{path} is not signed by a key that you trust")
    if merkle.root(leaves).hex() != root:
        raise FormatError(f"{path} was altered: its leaves do not give its signed root")
    return Checkpoint(bytes.fromhex(root), validate(_Predicate, predicate), leaves)


def against_checkpoint(evidence: Evidence, seen: Sequence[tuple[str, int]]) -> Iterator[Finding]:
    """A run may have grown since, or been erased on the record. It may not have shrunk or changed."""
    if erasure := evidence.latest("erase"):
        detail = f"the checkpoint lists this run, which {erasure.actor} has erased"
        yield Finding(Code.RUN_ERASED, detail, severity=Severity.NOTICE)
        return
    manifests = {signed.sha256: signed.seal.manifest for signed in evidence.seals}
    hashes, events = {event.hash.hex() for event in evidence.events}, max(events for _, events in seen)
    gone = [name for name, _ in seen if name not in manifests or {w.head for w in manifests[name].writers} - hashes]
    if not hashes:
        yield Finding(
            Code.RUN_DELETED, "the checkpoint lists this run, and the store does not hold it", artifact="bundle"
        )
    elif len(hashes) < events:
        yield Finding(Code.RUN_ROLLED_BACK, f"the checkpoint saw {events} events, and the store holds {len(hashes)}")
    elif gone:
        yield Finding(Code.RUN_REPLACED, f"the store no longer holds what manifest {gone[0][:12]} sealed")
