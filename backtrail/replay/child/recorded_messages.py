"""Reads one channel's recorded messages: what is to be given to the agent, and what the agent is expected to send."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from backtrail.evidence import channels
from backtrail.evidence.channels import BIG_ENDIAN, CLOSE, LINES, LITTLE_ENDIAN, as_sent, as_stored, holder_of
from backtrail.evidence.steps import Step
from backtrail.producers.port.channel import Message
from backtrail.replay.child.state import ReplayState
from backtrail.schemas.loose_json import parse


@dataclass
class Item:
    """One recorded message."""

    step: Step
    stream: str
    message: Message
    fields: dict[str, Any]
    # For a send: how many units, which are lines or frames, its stream had carried by then, and how much of the next.
    units: int = 0
    part: int = 0
    is_done: bool = False

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def time_us(self) -> int:
        return self.step.start.time_us - int(self.fields.get("age_us", 0))


class Unit(NamedTuple):
    """A line, or a frame."""

    message: Message
    item: Item  # the first that carried any of it


def comparable(message: Message) -> Any:
    """A driver's calls carry the time and the caller's stack as their `metadata`."""
    tree = parse(message.data) if message.data.startswith((b"{", b"[")) else None
    if isinstance(tree, dict) and message.frame in (LITTLE_ENDIAN, BIG_ENDIAN) and "method" in tree:
        tree.pop("metadata", None)
    data = as_stored(message.data, channels.TEXT) if tree is None else tree
    return {"status": message.head.get("status"), "body": data} if message.head else data


def lines_of(data: bytes) -> Iterator[bytes]:
    *whole, rest = data.split(b"\n")
    yield from (line + b"\n" for line in whole)
    yield from [rest] if rest else ()


def item_of(replay: ReplayState, opening: Step, step: Step) -> Item:
    event, name = holder_of(step)
    if event is None:
        replay.lack(f"a message of {opening.title}")
    fields = replay.restore(event, name, as_recorded=step.name == channels.SEND)
    message = Message(as_sent(fields.get("data")), fields.get("frame", LINES), fields.get("head"))
    return Item(step, fields.get("stream", ""), message, fields)


def _cut_where_they_passed(items: Sequence[Item]) -> list[Unit]:
    """One stream's plain bytes were stored in whole lines, and a part of a line may have passed before the rest."""
    whole, stored, start, lines, part = b"".join(item.message.data for item in items), 0, 0, 0, 0
    carriers: list[Item] = []
    for item in items:
        stored += len(item.message.data)
        end = max(start, min(stored + item.fields.get("ahead", 0), len(whole)))
        item.message, start = Message(piece := whole[start:end]), end
        lines += piece.count(b"\n")
        part = len(piece) - piece.rfind(b"\n") - 1 + (0 if b"\n" in piece else part)
        item.units, item.part = lines, part
        carriers += [item] * (lines + bool(part) - len(carriers))
    return list(map(Unit, map(Message, lines_of(whole)), carriers)) if items[0].name == channels.SEND else []


def expected_units(items: Sequence[Item]) -> dict[str, list[Unit]]:
    """By stream. Each item is left with the bytes that passed at its moment, and each send with its place."""
    expected: defaultdict[str, list[Unit]] = defaultdict(list)
    plain: defaultdict[tuple[str, str], list[Item]] = defaultdict(list)
    for item in (item for item in items if item.name in (channels.SEND, channels.RECEIVE)):
        if item.message.frame == LINES:
            plain[item.name, item.stream].append(item)
        elif item.name == channels.SEND and item.message.frame != CLOSE:
            expected[item.stream].append(Unit(item.message, item))
            item.units = len(expected[item.stream])
    for (_, stream), of_one_stream in plain.items():
        expected[stream] += _cut_where_they_passed(of_one_stream)
    return expected
