"""What the web frameworks' integrations keep of a response that the program is about to send."""

from typing import Any

from backtrail.producers.integration import Fields
from backtrail.producers.port.scope import process
from backtrail.producers.values.http_messages import fields_of


def read_own_response(response: Any, content: object) -> Fields | None:
    """Older runs kept only its type."""
    return fields_of(response, content) if isinstance(content, bytes) and not process.replays_an_older_run else None
