"""The certificates that Backtrail's clients trust: the system's, and those of `ca_file` as well."""

import ssl
from pathlib import Path

from backtrail.errors import InputError


def trusted_pem(ca_file: Path) -> str:
    system = ssl.get_default_verify_paths().cafile
    try:
        return "\n".join(Path(path).read_text("ascii", "ignore") for path in (ca_file, system) if path)
    except OSError as error:
        raise InputError(f"cannot read `ca_file`, {ca_file}: {error.strerror}") from None


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
    except OSError as error:
        raise InputError(f"cannot read certificates from `ca_file`, {ca_file}: {error.strerror}") from None
    return context
