"""The kinds of fault, other than a tool's wrong result, that runs can share: where a run met one, and what rests on it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from itertools import islice, takewhile
from typing import Final

from backtrail.evidence.contents import Scalar
from backtrail.evidence.steps import Step
from backtrail.evidence.words import folded
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.encounters import Encounter, Encounters, Exposure, Linker, Reach
from backtrail.forensics.causes.failures import failed_calls, failure_inside
from backtrail.forensics.causes.following import Follower
from backtrail.forensics.causes.harm_rules import OTHER_SOURCES, Reason, Verdict
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.instructions import Change, sentences_of
from backtrail.forensics.causes.lost_context import (
    Prompt,
    Rival,
    callers_models,
    model_behind,
    rival_in_a_list,
    rival_of,
)
from backtrail.forensics.causes.matching import Needle, is_distinctive, sentence_at
from backtrail.forensics.causes.origins import Origin, origins_of, sources_of
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.forensics.causes.stores import Write, was_read_from
from backtrail.forensics.causes.usual import is_a_change
from backtrail.forensics.causes.wording import named, origin_in_words, quoted

_MAX_TURNS: Final = 200  # between a call and the side effect that it should come before
_MAX_QUOTED: Final = 3
_STEM_CHARS: Final = 5


class ToolFailure(Exposure):
    """A tool failed and the run went on. Any side effect after that may rest on what is missing."""

    def __init__(self, turn: History, call: Call) -> None:
        """If this very failure was made good by a later try, so may the others have been."""
        self._counts_any = call.failure is not None and all(each is not call for each, _ in failed_calls(turn))
        self._name, self.title, self.reach = call.name, f"a failure of {call.name}", Reach(tool=call.step.name)

    def encounters_in(self, history: History) -> list[Encounter]:
        never_made_good = {call.step.number for call, _ in failed_calls(history)}

        def met_it(call: Call) -> bool:
            if call.name == self._name:
                has_failed = call.step.number in never_made_good or (self._counts_any and call.failure is not None)
                return has_failed or failure_inside(history, call) is not None
            tries = [each for each in history.calls_within(call) if each.name == self._name]
            return bool(tries and tries[-1].failure)

        return [Encounter(history.run_id, call) for call in history.calls if met_it(call)]

    def linker(self, encounters: Encounters) -> Linker:
        if encounters.is_any_seen:
            return lambda turn, call: Verdict(Reason.RESTS_ON_FAULT, f"it was made after {self._name} had failed")
        return lambda turn, call: Verdict(Reason.PAYLOAD_NOT_KEPT, f"whether {self._name} had failed is not known")


class SuppliedValue(Exposure):
    """The model, the code or the instructions supplied a wrong value. Every run of the same release is exposed."""

    def __init__(self, turn: History, origin: Origin, call: Call | None) -> None:
        """`call` was given the value. With none, the run answered its caller with it."""
        self._origin, self._name, self._needle = origin, call and call.name, Needle(origin.value)
        what = f"the {key_of(origin.path) or 'value'} of {self._name or f'the answer of {turn.agent}'}"
        supplier = "instructions" if origin.cause == "release" else f"{origin.cause} itself"
        self.title = f"the same release, in which the {supplier} supplied {what}"
        self.reach = Reach(release=turn.release)
        self._read_for: dict[bytes, str] = {}  # by request, a run that answered with the value because a tool gave it

    def _judge(self, turn: History, origin: Origin, call: Call | None) -> Verdict | None:
        if not self.holds_throughout(turn) or (call and call.name) != self._name:
            return None
        own, words = self._origin, f"{quoted(origin.value)}: {origin_in_words(turn, origin)}"
        is_the_argument, is_supplied = key_of(origin.path) == key_of(own.path), origin.cause == own.cause
        is_equal, both_altered = self._needle.equals(origin.value), None not in (origin.instead_of, own.instead_of)
        same_sum = bool(origin.working and own.working and origin.working.template == own.working.template)
        if is_equal and origin.cause == "release" and not origin.is_sure:
            return Verdict(Reason.VALUE_AMBIGUOUS, f"{words}, and may be right here")
        request = turn.graph.payloads.get(turn.graph.task, "task") if turn.graph.task and call is None else None
        if is_equal and request and origin.cause == "data":
            self._read_for[request] = turn.run_id
        elif is_equal and request in self._read_for:  # as from a cache
            fetched = f"run {self._read_for[request][:12]} got it from a tool for the same request"
            return Verdict(Reason.VALUE_AMBIGUOUS, f"{quoted(origin.value)} may be right, since {fetched}")
        if is_the_argument and is_supplied and (both_altered or is_equal or same_sum):
            return Verdict(Reason.RESTS_ON_FAULT, words)
        if is_equal and (is_supplied or not origin.is_sure):
            return Verdict(Reason.VALUE_AMBIGUOUS, words)
        if is_the_argument and is_supplied:
            return Verdict(Reason.VALUE_NOT_FOLLOWED, f"the {origin.cause} supplied another value, {words}")
        return None

    def linker(self, encounters: Encounters) -> Linker:
        return Follower(encounters, wrong=[self._origin.value], judge=self._judge).link_to


def _is_only_instructed(turn: History, origin: Origin) -> bool:
    """Whether a word is long, and nothing like it came from the user or a tool before the model used it."""
    word = folded(str(origin.value))
    if not (word.isalpha() and len(word) > _STEM_CHARS and turn.holds_all_that_was_known):
        return False
    known = takewhile(lambda each: each.cause != "model" or word not in folded(str(each.value)), turn.before())
    return not any(each.cause in ("input", "data") and word[:_STEM_CHARS] in folded(str(each.value)) for each in known)


class InstructedValue(Exposure):
    """A sentence of the instructions gives a wrong value, such as a rate. Every run that was told so is exposed."""

    def __init__(self, turn: History, told: Sighting, value: Scalar) -> None:
        self._needle, text = Needle(value), str(told.value)
        self._sentence = sentence_at(text, self._needle.span_in(text) or (0, len(text)))
        self.title, self.reach = (
            f"{quoted(self._sentence)} in the instructions of {turn.agent}",
            Reach(agent=turn.agent),
        )

    def _is_the_sentence(self, sighting: Sighting) -> bool:
        return sighting.cause == "release" and self._sentence in str(sighting.value)

    def holds_throughout(self, history: History) -> bool:
        return history.agent == self.reach.agent and any(map(self._is_the_sentence, history.sightings))

    def _judge(self, turn: History, origin: Origin, call: Call | None) -> Verdict | None:
        if not any(
            self._is_the_sentence(source) and self._needle.equals(value) for source, value in sources_of(origin)
        ):
            return None
        is_sure = origin.working.is_sure if origin.working else origin.is_sure or _is_only_instructed(turn, origin)
        because = f"{quoted(origin.value)}: {origin_in_words(turn, origin)}"
        return Verdict(Reason.RESTS_ON_FAULT if is_sure else Reason.VALUE_AMBIGUOUS, because)

    def linker(self, encounters: Encounters) -> Linker:
        return Follower(encounters, wrong=[self._needle.value], judge=self._judge).link_to


class ChosenValue(Exposure):
    """One run took a wrong value from its user. Other sessions can meet it only where that run stored it."""

    def __init__(self, turn: History, call: Call, value: Scalar, *, is_misfiled: bool = False) -> None:
        """With `is_misfiled` the value is right for the session that gave it, and only storing it was wrong."""
        self._storing = call.step if is_misfiled else None
        self._run_id, self._step, self._needle = turn.run_id, call.step.number, Needle(value)
        self.title = f"the value {quoted(value)}, which run {turn.run_id[:12]} gave to {call.title}"
        self.reach = Reach(run_ids=[turn.run_id])

    def encounters_in(self, history: History) -> list[Encounter]:
        call = history.call_at.get(self._step) if history.run_id == self._run_id else None
        return [Encounter(history.run_id, call, is_in_the_result=False)] if call else []

    def _judge(self, turn: History, origin: Origin, call: Call | None) -> Verdict | None:
        is_the_value = any(self._needle.equals(value) for _, value in sources_of(origin))
        return Verdict(Reason.RESTS_ON_FAULT, f"{named(origin)} rests on that value") if is_the_value else None

    def linker(self, encounters: Encounters) -> Linker:
        link_to = Follower(encounters, wrong=[self._needle.value], judge=self._judge).link_to
        return link_to if self._storing is None else partial(self._once_misfiled, self._storing, link_to)

    def _once_misfiled(self, storing: Step, link_to: Linker, turn: History, call: Call) -> Verdict:
        """The session's other uses of its own value are sound, unless it has since read that back from the wrong place."""
        link, stored_us = link_to(turn, call), (storing.end or storing.start).time_us
        if call.step.start.id == storing.start.id or link.harmed is False:
            return link
        since = takewhile(lambda each: each.event.time_us > stored_us, reversed(turn.before(call.step.start)))
        if any(each.source == "result" and self._needle.span_in(each.value) for each in since):
            return Verdict(
                Reason.VALUE_AMBIGUOUS, f"{link.because}, and may have been read back from where it was stored"
            )
        return OTHER_SOURCES


class StoredValues(Exposure):
    """Side effects that rest on a fault stored values, and other sessions read them."""

    def __init__(self, writes: Sequence[Write], readers: Collection[str], faulty_tool: str | None) -> None:
        """`faulty_tool` gave the wrong values in the first place, so it did not have them from these writes."""
        self._faulty_tool = faulty_tool
        self.title, self.reach = "a wrong value that another run had stored", Reach(run_ids=readers)
        self._writes: defaultdict[Scalar, list[Write]] = defaultdict(list)
        for write in writes:
            self._writes[write.value].append(write)
        self._needles = list(map(Needle, self._writes))
        self._read: dict[str, list[Write]] = defaultdict(list)  # by the run that read them

    def _encounter(self, history: History, read: Call) -> Encounter | None:
        result, wrong, is_in_doubt = history.at(read.step.end), [], False
        for needle in self._needles:
            holds = needle.span_in if is_distinctive(needle.value) else needle.equals
            holders = [each for each in result if holds(each.value)]
            for write in self._writes[needle.value] if holders and not needle.is_in(read.arguments) else ():
                was_read = write.run_id != history.run_id and was_read_from(write, history, read)
                is_in_doubt |= was_read is None
                if was_read is not False:
                    self._read[history.run_id].append(write)
                    wrong += holders if was_read else []
        return Encounter(history.run_id, read, wrong, is_rest_sound=not is_in_doubt) if wrong or is_in_doubt else None

    def encounters_in(self, history: History) -> list[Encounter]:
        reads = (call for call in history.calls if not history.called_by(call) and call.step.name != self._faulty_tool)
        return list(filter(None, (self._encounter(history, call) for call in reads)))

    def through(self, run_ids: Collection[str]) -> str:
        """Names the write that one of these runs read."""
        writes = (write for run_id in run_ids for write in self._read.get(run_id, ()))
        return next(
            (f"{quoted(w.value)}, stored by {w.name} at step {w.step} of run {w.run_id[:12]}" for w in writes), ""
        )

    def linker(self, encounters: Encounters) -> Linker:
        values = dict.fromkeys(write.value for run_id in encounters.run_ids for write in self._read.get(run_id, ()))
        return Follower(encounters, wrong=list(values)).link_to


class LostContext(Exposure):
    """The agent's code does not send the model all that a session knows."""

    def __init__(self, turn: History, choices: Collection[str]) -> None:
        """`choices` are the values of the word that was complained of, if it was one."""
        self._choices = choices
        self.title = f"a model call of {turn.agent} that was not sent all that its session knew"
        self.reach, self._prompt = Reach(agent=turn.agent), lru_cache(maxsize=8)(self._prompt_at)

    @staticmethod
    def _prompt_at(turn: History, step: int) -> Prompt:
        return Prompt(turn, turn.steps[step - 1])

    def _unsent_rival(self, turn: History, origin: Origin, call: Call | None) -> Rival | None:
        model = model_behind(turn, origin, call)
        if turn.agent != self.reach.agent:
            theirs = (each for each in callers_models(turn) if model and each[0].agent == self.reach.agent)
            rivals = (rival_in_a_list(self._prompt(caller, step.number), origin) for caller, step in theirs)
            return next(filter(None, rivals), None)
        choices = self._choices if origin.value in self._choices else ()
        rival = rival_of(self._prompt(model[0], model[1].number), origin, lambda _: choices) if model else None
        return rival if rival and not rival.was_sent else None

    def encounters_in(self, history: History) -> list[Encounter]:
        for step in history.steps if history.agent == self.reach.agent else ():
            call = history.call_at.get(step.number)
            if call is None and self._prompt(history, step.number).unsent:
                stand_in = Call(step, {}, None, None, step.name, None, is_effect=False, failure=None)
                return [Encounter(history.run_id, stand_in, is_in_the_result=False)]
            if call and any(self._unsent_rival(history, each, call) for each in origins_of(history, step)):
                return [Encounter(history.run_id, call, is_in_the_result=False)]
        return []

    def _judge(self, turn: History, origin: Origin, call: Call | None) -> Verdict | None:
        if (rival := self._unsent_rival(turn, origin, call)) is None:
            return None
        because = f"the model used {quoted(rival.instead_of)}, and was not sent {quoted(rival.value)}"
        return Verdict(Reason.RESTS_ON_FAULT if rival.is_sure else Reason.VALUE_AMBIGUOUS, because)

    def linker(self, encounters: Encounters) -> Linker:
        follower = Follower(encounters, wrong=(), judge=self._judge)
        return lambda turn, call: link if (link := follower.link_to(turn, call)).harmed else self._in_doubt(turn)

    def _in_doubt(self, turn: History) -> Verdict:
        """The words are quoted, since a person can tell small talk from an order."""
        steps = [step for step in turn.top.steps if step.kind == "model"][-1:]
        unsent = [each for step in steps for each in self._prompt(turn.top, step.number).unsent]
        words = " and ".join(quoted(each.value) for each in unsent[:_MAX_QUOTED]) or "all that was said"
        return Verdict(Reason.MAY_HAVE_DECIDED, f"the model was not sent {words}, which may have mattered")


class Omission(Exposure):
    """A side effect was made without the call that goes with it. What that call would have answered is not known."""

    def __init__(self, name: str, effect: Call) -> None:
        self._name, self._effect = name, effect.name
        self.title, self.reach = f"{effect.title} with no call of {name} before it", Reach(tool=effect.step.name)

    def _was_called_before(self, history: History, effect: Call) -> bool:
        turns = islice(history.top.latest_turns(), _MAX_TURNS)
        calls = (call for turn in turns for _, call in reversed(list(turn.every_call())))
        next(call for call in calls if call is effect)
        last = next((c for c in calls if c.name == self._name or (c.name == self._effect and is_a_change(c))), None)
        return last is not None and last.name == self._name

    def encounters_in(self, history: History) -> list[Encounter]:
        effects = (call for call in history.calls if call.name == self._effect and is_a_change(call))
        return [Encounter(history.run_id, call) for call in effects if not self._was_called_before(history, call)]

    def linker(self, encounters: Encounters) -> Linker:
        because = f"{self._name} was not called before {self._effect}, so what it would have said is not known"

        def link_to(turn: History, call: Call) -> Verdict:
            is_checked = call.name == self._effect and all(e.call is not call for e in encounters.in_run(turn.run_id))
            return OTHER_SOURCES if is_checked else Verdict(Reason.MAY_HAVE_DECIDED, because)

        return link_to


class WholeRelease(Exposure):
    """A release is suspected, and no value is known to come from it."""

    def __init__(self, turn: History, change: Change | None) -> None:
        """With a `change` of instructions, the runs that had it are exposed, whatever their release."""
        self.title = f"{'the changed instructions' if change else f'the release {turn.release[:12]}'} of {turn.agent}"
        self.reach, self._change = Reach(agent=turn.agent) if change else Reach(release=turn.release), change

    def holds_throughout(self, history: History) -> bool:
        if self._change is None:
            return super().holds_throughout(history)
        told = set(sentences_of(history)) if history.agent == self.reach.agent else set()
        removed, added = self._change
        return bool(told) and (told.isdisjoint(removed) if removed else not told.isdisjoint(added))

    def linker(self, encounters: Encounters) -> Linker:
        because = "no value leads from the release to it; a gate on the earlier release shows whether it would differ"
        return lambda turn, call: Verdict(Reason.MAY_HAVE_DECIDED, because)
