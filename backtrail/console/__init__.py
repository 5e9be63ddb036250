"""The web console and its API, which read runs and add scores, and the OTLP intake."""
