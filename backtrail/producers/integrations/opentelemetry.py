"""Stamps each event with the current OpenTelemetry trace and span."""

from typing import Any, Final

from backtrail.producers.integration import Integration
from backtrail.producers.port.scope import process


def patch(module: Any) -> None:
    current_span = module.get_current_span

    def trace_context() -> tuple[str, str]:
        context = current_span().get_span_context()
        return (f"{context.trace_id:032x}", f"{context.span_id:016x}") if context.is_valid else ("", "")

    process.trace_context = trace_context


INTEGRATION: Final = Integration(
    name="opentelemetry", versions="opentelemetry-api 1", is_in_version_1=True, patches={"opentelemetry.trace": patch}
)
