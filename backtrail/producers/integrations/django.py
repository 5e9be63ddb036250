"""Django: a run that returns a streaming response lasts until its body ends."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(
    name="django", versions="any Django", streamed_bodies={"django.http.response": "_iterator"}
)
