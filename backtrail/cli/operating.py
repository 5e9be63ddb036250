"""`init`, `doctor`, `ship`, `process`, `alerts`, `dead-letters` and `seal`."""

import json
import logging
import threading
from argparse import Namespace
from itertools import islice

from backtrail.cli.opening import deployed
from backtrail.cli.terminal import say, say_json, say_table, styled
from backtrail.common.kafka import Sender, client_config, topics_of
from backtrail.deployment import open_deployment
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.operations.dead_letters import dead_letters
from backtrail.operations.instructions import PARTS
from backtrail.operations.provisioning import examine
from backtrail.operations.services import run_worker, stop_on_signals
from backtrail.producers.log.shipping import ship_orphans
from backtrail.settings import load_settings
from backtrail.wording import counted

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}
_MAX_LISTED = 10_000


def log_as_a_service() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, force=True)
    logging.getLogger("backtrail").setLevel(logging.INFO)


def _examine(arguments: Namespace, mend: bool) -> int:
    checks = []
    for check in examine(open_deployment(), mend=mend):
        checks.append(check)
        if not arguments.json:
            say(styled(f"{check.status:<8}", _STYLES[check.status]), f"{check.subject:<13}", check.detail)
    if arguments.json:
        say_json([{"subject": c.subject, "status": c.status, "detail": c.detail} for c in checks])
    return max(check.exit_status for check in checks)


def init(arguments: Namespace) -> int:
    if arguments.print:
        settings = load_settings()
        parts = {name: "\n".join(part(settings)) for name, part in PARTS.items() if arguments.print in (name, "all")}
        print(json.dumps(parts) if arguments.json else "\n\n".join(parts.values()))
        return 0
    return _examine(arguments, mend=True)


def doctor(arguments: Namespace) -> int:
    return _examine(arguments, mend=False)


def ship(arguments: Namespace) -> int:
    """With --follow, the command goes on until it is stopped, and then sends what is left."""
    settings, stopping = load_settings(), threading.Event()
    sender = Sender(settings)
    if arguments.follow:
        stop_on_signals(stopping)
    while arguments.follow and not stopping.wait(1):
        try:
            ship_orphans(settings, sender, live_too=True)
        except ServiceError as error:
            logging.getLogger("backtrail").warning("%s", error)
    sender.partitions(topics_of(settings).events(settings.own_tenant))
    sent = ship_orphans(settings, sender, live_too=True)
    if arguments.json:
        say_json({"events": sent})
    else:
        say(f"Shipped {counted(sent, 'event')}.")
    return 0


def process(arguments: Namespace) -> int:
    deployment = open_deployment()
    client_config(deployment.settings)
    log_as_a_service()
    run_worker(deployment, arguments.engine, arguments.listen)
    return 0


def alerts(arguments: Namespace) -> int:
    try:
        from backtrail.operations.alerting import run_alerter
    except ImportError:
        raise MissingExtraError("pipeline", "delivering alerts") from None
    log_as_a_service()
    run_alerter(load_settings(), arguments.listen)
    return 0


def dead_letters_command(arguments: Namespace) -> int:
    letters = dead_letters(load_settings(), redrive=arguments.redrive)
    listed = list(islice(letters, _MAX_LISTED))
    rest = [letter["redriven"] for letter in letters]
    if arguments.json:
        say_json(listed)
        return 0
    say_table(
        ["SOURCE", "KEY", "BYTES", "REASON"],
        (
            [f"{x['topic']}[{x['partition']}]@{x['offset']}", x["key"][:60], x["bytes"], x["reason"]]
            for x in listed[:100]
        ),
    )
    driven = sum(letter["redriven"] for letter in listed) + sum(rest)
    say(counted(len(listed) + len(rest), "dead letter") + (f"; {driven} sent back." if arguments.redrive else "."))
    return 0


def seal(arguments: Namespace) -> int:
    with deployed() as deployment:
        key = deployment.reader.resolve(arguments.run)
        deployment.seal(key)
        state = deployment.reader.verify(key).state
    if arguments.json:
        say_json({"run_id": key.run_id, "state": state})
    else:
        say(f"Run {key.run_id} is {state}.")
    return 0
