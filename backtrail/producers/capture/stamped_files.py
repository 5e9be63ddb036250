"""Takes out of a binary file the time at which it was made, which many formats hold and which differs in every replay."""

import re
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Final

_MAX_DESCRIPTION_BYTES: Final = 1024**2
# Where Office documents, OpenDocument and EPUB say when they were saved.
_DESCRIBES_A_DOCUMENT: Final = re.compile(r"docProps/core\.xml|meta\.xml|.*\.opf")
_TIME: Final = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:[\d.]{2,12}")
_STAMP_OF_A_PDF: Final = re.compile(rb"/(?:Creation|Mod)Date ?\([^)]{0,40}\)|/ID\s{0,2}\[[<>\w\s]{0,160}\]")


def _members_of(archive: bytes) -> Iterator[bytes]:
    from zipfile import ZipFile  # few runs need it

    with ZipFile(BytesIO(archive)) as opened:
        for member in opened.infolist():
            yield b"%s\0%d\0" % (member.filename.encode("utf-8", "replace"), member.external_attr)
            if _DESCRIBES_A_DOCUMENT.fullmatch(member.filename) and member.file_size <= _MAX_DESCRIPTION_BYTES:
                yield _TIME.sub(b"", opened.read(member))
            else:
                yield b"%d %d" % (member.file_size, member.CRC)


def without_stamps(content: bytes) -> bytes:
    """Equal for two files that differ only in those times. It is for hashing, and is no file of that format."""
    if content.startswith(b"PK\3\4"):
        with suppress(
            Exception
        ):  # zipfile raises many kinds of error for a damaged archive, which is then taken as it is
            return b"\0".join(_members_of(content))
    if content.startswith(b"\x1f\x8b"):  # gzip
        return content[:4] + content[8:]
    return _STAMP_OF_A_PDF.sub(b"", content) if content.startswith(b"%PDF-") else content
