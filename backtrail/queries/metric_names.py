"""The measures of replay quality: the title of each, and how its value is written."""

from typing import Final

METRICS: Final = {
    "manifest_completeness": "Manifest completeness",
    "artifact_availability_rate": "Artifact availability",
    "hash_verification_rate": "Hash verification",
    "full_replay_success_rate": "Full replay success",
    "partial_replay_rate": "Partial replays",
    "missing_artifact_rate": "Replays with missing artifacts",
    "schedule_sensitivity_rate": "Schedule sensitivity",
    "counterfactual_coverage": "Counterfactual coverage",
    "verifier_replay_agreement": "Verifier-replay agreement",
    "replay_cost_cpu_ms": "Replay cost, CPU",
    "replay_cost_tokens": "Replay cost, live tokens",
    "replay_latency_ms": "Replay latency",
}


def metric_in_words(metric: str, value: float | None) -> str:
    """A rate below one never rounds up to 100%."""
    if value is None:
        return "no data"
    if metric.endswith(("_ms", "_tokens")):
        return f"{value:,.0f}" + " ms" * metric.endswith("_ms")
    return f"{min(value, 0.999) if value < 1 else 1:.1%}".replace(".0%", "%")
