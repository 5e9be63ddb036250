"""`drift` and `watch`."""

import logging
import threading
from argparse import Namespace
from contextlib import ExitStack
from datetime import UTC, datetime
from itertools import groupby
from typing import TYPE_CHECKING

from backtrail.cli.opening import deployed, reading_of
from backtrail.cli.terminal import say, say_json, say_table, say_wrapped, styled
from backtrail.errors import InputError
from backtrail.queries.moments import read_period
from backtrail.wording import counted

if TYPE_CHECKING:
    from backtrail.forensics.drift.changes import Drift
    from backtrail.watching.service import Watched

_STATUSES = {"ongoing": ("", ""), "over": (" It is over.", "dim"), "recovery": (" It is as it used to be.", "green")}


def _since_s(arguments: Namespace) -> float | None:
    return (
        None if arguments.since is None else max(read_period(arguments.since, datetime.now(UTC)).first.timestamp(), 0)
    )


def say_drift(found: "Drift", *, with_conditions: bool = True) -> None:
    for (tenant, agent, when), changes in groupby(found.changes, lambda each: (each.tenant, each.agent, each.when)):
        say(styled(agent if tenant == "default" else f"{tenant}/{agent}", "bold"), when)
        for change in changes:
            sequel, style = _STATUSES[change.status]
            say_wrapped(f"{change.what}, over {counted(change.runs, 'run')}.{sequel}", style=style)
            if with_conditions and change.status == "ongoing":
                say("   ", styled(f"where {change.describe()['where']}", "dim"))
    if not found.changes and found.compared:
        say(f"No change beyond chance was found in {', '.join(found.compared)}.")
    if found.too_few:
        say(styled(f"Too few runs to tell: {', '.join(found.too_few)}.", "yellow"))
    if not (found.compared or found.too_few or found.undescribed):
        say("There are no runs to compare.")


def drift(arguments: Namespace) -> int:
    since_s = _since_s(arguments)
    with deployed() as deployment:
        found = reading_of(deployment).drift(arguments.agent, None if since_s is None else int(since_s * 1e6))
    if arguments.agent and not (found.compared or found.too_few or found.undescribed):
        raise InputError(
            f"no agent named {arguments.agent!r} has a run in this period; `backtrail runs` shows each run's"
        )
    if found.undescribed:
        left_out = f"{counted(found.undescribed, 'run')} from before the upgrade could not be compared"
        logging.getLogger("backtrail").warning("%s; `backtrail rebuild --from-archive` adds them", left_out)
    if arguments.json:
        say_json([change.describe() for change in found.changes])
    else:
        say_drift(found)
        if since_s is not None:
            say(styled("Only changes that began in that period are shown. An older one may still go on.", "dim"))
    return 0


def _say_watched(watched: "Watched") -> None:
    rows = (
        [name, *(totals[n] for n in ("seen", "scored", "flagged", "failed"))] for name, totals in watched.totals.items()
    )
    say_table(["EVALUATOR", "TRIED", "SCORED", "FLAGGED", "FAILED"], rows)
    for _, alert in watched.firing:
        say(styled(f"firing: {alert.code}", "red"), alert.subject)
        say_wrapped(alert.detail)


def watch(arguments: Namespace) -> int:
    from backtrail.cli.operating import log_as_a_service  # these load Kafka's client, which `drift` does without
    from backtrail.operations.services import pipeline_module, stop_on_signals
    from backtrail.watching.service import Watcher

    since_s, stopping = _since_s(arguments), threading.Event()
    if arguments.once:
        logging.getLogger("backtrail.alerts").setLevel(logging.ERROR)  # they are printed at the end
    else:
        log_as_a_service()
    with deployed(catch_up=False) as deployment, ExitStack() as stack:
        watcher = Watcher(deployment, stack, stopping, since_s)
        if arguments.listen:
            pipeline_module("operations.monitoring").serve_monitoring(arguments.listen, watcher.reading)
        stop_on_signals(stopping)
        names = ", ".join(lane.name for lane in watcher.lanes) or "no evaluator"
        logging.getLogger("backtrail").info("watching with %s", names)
        watched = watcher.run(once=arguments.once)
    if arguments.json:
        shown = ("code", "subject", "release", "detail", "link")
        firing = [
            {"tenant": tenant, **{name: getattr(alert, name) for name in shown}} for tenant, alert in watched.firing
        ]
        counts = ("scored", "flagged", "failed")
        totals = [{"name": name, **{n: own[n] for n in counts}} for name, own in watched.totals.items()]
        say_json({"evaluators": totals, "firing": firing})
    elif arguments.once:
        _say_watched(watched)
    return int(arguments.once and bool(watched.firing))
