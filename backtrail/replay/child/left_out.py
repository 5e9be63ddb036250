"""Of the recorded calls that a replay never made, finds those that may have changed something without saying so."""

import re
from collections.abc import Iterable
from typing import Final

from backtrail.evidence.effect_names import sounds_like_a_read, sounds_like_an_effect
from backtrail.evidence.steps import Step
from backtrail.producers.capture.statements import is_a_rollback, words_of
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.acting_requests import is_sent_for_its_effect
from backtrail.replay.matching.effects import is_a_librarys_write
from backtrail.replay.matching.requests import recorded_request
from backtrail.replay.matching.stored_functions import hidden_write_in
from backtrail.schemas.bodies import ASSUMED
from backtrail.schemas.loose_json import members, text_of

_LOCKS_ROWS: Final = re.compile(r" for (?:no key |key )?(?:update|share)\b")


def _may_be_an_effect(step: Step) -> bool:
    """What a tool did inside is recorded, and what an MCP server did is not."""
    if step.role == "mcp" and not step.name.startswith("mcp."):  # else it is the protocol's own request
        return not sounds_like_a_read(step.name)
    return step.role == "tool" and sounds_like_an_effect(step.name)


class LeftOut:
    def __init__(self, replay: ReplayState) -> None:
        self._replay = replay

    def _hidden_write_of(self, step: Step) -> str:
        if step.role != "database" or getattr(step.start.body, "incidental", False):
            return ""
        statement = members(self._replay.graph.value(step.start, "arguments")).get("statement")
        if _LOCKS_ROWS.search(words_of(text_of(statement))):
            return "a query that locks rows"
        return hidden_write_in(step.name, text_of(statement))

    def _has_written(self, tool: Step, *, is_named_as_a_read: bool = False) -> bool:
        """A POST or a program may only look something up, which the tool's name can vouch for."""
        is_a_read = is_named_as_a_read or sounds_like_a_read(tool.name)
        return any(
            inner.effect not in ("", ASSUMED)
            or (
                not is_a_read
                and bool(inner.effect or self._hidden_write_of(inner) or self._request_that_may_act(inner))
            )
            or is_a_librarys_write(self._replay.graph, inner)
            or self._has_written(inner, is_named_as_a_read=is_a_read)
            for inner in self._replay.calls_inside.get(tool.start.id, ())
        )

    def may_have_acted(self, tool: Step) -> bool:
        return self._has_written(tool) or _may_be_an_effect(tool)

    def _request_that_may_act(self, step: Step) -> str:
        """A GET that is named for an act, or whose answer only says that it arrived. Empty for any other step."""
        graph = self._replay.graph
        if step.kind != "http" or step.end is None or getattr(step.start.body, "incidental", False):
            return ""
        request = recorded_request(graph, step)
        target = text_of(members(request.tree).get("url")) if request else ""
        head, answer = members(graph.payloads.json(step.end, "http")), graph.payloads.get(step.end, "response")
        return target[:200] if is_sent_for_its_effect(target, head.get("status"), answer) else ""

    def _undid_writes(self, step: Step) -> bool:
        if step.role != "database" or getattr(step.start.body, "incidental", False):
            return False
        return is_a_rollback(text_of(members(self._replay.graph.value(step.start, "arguments")).get("statement")))

    def note(self, calls: Iterable[Step]) -> None:
        for step in (step for step in calls if not step.effect):
            if self._undid_writes(step):
                self._replay.doubt(
                    f"{step.name} is no longer rolled back at step {step.number}, so those writes may be kept"
                )
            elif step.role == "database" and is_a_librarys_write(self._replay.graph, step):
                self._replay.doubt(f"a library no longer writes the rows that it wrote to {step.name}")
            elif what := self._hidden_write_of(step):
                self._replay.doubt(f"it leaves out {what}")
            elif request := self._request_that_may_act(step):
                self._replay.doubt(f"it leaves out {request}, which may have been sent for what it does")
            elif self.may_have_acted(step):
                self._replay.doubt(
                    f"{step.name} is no longer called, and may be a side effect; say so in `effects` if it is"
                )
