"""Werkzeug and Flask: a run that returns a streaming response lasts until its body ends."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(
    name="werkzeug", versions="any Werkzeug", streamed_bodies={"werkzeug.wrappers.response": "response"}
)
