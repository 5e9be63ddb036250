"""The web console and its API, which read runs and add scores through `backtrail.reading`, and the OTLP intake."""
