"""`sql`, `report` and `rebuild`."""

import json
import os
from argparse import Namespace
from datetime import UTC, datetime
from typing import Any

from backtrail.cli.opening import deployed, reading_of
from backtrail.cli.terminal import SEVERITY_STYLES, say, say_json, say_table, styled
from backtrail.errors import InputError
from backtrail.operations.rebuild import rebuild
from backtrail.queries.metric_names import METRICS, metric_in_words
from backtrail.queries.moments import read_period
from backtrail.wording import counted


def _cell(value: Any) -> object:
    return (
        "NULL"
        if value is None
        else value
        if type(value) in (str, int, float)
        else json.dumps(value, ensure_ascii=False)
    )


def sql(arguments: Namespace) -> int:
    with deployed() as deployment:
        rows = reading_of(deployment).sql(arguments.query)
    if arguments.json:
        say_json(rows)
    elif rows:
        say_table(list(rows[0]), ([_cell(value) for value in row.values()] for row in rows))
    else:
        say(styled("No rows.", "dim"))
    return 0


def report(arguments: Namespace) -> int:
    with deployed() as deployment:
        found = reading_of(deployment).report(arguments.days or 0)
    if arguments.json:
        say_json(found)
        return 0
    fleet = found["fleet"]
    say(
        styled(f"Replay quality over {counted(fleet['runs'], 'run')} and {counted(fleet['replays'], 'replay')}", "bold")
    )
    say_table([], ([title, metric_in_words(metric, fleet[metric])] for metric, title in METRICS.items()), "  ")
    rates = ("manifest_completeness", "artifact_availability_rate", "full_replay_success_rate")
    tables: list[tuple[list[str], list[list[object]]]] = [
        (
            ["RELEASE", "NAME", "RUNS", "MANIFEST", "ARTIFACTS", "FULL REPLAY"],
            [
                [r["release"][:12] or "(none)", r["name"], r["runs"], *(metric_in_words(m, r[m]) for m in rates)]
                for r in found["by_release"]
            ],
        ),
        (
            ["FINDING", "SEVERITY", "RUNS"],
            [[f["code"], styled(f["severity"], SEVERITY_STYLES[f["severity"]]), f["runs"]] for f in found["findings"]],
        ),
        (
            ["MOST OFTEN MISSING", "RUNS", "TIMES"],
            [[m["artifact"], m["affected"], m["total"]] for m in found["missing"]],
        ),
    ]
    for header, rows in tables:
        if rows:
            say()
            say_table(header, rows)
    return 0


def rebuild_command(arguments: Namespace) -> int:
    since_s = None
    if arguments.since:
        since_s = max(read_period(arguments.since, datetime.now(UTC)).first.timestamp(), 0)
    if arguments.from_archive and (arguments.since or arguments.store):
        raise InputError("--since and --store rewind the topic, so they do not go with --from-archive")
    if arguments.database:
        os.environ["BACKTRAIL_CLICKHOUSE_DATABASE"] = arguments.database
    with deployed() as deployment:
        if arguments.database and not deployment.settings.kafka:
            raise InputError("--database is for the fleet; the embedded deployment has one database")
        runs, lacking = rebuild(deployment, from_archive=arguments.from_archive, since_s=since_s, store=arguments.store)
    database = deployment.settings.clickhouse_database
    if arguments.json:
        say_json({"database": database, "runs": runs, "lacking": lacking})
    else:
        say(f"Rebuilt {'the store and ' * arguments.store}database {database}: {counted(runs, 'run')}.")
        if lacking:
            say(
                styled(f"The store has lost events of {counted(lacking, 'run')}.", "red"),
                "`backtrail rebuild --store` restores them.",
            )
    return int(lacking > 0)
