"""Names the step at which a fault entered: by a run's values, by what it lacks beside other runs, and by experiment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.evidence.steps import Step
from backtrail.forensics.causes.absences import Edit, edits_in, never_called, omissions, suspect_release
from backtrail.forensics.causes.by_signs import odd_values, suspects_for_call, suspects_in_run
from backtrail.forensics.causes.by_values import hidden_failures, suspects_for_value, swallowed_failures
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.chains import NO_STORE, Store, Tracer
from backtrail.forensics.causes.contrast import nearest, other_effects
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.knowledge import Known
from backtrail.forensics.causes.lost_context import Prompt, suspect_unsent
from backtrail.forensics.causes.matching import Needle, number_of
from backtrail.forensics.causes.origins import Origin, origins_in_a_request, origins_of, trace, values_of
from backtrail.forensics.causes.repeats import suspect_repeats
from backtrail.forensics.causes.sightings import key_of
from backtrail.forensics.causes.stores import is_bookkeeping
from backtrail.forensics.causes.suspects import Suspect, Weight, ranked
from backtrail.forensics.causes.usual import Profile, Usual, is_a_change
from backtrail.forensics.causes.wording import run_in_words
from backtrail.forensics.investigation.experiment import Trial
from backtrail.forensics.reports.explain import kind_in_words
from backtrail.schemas.findings import Finding

MAX_SUSPECTS: Final = 10
_MAX_EFFECTS: Final = 5  # the latest of a session, whose values are followed when none is said to be wrong
_MAX_VALUES: Final = 20  # of each
_GOOD: Final = "good run"
_CAUSES: Final = {
    "input": "what the user or the task said",
    "data": "the data that a tool returned",
    "tool": "a call that failed",
    "model": "the model",
    "code": "the agent's code",
    "release": "the release",
    "context": "what the model was not sent",
    "omission": "a call that was not made",
}
_PLACES: Final = {"TASK": "the task", "OUTCOME": "the ending"}


@dataclass(frozen=True)
class Diagnosis:
    run_id: str
    suspects: Sequence[Suspect]
    compared_with: Sequence[str] = ()
    trial: Trial | None = None
    takes_your_word: bool = False  # that a value is wrong, with no good runs to bear that out

    @property
    def is_inconclusive(self) -> bool:
        """A diagnosis concludes only if its first suspect is shown. If an experiment was asked for, that alone decides."""
        if self.trial:
            return self.trial.step is None
        return not (self.suspects and self.suspects[0].shown)

    def label_of(self, suspect: Suspect) -> str:
        """How far a report may stand behind a suspect that was not tested."""
        if not suspect.shown:
            return "A guess"
        return "Most likely" if suspect is self.suspects[0] and not self.trial else "With evidence"

    def place_of(self, suspect: Suspect) -> str:
        """Such as `step 4, the data that a tool returned`."""
        turn = "" if suspect.run_id == self.run_id else f" of {run_in_words(suspect.turn)}"
        turn = f" of the earlier turn {suspect.run_id[:12]}" if suspect.turn.is_an_earlier_turn else turn
        place = f"step {suspect.step}" if suspect.step else suspect.place
        return f"{place}{turn}, {_CAUSES[suspect.cause]}"

    def describe(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "result": "inconclusive" if self.is_inconclusive else "tested" if self.trial else "observed",
            "suspects": [suspect.describe() for suspect in self.suspects],
            "compared_with": self.compared_with,
            "experiment": self.trial and self.trial.describe(),
        }


def locate(history: History, step: Step | None, value: str) -> tuple[History, Call | None, list[Origin]]:
    """The call that used a value, its run, and where the value came from.

    With no step, side effects are looked at first: this turn's, and then those of earlier turns.
    """
    if not value.strip():
        raise InputError("the value is empty")
    needle, own = Needle(value), history.call_at.get(step.number) if step else None
    if step is None:
        calls = [pair for turn in history.latest_turns() for pair in turn.every_call() if pair[1].is_effect]
    else:
        inner = (pair for called in (history.called_by(own) if own else ()) for pair in called.every_call())
        calls = [(history, own), *(pair for pair in inner if pair[1].is_effect)] if own else []
    for turn, call in calls:
        is_only_passed_on = call is own and not call.is_effect and not needle.is_in(call.arguments)
        if origins := [] if is_only_passed_on else origins_in_a_request(turn, call, needle):
            return turn, call, origins
    near = [*values_of(history, step), *history.at(step.end)] if step else history.before()
    callers = [history] if step else list(history.latest_turns())
    asked = ((turn, call) for turn in callers for call in turn.calls if step is None or call is own)
    called = (run for turn, call in asked for child in turn.called_by(call) for run in child.with_called_runs())
    beyond = (sighting for run in called for sighting in run.sightings)
    here = next((sighting for sighting in chain(near, beyond) if needle.span_in(sighting.value)), None)
    if here is None:
        if step is None:
            raise InputError(f"the run does not hold {value!r}; whole words and numbers are matched")
        raise InputError(
            f"step {step.number} does not hold {value!r}; `backtrail why --step {step.number}` lists its values"
        )
    here = here._replace(value=here.value if needle.equals(here.value) else value)
    turn = history.turn_of(here)
    known = turn.before(here.event) if step or here.cause in ("model", "code") else Known.of([])
    return turn, own if turn.caller is history.caller else None, [trace(known, here)]


def _last_prompt(history: History, step: Step | None = None) -> Prompt | None:
    models = ((turn, each) for turn in history.latest_turns() for each in reversed(turn.steps) if each.kind == "model")
    last = next((pair for pair in models if not (step and pair[0] is history and pair[1].number > step.number)), None)
    return last and Prompt(*last)


def _never_told(history: History, needle: Needle) -> Iterator[Suspect]:
    """For a value that the user gave and no side effect used, as when the complaint is that it was ignored."""
    prompt = _last_prompt(history)
    if prompt and not prompt.holds(needle.value) and (said := [s for s in prompt.unsent if needle.span_in(s.value)]):
        yield suspect_unsent(prompt, said, Weight.CONTRAST)


def _for_a_value(history: History, step: Step | None, value: str, tracer: Tracer) -> list[Suspect]:
    turn, call, origins = locate(history, step, value)
    found, hidden = tracer.suspects(turn, origins, call), list(hidden_failures(turn, call))
    if any(suspect.source and suspect.source.is_sure for suspect in found):
        # The value has a source, so a failure that merely came before it is beside the point.
        hidden = [suspect.as_a_guess(Weight.DOUBTFUL) for suspect in hidden]
    # A default such as 0 leaves no trace in a sum, so it is looked for in every run through which a model passed the value.
    passed = {each.run_id: each.turn for each in found if any(step.kind == "model" for step in each.turn.steps)}
    hidden += [each for run in passed.values() for each in swallowed_failures(run, Weight.LIKELY)]
    if call is None and origins[0].cause == "input":
        hidden += _never_told(history, Needle(value))
    effect = call.step.number if call and call.is_effect and turn is history else None
    return [replace(suspect, effect_step=effect) for suspect in (*found, *hidden)]


def _behind_the_effects(history: History, step: Step | None, tracer: Tracer) -> Iterator[Suspect]:
    """What speaks against the values of the session's latest side effects. Nobody said that they are wrong, so all are guesses."""
    own = history.call_at.get(step.number) if step else None
    effects = (
        [pair for pair in history.calls_so_far() if is_a_change(pair[1]) and not is_bookkeeping(*pair)]
        if step is None
        else []
    )
    for turn, call in [(history, own)] if own else reversed(effects[-_MAX_EFFECTS:]):
        for origin in origins_of(turn, call.step)[:_MAX_VALUES]:
            signs = (each for each in tracer.suspects(turn, [origin], call) if each.weight >= Weight.LIKELY)
            for sign in signs:
                is_doubtful = sign.weight == Weight.LIKELY and not (sign.links or sign.shown)
                yield sign.as_a_guess(Weight.UNSUPPORTED if is_doubtful else Weight.TESTED)


def _with_no_value(history: History, findings: Sequence[Finding], step: Step | None) -> Iterator[Suspect]:
    if step and (call := history.call_at.get(step.number)):
        yield from hidden_failures(history, call)
        yield from suspects_for_call(history, call)
        for altered in (origin for origin in origins_of(history, step) if origin.is_altered):
            yield from suspects_for_value(history, altered, call)
    elif step:
        yield Suspect(history, step.start.id, step.number, "model", "The model gave this answer.", Weight.DECISION)
        yield from odd_values(history, origins_of(history, step), None)
    else:
        yield from suspects_in_run(history, findings)
    if (prompt := _last_prompt(history, step)) and prompt.unsent:
        yield suspect_unsent(prompt, prompt.unsent, Weight.DOUBTFUL)


def _concerns(repeat: Suspect, history: History, step: Step | None) -> bool:
    return step is None or repeat.turn is not history or (repeat.step or 0) <= step.number


def _names_along(suspects: Sequence[Suspect]) -> set[str]:
    """The tools and the arguments through which a wrong value passed, and the value itself."""
    uses = [suspect.use for suspect in suspects if suspect.use]
    names = {name for use in uses for name in (use.call and use.call.name, key_of(use.origin.path)) if name}
    return names | {str(use.origin.value) for use in uses if len(str(use.origin.value)) < 80}


def _ends_in_new_words(suspect: Suspect, edit: Edit) -> bool:
    return suspect.cause == "release" and suspect.source is not None and edit.change.adds(suspect.source.value)


def _as_changed(suspect: Suspect, edit: Edit, kind: str) -> Suspect:
    """Of all that a wrong value rests on, this part is new. It is shown if no session that went well had it."""
    words = edit.change.around(suspect.source.value if suspect.source else "").in_words()
    is_shown = bool(suspect.source and suspect.source.is_sure) and edit.is_new and kind == _GOOD
    reason = f"{suspect.reason} Since {kind}s such as {edit.example[:12]}, {words}"
    return replace(suspect, reason=reason, weight=Weight.CONTRAST if edit.is_new else Weight.LIKELY, shown=is_shown)


def _absent(
    history: History, others: Sequence[Profile], kind: str, traced: Sequence[Suspect] | None
) -> Iterator[Suspect]:
    """`traced` has the suspects for a value that is known to be wrong. What is absent then counts for less than a sign there."""
    omitted = list(omissions(history, others, kind))
    lacked, edits = {each.suspect.name for each in omitted}, list(edits_in(history, others))
    for suspect, is_shared in omitted:
        words = next(filter(None, (edit.change.about([suspect.name]) for edit in edits if edit.is_since)), None)
        suspect = replace(suspect, reason=f"{suspect.reason} In this release {words.in_words()}") if words else suspect
        # That others made the call does not show that it mattered. That the release dropped it is the further link.
        suspect = suspect if words else suspect.as_a_guess()
        yield suspect if traced is None else suspect.as_a_guess(Weight.DOUBTFUL if is_shared else Weight.LIKELY)
    along = _names_along(traced or ())
    for edit in edits:
        if traced is not None:
            on_the_way = [each for each in traced if each.turn.agent == edit.turn.agent]
            judged = [e for e in on_the_way if e.cause in ("model", "release") and e.weight >= Weight.DOUBTFUL]
            # A model that only picked a value which it was given is less likely to have been misled by new words.
            has_made_it = any(each.use and each.use.origin.cause in ("model", "release") for each in judged)
            has_picked_it = bool(judged) and not any(each.is_misfiled for each in judged)
            is_about_it = has_picked_it or bool(edit.change.about(along))
            is_related = edit.is_since and (has_made_it or (edit.is_new and is_about_it))
            if ends := [each for each in on_the_way if _ends_in_new_words(each, edit)]:
                is_related = False
                yield from (_as_changed(each, edit, kind) for each in ends if edit.is_since)
            weight = Weight.LIKELY if is_related else Weight.DOUBTFUL
            weight = weight if edit.change and on_the_way else Weight.PASSED_ON
        elif edit.change:
            weight = Weight.CONTRAST if edit.is_new else Weight.LIKELY if edit.change.about(lacked) else Weight.DOUBTFUL
        else:
            weight = Weight.DOUBTFUL if edit.is_new else Weight.UNSUPPORTED
        yield suspect_release(edit, lacked | along, weight, kind)


def _is_an_unexplained_amount(suspect: Suspect) -> bool:
    """It may have been worked out from anything that its run read."""
    origin = suspect.use.origin if suspect.use and not suspect.shown else None
    is_made = origin is not None and suspect.cause == origin.cause in ("model", "code") and not origin.working
    return bool(origin and is_made and number_of(origin.value) is not None)


def _with_contrast(
    history: History, observed: Sequence[Suspect], good: Sequence[Profile], focus: Step | None, *, is_of_a_value: bool
) -> tuple[list[Profile], list[Suspect]]:
    """The good runs that are most like this one, and all the suspects. Where good runs did the same, a decision is cleared."""
    peers = nearest(Profile.of(history), good)
    compared = [*Usual(good).odd_results(history), *(other_effects(history, peers) if peers else ())]
    compared += never_called(history, peers)
    compared = [each for each in compared if not (focus and each.turn is history and (each.step or 0) > focus.number)]
    absent = list(_absent(history, good, _GOOD, observed if is_of_a_value else None))
    if is_of_a_value:
        unexplained = {each.run_id for each in observed if _is_an_unexplained_amount(each)}
        odd = (each for each in compared if each.cause == "data")
        return peers, [
            *observed,
            *absent,
            *(each.as_a_guess(Weight.LIKELY if each.run_id in unexplained else Weight.UNSUPPORTED) for each in odd),
        ]
    cleared = {(each.run_id, each.event): each for each in compared if each.weight == Weight.CLEARED}
    kept = [
        cleared.get((each.run_id, each.event), each)
        if each.weight <= Weight.DOUBTFUL and each.cause != "context"
        else each
        for each in observed
    ]
    omitted, released = ([each for each in absent if each.cause == cause] for cause in ("omission", "release"))
    results = [each for each in compared if each.cause == "data"]
    return peers, [*kept, *omitted, *results, *released, *compared]


def _described(history: History, suspect: Suspect) -> Suspect:
    """Adds the suspect's tool and place. Where part of a run cannot be read, a value may have entered there unseen."""
    turn = suspect.turn
    call, event = turn.call_at.get(suspect.step or 0), turn.graph.by_id[suspect.event]
    reason, lacks_payloads = suspect.reason, history.lacks_payloads or turn.lacks_payloads
    if suspect.shown and lacks_payloads:
        reason += " Part of the run is not kept, so the fault may have entered there."
    return replace(
        suspect,
        name=suspect.name or (call.name if call else ""),
        place=_PLACES.get(event.kind) or f"the {kind_in_words(event).lower()} {event.body.name}".strip(),
        reason=reason,
        shown=suspect.shown and not lacks_payloads,
    )


def diagnose(
    history: History,
    findings: Sequence[Finding] = (),
    *,
    step: Step | None = None,
    value: str | None = None,
    good: Sequence[Profile] = (),
    others: Callable[[], Sequence[Profile]] = tuple,
    store: Store = NO_STORE,
) -> Diagnosis:
    """Diagnoses a run from observations alone. With no `good` runs, `others` gives runs whose worth is not known."""
    sessions, peers = good or others(), list[Profile]()
    tracer = Tracer(store, Usual(sessions, are_good=bool(good)))
    if value is not None:
        suspects = _for_a_value(history, step, value, tracer)
    else:
        suspects = [*_with_no_value(history, findings, step), *_behind_the_effects(history, step, tracer)]
    if repeats := [each for each in suspect_repeats(history, value) if _concerns(each, history, step)]:
        is_explained = any(each.shown for each in repeats)  # and then the value itself is in order
        suspects = [*repeats, *(each.as_a_guess(Weight.DOUBTFUL) if is_explained else each for each in suspects)]
    if good:
        peers, suspects = _with_contrast(history, suspects, good, step, is_of_a_value=value is not None)
    elif not any(suspect.shown and suspect.weight > Weight.SOURCE for suspect in suspects):
        is_traced = any(suspect.shown for suspect in suspects)
        absent = _absent(history, sessions, "earlier run", suspects if value is not None else None)
        suspects += [each.as_a_guess(Weight.DOUBTFUL if is_traced else Weight.LIKELY) for each in list(absent)]
    suspects = ranked(suspects)[:MAX_SUSPECTS]
    if suspects and not suspects[0].shown:  # what outranks a mere source may be why the source was used
        suspects = [each if each.weight > Weight.SOURCE else each.as_a_guess() for each in suspects]
    described = [_described(history, suspect) for suspect in suspects]
    compared_with = [peer.run_id for peer in peers]
    return Diagnosis(history.run_id, described, compared_with, takes_your_word=value is not None and not good)


def with_trial(diagnosis: Diagnosis, history: History, trial: Trial) -> Diagnosis:
    suspects = list(diagnosis.suspects)
    if step := trial.step:
        found = Suspect(history, step.start.id, step.number, "model", trial.summary, Weight.TESTED)
        suspects.append(replace(found, tested=True, shown=True))
    return replace(diagnosis, suspects=ranked(suspects)[:MAX_SUSPECTS], trial=trial)
