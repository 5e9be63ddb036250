"""A gate's result on the terminal."""

from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Final

from backtrail.cli.terminal import clipped, columns, say, say_table, say_wrapped, styled
from backtrail.forensics.gating.gate import Comparison, Gate
from backtrail.forensics.gating.reports import headline, misfits, reasons_unknown, side_by_side, to_settle
from backtrail.replay.wording import not_run

_MAX_SHOWN: Final = 30
_MAX_CONVERSATIONS: Final = 2
_MAX_LINES: Final = 24  # of one conversation


def _say_changes(gate: Gate) -> None:
    changed, room = sorted(gate.having("changed"), key=lambda each: each.expected), max((columns() - 30) // 2, 40)
    has_sessions = gate.study is not None and gate.study.sessions is not None
    rows = [
        [
            each.run_id[:12],
            *([clipped(each.session, 24)] if has_sessions else []),
            *_from_the_difference(before, after, room),
            "yes" if each.expected else styled("no", "red"),
        ]
        for each in changed
        for before, after in each.rows()
    ]
    say_table(["RUN", *["SESSION"] * has_sessions, "BEFORE", "AFTER", "EXPECTED"], rows[:_MAX_SHOWN], "  ")
    if rows[_MAX_SHOWN:]:
        say(f"  … and {len(rows) - _MAX_SHOWN:,} more")


def _say_conversation(turns: Sequence[Comparison]) -> None:
    """Its end, which is where the change is."""
    how_often = next((f", {each.how_often}" for each in turns if each.how_often), "")
    say()
    say(styled(f"{turns[0].session or turns[0].run_id[:12]}{how_often}:", "bold"))
    last = max((at for at, each in enumerate(turns) if each.verdict == "changed"), default=len(turns))
    lines, room = [pair for each in turns[: last + 1] for pair in side_by_side(each)], max((columns() - 6) // 2, 40)
    rows = ([clipped(" ".join(text.split()), room) for text in pair] for pair in lines[-_MAX_LINES:])
    say_table(["UNCHANGED", "CANDIDATE"], rows, "  ")


def _say_study(gate: Gate) -> None:
    if gate.study is None:
        return
    if table := gate.study.table():
        say()
        say_table(["", "UNCHANGED", "CANDIDATE", ""], table, "  ")
    for turns in gate.sessions_to_read[:_MAX_CONVERSATIONS]:
        _say_conversation(turns)
    if gate.sessions_to_read[_MAX_CONVERSATIONS:]:
        say(styled("--markdown, --junit and the console have the other conversations.", "dim"))
    say()
    for label, text in (*misfits(gate), *gate.study.notes()):
        say_wrapped(f"{label}: {text}", "", "dim" if label in ("assumed", "spent") else "yellow")
    if options := to_settle(gate):
        say("To settle it, try:", styled(options, "cyan"))


def say_gate(gate: Gate, *, is_brief: bool = False) -> None:
    say(styled(headline(gate), "red" if gate.exit_status else "green"))
    _say_changes(gate)
    if any(not each.is_whole for each in gate.having("changed")) and not (is_brief or gate.study):
        say(
            styled(
                "A new side effect is never run, so what would follow it is not known, unless a --double answers.",
                "dim",
            )
        )
    if any(each.new_error for each in gate.unexpected):
        say(styled("A new exception is never an expected change, unless --expect-error names its class.", "dim"))
    for why, runs in reasons_unknown(gate)[:10]:
        say(styled(f"{len(runs):,} unknown", "yellow"), styled(f"such as {runs[0][:12]}:", "dim"), why)
    for whose, note in (("today's", attrgetter("read_from_today")), ("their recorded", attrgetter("served_as_it_was"))):
        if doubted := list(filter(note, gate.having("same"))):
            example = styled(f"such as {doubted[0].run_id[:12]}:", "dim")
            say(styled(f"{len(doubted):,} the same on {whose} files", "yellow"), example, note(doubted[0]))
    if gate.changed_tools and not any(each.why == not_run(gate.changed_tools) for each in gate.comparisons):
        say(styled("not run:", "yellow"), not_run(gate.changed_tools))
    _say_study(gate)


def _from_the_difference(before: str, after: str, room: int) -> list[str]:
    """Two texts cut to fit, so that the place where they first differ is still shown."""
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, before, after)))
    if max(len(before), len(after)) <= room or same < room // 2:
        return [clipped(before, room), clipped(after, room)]
    start = max(before.rfind(", ", 0, same) + 2, same - room // 3)  # the argument that differs, or the end of it
    return [clipped(f"{text[: room // 4]}…{text[start:]}", room) for text in (before, after)]
