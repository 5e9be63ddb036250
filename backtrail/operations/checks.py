"""The result of one check by `init` or `doctor`."""

from typing import NamedTuple


class Check(NamedTuple):
    subject: str
    status: str  # ok, warning or failed
    detail: str
    exit_status: int = 0


def failed(subject: str, detail: str) -> Check:
    return Check(subject, "failed", detail, 2)
