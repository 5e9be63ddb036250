"""`demo`: every line that it prints comes from runs that it has just recorded."""

import time
from argparse import Namespace

from backtrail.cli.opening import deployed
from backtrail.cli.replaying import say_report
from backtrail.cli.terminal import counted, say, say_json, say_table, styled
from backtrail.cli.tree import say_tree
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, ServiceError
from backtrail.producers.runtime.lifecycle import flush
from backtrail.queries.runs import are_sealed, violations_of
from backtrail.replay.host.runner import replay_stored
from backtrail.replay.plan import Plan
from backtrail.schemas.findings import Code
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import Row

_WAIT_S = 30


def _violations(deployment: Deployment, run_ids: list[str]) -> list[Row]:
    """In the fleet, the workers need a moment."""
    flush()
    deployment.catch_up()
    deadline = time.monotonic() + _WAIT_S
    with deployment.warehouse() as warehouse:
        while not are_sealed(warehouse, run_ids):
            if time.monotonic() > deadline:
                raise ServiceError("the demo's runs were not processed; `backtrail doctor` says why")
            time.sleep(0.5)
        return violations_of(warehouse, run_ids)


def _record() -> list[str]:
    from backtrail.demo import agent, world

    for ticket in world.TICKETS:
        agent.repair(ticket)
    return list(agent.run_ids)[-len(world.TICKETS) :]


def demo(arguments: Namespace) -> int:
    with deployed() as deployment:
        if not deployment.settings.enabled:
            raise InputError("recording is turned off by the `enabled` setting")
        with deployment.warehouse():  # fails now, before anything is recorded, if the extra is missing
            run_ids = _record()
        violations = _violations(deployment, run_ids)
        detached = next(row for row in violations if row["code"] == Code.VERIFICATION_EVIDENCE_DETACHED.name)
        key = StreamKey(detached["tenant"], detached["run_id"])
        deployment.journal.log_access([key], "replay", "the demo")
        verified = deployment.reader.verify(key)
        same, changed = (
            replay_stored(deployment, verified, Plan(mode="logical", function=f"backtrail.demo.{module}:repair")).report
            for module in ("agent", "reworded")
        )
    if arguments.json:
        say_json(
            {
                "runs": run_ids,
                "findings": violations,
                "replays": [same.model_dump(mode="json"), changed.model_dump(mode="json")],
            }
        )
        return 0
    short = key.run_id[:12]
    say(
        styled(
            f"1. A bug-fixing agent ran {len(run_ids)} times. Backtrail found {counted(len(violations), 'violation')}:",
            "bold",
        )
    )
    say_table([], ([row["run_id"][:12], styled(row["code"], "red")] for row in violations), "  ")
    say()
    say(styled("2. This run's PASS is for another candidate than the one that it merged:", "bold"))
    say_tree(verified)
    say()
    say(styled("3. Run again on its recording, it does the same, and merges nothing:", "bold"))
    say_report(same, brief=True)
    say()
    say(styled("4. Change one word of the prompt, and the replay stops there:", "bold"))
    say_report(changed, brief=True)
    say()
    say(
        "Next:",
        styled(f"backtrail why {short}", "cyan"),
        "·",
        styled("backtrail report", "cyan"),
        "·",
        styled("backtrail serve", "cyan"),
    )
    return 0
