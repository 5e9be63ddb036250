"""The token that carries a run to another process or host. It holds ids only, and is safe in a header."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

import orjson

from backtrail.errors import InputError
from backtrail.producers.port.gateway import Lease, Scope
from backtrail.schemas.keys import StreamKey, is_name

_PREFIX = "bt1."


class Token(NamedTuple):
    key: StreamKey
    tier: int
    writer: str  # empty when the receiver was not declared, and so picks its own
    event: str
    parent: str
    branch: str
    lease: Lease | None

    @classmethod
    def of(cls, scope: Scope, tier: int, writer: str = "", event: str = "") -> "Token":
        return cls(scope.gateway.key, tier, writer, event, scope.parent, scope.branch, scope.lease)

    def encode(self) -> str:
        return _PREFIX + urlsafe_b64encode(orjson.dumps(self, default=list)).decode()

    @classmethod
    def decode(cls, text: str) -> "Token":
        try:
            key, tier, writer, event, parent, branch, lease = orjson.loads(urlsafe_b64decode(text[len(_PREFIX) :]))
            token = cls(
                StreamKey(*key), int(tier), writer, str(event), str(parent), str(branch), lease and Lease(*lease)
            )
            if text.startswith(_PREFIX) and token.key.is_valid and not token.key.is_record and is_name(writer or "x"):
                return token
        except (ValueError, TypeError):
            pass
        raise InputError("that is not a token from backtrail.handoff()")
