"""The words that differ between two releases: in their stored source, and in what their models were told."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import islice
from typing import Final, NamedTuple

from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.instructions import Change, Sentence, sentences_of
from backtrail.forensics.investigation.context import graphs_of
from backtrail.forensics.search.finder import Finder, key_of
from backtrail.governance.releases import Stored
from backtrail.queries.filters import RunFilter
from backtrail.replay.matching.comparison import changed_words
from backtrail.schemas.keys import StreamKind
from backtrail.schemas.manifests import validate
from backtrail.schemas.sources import SourceFiles

_RUNS_READ: Final = 5  # of each release
_MAX_LINES: Final = 10_000  # of one file
_MAX_PLACES: Final = 20  # in one file
_MAX_FILES: Final = 50


class ChangedWords(NamedTuple):
    what: str  # a file as the manifest names it, the prompt, or a tool's description
    line: int | None  # in the newer file
    words: list[tuple[str, str]]  # each is same, removed or added, with its text


class _Texts(NamedTuple):
    files: Mapping[str, str] | None  # None if the source was not stored
    told: Sequence[Sequence[Sentence]]  # for each run that called a model


def _texts_of(finder: Finder, release: Stored) -> _Texts:
    rows = [row for row in finder.runs(RunFilter(release=release.id), _RUNS_READ) if not row["erased"]]
    graphs = list(graphs_of(finder, list(map(key_of, rows))))
    digests = (graph.task.body.source_files for graph in graphs if graph.task and graph.task.body.source_files)
    documents = (finder.deployment.reader.document(release.tenant, StreamKind.SOURCE, digest) for digest in digests)
    told = list(filter(None, (sentences_of(History(graph)) for graph in graphs)))
    if (document := next(filter(None, documents), None)) is None:
        return _Texts(None, told)
    files = validate(SourceFiles, document).files.items()
    return _Texts(
        {name: file.text.encode("latin-1", "replace").decode("utf-8", "replace") for name, file in files}, told
    )


def _text_of(files: Mapping[str, str], name: str) -> str:
    """A manifest names a file from its package's root, and the stored source from the working folder."""
    return files[min(names, key=len)] if (names := [each for each in files if f"/{each}".endswith(f"/{name}")]) else ""


def _in_a_file(what: str, old: str, new: str) -> Iterator[ChangedWords]:
    before, after = (text.splitlines()[:_MAX_LINES] for text in (old, new))
    stretches = (each for each in SequenceMatcher(None, before, after).get_opcodes() if each[0] != "equal")
    for _, old_start, old_end, new_start, new_end in islice(stretches, _MAX_PLACES):
        texts = "\n".join(before[old_start:old_end]), "\n".join(after[new_start:new_end])
        yield ChangedWords(what, new_start + 1, changed_words(*texts))


def _in_the_instructions(old: _Texts, new: _Texts, shown: str) -> Iterator[ChangedWords]:
    """Only sentences that every run of a release had, and that are not in the files which were `shown` to differ."""
    if not (old.told and new.told):
        return
    steady = [each for each in new.told[0] if all(each in other for other in new.told)]
    change = Change.between(old.told, steady)
    removed = [each for each in change.removed if each.text not in shown and not any(each in told for told in new.told)]
    added = [each for each in change.added if each.text not in shown]
    for tool in dict.fromkeys(each.tool for each in (*removed, *added)):
        texts = ("\n".join(each.text for each in side if each.tool == tool) for side in (removed, added))
        yield ChangedWords(f"the description of {tool}" if tool else "the prompt", None, changed_words(*texts))


def words_changed_between(finders: Sequence[Finder], old: Stored, new: Stored) -> list[ChangedWords]:
    """`finders` are held to the tenant of each. The words come from each release's newest runs, and reading them is logged."""
    changes = old.manifest.changes(new.manifest)
    if not changes:
        return []
    before, after = map(_texts_of, finders, (old, new))
    found, shown = list[ChangedWords](), ""
    for what in [what for what, *_ in changes if what.startswith(("code/", "files/"))][:_MAX_FILES]:
        if before.files is not None and after.files is not None:
            texts = [_text_of(files, what.partition("/")[2]) for files in (before.files, after.files)]
            found += _in_a_file(what, *texts)
            shown += "\n".join(texts)
    return [*found, *_in_the_instructions(before, after, shown)]
