"""A replay's report as lines of text, for the terminal and for pytest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Final

from backtrail.replay.matching.comparison import Difference
from backtrail.replay.plan import FULL, INCOMPLETE, MODEL, Divergence, Observed, Report, Why
from backtrail.replay.verdicts import short_of_full
from backtrail.schemas.loose_json import text_of
from backtrail.wording import counted

Marker = Callable[[Sequence[tuple[str, str]]], str]
_MAX_LINES: Final = 8  # under one label
# Beneath a divergence, this status alone would read as good news.
_EXPERIMENTS: Final = {FULL: "the same release was run, on whole evidence"}
_MAX_FILES_NAMED = 5
_WITNESSES: Final = {
    "kernel": "the kernel saw each file that was opened",
    "python": "only Python's audit events; a file that native code opened was not seen",
}


def _in_brackets(words: Sequence[tuple[str, str]]) -> str:
    return Difference("", list(words)).marked()


def first_words(report: Report) -> str:
    """How the replay came out. The status serves only where it cannot be taken for good news that is not so."""
    if report.diverged:
        return "DIVERGED replay"
    return report.status if report.result == "same" or report.status == INCOMPLETE else "UNFINISHED replay"


def why_unknown(report: Report) -> str:
    stops = (Why.EVIDENCE_MISSING, Why.EVIDENCE_ALTERED, Why.UNANSWERED)
    return next((reason.text for reason in report.reasons if reason.why in stops), "the code did not reach an outcome")


def verdict_line(report: Report) -> str:
    unit = {"policy": "decisions", "verifier": "verdicts", "retriever": "retrievals"}.get(report.mode)
    if unit:
        return f"{report.calls_served} {unit} run again: " + ("some differ" if report.diverged else "all the same")
    counted = f"{report.calls_served} of {report.calls_recorded} calls"
    if report.mode == "artifact":
        return f"{counted} rebuilt from their artifacts"
    return f"{counted} answered from the recording; " + (
        "diverged" if report.diverged else "stopped" if not report.ending else "no divergence"
    )


def divergence_lines(divergence: Divergence, mark: Marker = _in_brackets) -> Iterator[tuple[str, str]]:
    yield "diverged", (f"at step {divergence.step}: " if divergence.step else "") + divergence.message
    if divergence.path not in ("", "$"):
        yield "path", divergence.path
    if divergence.words:
        yield "change", mark(divergence.words)
    if divergence.call_site:
        yield "call site", divergence.call_site


def not_run(changed_tools: Sequence[str]) -> str:
    flags = " ".join(f"--rerun {name}" for name in changed_tools)
    return f"the code of {', '.join(changed_tools)} has changed, but the recorded result was used; pass {flags}"


def _first_of(label: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield from ((label, text) for text in texts[:_MAX_LINES])
    if texts[_MAX_LINES:]:
        yield label, f"and {len(texts) - _MAX_LINES} more; --json lists them"


def report_lines(report: Report, mark: Marker = _in_brackets) -> Iterator[tuple[str, str]]:
    """Pairs of a label and its text."""
    if report.divergence:
        yield from divergence_lines(report.divergence, mark)
    if first_words(report) != report.status:
        yield "status", _EXPERIMENTS.get(report.status, report.status)
    yield from _first_of("proposed", [f"{str(each)[:300]}, which was not run" for each in report.proposed_effects])
    if report.changed_tools:
        yield "not run", not_run(report.changed_tools)
    if report.ending:
        text = " ".join(text_of(report.outcome)[:600].split())
        yield "outcome", f"{report.ending}: {text[:200]}{'…' * (len(text) > 200)}" if text else report.ending
    yield from _first_of("missing", report.missing)
    if changes := report.release_changes:
        yield (
            "release",
            f"differs in {', '.join(changes[:4])}" + (f" and {len(changes) - 4} more" if changes[4:] else ""),
        )
    if report.live_called:
        yield "live", ", ".join(report.live_called)
    for label, paths in (("wrote", report.real_writes), ("absorbed", report.absorbed_writes)):
        if paths:
            more = f" and {len(paths) - 3} more" if paths[3:] else ""
            yield (
                label,
                ", ".join(paths[:3]) + more + (" (in a scratch copy)" if label == "absorbed" else " (for real)"),
            )
    with_lines_above = (Why.EVIDENCE_MISSING, Why.EVIDENCE_ALTERED)
    doubts = [reason.text for reason in short_of_full(report.reasons) if reason.why not in with_lines_above]
    yield from _first_of("doubt", list(dict.fromkeys(doubts)))
    yield "sandbox", report.sandbox
    if report.witness:
        yield "witness", _WITNESSES[report.witness]
    moved_on = (reason.text for reason in report.reasons if reason.why is Why.FILE_MOVED_ON)
    folded = set(list(dict.fromkeys(text for text in moved_on if text not in doubts))[_MAX_FILES_NAMED:])
    for text in (text for text in report.assumptions if text not in doubts and text not in folded):
        if not any(other.startswith(f"{text};") for other in report.assumptions):  # which adds a remedy to it
            yield "assumed", text
    if folded:
        yield "assumed", f"so it is with {counted(len(folded), 'more file')} that changed since; --json names each"


def how_to_answer(observed: Observed) -> str:
    """What would let a replay go on past the request at which it stopped."""
    if observed.stopped_at_effect:
        return "it is a side effect, so answer it with --override or --double"
    if any(reason.why in (Why.WROTE_OTHERWISE, Why.NOT_CAPTURED) for reason in observed.reasons):
        return "first look at the doubts, which may be why it asked; what is not captured belongs in a tool"
    if observed.has_own_network:
        return "--override or --double can answer it; --live cannot, in a run that opened a port"
    if observed.stopped and observed.stopped.call.startswith(MODEL):
        if observed.state_left:
            return f"if earlier turns left history in {observed.state_left[0]}, `gate --sessions` carries it on; else --live model can answer it"
        return "--live model can answer it"
    if tool := observed.stopped_inside:
        return f"--live {tool}, in place of --rerun, lets it read today's data; --override or --double needs none"
    return "--override, --double or --live can answer it"
