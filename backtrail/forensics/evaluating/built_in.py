"""The evaluators that need no set-up. Each returns None where it does not apply or cannot tell.

Raise an evaluator's version when its verdicts change, so that `drift` does not compare the old with the new.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Final

from backtrail.evidence.contents import leaves
from backtrail.forensics.evaluating.definition import evaluator
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.bodies import BOUNDARY_ROLES, CANCELLED, RETURNED
from backtrail.schemas.loose_json import members, text_of

_REPEATS: Final = 3
_NAMES_AN_ID: Final = re.compile(
    r"(?i:(?:^|[_-])(?:ids?|numbers?|ref|reference|account|iban|sku|email))$|[a-z]I[Dd]s?$"
)
_MAY_BE_NEW: Final = re.compile(r"(?i)idempoten|request|trace|correlation|new|call")
_BLAMES_AN_ID: Final = re.compile(
    r"(?i)not ?found|no such|unknown|invalid|not exist|taken|unavailable|\b40[049]\b|\b422\b"
)
_HISTORY_ON_THE_SERVER: Final = ("previous_response_id", "conversation", "cachedContent", "prompt")
_NOT_TEXT: Final = re.compile(r'"(?:input_)?(?:image|audio|file|document)(?:_url)?"|"(?:inline|file)_?[dD]ata"')

Call = Mapping[str, Any]
Verdict = tuple[bool, str] | bool | None


@evaluator(version="1")
def no_loop(run: RecordedRun) -> Verdict:
    """Flags a model that asks for one call again and again, gets the same answer, and changes nothing in between."""
    calls = [call for call in run.calls if call["asked_at"]]
    steps: defaultdict[str, list[int]] = defaultdict(list)
    for call in calls:
        asked = json.dumps([call[name] for name in ("name", "arguments", "result", "error")], sort_keys=True)
        if call["effect"] and not call["error"] and asked not in steps:
            steps.clear()
        steps[asked].append(call["step"])
        if len(steps[asked]) >= _REPEATS:
            places = ", ".join(map(str, steps[asked]))
            return False, f"{call['name']} was called with the same arguments and the same result at steps {places}."
    return True if len(calls) >= _REPEATS else None


def _ids_in(call: Call) -> Iterator[tuple[str, str]]:
    for path, value in leaves(call["arguments"]):
        key = next((part for part in reversed(path) if isinstance(part, str)), "")
        is_shaped_so = type(value) in (str, int) and re.fullmatch(r"(?=.*[\d@])\S{3,100}", str(value))
        if is_shaped_so and _NAMES_AN_ID.search(key) and not _MAY_BE_NEW.search(key):
            yield key, str(value)


def _holds(text: str, an_id: str) -> bool:
    """People leave out an id's prefix, and type it in another case or with spaces."""
    digits = max(re.findall(r"\d+", an_id), key=len, default="").lstrip("0")
    spelt = r"[\W_]{0,3}".join(re.findall(r"[^\W_]", an_id))
    by_its_number = rf"|(?<![1-9])(?<!\d0){digits}(?!\d)" if len(digits) >= 3 else ""
    return bool(re.search(rf"(?<!\d){spelt}(?!\d){by_its_number}", text, re.IGNORECASE))


def _was_given(run: RecordedRun, effect: Call, an_id: str) -> bool | None:
    """False only if a model said the id before any request held it, and all that it was sent can be read."""
    results = (call["result"] for call in run.calls if call["step"] < effect["step"] and not call["error"])
    if any(_holds(text_of(value), an_id) for value in (run.task, *results)):
        return True
    for step in (step for step in run.steps if step["role"] == "model" and step["step"] < effect["step"]):
        request = text_of(step["request"])
        if _holds(request, an_id):
            return True
        if _NOT_TEXT.search(request) or any(map(members(step["request"]).get, _HISTORY_ON_THE_SERVER)) or not request:
            return None
        if _holds(text_of(step["result"]), an_id):
            return False
    return None


@evaluator(version="1")
def no_invented_id(run: RecordedRun) -> Verdict:
    """Flags a side effect on an id that a model came up with."""
    verdicts = []
    for effect in (call for call in run.calls if call["effect"]):
        for key, an_id in _ids_in(effect):
            verdicts.append(_was_given(run, effect, an_id))
            if verdicts[-1] is False:
                where = f"{effect['name']} at step {effect['step']}"
                return False, f"The model gave {key} = {an_id} to {where}. Nobody said it, and no tool returned it."
    return True if verdicts and None not in verdicts else None


@evaluator(version="1")
def no_dropped_effect(run: RecordedRun) -> Verdict:
    """Flags a side effect that failed, if the run made no later call of that name on the same ids.

    Programs handle failures of files and databases as a matter of course, so only tools and requests count.
    """
    effects = [call for call in run.calls if call["effect"] and call["role"] not in set(BOUNDARY_ROLES) - {"http"}]
    is_clear = bool(effects)
    for at, failed in enumerate(effects):
        if failed["error"] and failed["ending"] != CANCELLED:
            later = [call for call in effects[at + 1 :] if call["name"] == failed["name"]]
            ids = set(_ids_in(failed))
            if any(set(_ids_in(call)) == ids for call in later):
                continue
            # If the error blames an id, a later call on another may be the corrected one.
            blames_an_id = _BLAMES_AN_ID.search(failed["error"]) or any(each in failed["error"] for _, each in ids)
            if not (later and blames_an_id):
                where = f"{failed['name']} failed at step {failed['step']}"
                return False, f"{where}, and was not tried again: {failed['error'][:300]}"
            is_clear = False
        else:
            is_clear &= failed["ending"] == RETURNED
    return True if is_clear else None


BUILT_IN: Final = {each.terms.name: each for each in (no_loop, no_invented_id, no_dropped_effect)}
