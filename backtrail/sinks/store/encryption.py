"""Encrypts stored objects under their tenant's key.

An encrypted object is "BTSEALED", a version byte, a 4-byte key id, a 12-byte nonce, and the bundle under AES-256-GCM.
The name of its folder is the associated data, so an object cannot be moved to another run.
"""

import os
from hashlib import sha256
from typing import Final

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from backtrail.errors import FormatError, InputError
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.store.keyring import Keyring

_MAGIC: Final = b"BTSEALED\x01"
_KEY_ID_END: Final = len(_MAGIC) + 4
_NONCE_END: Final = _KEY_ID_END + 12


def _key_id(key: bytes) -> bytes:
    return sha256(b"backtrail.key-id" + key).digest()[:4]


def encrypt(keyring: Keyring, stream: StreamKey, folder: str, data: bytes) -> bytes:
    """If the tenant has no key, encryption is off, and the data stays as it is."""
    key = keyring.tenant_key(stream.tenant)
    if key is None:
        return data
    nonce = os.urandom(12)
    return _MAGIC + _key_id(key) + nonce + AESGCM(key).encrypt(nonce, data, folder.encode())


def is_under_the_present_key(keyring: Keyring, stream: StreamKey, data: bytes) -> bool:
    key = keyring.tenant_key(stream.tenant)
    return key is None or data.startswith(_MAGIC + _key_id(key))


def decrypt(keyring: Keyring, stream: StreamKey, folder: str, data: bytes) -> bytes:
    """Raises FormatError if the object was altered, and InputError if the right key is not at hand."""
    if not data.startswith(_MAGIC):
        return data
    key = keyring.tenant_key(stream.tenant)
    if key is None:
        raise InputError(f"tenant {stream.tenant}'s evidence is encrypted, and its key is not in the keys folder")
    if data[len(_MAGIC) : _KEY_ID_END] != _key_id(key):
        key = next((k for k in keyring.every_tenant_key(stream.tenant) if data.startswith(_MAGIC + _key_id(k))), key)
    try:
        return AESGCM(key).decrypt(data[_KEY_ID_END:_NONCE_END], data[_NONCE_END:], folder.encode())
    except (InvalidTag, ValueError):
        if len(data) > _NONCE_END and data[len(_MAGIC) : _KEY_ID_END] != _key_id(key):
            raise InputError(f"{stream} is encrypted under another key than this tenant's in the keys folder") from None
        raise FormatError("it fails authentication under its tenant's key") from None
