"""The port through which the messages on one channel pass. `evidence/channels.py` says what a channel is."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from backtrail.evidence.channels import LINES


class Message(NamedTuple):
    data: bytes
    frame: str = LINES
    head: Mapping[str, Any] | None = None  # of an HTTP request or response
    unfinished: bytes | bytearray = b""  # after whole lines, the start of the next


class Channel(Protocol):
    """A recording writes each of these down. A replay compares what is sent."""

    def send(self, stream: str, message: Message) -> None: ...

    def receive(self, stream: str, message: Message) -> None:
        """The agent has read this."""

    def end(self, stream: str) -> None:
        """The agent has found that there is no more to read."""

    def broke(self, stream: str) -> None:
        """The agent could not write."""

    def signal(self, number: int) -> None: ...


class PlayedChannel(Channel, Protocol):
    """In a replay, the recording plays the other side."""

    def attach(self, stream: str, far_end: int) -> None:
        """Hand over the descriptor into which the recorded messages are to be written."""

    def put(self, stream: str, data: bytes) -> None:
        """Write bytes that are no message, such as a handshake."""

    def about_to_wait(self, stream: str) -> None:
        """The agent is about to block on this stream. The replay stops if nothing can ever come."""

    def exit_status(self, *, waits: bool, polls: bool = False) -> int | None:
        """As `waitpid` gives it. None if it is not yet the program's turn to end."""

    def note_found_ended(self) -> None:
        """A poll has been told that the program has ended. In a replay it ends at once, which says little."""

    def close_at_exit(self, descriptor: int) -> None: ...
