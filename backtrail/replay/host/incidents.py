"""Replays exported runs for tests. Violations that an incident itself holds fail no test: they are why it was kept."""

import shlex
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backtrail.errors import BacktrailError
from backtrail.replay.host.files import verify_file
from backtrail.replay.host.runner import Experiment, replay
from backtrail.replay.plan import INCOMPLETE, Effect, Plan, Report, Why, parse_contract, parse_overrides, parse_pairs
from backtrail.replay.wording import first_words, report_lines, verdict_line
from backtrail.schemas.bodies import RAISED
from backtrail.settings import load_settings


@dataclass(frozen=True)
class WhatIf:
    """What the code did with a recorded run."""

    effects: Sequence[Effect]  # all that it asked for, in order; none was run
    outcome: Any  # None if it stopped at a proposed side effect

    @property
    def proposed(self) -> list[Effect]:
        """The side effects that the original did not make."""
        return [effect for effect in self.effects if effect.proposed]

    def effect(self, name: str) -> Effect:
        """The only side effect of this name."""
        __tracebackhide__ = True
        named = [effect for effect in self.effects if effect.name == name]
        if len(named) != 1:
            raise AssertionError(
                f"{name} was asked for {len(named)} times, among: {', '.join(map(str, self.effects)) or 'nothing'}"
            )
        return named[0]


def _listed(given: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given))


def _plan_of(
    agent: str | Sequence[str],
    *,
    rerun: str | Sequence[str] = (),
    live: str | Sequence[str] = (),
    double: Mapping[str, str] | str | Sequence[str] = {},
    override: Mapping[str | int, Any] | str | Sequence[str] = {},
    fork_at: int | None = None,
    accept: str = "",
    check_schedule: bool = False,
    partial: bool = False,
    allow_write: Sequence[str | Path] = (),
    allow_exec: bool = False,
    no_sandbox: bool = False,
    timeout: float = 600,
) -> Plan:
    """`agent` is MODULE:FUNCTION, or a command: its words, or one line."""
    words = shlex.split(agent) if isinstance(agent, str) else _listed(agent)
    overrides: Mapping[Any, Any] = override if isinstance(override, Mapping) else parse_overrides(_listed(override))
    return Plan(
        mode="logical",
        function=words[0] if len(words) == 1 else "",
        command=words if len(words) > 1 else [],
        rerun=_listed(rerun),
        live=_listed(live),
        doubles=dict(double) if isinstance(double, Mapping) else parse_pairs("double", _listed(double)),
        overrides={str(name): value for name, value in overrides.items()},
        fork_at=fork_at,
        accept=parse_contract(accept),
        check_schedule=check_schedule,
        partial=partial,
        allow_write=_listed(allow_write),
        allow_exec=allow_exec,
        sandbox=not no_sandbox,
        timeout_s=timeout,
        search_path=list(sys.path),
    )


class Incidents:
    def __init__(self, beside: Path, fail: Callable[[str], None]) -> None:
        """A relative path is looked for in `beside`, and then from the current folder. `fail` ends the test."""
        self._beside, self._fail = beside, fail

    def __call__(self, export: str | Path, agent: str | Sequence[str], **options: Any) -> Any:
        """Fails unless the run replays with no divergence. Returns its outcome."""
        __tracebackhide__ = True
        report = self._replay(export, _plan_of(agent, **options)).report
        if report.result != "same":
            self._fail(_described(export, report))
        return report.outcome

    def what_if(self, export: str | Path, agent: str | Sequence[str], **options: Any) -> WhatIf:
        """Fails only if the code raises anew, or gets neither to its end nor to a side effect that the original did not make."""
        __tracebackhide__ = True
        report, _, _, observed = self._replay(export, _plan_of(agent, **options))
        got_far_enough = observed.stopped_at_effect if observed.stopped else bool(report.ending)
        if (
            report.status == INCOMPLETE
            or observed.blocked
            or not got_far_enough
            or (report.diverged and report.ending == RAISED)
        ):
            self._fail(_described(export, report))
        return WhatIf(observed.effects, report.outcome)

    def _replay(self, export: str | Path, plan: Plan) -> Experiment:
        __tracebackhide__ = True
        path = self._beside / export if (self._beside / export).exists() else Path(export)
        try:
            settings = load_settings()
            experiment = replay(verify_file(path, settings), plan, settings)
        except BacktrailError as error:
            self._fail(str(error))
        doubts = (
            reason.text for reason in experiment.report.reasons if reason.why not in (Why.ASSUMED, Why.UNANSWERED)
        )
        for doubt in dict.fromkeys(doubts):
            warnings.warn(f"{export}: {doubt}", stacklevel=3)
        return experiment


def _described(export: str | Path, report: Report) -> str:
    lines = [f"{label}: {text}" for label, text in report_lines(report)]
    lines += [f"{f['code']}: {f['detail']}" for f in report.findings if f["severity"] == "violation"]
    return "\n".join([f"{export}: {first_words(report)}: {verdict_line(report)}", *lines])
