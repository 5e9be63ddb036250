"""Release manifests, replay manifests, and the signed statements that seal, lower, hold or erase a run."""

import re
from hashlib import sha256
from typing import Any, Final, Literal, NamedTuple, TypeVar

import orjson
import rfc8785
from pydantic import BaseModel, ConfigDict, ValidationError

from backtrail.errors import FormatError
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire import dsse

SEAL_TYPE: Final = "urn:backtrail:seal:v1"
MARKER_TYPE: Final = "urn:backtrail:marker:v1"
MAX_LISTED: Final = 256  # of each list in a replay manifest; `events_sha256` covers what is not listed

State = Literal["open", "sealed", "abandoned"]
STATE_RANK: Final = {"open": 0, "abandoned": 1, "sealed": 2}


def canonical(value: Any) -> bytes:
    return rfc8785.dumps(value)


class Format(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def canonical(self) -> bytes:
        return canonical(self.model_dump(mode="json"))


F = TypeVar("F", bound=Format)


class ReleaseManifest(Format):
    """What determines an agent's behaviour. Its id is the SHA-256 of its canonical form."""

    format: Literal["backtrail.release.v1"] = "backtrail.release.v1"
    canonicalisation: Literal["rfc8785"] = "rfc8785"
    name: str = ""
    python: str = ""
    code: dict[str, str] = {}
    packages: dict[str, str] = {}
    prompts: dict[str, str] = {}
    policies: dict[str, str] = {}
    tools: dict[str, str] = {}
    models: dict[str, str] = {}
    verifiers: dict[str, str] = {}

    def changes(self, other: "ReleaseManifest") -> list[tuple[str, str, str]]:
        """What differs in `other`, as (what, here, there)."""
        ours, theirs = self._flat(), other._flat()
        names = sorted(ours.keys() | theirs.keys())
        return [(n, ours.get(n, ""), theirs.get(n, "")) for n in names if ours.get(n, "") != theirs.get(n, "")]

    def _flat(self) -> dict[str, str]:
        flat = {name: value for name, value in self if isinstance(value, str)}
        flat |= {f"{n}/{k}": v for n, table in self if isinstance(table, dict) for k, v in table.items()}
        # `code` also lists the prompts and settings that lie in files.
        return {n if n.endswith(".py") else re.sub("^code/(?=.+[.])", "files/", n): v for n, v in flat.items()}


class _Signed(Format):
    """A later release may sign more fields. The signature and the digest cover them, and this release passes over them."""

    model_config = ConfigDict(extra="ignore")


class WriterHead(_Signed):
    writer: str
    events: int
    last_seq: int
    head: str
    closed: bool


class ReplayManifest(_Signed):
    """Binds a run to its evidence: a pure function of the set of its events."""

    format: Literal["backtrail.manifest.v1"] = "backtrail.manifest.v1"
    canonicalisation: Literal["rfc8785"] = "rfc8785"
    tenant: str
    run_id: str
    events: int
    events_sha256: str  # over the sorted hashes of all events, which in turn cover every payload's digest
    writers: tuple[WriterHead, ...]
    release_id: str
    environment_id: str
    task_digest: str
    tool_versions: tuple[str, ...]
    retrieval_snapshots: tuple[str, ...]
    memory_items: tuple[str, ...]
    policy_versions: tuple[str, ...]
    verifier_versions: tuple[str, ...]
    observations: int
    side_effect_ids: tuple[str, ...]

    def says_the_same_as(self, other: "ReplayManifest") -> bool:
        """Whether `other` agrees with all that this one states. A field that was added after it was signed is not stated."""
        return bool(_stated(self) == _stated(other, like=self))


def _stated(value: Any, like: Any = None) -> Any:
    like = value if like is None else like
    if isinstance(value, BaseModel):
        return {name: _stated(getattr(value, name), getattr(like, name)) for name in like.model_fields_set}
    if isinstance(value, tuple) and len(value) == len(like):
        return tuple(map(_stated, value, like))
    return value


class Seal(_Signed):
    """A manifest with what lies outside its hash."""

    manifest: ReplayManifest
    state: State
    previous: str | None = None
    raised: dict[str, str] = {}  # the id and code of each finding that paged, so that a later seal can resolve it


class Marker(Format):
    """A permanent instruction about a run, which readers and workers obey."""

    action: Literal["lower", "erase", "hold", "unhold"]
    tier: int = 0
    time_us: int
    actor: str
    purpose: str


class SignedSeal(NamedTuple):
    seal: Seal
    sha256: str
    raw: bytes

    @property
    def rank(self) -> tuple[int, int, str]:
        """A manifest over more events supersedes one over fewer."""
        return self.seal.manifest.events, STATE_RANK[self.seal.state], self.sha256


class SignedMarker(NamedTuple):
    marker: Marker
    raw: bytes


def _sha256_of(document: Any) -> str:
    return sha256(canonical(document)).hexdigest()


def sign_seal(seal: Seal, signer: dsse.Signer) -> SignedSeal:
    """Only the fields that were given are signed, so a new field with a default changes no manifest's hash."""
    predicate = seal.model_dump(mode="json", exclude_unset=True)
    # With only text and small integers under ASCII names, as a manifest has, this is RFC 8785's form, and many times as fast.
    digest = sha256(orjson.dumps(predicate["manifest"], option=orjson.OPT_SORT_KEYS)).hexdigest()
    name = str(StreamKey(seal.manifest.tenant, seal.manifest.run_id))
    return SignedSeal(seal, digest, dsse.sign_statement(name, digest, SEAL_TYPE, predicate, signer))


def read_seal(raw: bytes, key: StreamKey) -> SignedSeal:
    name, digest, predicate = dsse.read_statement(dsse.parse_envelope(raw), SEAL_TYPE)
    seal = validate(Seal, predicate)
    try:
        consistent = digest == _sha256_of(predicate["manifest"])  # as it was signed, not as we would write it
    except rfc8785.CanonicalizationError:
        consistent = False
    if not consistent or name != str(key) or (seal.manifest.tenant, seal.manifest.run_id) != key:
        raise FormatError("the manifest does not match the statement's subject")
    return SignedSeal(seal, digest, raw)


def sign_marker(key: StreamKey, manifest_sha256: str, marker: Marker, signer: dsse.Signer) -> bytes:
    return dsse.sign_statement(str(key), manifest_sha256, MARKER_TYPE, marker.model_dump(), signer)


def read_marker(raw: bytes, key: StreamKey) -> SignedMarker:
    name, _, predicate = dsse.read_statement(dsse.parse_envelope(raw), MARKER_TYPE)
    if name != str(key):
        raise FormatError("the marker belongs to another run")
    return SignedMarker(validate(Marker, predicate), raw)


def validate(model: type[F], value: Any) -> F:
    try:
        return model.model_validate_json(value) if isinstance(value, bytes) else model.model_validate(value)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))[:80]
        raise FormatError(f"malformed {model.__name__} at {place or 'its top'}: {error.errors()[0]['msg']}") from None
