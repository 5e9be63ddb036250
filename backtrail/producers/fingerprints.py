"""The keyed fingerprints that stand for secrets and subjects, and the redactor that the settings describe."""

import os

from backtrail.producers.files import make_home, write_private
from backtrail.producers.redaction import Redactor
from backtrail.settings import Settings, load_object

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


def make_redactor(settings: Settings, key: bytes | None = None) -> Redactor:
    hook = load_object(settings.redact_hook) if settings.redact_hook else None
    return Redactor(key or fingerprint_key(settings), os.environ, settings.redact_env, settings.redact_fields, hook)


def subject_fingerprint(redactor: Redactor, tenant: str, subject: object) -> str:
    return redactor.fingerprint(f"subject\0{tenant}\0{subject}")[:32]
