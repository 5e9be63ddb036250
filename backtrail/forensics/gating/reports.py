"""A gate's result for a pull request, for a CI server, and as signed evidence."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Final
from xml.etree import ElementTree

from backtrail.errors import InputError
from backtrail.forensics.gating.gate import Gate
from backtrail.governance.releases import GATE_TYPE
from backtrail.schemas.wire import dsse
from backtrail.wording import counted

MAX_ROWS: Final = 200  # of a Markdown table; a pull request's comment has a limit
_MAX_CELL_CHARS: Final = 300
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
    return (
        f"The gate {'passes' if counts['passed'] else 'fails'}. Of {counts['runs']:,} run{'s' * (counts['runs'] != 1)}: "
        f"{counts['changed']:,} changed{expected}, {counts['same']:,} the same, {counts['unknown']:,} unknown.{thin}{unfinished}"
    )


def reasons_unknown(gate: Gate) -> list[tuple[str, list[str]]]:
    """Each with its runs, the commonest first."""
    runs = defaultdict(list)
    for comparison in gate.having("unknown"):
        runs[comparison.why].append(comparison.run_id)
    return sorted(runs.items(), key=lambda pair: -len(pair[1]))


def _cell(text: str) -> str:
    """In a code span, where no link, image, tag or mention is read."""
    text = " ".join(_NOT_XML.sub(" ", text[:_MAX_CELL_CHARS]).split()) + "…" * (len(text) > _MAX_CELL_CHARS)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}".replace("|", "\\|")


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
    return "\n".join(lines).rstrip() + "\n"


def as_junit(gate: Gate) -> bytes:
    """A case for each run, and one for the coverage. A run that is unknown is skipped."""
    is_thin = gate.coverage < gate.min_coverage or not gate.coverage
    totals = {
        "tests": len(gate.comparisons) + 1,
        "failures": len(gate.unexpected) + is_thin,
        "skipped": len(gate.having("unknown")),
    }
    suite = ElementTree.Element("testsuite", {"name": "backtrail gate", **{name: str(n) for name, n in totals.items()}})

    def add(name: str, result: str, message: str) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname="gate", name=name)
        if result:
            ElementTree.SubElement(case, result, message=_NOT_XML.sub("\ufffd", message))

    for each in gate.comparisons:
        result = (
            "skipped"
            if each.verdict == "unknown"
            else "failure"
            if each.verdict == "changed" and not each.expected
            else ""
        )
        add(each.run_id, result, each.why or "; ".join(f"{before} → {after}" for before, after in each.rows()))
    add("coverage", "failure" if is_thin else "", headline(gate))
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
