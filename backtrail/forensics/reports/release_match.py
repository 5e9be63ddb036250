"""Says whether two runs had the same release. Equal ids show that only if nothing in the runs speaks against it."""

from typing import Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.results import stored_value
from backtrail.schemas.bodies import IN_THE_RELEASE, RELEASE_V2, Task, ToolAction
from backtrail.schemas.keys import is_sha256
from backtrail.schemas.loose_json import members, text_of


class ReleaseMatch(NamedTuple):
    is_same: bool | None  # None if that is not known
    said: str


SAME: Final = ReleaseMatch(True, "the releases are the same")
OTHER_INSTRUCTIONS: Final = ReleaseMatch(
    None,
    "the releases have one id, but the model's instructions differ: "
    "a prompt outside the release was edited, or the code fills in a value that changes",
)


def _release_files_read(graph: Lineage) -> dict[str, str]:
    """The hash of each file of the release that the run read. The id leaves out one that only git's list names."""
    hashes: dict[str, str] = {}
    for action in graph.of(ToolAction):
        if action.body.role == "file" and (ending := graph.endings.get(action.id)):
            kept = members(stored_value(graph, ending, "result"))
            if kept.get("kept") == IN_THE_RELEASE:
                path = text_of(members(stored_value(graph, action, "arguments")).get("path"))
                hashes.setdefault(path, text_of(kept.get("fingerprint")))
    return hashes


def match_releases(left: Lineage, right: Lineage) -> ReleaseMatch:
    one, other = (graph.task.body if graph.task else Task() for graph in (left, right))
    if not (one.release and other.release):
        return ReleaseMatch(
            None, f"{'only one run' if one.release or other.release else 'neither run'} names its release"
        )
    if one.release != other.release:
        return ReleaseMatch(False, "the releases differ")
    ours, theirs = _release_files_read(left), _release_files_read(right)
    if edited := sorted(path for path in ours.keys() & theirs.keys() if ours[path] != theirs[path]):
        return ReleaseMatch(False, f"the releases have one id, but differ in {edited[0]}")
    if not is_sha256(one.release):
        return ReleaseMatch(None, "the releases have one alias, which may have moved")
    ids_cover_prompts = RELEASE_V2 in one.captured and RELEASE_V2 in other.captured
    if not ids_cover_prompts and len({one.source_files, other.source_files} - {""}) > 1:
        return ReleaseMatch(None, "the releases have one id, which covers no prompt file, and their source differs")
    return SAME
