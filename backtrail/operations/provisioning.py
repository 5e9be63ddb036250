"""`init` and `doctor`: one list of checks, which `init` also mends."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Final

from backtrail.common.disks import disk_error, is_disk_refusal
from backtrail.common.files import make_home
from backtrail.common.framing import Framing
from backtrail.common.kafka import topics_of
from backtrail.deployment.base import Deployment
from backtrail.deployment.fleet import Fleet
from backtrail.errors import BacktrailError
from backtrail.operations.checks import Check, failed
from backtrail.operations.clickhouse_checks import check_clickhouse
from backtrail.operations.flow_checks import check_archive, check_spools
from backtrail.operations.kafka_checks import check_kafka
from backtrail.producers.redaction.fingerprints import fingerprint_key
from backtrail.schemas.wire.codec import SCHEMA_FILES, schema_text
from backtrail.schemas.wire.dsse import key_id

_PROBE_BYTES: Final = 64 * 1024


def examine(deployment: Deployment, *, mend: bool) -> Iterator[Check]:
    checks: dict[str, Callable[[Any, bool], Iterator[Check]]] = {"home": _home, "keys": _keys}
    if isinstance(deployment, Fleet):
        checks |= {
            "spool": check_spools,
            "kafka": check_kafka,
            "registry": _registry,
            "object store": _bucket,
            "archive": check_archive,
        }
    for subject, check in (checks | {"clickhouse": check_clickhouse}).items():
        try:
            yield from check(deployment, mend)
        except BacktrailError as error:
            optional = subject == "clickhouse" and not isinstance(deployment, Fleet)  # only SQL needs chDB
            yield Check(subject, "warning" if optional else "failed", str(error), 0 if optional else error.exit_status)
        except OSError as error:
            if is_disk_refusal(error):
                yield failed(subject, str(disk_error(error.filename or deployment.settings.home, error.errno)))
            else:
                yield failed(subject, f"{error.filename}: {error.strerror}; check its owner and permissions")


def _home(deployment: Deployment, mend: bool) -> Iterator[Check]:
    settings = deployment.settings
    make_home(settings.home)
    free_mb = shutil.disk_usage(settings.home).free // 1024**2
    if not os.access(settings.home, os.W_OK):
        yield failed("home", f"{settings.home} is not writable; set BACKTRAIL_HOME to a folder that is")
    else:
        with tempfile.TemporaryFile(dir=settings.home) as probe:  # free space says nothing of quotas and inodes
            probe.write(bytes(_PROBE_BYTES))
        yield Check("home", "ok" if free_mb > 500 else "warning", f"{settings.home}, {free_mb:,} MB free")
    if kept := list(settings.home.glob("quarantine/*")):
        yield Check("home", "warning", f"{len(kept)} damaged files are in {kept[0].parent}; inspect and remove them")


def _keys(deployment: Deployment, mend: bool) -> Iterator[Check]:
    if mend or not isinstance(deployment, Fleet):
        deployment.keyring.create_signing_key()
        fingerprint_key(deployment.settings)
    if deployment.keyring.can_sign:
        yield Check("keys", "ok", f"signing with key {key_id(deployment.keyring.signer.public_key())}")
    else:
        yield Check(
            "keys", "warning", "there is no signing key here, which only workers need; `backtrail init` makes one"
        )


def _registry(deployment: Fleet, mend: bool) -> Iterator[Check]:
    """The oldest schema is registered first, since a registry checks each schema against the one before."""
    if deployment.settings.schema_registry_url:
        framing, topics = Framing(deployment.settings), topics_of(deployment.settings).all_events
        ids = [framing.register(topic, schema_text(name)) for topic in topics for name in SCHEMA_FILES]
        yield Check("registry", "ok", f"the newest event schema has id {ids[-1]}")


def _bucket(deployment: Fleet, mend: bool) -> Iterator[Check]:
    blobs: Any = deployment.blobs
    if mend and not blobs.exists():
        blobs.create()
    name = f"bucket {deployment.settings.s3_bucket}"
    yield (
        Check("object store", "ok", name)
        if blobs.exists()
        else failed("object store", f"no {name}; run `backtrail init`")
    )
