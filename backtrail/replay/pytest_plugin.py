"""The `replay_incident` fixture: an exported run as a regression test. Loading this costs other test runs nothing."""

import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest


def _replay_incident(request: Any) -> Callable[..., Any]:
    """Replay an export with `MODULE:FUNCTION` in the sandbox; fail unless it replays; return what the code returned.

    A relative path is looked for beside the test, and then from the current directory. `accept` and `allow_write` are
    as the flags are. Violations that the incident itself holds do not fail the test: they are why it was kept.
    """

    def replay_incident(export: str | Path, agent: str, *, accept: str = "", allow_write: Sequence[str] = ()) -> Any:
        from backtrail.errors import BacktrailError
        from backtrail.replay.host.files import verify_file
        from backtrail.replay.host.runner import replay
        from backtrail.replay.plan import INCOMPLETE, Plan, parse_contract
        from backtrail.replay.wording import report_lines
        from backtrail.settings import load_settings

        __tracebackhide__ = True
        beside = request.path.parent / export
        try:
            settings = load_settings()
            plan = Plan(
                mode="logical",
                function=agent,
                accept=parse_contract(accept),
                search_path=list(sys.path),
                allow_write=list(map(str, allow_write)),
            )
            report = replay(verify_file(beside if beside.exists() else Path(export), settings), plan, settings).report
        except BacktrailError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if report.diverged or report.status == INCOMPLETE:
            lines = [f"{label}: {text}" for label, text in report_lines(report)]
            lines += [f"{f['code']}: {f['detail']}" for f in report.findings if f["severity"] == "violation"]
            pytest.fail("\n".join([f"{export}: {report.status}", *lines]), pytrace=False)
        for assumption in (text for text in report.assumptions if "not compared" in text):
            warnings.warn(f"{export}: {assumption}", stacklevel=2)
        return report.outcome

    return replay_incident


replay_incident = pytest.fixture(name="replay_incident")(_replay_incident)
