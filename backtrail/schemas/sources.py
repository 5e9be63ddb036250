"""The document that holds a release's source files, so that its runs can be replayed with no repository."""

from typing import Final, Literal

from backtrail.schemas.manifests import Format

MAX_SOURCE_BYTES: Final = 32 * 1024**2


class SourceFile(Format):
    text: str  # its bytes as Latin-1, which keeps any encoding whole
    sha256: str  # of the file as it was, before any secret was taken out of it


class SourceFiles(Format):
    """Paths are from the folder that the agent ran in. What lay outside that is under `_outside`."""

    format: Literal["backtrail.source.v1"] = "backtrail.source.v1"
    import_path: list[str]
    files: dict[str, SourceFile]
    packages: dict[str, str]  # the versions of those that the source imports, and of others that were loaded
    python: str
