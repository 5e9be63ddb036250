"""The keys folder.

signing.pem          signs manifests, markers and checkpoints
trusted/<id>.pem     public keys to accept, retired ones included
encryption.key       turns encryption on; each tenant's key is derived from it
tenants/<name>.key   one tenant's key, for a reader who must see no other tenant
"""

import os
from functools import cached_property
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from backtrail.common.files import write_private
from backtrail.errors import InputError
from backtrail.schemas.wire import dsse
from backtrail.settings import Settings, load_object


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
        self._tenant_keys: dict[str, bytes] = {}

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

    def tenant_key(self, tenant: str) -> bytes | None:
        if tenant not in self._tenant_keys:
            if own := _read_key(self._folder / "tenants" / f"{tenant}.key"):
                self._tenant_keys[tenant] = own
            elif master := _read_key(self._master):
                derivation = HKDF(hashes.SHA256(), 32, salt=None, info=f"backtrail.tenant.v1:{tenant}".encode())
                self._tenant_keys[tenant] = derivation.derive(master)
        return self._tenant_keys.get(tenant)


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
