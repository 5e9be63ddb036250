"""Notices a read that the code now makes on the other side of a side effect. Its recorded answer may then be wrong."""

from backtrail.evidence.steps import Step


class MovedReads:
    """Only calls of one thread or task had an order that the code chose."""

    def __init__(self) -> None:
        # By the original's writer, enclosing call and lane, and by whether it is a side effect: the latest so far.
        self._latest: dict[tuple[str, str, str, bool], Step] = {}

    def crossed_by(self, step: Step) -> tuple[Step, Step] | None:
        """Call this for each recorded call as it is asked for. Returns a read and a side effect that have changed places."""
        if step.kind == "model" or (step.role == "file" and not step.effect) or step.end is None:
            return None
        place, is_an_effect = (step.start.writer, step.start.parent, step.start.lane), bool(step.effect)
        own, other = (self._latest.get((*place, kind)) for kind in (is_an_effect, not is_an_effect))
        if own is None or own.start.seq < step.start.seq:
            self._latest[*place, is_an_effect] = step
        if other is None or other.start.seq < step.end.seq:
            return None
        return (other, step) if is_an_effect else (step, other)
