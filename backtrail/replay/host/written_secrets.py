"""Puts back the secrets that were written in a run's source, and were taken out as it was stored, from today's files.

The stored hash of each file is that of the original, so it proves whether they are the same secrets.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from backtrail.common.files import write_private
from backtrail.replay.host.released import within
from backtrail.schemas.events import PLACEHOLDER
from backtrail.schemas.sources import SourceFiles

_CONTEXT_BYTES = 24  # on each side of a secret, within its line, by which it is found again


class PutBack(NamedTuple):
    whole: set[str]  # the original hashes of the files that are whole again
    changed: list[str]  # the files in which another secret now stands in the same place


def _pieces(stored: bytes, today: bytes) -> Iterator[bytes | None]:
    """The stored text, with None for each secret whose place today's text no longer has."""
    first, *rest = PLACEHOLDER.split(stored)
    position, before = 0, first
    yield first
    for after in rest:
        left, right = before.rpartition(b"\n")[2][-_CONTEXT_BYTES:], after.partition(b"\n")[0][:_CONTEXT_BYTES]
        pattern = re.compile(b"%s(.{1,8192}?)(?=%s)" % (re.escape(left), re.escape(right) or b"$"), re.MULTILINE)
        found = pattern.search(today, position) if left else None
        position, before = found.end() if found else position, after
        yield found[1] if found else None
        yield after


def put_secrets_back(source: SourceFiles, folder: Path, today: Path) -> PutBack:
    result = PutBack(set(), [])
    for name, file in source.files.items():
        stored, path = file.text.encode("latin-1", "replace"), within(today, name)
        if sha256(stored).hexdigest() == file.sha256 or not path.is_file():
            continue
        now = path.read_bytes()
        pieces = [now] if sha256(now).hexdigest() == file.sha256 else list(_pieces(stored, now))
        if sha256(whole := b"".join(filter(None, pieces))).hexdigest() == file.sha256:
            write_private(within(folder, name), whole, durable=False)
            result.whole.add(file.sha256)
        elif None not in pieces:
            result.changed.append(name)
    return result
