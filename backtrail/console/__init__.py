"""The read-only web console, its API, and the OTLP intake."""
