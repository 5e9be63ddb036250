"""Releases: their manifests, and the evidence on which they were promoted."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any, Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError, FormatError, InputError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import Verification
from backtrail.producers.log.writer import Content
from backtrail.schemas.bodies import Promotion
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import members
from backtrail.schemas.manifests import ReleaseManifest, validate
from backtrail.schemas.wire import dsse

GATE_TYPE: Final = "urn:backtrail:gate:v1"


class Stored(NamedTuple):
    tenant: str
    id: str
    manifest: ReleaseManifest


def load_release(deployment: Deployment, tenant: str, release: str) -> Stored | None:
    document = deployment.reader.document(tenant, StreamKind.RELEASE, release)
    return Stored(tenant, release, validate(ReleaseManifest, document)) if document else None


def releases(deployment: Deployment) -> Iterator[Stored]:
    return filter(
        None, (load_release(deployment, key.tenant, key.subject) for key in deployment.reader.keys(StreamKind.RELEASE))
    )


def find_release(deployment: Deployment, reference: str) -> Stored:
    """By id or its start, by a run that ran it, or by name."""
    try:
        key = deployment.reader.resolve(reference, StreamKind.RELEASE)
        found = load_release(deployment, key.tenant, key.subject)
    except InputError as unknown:
        named = [
            release
            for release in releases(deployment)
            if reference in (release.manifest.name, f"{release.tenant}/{release.manifest.name}")
        ]
        if len(named) > 1:
            raise InputError(
                f"{len(named)} releases are named {reference!r}; give one of {', '.join(r.id[:12] for r in named[:8])}"
            ) from None
        try:
            found = named[0] if named else _of_run(deployment, deployment.reader.resolve(reference))
        except InputError:
            raise unknown from None
    if found is None:
        raise EvidenceMissingError(f"MISSING_RELEASE_ARTIFACT: {reference} resolves to no release manifest")
    return found


def _of_run(deployment: Deployment, key: StreamKey) -> Stored | None:
    task = Lineage(key, deployment.reader.fetch(key).events).task
    return load_release(deployment, key.tenant, task.body.release) if task else None


def _check_if_a_gates(name: str, evidence: bytes, release: Stored, trust: dsse.Trust) -> None:
    """Other evidence is kept as it is given."""
    try:
        envelope = dsse.parse_envelope(evidence)
        _, gated, result = dsse.read_statement(envelope, GATE_TYPE)
    except FormatError:
        return
    if dsse.standing(envelope, trust) != "trusted":
        raise InputError(f"the gate's result in {name!r} was altered, or is not signed by a key that you trust")
    if gated != release.id:
        raise InputError(f"the gate's result in {name!r} is for release {gated[:12]}, and not for {release.id[:12]}")
    if not members(result).get("passed"):
        raise InputError(f"the gate in {name!r} failed, so it is no evidence for a promotion")


def promote(
    deployment: Deployment, release: Stored, stage: str, reason: str, evidence: Mapping[str, bytes]
) -> StreamKey:
    for name, data in evidence.items():
        _check_if_a_gates(name, data, release, deployment.keyring.trust())
    label = deployment.journal.redactor.label
    hashes = {label(name): sha256(data).hexdigest() for name, data in evidence.items()}
    contents = [Content("reason", reason.encode("utf-8", "replace"), tier=0)]
    contents += [Content(f"evidence:{label(name)}", data, tier=0) for name, data in evidence.items()]
    with deployment.journal.spooling() as sink:
        return deployment.journal.record(
            sink,
            release.tenant,
            StreamKind.PROMOTION,
            Promotion(release.id, label(stage), label(deployment.settings.own_actor), hashes),
            contents,
        )


def promotions(deployment: Deployment, release: Stored, *, payloads: bool = True) -> list[dict[str, Any]]:
    """Why the release was considered safe, oldest first."""

    def describe(verified: Verification, event: Event[Promotion]) -> dict[str, Any]:
        def text(name: str) -> str | None:
            data = verified.graph.payloads.get(event, name) if payloads else None
            return None if data is None else data.decode("utf-8", "replace")

        evidence = [
            {"name": n, "sha256": digest, "text": text(f"evidence:{n}")} for n, digest in event.body.evidence.items()
        ]
        trusted = verified.intact and verified.signed
        return {
            "stage": event.body.stage,
            "actor": event.body.actor,
            "time_us": event.time_us,
            "reason": text("reason"),
            "evidence": evidence,
            "verified": trusted,
        }

    records = map(deployment.reader.verify, deployment.store.keys(release.tenant, StreamKind.PROMOTION, release.id))
    found = [describe(verified, event) for verified in records for event in verified.graph.of(Promotion)]
    return sorted(found, key=lambda promotion: promotion["time_us"])
