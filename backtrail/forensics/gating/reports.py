"""A gate's result for a pull request, for a CI server, and as signed evidence."""

import html
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, Final
from xml.etree import ElementTree

from backtrail.errors import InputError
from backtrail.forensics.gating.gate import Comparison, Gate
from backtrail.forensics.gating.study import Study
from backtrail.governance.releases import GATE_TYPE
from backtrail.schemas.wire import dsse
from backtrail.wording import counted

MAX_ROWS: Final = 200  # of a Markdown table; a pull request's comment has a limit
_MAX_CELL_CHARS: Final = 300
_MAX_CONVERSATION_CHARS: Final = 40_000
_MAX_OPTIONS: Final = 8
_NOT_XML: Final = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def headline(gate: Gate) -> str:
    counts = gate.counts()
    expected = (
        f" ({counts['changed'] - counts['unexpected']} as expected)" if counts["unexpected"] < counts["changed"] else ""
    )
    thin = f" Coverage is {gate.coverage:.0%}, and {gate.min_coverage:.0%} is needed." * (
        gate.coverage < gate.min_coverage
    )
    unfinished = ""
    if gate.unfinished and counts["passed"]:
        unfinished = (
            f" {counted(len(gate.unfinished), 'run')} could be followed only as far as the changed side effect."
        )
    unchecked = ""
    if runs := gate.same_without_source:
        unchecked = f" But {counted(len(runs), 'run')} had fewer checks, for want of a replay on the recorded source."
    study = gate.study or Study()
    worse = f" The candidate is worse by {', '.join(study.worse)}." if study.worse else ""
    tools = ", ".join(each.tool for each in study.shifts[:_MAX_OPTIONS])
    skipped = f" But the candidate calls {tools} less often; an --evaluator can say if that matters." * bool(
        tools and counts["passed"]
    )
    untried = (
        " But both sides had a prompt that the recordings did not, so it was not tested." * study.has_an_untried_prompt
    )
    sessions = f" in {counted(study.sessions, 'session')}" if study.sessions else ""
    verdict = "passes" if counts["passed"] else "cannot tell" if gate.study and gate.exit_status == 3 else "fails"
    return (
        f"The gate {verdict}.{worse} Of {counted(counts['runs'], 'run')}{sessions}: "
        f"{counts['changed']:,} changed{expected}, {counts['same']:,} the same, {counts['unknown']:,} unknown.{thin}{unfinished}{unchecked}{skipped}{untried}"
    )


def reasons_unknown(gate: Gate) -> list[tuple[str, list[str]]]:
    """Each with its runs, the commonest first."""
    runs = defaultdict(list)
    for comparison in gate.having("unknown"):
        runs[comparison.why].append(comparison.run_id)
    return sorted(runs.items(), key=lambda pair: -len(pair[1]))


def misfits(gate: Gate) -> list[tuple[str, str]]:
    """A note with its label, or none."""
    turns = [each for each in gate.comparisons if each.may_not_fit]
    what = f"in {counted(len(turns), 'session')}, the user's next recorded message may not fit the candidate's reply"
    return [("caution", f"{what}, such as at run {turns[0].run_id[:12]}")] if turns else []


def to_settle(gate: Gate) -> str:
    is_open = gate.exit_status or gate.having("unknown") or (gate.study and gate.study.is_odd)
    return " ".join(gate.study.options[:_MAX_OPTIONS]) if gate.study and is_open else ""


def side_by_side(turn: Comparison) -> list[tuple[str, str]]:
    before, after = ([f"{role}: {text}" for role, text in said] for said in turn.conversations or ((), ()))
    return list(zip_longest(before, after, fillvalue=""))


def _cell(text: str) -> str:
    """In a code span, where no link, image, tag or mention is read."""
    text = " ".join(_NOT_XML.sub(" ", text[:_MAX_CELL_CHARS]).split()) + "…" * (len(text) > _MAX_CELL_CHARS)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}".replace("|", "\\|")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = (" | ".join(_cell(text) if text else "" for text in row) for row in rows)
    return ["", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines), ""]


def _study_in_markdown(gate: Gate) -> Iterator[str]:
    if gate.study is None:
        return
    if table := gate.study.table():
        yield from _table(["", "Unchanged", "Candidate", ""], table)
    yield from (f"- {label}: {_cell(text)}" for label, text in (*misfits(gate), *gate.study.notes()))
    yield from [f"- to settle it, try {_cell(options)}"] if (options := to_settle(gate)) else []
    room = _MAX_CONVERSATION_CHARS
    for turns in gate.sessions_to_read:
        table_lines = _table(["Unchanged", "Candidate"], (pair for each in turns for pair in side_by_side(each)))
        if (room := room - sum(map(len, table_lines))) < 0:
            yield from ("", "The other conversations are in the JUnit report and in the console.")
            return
        runs = ", ".join(each.run_id[:12] for each in turns if each.verdict == "changed") or turns[-1].run_id[:12]
        whose = f"{turns[0].session} ({runs})" if turns[0].session else runs
        title = "; ".join(filter(None, (f"The conversations of {whose}", max(each.how_often for each in turns))))
        yield from ("", f"<details><summary>{html.escape(title)}</summary>", *table_lines, "</details>")


def as_markdown(gate: Gate) -> str:
    changed = sorted(gate.having("changed"), key=lambda comparison: comparison.expected)
    rows = [
        f"| {_cell(each.run_id[:12])} | {_cell(before)} | {_cell(after)} | {'yes' if each.expected else '**no**'} |"
        for each in changed
        for before, after in each.rows()
    ]
    lines = [f"**{headline(gate)}**", ""]
    lines += ["| Run | Before | After | Expected |", "|---|---|---|---|", *rows[:MAX_ROWS], ""] if rows else []
    lines += [f"… and {len(rows) - MAX_ROWS:,} more.", ""] if rows[MAX_ROWS:] else []
    lines += [
        f"- {len(runs):,} unknown, such as {_cell(runs[0][:12])}: {_cell(why)}"
        for why, runs in reasons_unknown(gate)[:20]
    ]
    return "\n".join([*lines, *_study_in_markdown(gate)]).rstrip() + "\n"


def as_junit(gate: Gate) -> bytes:
    """A case for each run, each evaluator and the coverage. A run that is unknown is skipped."""
    is_thin, study = gate.coverage < gate.min_coverage or not gate.coverage, gate.study or Study()
    suite = ElementTree.Element("testsuite", name="backtrail gate")
    sessions = {each.run_id: turns for turns in gate.sessions_to_read for each in turns}

    def add(name: str, result: str, message: str, lines: Iterable[str] = ()) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname="gate", name=_NOT_XML.sub("\ufffd", name))
        if result:
            ElementTree.SubElement(case, result, message=_NOT_XML.sub("\ufffd", message))
        if text := "\n".join(lines):
            ElementTree.SubElement(case, "system-out").text = _NOT_XML.sub("\ufffd", text)

    for each in gate.comparisons:
        has_failed = each.verdict == "changed" and not each.expected
        rows = "; ".join(f"{before} → {after}" for before, after in each.rows())
        turns = sessions.get(each.run_id, [])
        is_told_here = each.verdict == "changed" or (
            turns and each is turns[-1] and all(t.verdict != "changed" for t in turns)
        )
        pairs = (pair for turn in (turns if is_told_here else ()) for pair in side_by_side(turn))
        lines = (f"{' '.join(before.split())[:100]:<100} | {' '.join(after.split())[:300]}" for before, after in pairs)
        add(each.run_id, "skipped" if each.verdict == "unknown" else "failure" * has_failed, each.why or rows, lines)
    for scored in study.scores:
        means = f"{scored.control:.3g} → {scored.candidate:.3g}" if scored.sessions else ""
        add(scored.name, "failure" * bool(scored.is_worse or scored.trouble), scored.trouble or f"worse: {means}")
    notes = (f"{label}: {text}" for label, text in (*misfits(gate), *study.notes()))
    add("coverage", "failure" * (is_thin or study.is_capped), headline(gate), (*map("  ".join, study.table()), *notes))
    totals = {
        "tests": len(suite),
        "failures": len(suite.findall("*/failure")),
        "skipped": len(suite.findall("*/skipped")),
    }
    suite.attrib |= {name: str(count) for name, count in totals.items()}
    return bytes(ElementTree.tostring(suite, "utf-8", xml_declaration=True))


def as_evidence(gate: Gate, asked: Mapping[str, Any], signer: dsse.Signer) -> bytes:
    """It holds no payload, since a promotion's evidence outlives the erasure of a run. `asked` is the gate's own terms."""
    if len(gate.releases) != 1:
        raise InputError(f"a signed result is about one release, and the candidate ran as {len(gate.releases)}")
    runs = {
        "changed_runs": [c.run_id for c in gate.having("changed")],
        "unknown_runs": [c.run_id for c in gate.having("unknown")],
    }
    return dsse.sign_statement("release", gate.releases[0], GATE_TYPE, {**gate.counts(), **runs, **asked}, signer)
