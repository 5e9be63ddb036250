"""S3 answers 409 to a conditional write that races with another request. MinIO never does, so a mock stands in."""

import pytest

from backtrail.errors import ServiceError
from backtrail.settings import Settings
from backtrail.sinks.store import s3
from tests.support import http_server

CONFLICT, TAKEN, STORED = (409, "ConditionalRequestConflict"), (412, "PreconditionFailed"), (200, "")


def put_new(answers):
    """What the write returns, and each request's condition and body."""
    answers = iter(answers)

    def respond(handler, _):
        status, code = next(answers)
        error = f"<Error><Code>{code}</Code></Error>".encode()
        handler.reply(error if code else b"", status, {"Content-Type": "application/xml", "ETag": '"1"'})

    with http_server(respond) as (url, seen):
        blobs = s3.S3Blobs(Settings(s3_url=url, s3_access_key="test", s3_secret_key="test"))
        result = blobs.put_new("default/run/first.bundle", b"events")
    return result, [(headers["If-None-Match"], body) for _, headers, body in seen]


@pytest.mark.parametrize(
    ("answers", "result"),
    [
        ([CONFLICT, CONFLICT, STORED], True),
        ([(409, "OperationAborted"), STORED], True),
        ([CONFLICT, TAKEN], False),
        ([TAKEN], False),
        ([(501, "NotImplemented")], None),
    ],
)
def test_a_write_that_raced_is_sent_again_until_the_store_decides(answers, result):
    assert put_new(answers) == (result, [("*", b"events")] * len(answers))


def test_endless_conflicts_are_an_outage_and_not_a_taken_name(monkeypatch):
    monkeypatch.setattr(s3, "_CONFLICT_WAITS_S", (0, 0))
    with pytest.raises(ServiceError, match="is busy"):
        put_new([CONFLICT] * 3)
