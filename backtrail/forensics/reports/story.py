"""Tells what an agent did at the boundaries: which command it ran, what it said to a program, how it edited a file."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import unified_diff
from functools import cached_property
from itertools import groupby
from typing import Any, Final

from backtrail.evidence import channels
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.schemas import bodies as b
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members, parse, text_of

_MIN_FOLDED: Final = 3
_MAX_TRANSCRIPT_CHARS: Final = 200_000
_MAX_WORDS_OF_A_MESSAGE: Final = 2
_TERMINAL_CODES: Final = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[@-_])|\r")
_PACKAGES: Final = re.compile(r"(?<!\S)/\S{1,500}/site-packages/")
_KINDS: Final = ("method", "type", "event", "action", "op")  # the members that say what a message of JSON is
_TELLING: Final = re.compile(r"(?i)url|selector|text|value|key|content|command|code|expression|name|path|subtype|query")


def is_housekeeping(event: Event[b.Body]) -> bool:
    """It reads a file or a clock, or runs a command that changes nothing."""
    body = event.body
    if isinstance(body, b.Ambient):
        return not body.name.endswith("input")
    return isinstance(body, b.ToolAction) and body.role in ("file", "program") and not body.effect


def folded(events: Sequence[Event[b.Body]]) -> Iterator[list[Event[b.Body]]]:
    """Each event by itself, except that a stretch of housekeeping comes as one."""
    for is_quiet, group in groupby(events, is_housekeeping):
        stretch = list(group)
        yield from [stretch] if is_quiet and len(stretch) >= _MIN_FOLDED else ([event] for event in stretch)


def _telling_words(tree: Any, name: str = "", depth: int = 0) -> Iterator[str]:
    if isinstance(tree, str):
        yield from [tree] if tree and _TELLING.fullmatch(name) else ()
    elif depth < 6 and name != "metadata":
        inner = (
            tree.items() if isinstance(tree, dict) else ((name, each) for each in tree) if type(tree) is list else ()
        )
        for each, value in inner:
            yield from _telling_words(value, each, depth + 1)


def _in_words(text: str) -> str:
    tree = members(parse(text.encode("utf-8", "replace")))
    if not (kind := next((tree[name] for name in _KINDS if isinstance(tree.get(name), str)), "")):
        return text
    return " ".join([kind, *list(_telling_words(tree))[:_MAX_WORDS_OF_A_MESSAGE]])


def _text_of(fields: Mapping[str, Any]) -> str:
    data, head = fields.get("data"), members(fields.get("head"))
    text = "\n".join(map(text_of, data)) if isinstance(data, list) else text_of(data)
    start = f"{head['method']} {head.get('target')}" if "method" in head else text_of(head.get("status"))
    is_binary = fields.get("frame") == channels.BINARY
    return " ".join(filter(None, (start, "[binary]" if is_binary else _TERMINAL_CODES.sub("", text))))


class Story:
    def __init__(self, graph: Lineage) -> None:
        self._graph = graph

    @cached_property
    def _messages(self) -> Mapping[str, Sequence[Step]]:
        return channels.messages_of(self._graph)

    @cached_property
    def _sent_within(self) -> Mapping[str, Sequence[Step]]:
        """By the tool in which they were sent or, outside any, by the call that opened their channel."""
        found = defaultdict(list)
        for opening, messages in self._messages.items():
            asks = channels.RECEIVE if self._is_a_visit(opening) else channels.SEND
            for message in (message for message in messages if message.name == asks):
                found[getattr(message.start.body, "call_id", "") or opening].append(message)
        return found

    def _is_a_visit(self, opening: str) -> bool:
        return opening in self._graph.by_id and self._graph.by_id[opening].body.name == channels.VISITOR

    @cached_property
    def _contents(self) -> Mapping[tuple[str, str], Sequence[Event[b.ToolAction]]]:
        """The notes of what was written, by the call that they were made within and by the path."""
        found = defaultdict(list)
        for note in self._graph.of(b.ToolAction):
            if (note.body.role, note.body.name) == ("file", "contents"):
                found[note.parent, text_of(self._arguments(note).get("path"))].append(note)
        return found

    def _arguments(self, action: Event[Any]) -> dict[str, Any]:
        return members(self._graph.value(action, "arguments"))

    @cached_property
    def _places(self) -> Mapping[str, Any]:
        noted = (each for each in self._graph.of(b.Observation) if each.body.name == b.PLACES)
        return next((members(self._graph.value(each, "result")) for each in noted), {})

    def _shortened(self, command: str) -> str:
        """Without the folder that the program ran in, and without the way to its packages."""
        folder = text_of(self._places.get("folder"))
        return _PACKAGES.sub("…/", command).replace(f" {folder}/", " ") if folder[1:] else command

    def subject(self, action: Event[Any]) -> str:
        """What a call at a boundary was about. Empty for any other event."""
        role, given = getattr(action.body, "role", ""), self._arguments(action)
        if role == "program" and (command := given.get("command")):
            words = [text_of(word) for word in command] if isinstance(command, list) else []
            return self._shortened(shlex.join([action.body.name, *words[1:]]) if words else text_of(command))
        return text_of(given.get({"file": "path", "socket": "websocket"}.get(role, "")))

    def asked(self, action: Event[Any]) -> list[str]:
        """In a few words each, what was sent on a channel within this call, or what a visitor asked."""
        fields = (channels.fields_of(self._graph, message) for message in self._sent_within.get(action.id, ()))
        texts = ((_text_of(each), each.get("frame")) for each in fields if each.get("frame") != channels.CLOSE)
        lines = (line for text, frame in texts for line in ([text] if frame else text.splitlines()))
        return [_in_words(line.strip()) for line in lines if line.strip()]

    def transcript(self, action: Event[Any]) -> str:
        """All that passed on the channel which this call opened. What the agent sent begins with `>`."""
        lines, size = list[str](), 0
        for message in self._messages.get(action.id, ()):
            if size > _MAX_TRANSCRIPT_CHARS:
                return "\n".join([*lines, "… and more; `show --json` lists every message"])
            fields = channels.fields_of(self._graph, message)
            if message.name in (channels.SEND, channels.RECEIVE):
                size += len(text := _text_of(fields))
                lines += [("> " if message.name == channels.SEND else "  ") + line for line in text.splitlines()]
            elif message.name == channels.EXIT and isinstance(status := fields.get("status"), int):
                lines.append(f"[ended by signal {status & 127}]" if status & 127 else f"[exit status {status >> 8}]")
        return "\n".join(lines)

    def output(self, action: Event[Any]) -> str:
        """The start of what a program printed."""
        end = self._graph.endings.get(action.id)
        result = members(self._graph.value(end, "result")) if end else {}
        first = next((each for each in self._messages.get(action.id, ()) if each.name == channels.RECEIVE), None)
        if first and action.id not in self._sent_within:
            return _text_of(channels.fields_of(self._graph, first))
        status = f"exit status {result['returncode']}: " if result.get("returncode") else ""
        return status + (text_of(result.get("stdout")) or text_of(result.get("stderr")))

    def edit(self, action: Event[Any]) -> list[str]:
        """How a write changed a text file, as a unified diff without its heading. Empty if that is not known."""
        is_a_write = getattr(action.body, "role", "") == "file" and getattr(action.body, "effect", "")
        notes = self._contents.get((action.parent, self.subject(action)), ()) if is_a_write else ()
        if any(note.writer != action.writer for note in notes):  # each worker's first write is a step of its own
            notes = [note for note in notes if note.lane == action.lane]
        end = self._graph.endings.get(notes[0].id) if notes else None
        before = members(self._graph.value(end, "result")).get("was") if end else None
        after = before if isinstance(before, str) else ""
        for given in map(self._arguments, notes):
            text = given.get("holds", given.get("gains"))
            if not isinstance(text, str) or ("holds" in given and not isinstance(before, str)):
                return []
            after = text if "holds" in given else after + text
        return list(unified_diff(text_of(before).splitlines(), after.splitlines(), lineterm=""))[2:]
