"""What passed between a run and a program, a WebSocket or a visitor, as it is stored.

A *channel* is opened by one call. Each message on it is a call within that one, in the role `message`. A send has its
fields as its arguments, and the others have theirs as their result:

| Name | Fields |
|---|---|
| `send`, `receive` | `stream`; `frame`, which is empty for plain bytes; `data`; `head`, for HTTP; `ahead`; `age_us` |
| `end`, `broken` | `stream`, which had no more to read, or could not be written |
| `signal` | `number` |
| `exit` | `status`, as `waitpid` gives it; `polls`, which counts how often the program was found still running; `waited`, unless a poll found it ended |

Plain bytes are stored in whole lines, so that redaction sees each secret whole. `ahead` counts the bytes of the next
line that had already passed. Lines of JSON are a list, so that redaction can rewrite each by itself. Bytes
that pass with nothing between them are gathered, and `age_us` says how long before their event the first of them did.
"""

from collections import defaultdict
from typing import Any, Final

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.schemas.bodies import MESSAGE, ToolAction
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members

SEND, RECEIVE, END, BROKEN, SIGNAL, EXIT = "send", "receive", "end", "broken", "signal", "exit"
VISITOR: Final = "visitor"  # the name of the call that opens a channel from outside, to the program's own server
SOCKET: Final = "socket"  # the one stream of a WebSocket or a visitor

# Frames.
LINES: Final = ""
LITTLE_ENDIAN, BIG_ENDIAN = "little", "big"  # JSON after four bytes that give its length
TEXT, BINARY, CLOSE = "text", "binary", "close"  # of a WebSocket
REQUEST, RESPONSE = "request", "response"


def messages_of(graph: Lineage) -> dict[str, list[Step]]:
    """By the event that opened each channel."""
    found = defaultdict(list)
    for action in graph.of(ToolAction):
        if action.body.role == MESSAGE:
            found[action.parent].append(Step(0, "tool", action, graph.endings.get(action.id)))
    return dict(found)


def holder_of(message: Step) -> tuple[Event[Any] | None, str]:
    """The event and the payload that hold a message's fields."""
    return (message.start, "arguments") if message.name == SEND else (message.end, "result")


def fields_of(graph: Lineage, message: Step) -> dict[str, Any]:
    """As ordinary JSON, for a person to read."""
    event, name = holder_of(message)
    return members(graph.value(event, name)) if event else {}


def as_stored(data: bytes, frame: str) -> Any:
    if frame == LINES and data.startswith((b"{", b"[")):
        return [as_stored(line, TEXT) for line in data.split(b"\n")]
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def as_sent(stored: Any) -> bytes:
    if isinstance(stored, list):
        return b"\n".join(map(as_sent, stored))
    return stored.encode() if isinstance(stored, str) else bytes(stored or b"")
