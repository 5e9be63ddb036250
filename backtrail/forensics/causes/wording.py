"""Says where a value came from, in the words that `why`, `diagnose` and `impact` share."""

from typing import Final

from backtrail.evidence.contents import spelled
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, sentence_at
from backtrail.forensics.causes.origins import Origin
from backtrail.forensics.causes.sightings import Sighting, key_of

_MAX_QUOTED_CHARS: Final = 110


def quoted(value: object) -> str:
    text = " ".join(str(value)[: 4 * _MAX_QUOTED_CHARS].split())
    text = text if len(text) <= _MAX_QUOTED_CHARS else text[: _MAX_QUOTED_CHARS - 1] + "…"
    return f'"{text}"' if " " in text or (text.islower() and text.isalpha()) or not text else text


def named(origin: Origin) -> str:
    return f"{key_of(origin.path) or 'its value'} {quoted(origin.value)}"


def run_in_words(turn: History) -> str:
    if turn.is_an_earlier_turn:
        return f"an earlier turn ({turn.run_id[:12]})"
    return "this run" if turn.is_in_question else f"the {turn.agent} run {turn.run_id[:12]}"


def _of_its_run(turn: History) -> str:
    return "" if turn.is_in_question else f" of {run_in_words(turn)}"


def step_in_words(turn: History, number: int) -> str:
    """Such as `step 2 of the policy run 49e83bfe23aa`."""
    return f"step {number}{_of_its_run(turn)}"


def place_of(history: History, sighting: Sighting) -> str:
    """Such as `the result of get_order at step 2`."""
    turn = history.turn_of(sighting)
    call = turn.call_at.get(sighting.step or 0)
    name = call.title if call else sighting.event.body.name
    what = {
        "input": "the task" if sighting.source == "task" else "the user's message",
        "release": "the instructions",
        "model": "the model's answer" if sighting.source == "answer" else "an earlier answer, resent",
        "tool": f"the error of {name}",
        "data": "a tool's message to the model" if sighting.source == "message" else f"the result of {name}",
        "code": "the code's answer" if sighting.source == "outcome" else f"the code's call of {name}",
    }[sighting.cause]
    step = f" at step {sighting.step}" if sighting.step else ""
    return what + step + _of_its_run(turn)


def context_of(sighting: Sighting, span: tuple[int, int] | None) -> str:
    """The sentence that holds a value, or else the path to it."""
    if span and span != (0, len(str(sighting.value))):
        return quoted(sentence_at(str(sighting.value), span))
    return spelled(sighting.path) if sighting.path and sighting.cause != "code" else ""


def ending_with(context: str) -> str:
    """The end of a sentence that gives what `context_of` gave."""
    return f": {context}" if context.startswith('"') else f", at {context}." if context else "."


def origin_in_words(history: History, origin: Origin) -> str:
    first = origin.first
    if origin.parts and not origin.is_altered:
        parts = " and ".join(f"{quoted(part.value)} from {place_of(history, part.first)}" for part in origin.parts[:3])
        return f"the {origin.cause} built it around {parts}{', and more' if origin.parts[3:] else ''}"
    if origin.instead_of is not None:
        return f"the code put it in place of {quoted(origin.instead_of)}, which the model asked for"
    if origin.working:
        parts = " and ".join(
            f"{operand} from {place_of(history, operand.sighting)}" for operand in origin.working.operands
        )
        return f"seems to be {origin.working}: {parts}"
    if not origin.is_sure:
        return f"it may match by chance; perhaps {place_of(history, first)}"
    if first.cause in ("model", "code"):
        return f"first seen in {place_of(history, first)}"
    return ", ".join(
        filter(None, (place_of(history, first), context_of(first, Needle(origin.value).span_in(first.value))))
    )
