"""The keys folder.

signing.pem          signs manifests, markers and checkpoints
trusted/<id>.pem     public keys to accept, retired ones included
encryption.key       turns encryption on; each tenant's key is derived from it
tenants/<name>.key   one tenant's key, for a reader who must see no other tenant, or once it is rotated
tenants/<name>/<n>.key   keys that the tenant had before, which still read what they encrypted
"""

import os
import time
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Final

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from backtrail.common.files import write_private
from backtrail.errors import InputError
from backtrail.schemas.wire import dsse
from backtrail.settings import Settings, load_object

_KEY_AGE_S: Final = 30


def write_tenant_keys(folder: Path, tenant: str, keys: Sequence[bytes]) -> None:
    """The first is the present one. It is written last, so that no key is lost in between."""
    for key in keys[1:]:
        write_private(folder / "tenants" / tenant / f"{sha256(key).hexdigest()[:8]}.key", key.hex().encode())
    write_private(folder / "tenants" / f"{tenant}.key", keys[0].hex().encode())


def public_pem(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def read_public_key(path: Path) -> Ed25519PublicKey:
    try:
        key = serialization.load_pem_public_key(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the key {path}: {error.strerror}") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(f"{path} is not an Ed25519 public key in PEM form; `backtrail keys public` prints one")
    return key


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self._folder, self._signer_spec = settings.keys_folder, settings.signer
        self._signing, self._master = self._folder / "signing.pem", self._folder / "encryption.key"
        self._tenant_keys: dict[str, tuple[float, bytes | None]] = {}  # with when each was read

    @property
    def can_sign(self) -> bool:
        return bool(self._signer_spec) or self._signing.exists()

    @cached_property
    def signer(self) -> dsse.Signer:
        if self._signer_spec:
            signer: dsse.Signer = load_object(self._signer_spec)()
            return signer
        try:
            key = serialization.load_pem_private_key(self._signing.read_bytes(), None)
        except FileNotFoundError:
            raise InputError(f"there is no signing key in {self._folder}; run `backtrail init`") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(
                f"{self._signing} is not an Ed25519 private key; restore it, or run `backtrail keys rotate`"
            )
        return key

    def trust(self) -> dsse.Trust:
        keys = [read_public_key(path) for path in sorted(self._folder.glob("trusted/*.pem"))]
        return dsse.trusting([*keys, self.signer.public_key()] if self.can_sign else keys)

    def add_trusted(self, key: Ed25519PublicKey) -> str:
        write_private(self._folder / "trusted" / f"{dsse.key_id(key)}.pem", public_pem(key))
        return dsse.key_id(key)

    def create_signing_key(self, *, rotate: bool = False) -> None:
        """Every key's public half stays trusted, so what a retired key signed still verifies."""
        if self._signer_spec and rotate:
            raise InputError("the `signer` setting is in use; rotate the key where that signer keeps it")
        if rotate or not self.can_sign:
            key = Ed25519PrivateKey.generate()
            self.add_trusted(key.public_key())
            encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
            write_private(
                self._signing, key.private_bytes(encoding, form, serialization.NoEncryption()), replace=rotate
            )
            vars(self).pop("signer", None)

    def enable_encryption(self) -> None:
        write_private(self._master, os.urandom(32).hex().encode(), replace=False)

    def _derived_key(self, tenant: str) -> bytes | None:
        master = _read_key(self._master)
        return master and HKDF(hashes.SHA256(), 32, salt=None, info=f"backtrail.tenant.v1:{tenant}".encode()).derive(
            master
        )

    def tenant_key(self, tenant: str) -> bytes | None:
        """The one that new objects get. It is read again now and then, so that a rotation needs no restart."""
        read_s, key = self._tenant_keys.get(tenant, (0.0, None))
        if key is None or time.monotonic() - read_s > _KEY_AGE_S:
            key = _read_key(self._folder / "tenants" / f"{tenant}.key") or self._derived_key(tenant)
            self._tenant_keys[tenant] = (time.monotonic(), key)
        return key

    def every_tenant_key(self, tenant: str) -> list[bytes]:
        """The present one first."""
        paths = [self._folder / "tenants" / f"{tenant}.key", *sorted((self._folder / "tenants" / tenant).glob("*.key"))]
        return list(dict.fromkeys(filter(None, [*map(_read_key, paths), self._derived_key(tenant)])))

    def rotate_tenant_key(self, tenant: str) -> None:
        if not (keys := self.every_tenant_key(tenant)):
            raise InputError("encryption is off, so a tenant has no key; run `backtrail keys encrypt` first")
        write_tenant_keys(self._folder, tenant, [os.urandom(32), *keys])
        self._tenant_keys.pop(tenant, None)


def _read_key(path: Path) -> bytes | None:
    try:
        key = bytes.fromhex(path.read_text(encoding="ascii"))
    except FileNotFoundError:
        return None
    except ValueError:
        key = b""
    if len(key) != 32:
        raise InputError(f"{path} must hold 64 hexadecimal digits")
    return key
