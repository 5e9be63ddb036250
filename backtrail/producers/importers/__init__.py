"""Turns trajectories and traces into runs.

The same content always gives the same run, so importing twice adds nothing.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backtrail.errors import InputError
from backtrail.producers.importers import atif, claude_code, codex, inspect_logs, langfuse, langsmith, messages, otlp
from backtrail.producers.importers.reading import read_documents, storable
from backtrail.producers.importers.transcript import Importable, content_id


def read_runs(path: Path) -> list[Importable]:
    """Detect the file's format, and check all of it before any of it is written."""
    documents = read_documents(path, inspect_logs.log_in_zip)
    items = list(_items(documents))
    if items and all(otlp.is_otlp(item) for item in items):
        return otlp.read_file(items, str(path))
    own = [item for item in items if not (atif.is_atif(item) or messages.is_a_conversation(item))]
    for reader in (claude_code, codex, inspect_logs, langsmith, langfuse):  # each spreads a run over several items
        if any(map(reader.is_of_this_format, map(storable, own))):
            found: list[Importable] = reader.read_file(list(map(storable, items)), str(path))
            if not found:
                raise InputError(f"{path} holds no runs")
            return found
    runs, seen = [], Counter[str]()
    for number, item in enumerate(items, 1):
        where = f"{path}, run {number}" if len(items) > 1 else str(path)
        digest = content_id(item)
        seen[digest] += 1
        run_id = digest if seen[digest] == 1 else content_id([digest, seen[digest]])
        runs.append((atif.read if atif.is_atif(item) else messages.read)(item, run_id, where))
    if not runs:
        raise InputError(f"{path} holds no runs")
    return runs


def _items(documents: list[Any]) -> Iterator[Any]:
    """One item for each run. A file whose lines are single messages is one run."""
    if documents and all(map(messages.is_message, documents)):
        yield documents
        return
    for document in documents:
        if isinstance(document, list) and not any(map(messages.is_message, document)):
            yield from document
        else:
            yield document
