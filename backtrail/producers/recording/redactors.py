"""Builds the redactor that the settings describe."""

import os
from collections.abc import Callable
from typing import cast

from backtrail.producers.redaction.fingerprints import fingerprint_key
from backtrail.producers.redaction.redactor import Redactor
from backtrail.settings import Settings, load_object


def load_hook(spec: str | None) -> Callable[[str], str] | None:
    """The user's `redact_hook`."""
    if not spec:
        return None
    from backtrail.producers.port.scope import entered  # it loads asyncio, which a command has no other use for

    hook = load_object(spec)

    def outside_any_run(text: str) -> str:
        with entered(None):  # or its own clock reads and requests would be recorded, and so redacted, without end
            return cast(str, hook(text))

    return outside_any_run


def make_redactor(settings: Settings, key: bytes | None = None) -> Redactor:
    hook = load_hook(settings.redact_hook)
    return Redactor(
        key=key or fingerprint_key(settings),
        environ=os.environ,
        variables=settings.redact_env,
        fields=settings.redact_fields,
        hook=hook,
    )
