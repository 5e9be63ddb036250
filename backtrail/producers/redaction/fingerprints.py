"""The keyed fingerprints that stand for secrets and subjects."""

import os

from backtrail.common.files import make_home, write_private
from backtrail.producers.redaction.redactor import Redactor
from backtrail.settings import Settings

_KEY_FILE = "fingerprint.key"


def has_fingerprint_key(settings: Settings) -> bool:
    return bool(settings.fingerprint_key) or (settings.keys_folder / _KEY_FILE).exists()


def fingerprint_key(settings: Settings) -> bytes:
    if settings.fingerprint_key:
        return settings.fingerprint_key.get_secret_value().encode()
    path = settings.keys_folder / _KEY_FILE
    if not path.exists():
        make_home(settings.home)
        write_private(path, os.urandom(32).hex().encode(), replace=False)
    return path.read_bytes().strip()


def subject_fingerprint(redactor: Redactor, tenant: str, subject: object) -> str:
    return redactor.fingerprint(f"subject\0{tenant}\0{subject}")[:32]


def folded_fingerprint(redactor: Redactor, tenant: str, subject: object) -> str:
    """For finding or erasing a subject however it was typed."""
    return redactor.fingerprint(f"folded subject\0{tenant}\0{str(subject).strip().casefold()}")[:32]
