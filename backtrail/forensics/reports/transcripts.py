"""A run as plain text, for a reader with little room: each message and result once, whole, with its step's number.

Every entry begins a line with `[`. Recorded text that takes more lines is indented, so it cannot pass for an entry.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

from backtrail.evidence.contents import leaves
from backtrail.forensics.scores import NOTE
from backtrail.providers.reading import content_text
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.loose_json import members, text_of
from backtrail.wording import counted, plain_number

_REPEATED: Final = "(said)"  # stands for a text that is a whole message of the conversation
_MAX_FINDINGS: Final = 20


def entry(head: str, text: Any = "") -> str:
    lines = f"[{head}] {text_of(text)}".rstrip().splitlines()
    return "\n".join([lines[0], *(line and f" {line}" for line in lines[1:])])


def _heading(run: RecordedRun) -> str:
    facts = (
        f"agent {run.agent}",
        run.release and f"release {run.release.removeprefix('alias:') if ':' in run.release else run.release[:12]}",
        run.session and f"session {run.session}",
        *(f"{name}={value}" for name, value in run.labels.items()),
        counted(len(run.steps), "step"),
        run.state if run.state != "sealed" else "",
        "" if run.is_whole else "PARTS OF IT ARE NOT KEPT",
    )
    return entry(f"run {run.id}", ", ".join(filter(None, facts)))


def _told(message: Mapping[str, Any], call: Mapping[str, Any] | None, *, is_earlier: bool = False) -> Iterator[str]:
    is_a_step = message["step"] and not is_earlier and (call or message["role"] == "assistant")
    number = f"{message['step']} " if is_a_step else "earlier " if is_earlier else ""
    if message["role"] != "tool":
        yield entry(number + message["role"], message["text"])
        return
    kind = "side effect" if call and call["effect"] else "tool" if call or message["text"] else "asked, no call seen"
    yield entry(number + kind, f"{message['name']} {text_of(message['arguments'])}")
    if call and call["error"]:
        yield entry(
            "failed", message["text"] if call["error"] in message["text"] else f"{call['error']}: {message['text']}"
        )
    elif call or message["text"]:
        yield entry("result" if not call or call["ending"] else "no result recorded", message["text"])


def _ending(run: RecordedRun) -> Iterator[str]:
    if run.error or run.ending not in ("", "returned"):
        yield entry(f"run {run.ending}", run.error)
    elif (outcome := _beyond(run.outcome, run)) is not None:
        yield entry("outcome", outcome)
    for score in run.scores:
        what = "note" if score["name"] == NOTE else f"{score['name']} = {plain_number(score['value'])}"
        place = f" on step {score['step']}" if score["step"] else ""
        yield entry(
            "score", f"{what}{place}, by {score['author']}" + (f": {score['comment']}" if score["comment"] else "")
        )
    violations = [finding for finding in run.findings if finding["severity"] == "violation"]
    yield from (entry("violation", f"{each['code']}: {each['detail']}") for each in violations[:_MAX_FINDINGS])
    yield from (
        [entry("violation", f"and {len(violations) - _MAX_FINDINGS:,} more")] if violations[_MAX_FINDINGS:] else ()
    )


def _beyond(value: Any, run: RecordedRun) -> Any:
    """A task or an outcome without the messages that the conversation has. None if it holds nothing else."""
    said = {each["text"].strip() for each in (*run.history, *run.conversation)} | {
        run.session,
        run.instructions.strip(),
    }

    def is_a_told_message(item: Any) -> bool:
        fields = members(item)
        role, text = fields.get("role") or fields.get("type"), content_text(fields.get("content")).strip()
        is_told = not text or text in said or (role == "tool" and bool(run.calls))
        return "content" in fields and (is_told or (role in ("system", "developer") and text in run.instructions))

    def rest(each: Any) -> Any:
        if isinstance(each, list):
            return [rest(item) for item in each if not is_a_told_message(item)]
        if isinstance(each, dict):
            return {name: kept for name, item in each.items() if (kept := rest(item)) != [] or item == []}
        return _REPEATED if isinstance(each, str) and each.strip() and each.strip() in said else each

    kept = rest(value)
    is_new = any(leaf != _REPEATED for _, leaf in leaves(kept)) or isinstance(kept, bool)
    return kept if is_new else None


def transcript_of(turns: Iterable[RecordedRun]) -> Iterator[str]:
    """Of one run, or of a session's. What the model was sent of earlier turns is given only before the first."""
    instructions = None
    for run in turns:
        yield _heading(run)
        if run.instructions and run.instructions != instructions:
            yield entry("system", run.instructions.strip())
        if instructions is None:
            yield from (line for message in run.history for line in _told(message, None, is_earlier=True))
        instructions = run.instructions or instructions or ""
        if (task := _beyond(run.task, run)) is not None:
            yield entry("task", task)
        calls = {call["step"]: call for call in run.calls}
        for before, message in zip([None, *run.conversation], run.conversation, strict=False):
            if before and (before["role"], message["role"], before["text"]) == ("tool", "user", message["text"]):
                message = message | {"text": "(that result)"}  # the agent listened through a tool
            yield from _told(message, calls.get(message["step"]) if message["role"] == "tool" else None)
        yield from _ending(run)
