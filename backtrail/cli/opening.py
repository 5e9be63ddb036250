"""Opens the deployment, and what a command's RUN argument names."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from backtrail.common.files import write_private
from backtrail.deployment import open_deployment
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.evidence.verification import Verification
from backtrail.reading.asker import Asker
from backtrail.reading.service import Reading
from backtrail.replay.host.files import verify_file
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire import dsse
from backtrail.sinks.store.keyring import read_public_key


class Opened(NamedTuple):
    verified: Verification
    is_file: bool


@contextmanager
def deployed(catch_up: bool = True) -> Iterator[Deployment]:
    deployment = open_deployment()
    if catch_up:
        deployment.catch_up()
    yield deployment
    deployment.deliver()


def reading_of(deployment: Deployment, arguments: Namespace | None = None) -> Reading:
    """The service through which a command reads, with the command's `--purpose` for the access log."""
    return Reading(deployment, Asker.operator(deployment.settings), getattr(arguments, "purpose", ""))


def open_run(
    deployment: Deployment, reference: str, arguments: Namespace, action: str = "", *, so_far: bool = False
) -> Opened:
    """With an `action`, which reads payloads, the access is logged first. With `so_far`, the run may still be open."""
    keys, path = getattr(arguments, "key", []), Path(reference)
    if reference != "latest" and path.is_file():
        return Opened(verify_file(path, deployment.settings, keys), True)
    deployment.catch_up()
    reading = reading_of(deployment, arguments)
    try:
        key = reading.resolve(reference)
    except InputError:
        if path.suffix or path.is_dir():
            raise InputError(f"{reference} is no file, and no run has that id") from None
        raise
    trust = dsse.trusting(map(read_public_key, keys)) if keys else None
    return Opened(reading.verified(key, action=action or None, so_far=so_far, trust=trust), False)


def turns_of(deployment: Deployment, arguments: Namespace) -> list[StreamKey]:
    """The runs of `--session`, in order."""
    deployment.catch_up()
    return reading_of(deployment).turns(arguments.session)


def runs_meeting(deployment: Deployment, condition: str) -> list[StreamKey]:
    """The runs of `--where`, oldest first."""
    keys = reading_of(deployment).runs_where(condition)
    if not keys:
        raise InputError("no run meets that condition")
    return keys


def check_output(path: Path) -> None:
    if not path.absolute().parent.is_dir() or (path.exists() and not path.is_file()):
        raise InputError(f"cannot write {path}: its folder does not exist, or it is not a file")


def write_output(path: Path, data: bytes) -> None:
    """Only its owner can read it, since it may hold payloads."""
    check_output(path)
    write_private(path, data)
