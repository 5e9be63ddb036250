"""`RecordedRun`: what `Client.run` gives, and what an evaluator is given. It is plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RecordedRun:
    """A run's values as ordinary JSON. A value that is not kept is None; then `is_whole` is false, and `findings` says why."""

    id: str
    tenant: str
    agent: str
    state: str
    release: str
    session: str
    labels: Mapping[str, str]
    task: Any
    outcome: Any
    steps: Sequence[dict[str, Any]] = field(repr=False)
    scores: Sequence[dict[str, Any]] = field(repr=False)
    findings: Sequence[dict[str, Any]] = field(repr=False)
    run_id: str = field(default="", repr=False)  # the same as `id`, under the name that lists and SQL use
    ending: str = ""
    error: str | None = None
    is_whole: bool = field(default=True, repr=False)
    instructions: str = field(default="", repr=False)  # the system prompts
    history: Sequence[dict[str, Any]] = field(default=(), repr=False)  # what the model was sent of earlier turns
    conversation: Sequence[dict[str, Any]] = field(default=(), repr=False)  # each new message and call, once
    calls: Sequence[dict[str, Any]] = field(default=(), repr=False)

    @property
    def answer(self) -> str:
        """The last thing that a model said in this run, or else an outcome that is text."""
        said = (message["text"] for message in reversed(self.conversation) if message["role"] == "assistant")
        return next(said, self.outcome if isinstance(self.outcome, str) else "")
