"""`runs`, `search` and `score`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Final

from backtrail.cli.opening import deployed, reading_of
from backtrail.cli.terminal import clipped, say, say_json, say_table, styled, width_of
from backtrail.errors import BacktrailError
from backtrail.queries.filters import RunFilter, checked_filter
from backtrail.reading.results import Row
from backtrail.reading.service import Reading
from backtrail.wording import dollars

_FILTERS: Final = ("session", "subject", "label", "score", "agent", "release", "code", "since", "until")
_WORDS_FOR_VALUES: Final = {"true": "1", "yes": "1", "up": "1", "false": "0", "no": "0", "down": "0"}
Columns = dict[str, Callable[[Row], object]]


def _filter_of(arguments: Namespace) -> RunFilter:
    return checked_filter(**{name: getattr(arguments, name) for name in _FILTERS})


def _say_rows(rows: Sequence[Row], columns: Columns) -> None:
    """A column that says nothing about any of these rows is left out. The last one gets the room that is left."""
    is_one_tenant = len({row["tenant"] for row in rows}) < 2
    columns = {
        "RUN": lambda row: row["run_id"][:12],
        "TENANT": lambda row: "" if is_one_tenant else row["tenant"],
        "STARTED (UTC)": lambda row: "" if row.get("erased") else row["started"][:19],
        "AGENT": lambda row: clipped(row["agent"], 20),
        "SESSION": lambda row: clipped(row["session"], 20),
        **columns,
    }
    shown = {title: cell for title, cell in columns.items() if any(width_of(cell(row)) for row in rows)}
    say_table(list(shown), ([cell(row) for cell in shown.values()] for row in rows), fits_width=True)


def runs(arguments: Namespace) -> int:
    limit, wanted = arguments.limit or (10_000 if arguments.json else 50), _filter_of(arguments)
    with deployed() as deployment:
        reading = reading_of(deployment, arguments)
        rows = reading.runs(wanted, limit + 1)
        rows, has_more = rows[:limit], len(rows) > limit
        rows = _with_tasks_if_readable(reading, rows) if arguments.tasks or not arguments.json else rows
    if arguments.json:
        say_json(rows)
    elif not rows:
        say("No runs yet. Record one, or try `backtrail demo`." if wanted == RunFilter() else "No run matches.")
    else:
        columns: Columns = {
            "RELEASE": lambda row: clipped(row["release_name"], 16) or row["release"][:12],
            "STATE": lambda row: "erased" if row["erased"] else row["state"],
            "OUTCOME": lambda row: row["verdict"] or row["ending"],
            "COST": _cost_of,
            "VIOLATIONS": lambda row: styled(row["violations"] or "", "red"),
            "TASK": lambda row: row.get("task", ""),
        }
        _say_rows(rows, columns)
    if has_more and not arguments.json:
        say(styled(f"These are the newest {limit}; --limit shows more.", "dim"))
    return 0


def _cost_of(row: Row) -> str:
    if row["cost_usd"] is None:
        return "" if row["erased"] else "not known"
    return dollars(row["cost_usd"]) if row["cost_usd"] else ""


def _with_tasks_if_readable(reading: Reading, rows: list[Row]) -> list[Row]:
    """Someone who has ClickHouse, but not the store or its keys, still gets the list."""
    try:
        return reading.with_tasks(rows)
    except BacktrailError as error:
        logging.getLogger("backtrail").warning("the tasks are not shown: %s", error)
        return rows


def search(arguments: Namespace) -> int:
    limit, wanted = arguments.limit or 50, _filter_of(arguments)
    with deployed() as deployment:
        searched = reading_of(deployment, arguments).search(arguments.words, wanted, limit)
    hits = searched.hits
    if arguments.json:
        say_json(hits)
    elif hits:
        _say_rows(hits, {"STEP": lambda hit: hit["step"] or "", "FOUND": lambda hit: hit["snippet"]})
    else:
        outcome = "That is in nothing that could be searched." if searched.caveat else "No run holds that."
        say(outcome, "Whole words are matched, so give all of an id or an address.")
    if searched.caveat:
        print(f"backtrail: {searched.caveat}", file=sys.stderr)
    if len(hits) == limit:
        print(f"backtrail: these are the newest {limit}; --limit may show more", file=sys.stderr)
    return 0


def score(arguments: Namespace) -> int:
    with deployed() as deployment:
        reading = reading_of(deployment)
        added = reading.add_score(
            reading.resolve(arguments.run),
            name=arguments.name,
            value=_WORDS_FOR_VALUES.get(arguments.value.strip().lower(), arguments.value),
            comment=arguments.comment,
            step=arguments.step,
        )
    if arguments.json:
        say_json(added)
    else:
        step = f"step {added['step']} of " if added["step"] else ""
        say(f"Scored {step}run {added['run_id'][:12]}: {added['name']} = {added['value']:g}.")
    return 0
