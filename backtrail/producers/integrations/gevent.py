"""Carries a run into the greenlets that it spawns, and gives each a lane."""

import contextvars
from functools import partial
from typing import Any, Final

from backtrail.producers.hooking.guard import callback
from backtrail.producers.integration import Integration
from backtrail.producers.port.scope import CURRENT, current, lane_ended, lane_for
from backtrail.schemas.bodies import CANCELLED


@callback("a new greenlet")
def _spawned(greenlet: Any) -> None:
    if scope := current():
        lane = lane_for(scope, getattr(greenlet, "_run", None))
        context = greenlet.gr_context or contextvars.Context()
        context.run(CURRENT.set, scope._replace(lane=lane))
        greenlet.gr_context = context
        greenlet.rawlink(partial(lane_ended, lane))


def _patch(module: Any) -> None:
    module.Greenlet.add_spawn_callback(_spawned)


INTEGRATION: Final = Integration(
    name="gevent",
    versions="gevent 24 or later",
    patches={"gevent": _patch},
    conduits=["gevent"],
    endings={"greenlet:GreenletExit": CANCELLED},
)
