"""Verifies an exported run, offline. A bundle from a stranger is only ever data."""

from collections.abc import Sequence
from pathlib import Path

from backtrail.errors import FormatError, InputError
from backtrail.schemas import dsse
from backtrail.schemas.bundle import MAX_BUNDLE_BYTES, unpack
from backtrail.schemas.evidence import gather
from backtrail.settings import Settings
from backtrail.sinks.keyring import Keyring, read_public_key
from backtrail.stream_processors.engines.policy import invariants_of
from backtrail.stream_processors.verification import Verification, verify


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
