"""Verifies an exported run, offline. A bundle from a stranger is only ever data."""

from collections.abc import Sequence
from pathlib import Path

from backtrail.errors import FormatError, InputError
from backtrail.evidence.gathering import gather
from backtrail.evidence.verification import Verification, verify
from backtrail.schemas.wire import dsse
from backtrail.schemas.wire.bundle import MAX_BUNDLE_BYTES, unpack
from backtrail.settings import Settings
from backtrail.sinks.store.keyring import Keyring, read_public_key
from backtrail.stream_processors.policy import invariants_of


def verify_file(path: Path, settings: Settings, keys: Sequence[Path] = ()) -> Verification:
    """With `keys`, only they are trusted, and any other signer is a violation."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BUNDLE_BYTES + 1024**2:
            raise InputError(f"{path} is no file, or is larger than a bundle may be")
        bundle = unpack(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    trust = dsse.trusting(map(read_public_key, keys)) if keys else Keyring(settings).trust()
    return verify(gather(bundle.key, [bundle]), trust, require_trust=bool(keys), invariants=invariants_of(settings))
