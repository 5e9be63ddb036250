"""Errors, split by what the caller should do next. A message names the thing and the remedy, never a payload."""


class BacktrailError(Exception):
    """Base of every error that Backtrail raises on purpose."""

    exit_status = 2


class InputError(BacktrailError):
    """The call, setting or file is wrong. Fix it; a retry cannot help."""


class FormatError(InputError):
    """Bytes are damaged, foreign, newer than this release or past a limit. Quarantine them."""


class LoadError(InputError):
    """The operator's MODULE:FUNCTION cannot be imported."""


class EvidenceMissingError(BacktrailError):
    """The evidence that the operation needs is gone."""

    exit_status = 3


class ServiceError(BacktrailError):
    """Kafka, the object store or ClickHouse cannot be reached. Retry later."""

    exit_status = 4


class TopicError(ServiceError):
    """Kafka answers, but one topic is absent or closed to this client. Work for other topics can go on."""


class DiskError(ServiceError):
    """A local disk is full or read-only. What was stored is unharmed; retry when the disk takes writes again."""


class RecordingError(BacktrailError):
    """Strict mode refused a side effect, because its intent could not be written to disk."""


class MissingExtraError(InputError):
    """An optional part of Backtrail is not installed."""

    def __init__(self, extra: str, purpose: str) -> None:
        super().__init__(f'{purpose} needs the "{extra}" extra. In the Backtrail checkout: pip install ".[{extra}]"')
