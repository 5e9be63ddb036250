"""The `replay_incident` fixture: an exported run as a regression test. Loading this costs other test runs nothing."""

from typing import Any

import pytest


def _replay_incident(request: Any) -> Any:
    """Replay an exported run with `MODULE:FUNCTION`, in the sandbox.

    Calling it fails the test unless the run replays, and returns the outcome. Its `what_if` lets the code differ, and
    gives the side effects that the code then asks for. Both take the options of `backtrail replay` as keywords.
    """
    from backtrail.replay.host.incidents import Incidents

    def fail(message: str) -> None:
        raise pytest.fail.Exception(message, pytrace=False) from None

    return Incidents(request.path.parent, fail)


replay_incident = pytest.fixture(name="replay_incident")(_replay_incident)
