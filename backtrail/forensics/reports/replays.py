"""A run's earlier replays, read from the store, so that they can be listed without ClickHouse."""

from itertools import islice
from typing import Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.evidence.lineage import Lineage
from backtrail.replay.plan import Report
from backtrail.schemas.bodies import Replay
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey, StreamKind

MAX_REPLAYS_READ: Final = 500  # of one run


class KeptReplay(NamedTuple):
    event: Event[Replay]
    report: Report | None  # None if it is no longer kept


def kept_replay(graph: Lineage) -> KeptReplay | None:
    event = next(iter(graph.of(Replay)), None)
    stored = event and graph.payloads.get(event, "report")
    return event and KeptReplay(event, Report.model_validate_json(stored) if stored else None)


def replays_of(deployment: Deployment, key: StreamKey) -> list[KeptReplay]:
    """Newest first."""
    records = list(islice(deployment.store.keys(key.tenant, StreamKind.REPLAY, key.run_id), MAX_REPLAYS_READ))
    graphs = (Lineage(stored.key, stored.events) for stored in deployment.store.load_each(records, lambda *_: True))
    return sorted(filter(None, map(kept_replay, graphs)), key=lambda replay: -replay.event.time_us)
