"""DSSE envelopes around in-toto statements, signed with Ed25519. An envelope never carries its own key."""

import base64
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Protocol

import orjson

from backtrail.errors import FormatError

if TYPE_CHECKING:  # it is slow to load, and a recorder neither signs nor checks
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

PAYLOAD_TYPE: Final = "application/vnd.in-toto+json"
STATEMENT_TYPE: Final = "https://in-toto.io/Statement/v1"
_MAX_SIGNATURES: Final = 16

Trust = Mapping[str, "Ed25519PublicKey"]
Standing = Literal["trusted", "untrusted", "invalid", "unsigned"]


class Signer(Protocol):
    """The port for a KMS: anything that makes Ed25519 signatures. `Ed25519PrivateKey` fits as it is."""

    def sign(self, data: bytes) -> bytes: ...
    def public_key(self) -> "Ed25519PublicKey": ...


class Envelope(NamedTuple):
    payload_type: str
    payload: bytes
    signatures: tuple[tuple[str, bytes], ...]  # key id, signature


def key_id(key: "Ed25519PublicKey") -> str:
    return sha256(key.public_bytes_raw()).hexdigest()[:16]


def trusting(keys: Iterable["Ed25519PublicKey"]) -> Trust:
    return {key_id(key): key for key in keys}


def pae(payload_type: str, payload: bytes) -> bytes:
    """The pre-authentication encoding, which is what gets signed."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %s %d %s" % (len(kind), kind, len(payload), payload)


def sign_statement(subject: str, digest: str, kind: str, predicate: Mapping[str, Any], signer: Signer) -> bytes:
    payload = orjson.dumps(
        {
            "_type": STATEMENT_TYPE,
            "subject": [{"name": subject, "digest": {"sha256": digest}}],
            "predicateType": kind,
            "predicate": predicate,
        }
    )
    signature = base64.b64encode(signer.sign(pae(PAYLOAD_TYPE, payload))).decode()
    return orjson.dumps(
        {
            "payloadType": PAYLOAD_TYPE,
            "payload": base64.b64encode(payload).decode(),
            "signatures": [{"keyid": key_id(signer.public_key()), "sig": signature}],
        }
    )


def parse_envelope(raw: bytes) -> Envelope:
    try:
        found = orjson.loads(raw)
        signatures = tuple((str(s.get("keyid", "")), _base64(s["sig"])) for s in found["signatures"][:_MAX_SIGNATURES])
        return Envelope(str(found["payloadType"]), _base64(found["payload"]), signatures)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise FormatError("it is not a DSSE envelope") from None


def read_statement(envelope: Envelope, kind: str) -> tuple[str, str, Any]:
    """The subject's name, its digest and the predicate. Says nothing of who signed them."""
    try:
        statement = orjson.loads(envelope.payload)
        subject = statement["subject"][0]
        if (envelope.payload_type, statement["_type"], statement["predicateType"]) == (
            PAYLOAD_TYPE,
            STATEMENT_TYPE,
            kind,
        ):
            return str(subject["name"]), str(subject["digest"]["sha256"]), statement["predicate"]
    except (ValueError, TypeError, LookupError):
        pass
    raise FormatError(f"it is not a statement of type {kind}")


def standing(envelope: Envelope, trust: Trust) -> Standing:
    """Key ids are only hints: every trusted key is tried, and an id decides only how a failure is named."""
    from cryptography.exceptions import InvalidSignature

    message = pae(envelope.payload_type, envelope.payload)
    for hint, signature in envelope.signatures:
        for name in sorted(trust, key=hint.__ne__):
            try:
                trust[name].verify(signature, message)
            except InvalidSignature:
                continue
            return "trusted"
    if any(hint in trust for hint, _ in envelope.signatures):
        return "invalid"
    return "untrusted" if envelope.signatures else "unsigned"


def _base64(text: str) -> bytes:
    return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)
