"""`gate`."""

import logging
import re
from argparse import Namespace
from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Final

from backtrail.cli.opening import check_output, deployed, reading_of, runs_meeting, write_output
from backtrail.cli.steering import jobs_of, steered
from backtrail.cli.terminal import clipped, columns, say, say_json, say_table, styled
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.forensics.gating.gate import Gate, Terms, run_gate
from backtrail.forensics.gating.records import keep_gate
from backtrail.forensics.gating.reports import as_evidence, as_junit, as_markdown, headline, reasons_unknown
from backtrail.replay.wording import not_run
from backtrail.schemas.keys import StreamKey

log = logging.getLogger("backtrail")
_MAX_SHOWN: Final = 30


def gate_command(arguments: Namespace) -> int:
    if bool(arguments.agent) == bool(arguments.command):
        raise InputError("name the candidate: --agent MODULE:FUNCTION, or -- CMD")
    plan = steered(arguments, mode="logical", function=arguments.agent or "", command=arguments.command, quiet=True)
    for path in filter(None, (arguments.markdown, arguments.junit, arguments.output)):
        check_output(path)
    with deployed() as deployment:
        signer = deployment.keyring.signer if arguments.output else None
        keys = runs_meeting(deployment, arguments.where)
        expected = {key for each in arguments.expect for key in _runs_expected(deployment, each, keys)}
        deployment.journal.log_access(keys, "replay", arguments.purpose)
        terms = Terms(
            expected=expected,
            min_coverage=arguments.min_coverage,
            ignores_outcome=arguments.ignore_outcome,
            expected_errors=arguments.expect_error,
            trusts_tools=arguments.trust_tools,
        )
        gate = run_gate(deployment, keys, plan, terms, jobs=jobs_of(arguments))
        records = keep_gate(deployment, gate)
    if arguments.json:
        say_json(gate.describe())
    else:
        say_gate(gate)
        for key in records if deployment.settings.console_url else ():
            say(styled(f"In the console: {str(deployment.settings.console_url).rstrip('/')}/gates/{key}", "dim"))
    if arguments.markdown:
        write_output(arguments.markdown, as_markdown(gate).encode())
    if arguments.junit:
        write_output(arguments.junit, as_junit(gate))
    if signer and (gate.releases or not gate.exit_status):
        asked = ("where", "expect", "expect_error", "min_coverage", "ignore_outcome", "rerun", "live", "double")
        given = {name: getattr(arguments, name) for name in (*asked, "trust_tools")}
        write_output(arguments.output, as_evidence(gate, given, signer))
        if not (arguments.json or gate.exit_status):
            promote = f"backtrail release promote {gate.releases[0][:12]} --evidence gate={arguments.output}"
            say("To promote it:", styled(f"{promote} --to STAGE --reason TEXT", "cyan"))
    return gate.exit_status


def _runs_expected(deployment: Deployment, given: str, gated: Sequence[StreamKey]) -> list[StreamKey]:
    """`given` is a condition, or ids as other commands print them."""
    words = given.replace(",", " ").split()
    if words and all(re.fullmatch("[0-9a-f]{8,}", word.lower()) for word in words):
        keys = [reading_of(deployment).resolve(word.lower()) for word in words]
    else:
        keys = reading_of(deployment).runs_where(given)
    if set(keys).isdisjoint(gated):
        log.warning("--expect %r covers none of these runs; to name runs, give their ids alone", given)
    return keys


def say_gate(gate: Gate, *, is_brief: bool = False) -> None:
    say(styled(headline(gate), "red" if gate.exit_status else "green"))
    changed, room = sorted(gate.having("changed"), key=lambda each: each.expected), max((columns() - 30) // 2, 40)
    rows = [
        [each.run_id[:12], *_from_the_difference(before, after, room), "yes" if each.expected else styled("no", "red")]
        for each in changed
        for before, after in each.rows()
    ]
    say_table(["RUN", "BEFORE", "AFTER", "EXPECTED"], rows[:_MAX_SHOWN], "  ")
    if rows[_MAX_SHOWN:]:
        say(f"  … and {len(rows) - _MAX_SHOWN:,} more")
    if any(not each.is_whole for each in changed) and not is_brief:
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


def _from_the_difference(before: str, after: str, room: int) -> list[str]:
    """Two texts cut to fit, so that the place where they first differ is still shown."""
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, before, after)))
    if max(len(before), len(after)) <= room or same < room // 2:
        return [clipped(before, room), clipped(after, room)]
    start = max(before.rfind(", ", 0, same) + 2, same - room // 3)  # the argument that differs, or the end of it
    return [clipped(f"{text[: room // 4]}…{text[start:]}", room) for text in (before, after)]
