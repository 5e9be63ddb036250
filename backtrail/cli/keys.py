"""`keys`: signing keys, encryption keys and console tokens."""

import secrets
from argparse import Namespace
from hashlib import sha256
from typing import Any

from backtrail.cli.opening import deployed
from backtrail.cli.terminal import say_json
from backtrail.common.files import make_home, write_private
from backtrail.common.progress import tracked
from backtrail.errors import InputError
from backtrail.schemas.keys import is_name
from backtrail.schemas.wire.dsse import key_id
from backtrail.settings import load_settings
from backtrail.sinks.clickhouse.warehouse import row_policies
from backtrail.sinks.store.keyring import Keyring, public_pem, read_public_key, write_tenant_keys
from backtrail.wording import counted


def _keyring() -> Keyring:
    settings = load_settings()
    make_home(settings.home)
    return Keyring(settings)


def _answer(arguments: Namespace, text: str, **fields: Any) -> int:
    if arguments.json:
        say_json(fields)
    else:
        print(text)
    return 0


def _checked(name: str) -> str:
    if not is_name(name):
        raise InputError(f"{name!r} must be 1 to 128 letters, digits and _.@-")
    return name


def public(arguments: Namespace) -> int:
    keyring = _keyring()
    keyring.create_signing_key()
    key = keyring.signer.public_key()
    return _answer(arguments, public_pem(key).decode().rstrip(), key_id=key_id(key), pem=public_pem(key).decode())


def rotate(arguments: Namespace) -> int:
    keyring = _keyring()
    if arguments.tenant:
        keyring.rotate_tenant_key(name := _checked(arguments.tenant))
        text = f"Tenant {name} has a new key. Give every worker and reader the keys folder, then run `backtrail keys reencrypt {name}`."
        return _answer(arguments, text, tenant=name)
    keyring.create_signing_key(rotate=True)
    name = key_id(keyring.signer.public_key())
    return _answer(
        arguments, f"Now signing with key {name}. Restart workers, and give readers its public half.", key_id=name
    )


def trust(arguments: Namespace) -> int:
    name = _keyring().add_trusted(read_public_key(arguments.file))
    return _answer(arguments, f"Trusting key {name}.", key_id=name)


def encrypt(arguments: Namespace) -> int:
    _keyring().enable_encryption()
    path = load_settings().keys_folder / "encryption.key"
    return _answer(
        arguments, f"New bundles are encrypted. Back up {path}: without it they cannot be read.", key=str(path)
    )


def reencrypt(arguments: Namespace) -> int:
    with deployed() as deployment:
        name, store = _checked(arguments.name), deployment.store
        if deployment.keyring.tenant_key(name) is None:
            raise InputError("encryption is off; run `backtrail keys encrypt` first")
        objects = sum(map(store.reencrypt, tracked(list(store.keys(name)), "encrypting")))
    return _answer(
        arguments,
        f"Wrote {counted(objects, 'object')} again; tenant {name}'s older keys read none now.",
        objects=objects,
    )


def tenant(arguments: Namespace) -> int:
    keyring, name, folder = _keyring(), _checked(arguments.name), arguments.output
    if not (keys := keyring.every_tenant_key(name)):
        raise InputError("encryption is off, so a tenant has no key of its own; run `backtrail keys encrypt` first")
    write_tenant_keys(folder, name, keys)
    for identity, public_key in keyring.trust().items():
        write_private(folder / "trusted" / f"{identity}.pem", public_pem(public_key))
    write_private(folder / "row-policies.sql", row_policies(load_settings().clickhouse_database, name).encode() + b"\n")
    text = f"Wrote {folder}. Its readers set BACKTRAIL_KEYS to it and BACKTRAIL_TENANT={name}; run row-policies.sql in ClickHouse."
    return _answer(arguments, text, folder=str(folder))


def token(arguments: Namespace) -> int:
    secret = f"bt_{secrets.token_urlsafe(32)}"
    entry = {
        "name": _checked(arguments.name),
        "sha256": sha256(secret.encode()).hexdigest(),
        "tenant": _checked(arguments.tenant),
    }
    table = "\n".join(
        [
            "[[tokens]]",
            *(f'{name} = "{value}"' for name, value in entry.items()),
            f"roles = {arguments.role}".replace("'", '"'),
        ]
    )
    return _answer(
        arguments,
        f"Token, shown only now: {secret}\n\nAdd this to backtrail.toml:\n\n{table}",
        token=secret,
        entry=entry | {"roles": arguments.role},
    )
