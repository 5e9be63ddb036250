"""`demo`: every line that it prints comes from runs that it has just recorded."""

import time
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from backtrail.cli.diagnosing import say_diagnosis
from backtrail.cli.gate_reports import say_gate
from backtrail.cli.impact import say_harm
from backtrail.cli.opening import deployed
from backtrail.cli.terminal import say, say_json, styled
from backtrail.cli.watching import say_drift
from backtrail.demo.story import COMPLAINT, FIXED_AGENT, MAY_CHANGE, OWED_CENTS, Story, work_the_incident
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, ServiceError
from backtrail.producers.recording.lifecycle import flush
from backtrail.queries.runs import are_sealed, violations_of
from backtrail.reading.results import Row
from backtrail.replay.host.runner import replay_stored
from backtrail.replay.plan import Plan, Report
from backtrail.schemas.findings import Code
from backtrail.schemas.keys import StreamKey
from backtrail.wording import counted, dollars

if TYPE_CHECKING:
    from backtrail.forensics.drift.changes import Drift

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


def _record() -> tuple[list[str], list[str]]:
    """The refund agent's runs, and the bug-fixing agent's."""
    from backtrail.demo import agent, refunds, shop, world

    for order_id, order in shop.ORDERS.items():
        refunds.support(order["email"], f"Please refund {order_id}")
    for ticket in world.TICKETS:
        agent.repair(ticket)
    return refunds.run_ids[-len(shop.ORDERS) :], agent.run_ids[-len(world.TICKETS) :]


def _replays_of_a_violation(deployment: Deployment, violations: Sequence[Row]) -> list[Report]:
    """On the same code and on a reworded prompt. They give the fleet's report and the console something to show."""
    detached = next(row for row in violations if row["code"] == Code.VERIFICATION_EVIDENCE_DETACHED.name)
    key = StreamKey(detached["tenant"], detached["run_id"])
    deployment.journal.log_access([key], "replay", "the demo")
    verified = deployment.reader.verify(key)
    plans = (Plan(mode="logical", function=f"backtrail.demo.{module}:repair") for module in ("agent", "reworded"))
    return [replay_stored(deployment, verified, plan).report for plan in plans]


def _say_part(title: str, command: str) -> None:
    say(styled(title, "bold"))
    say(styled(f"$ {command}", "cyan"))


def _say_story(story: Story) -> None:
    run, step, cents = story.run_id[:12], story.refund.step.number, story.refund.arguments["cents"]
    _say_part(
        f"1. A customer complains: {COMPLAINT} was owed {dollars(OWED_CENTS / 100)}.", f"backtrail search {COMPLAINT}"
    )
    say(f"That is run {run}. At step {step} it refunded {dollars(cents / 100)}.")
    say()
    _say_part("2. What was the cause?", f"backtrail diagnose {run} --step {step} --value {cents}")
    say_diagnosis(story.diagnosis, shown=1)
    say()
    _say_part(
        "3. Who else was harmed?", f"backtrail impact --from {run}:{story.diagnosis.suspects[0].step} --value {cents}"
    )
    say_harm(story.exposure, story.exposed)
    say()
    gate = f"""backtrail gate --where "agent='refunds'" --agent {FIXED_AGENT} \\"""
    _say_part("4. Does the fix change those refunds, and no others? Nothing is refunded again.", gate)
    say(styled(f'    --rerun find_policy --live model --expect "{MAY_CHANGE}"', "cyan"))
    say_gate(story.gate, is_brief=True)
    say()
    say(
        styled("5. The incident is now a test:", "bold"),
        f'assert run.effect("refund").arguments["cents"] == {OWED_CENTS}',
    )
    for code, refunded in zip(("the old code", "the fix"), story.refunded, strict=True):
        say(
            f"  on {code}, it",
            styled("passes", "green") if refunded == OWED_CENTS else styled(f"fails: {refunded}", "red"),
        )


def _a_week(deployment: Deployment) -> "Drift":
    from backtrail.demo.week import record_a_week, watch_the_week

    _violations(deployment, record_a_week())
    return watch_the_week(deployment)


def demo(arguments: Namespace) -> int:
    with deployed() as deployment:
        if not deployment.settings.enabled:
            raise InputError("recording is turned off by the `enabled` setting")
        with deployment.warehouse():  # fails now, before anything is recorded, if the extra is missing
            refunds, repairs = _record()
        violations = _violations(deployment, [*refunds, *repairs])
        story = work_the_incident(deployment, refunds)
        replays = [report.model_dump(mode="json") for report in _replays_of_a_violation(deployment, violations)]
        drift = _a_week(deployment) if arguments.week else None
    if arguments.json:
        told = {
            "runs": repairs,
            "findings": violations,
            "replays": replays,
            "refunds": refunds,
            "story": story.describe(),
        }
        say_json(told | ({"drift": [change.describe() for change in drift.changes]} if drift else {}))
        return 0
    _say_story(story)
    say()
    if drift:
        _say_part(
            "6. Nobody has complained about the returns agent. Has its week been fine?",
            "backtrail drift --agent returns",
        )
        say_drift(drift, with_conditions=False)
        say()
    found = f"A bug-fixing agent ran too, with {counted(len(violations), 'violation')}. Next:"
    say(found, styled("backtrail runs --code violation", "cyan"), "or", styled("backtrail serve", "cyan"))
    return 0
