"""Other tracers, and libraries' own telemetry. What they send is no side effect, and a replay sends none of it."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(
    name="tracers",
    versions="any",
    # Only the modules that talk to their servers. The ones that wrap the agent's own calls must not be among these.
    bystanders=[
        *(f"langsmith.{name}" for name in ("client", "async_client", "env", "utils", "_internal._background_thread")),
        *(f"langfuse.{name}" for name in ("api", "_task_manager", "_utils.request", "_client.resource_manager")),
        *(f"opentelemetry.{name}" for name in ("exporter", "sdk.resources", "sdk.trace.export")),
        *(f"sentry_sdk.{name}" for name in ("transport", "worker", "client")),
        *(f"posthog.{name}" for name in ("request", "client", "consumer")),
        "agents.tracing",
        "agno.api",
        "braintrust.logger",
        "crewai.telemetry",
        "ddtrace.internal.writer",
        "haystack.telemetry",
        "logfire._internal.exporters",
        "mlflow.tracing.export",
        "weave.trace_server_bindings",
    ],
)
