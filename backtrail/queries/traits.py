"""The kinds of run that the console counts. A count and the list that it links to share one condition, so they agree."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from backtrail.errors import InputError
from backtrail.queries.conditions import among
from backtrail.queries.filters import Condition


class Trait(NamedTuple):
    title: str  # completes "Runs that …"
    sql: str  # on `run_rows`


def _replayed(condition: str) -> str:
    return among("replays", f"({condition}) AND toUnixTimestamp64Micro(time) >= {{replayed_us:Int64}}")


_JUDGED: Final = "state != 'open' AND NOT erased"
TRAITS: Final = {
    "failed": Trait("failed", "ending IN ('raised', 'cancelled') OR verdict = 'FAIL' OR state = 'abandoned'"),
    "violation": Trait("have a violation", among("_findings", "severity = 'violation'")),
    "cost": Trait("have a known cost", "cost_usd IS NOT NULL AND (model_calls > 0 OR cost_usd > 0)"),
    "no_cost": Trait("have a cost that is not known", "cost_usd IS NULL AND NOT erased"),
    "duration": Trait("ended, and are timed", "state = 'sealed' AND started_us > 0 AND ended_us > started_us"),
    "incomplete": Trait("have an incomplete manifest", f"{_JUDGED} AND completeness < 1"),
    "unavailable": Trait("lack a payload", among("runs", f"{_JUDGED} AND payloads_available < payloads")),
    "altered": Trait("were altered", among("runs", f"{_JUDGED} AND NOT intact")),
    "replayed": Trait("were replayed", _replayed("true")),
    "not_in_full": Trait(
        "did not replay in full",
        _replayed("status IN ('PARTIAL_REPLAY', 'REPLAY_INCOMPLETE') OR (status = 'FULL_REPLAY' AND diverged)"),
    ),
    "partial": Trait("replayed in part", _replayed("status = 'PARTIAL_REPLAY'")),
    "replay_lacked": Trait("lacked evidence in a replay", _replayed("missing > 0")),
    "schedule": Trait("depend on the order of their calls", _replayed("schedule_sensitive")),
    "uncovered": Trait(
        "could not answer a counterfactual", _replayed("status = 'COUNTERFACTUAL_REPLAY' AND calls_unknown > 0")
    ),
    "disagreed": Trait("got another verdict in a replay", _replayed("verdicts_agreed < verdicts")),
}


def conditions_of(
    *, trait: str, code: str, severity: str, missing: str, release: str, replayed_us: int
) -> Iterator[Condition]:
    """Any may be empty. `release` is TENANT/ID, matched exactly; `replayed_us` is the earliest replay that counts."""
    if trait and trait not in TRAITS:
        raise InputError(f"`having` is one of {', '.join(TRAITS)}")
    yield TRAITS[trait].sql if trait else "true", {"replayed_us": replayed_us}
    if severity:
        is_it = "severity = lower({severity:String}) AND lower({own_code:String}) IN ('', lower(code), severity)"
        yield among("_findings", is_it), {"severity": severity, "own_code": code}
    if missing:
        yield "state != 'open' AND mapContains(missing, {artifact:String})", {"artifact": missing}
    if release:
        yield "concat(tenant, '/', release) = {of_release:String}", {"of_release": release}
