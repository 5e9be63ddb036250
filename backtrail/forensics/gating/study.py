"""What a gate that rehearses finds beyond each run's verdict, and that in words for every report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from backtrail.wording import counted, dollars, duration


class Rate(NamedTuple):
    """Of samples that did otherwise than the recording, with its 95% interval."""

    share: float
    low: float
    high: float
    samples: int

    def __str__(self) -> str:
        return f"{self.share:.0%} ({self.low:.0%} to {self.high:.0%})"


class Noise(NamedTuple):
    control: Rate
    candidate: Rate


class Scored(NamedTuple):
    name: str
    control: float | None
    candidate: float | None
    interval: tuple[float, float] | None  # of the candidate's mean less the control's
    sessions: int
    is_worse: bool
    trouble: str = ""  # why it says too little

    @property
    def verdict(self) -> str:
        if self.is_worse or self.trouble:
            return "worse" if self.is_worse else "unknown"
        return "better" if self.interval and self.interval[0] > 0 else "not shown to differ"


class Shift(NamedTuple):
    """The shares of sessions in which each side called a tool."""

    tool: str
    control: float
    candidate: float


class Usage(NamedTuple):
    cost_usd: float | None
    tokens: float | None
    latency_s: float


@dataclass(frozen=True, kw_only=True)
class Study:
    sessions: int | None = None  # None if runs were taken by themselves
    noise: Noise | None = None
    scores: Sequence[Scored] = ()
    shifts: Sequence[Shift] = ()
    usage: tuple[Usage, Usage] | None = None  # the control's, and the candidate's
    cost_usd: float | None = 0.0  # that this command spent
    reused: int = 0  # answers that a stopped gate had paid for
    is_capped: bool = False
    oddities: tuple[int, int] = (0, 0)  # as `Summing.oddities` gives them
    shares_a_new_prompt: bool = False  # likewise
    may_share_a_prompt: bool = False  # the control is meant to be a later release than the recorded one
    assumptions: Sequence[str] = ()
    options: Sequence[str] = ()

    @property
    def worse(self) -> list[str]:
        return [each.name for each in self.scores if each.is_worse]

    @property
    def has_an_untried_prompt(self) -> bool:
        return self.shares_a_new_prompt and not self.may_share_a_prompt

    @property
    def is_unsettled(self) -> bool:
        return self.is_capped or self.has_an_untried_prompt or any(each.trouble for each in self.scores)

    @property
    def is_odd(self) -> bool:
        return self.oddities[1] > self.oddities[0]

    def table(self) -> list[tuple[str, str, str, str]]:
        """Rows of a measure, the control's figure, the candidate's, and a remark."""
        rows = [("unlike the recording", str(self.noise.control), str(self.noise.candidate), "")] if self.noise else []
        for each in self.scores:
            figures = ("" if mean is None else f"{mean:.3g}" for mean in (each.control, each.candidate))
            interval = f" (a change of {each.interval[0]:+.2g} to {each.interval[1]:+.2g})" if each.interval else ""
            interval += f", over {each.sessions} of {self.sessions}" if each.sessions < (self.sessions or 0) else ""
            rows.append((each.name, next(figures), next(figures), f"{each.verdict}{interval}"))
        rows += [
            (f"calls {each.tool}", f"{each.control:.0%}", f"{each.candidate:.0%}", "less often") for each in self.shifts
        ]
        if self.usage:
            unit, (old, new) = "session" if self.sessions else "run", self.usage
            costs = ("not known" if usd is None else dollars(usd) for usd in (old.cost_usd, new.cost_usd))
            tokens = ("not known" if count is None else f"{count:,.0f}" for count in (old.tokens, new.tokens))
            rows.append((f"cost a {unit}", next(costs), next(costs), ""))
            rows.append((f"tokens a {unit}", next(tokens), next(tokens), ""))
            rows.append((f"model's time a {unit}", duration(old.latency_s), duration(new.latency_s), ""))
        return rows

    def notes(self) -> Iterator[tuple[str, str]]:
        """Each with its label."""
        yield from (("unscored", f"{each.name}: {each.trouble}") for each in self.scores if each.trouble)
        if self.has_an_untried_prompt:
            yield (
                "caution",
                "both sides gave the model the same instructions, which are not the recorded ones, so that change of prompt "
                "was not tested. Give a --control that has the old prompt in its code or in a file of its own, "
                "or pass --same-prompt if this release does not change the prompt",
            )
        if self.is_odd:
            rare = f"in {counted(self.oddities[1], 'session')} the candidate now and then did what unchanged code never did"
            yield "caution", f"{rare}, and in {self.oddities[0]} it was the other way round. That may be chance"
        yield from (("assumed", text) for text in self.assumptions)
        if self.cost_usd or self.reused:
            again = f"; {counted(self.reused, 'answer')} came from a gate that was stopped" if self.reused else ""
            yield "spent", ("not known" if self.cost_usd is None else dollars(self.cost_usd)) + again
        if self.is_capped:
            yield "stopped", "--max-cost was reached. Run the same command again, and it goes on without paying twice"

    def describe(self) -> dict[str, Any]:
        def rate(of: Rate) -> dict[str, Any]:
            return {"rate": of.share, "interval": [of.low, of.high], "samples": of.samples}

        fields = ("name", "control", "candidate", "interval", "sessions", "verdict")
        sides = zip(("control", "candidate"), self.usage or (), strict=False)
        return {
            "noise": self.noise and {"control": rate(self.noise.control), "candidate": rate(self.noise.candidate)},
            "cost_usd": self.cost_usd,
            "scores": [{name: getattr(each, name) for name in fields} for each in self.scores],
            "called_less": [each._asdict() for each in self.shifts],
            "usage": {side: usage._asdict() for side, usage in sides} or None,
            "stopped": self.is_capped,
            "assumptions": self.assumptions,
            "options": self.options,
        }
