"""Starlette and FastAPI: a run that returns a streaming response lasts until its body ends."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(
    name="starlette", versions="any Starlette", streamed_bodies={"starlette.responses": "body_iterator"}
)
