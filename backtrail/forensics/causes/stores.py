"""Says whether a read got its value from an earlier side effect, and which side effects only keep the agent's own books."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

from backtrail.evidence.contents import Scalar, leaves
from backtrail.evidence.effect_names import sounds_like_a_read
from backtrail.evidence.words import folded
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, is_distinctive, number_of
from backtrail.forensics.causes.origins import origins_of_value, trace
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.schemas.bodies import ASSUMED, BOUNDARY_ROLES
from backtrail.schemas.loose_json import members, text_of

_TABLE: Final = re.compile(r"(?i)\b(?:from|into|update|join)\s+(?:[\w\"`]{1,64}\.)?[\"`]?(\w{1,64})")
_QUOTED: Final = re.compile(r"'([^']{1,200})'")
_NO_TABLES: Final = frozenset(("set", "select"))
_MAX_VALUES: Final = 2000  # of one call
_MAX_TURNS: Final = 5
_ROLES_OF_MESSAGES: Final = frozenset(("user", "assistant", "human", "ai", "tool"))
_SHORT_MESSAGE_CHARS: Final = 12


class Access(NamedTuple):
    """What is known of where a call read or wrote. `places` is empty for a store whose calls are not recorded."""

    places: frozenset[str]  # tables, files and hosts
    keys: frozenset[str]  # the values that it was given


class Write(NamedTuple):
    """It holds no events, so that many can be kept at once."""

    run_id: str
    step: int
    name: str
    began_us: int
    value: Scalar
    access: Access


def _url_of(turn: History, call: Call) -> Any:
    return urlsplit(text_of(members(turn.graph.value(call.step.start, "http")).get("url")).replace("[", ""))


def _places_of(turn: History, call: Call) -> Iterator[str]:
    arguments, role = members(call.arguments), call.step.role
    if role == "file":
        yield f"file {text_of(arguments.get('path')).rpartition('/')[2].removesuffix('.tmp')}"
    elif role == "http":
        yield f"host {_url_of(turn, call).netloc}"
    elif role == "database" and "statement" not in arguments and "reads" not in arguments:
        yield f"database {call.step.name}"
    elif role == "database":
        statements = (str(value) for path, value in leaves(arguments) if path[-1:] == ("statement",))
        tables = {name.lower() for statement in statements for name in _TABLE.findall(statement)}
        yield from (f"table {name}" for name in tables - _NO_TABLES)


def _keys_of(turn: History, call: Call) -> Iterator[str]:
    if call.step.role == "http":
        url = _url_of(turn, call)
        yield from filter(is_distinctive, re.split(r"[/&=]", f"{url.path}/{url.query}"))
        yield from (str(value) for _, value in leaves(turn.graph.value(call.step.start, "request")))
    elif call.step.role != "file":
        for path, value in leaves(call.arguments):
            if path[-1:] == ("statement",):
                yield from _QUOTED.findall(str(value))
            elif path[:2] not in (("command",), ("command", 0)):  # the verb of a Redis command
                yield str(value)


def access_of(turn: History, call: Call, *, of_a_write: bool) -> Access:
    """A read's keys are those that reached the store, if any did."""
    inner = [each for each in turn.calls_within(call) if each.is_effect or not of_a_write]
    places = frozenset(place for each in (call, *inner) for place in _places_of(turn, each))
    keys = list(islice((key for each in inner for key in _keys_of(turn, each)), _MAX_VALUES))
    keys += islice(_keys_of(turn, call), _MAX_VALUES) if of_a_write or not keys else ()
    return Access(places, frozenset(map(folded, keys)))


def written_by(turn: History, call: Call) -> list[Any]:
    """The arguments of a call and of the writes inside it, and what went into their files."""
    calls = [call, *(each for each in turn.calls_within(call) if each.is_effect)]
    paths = {members(each.arguments).get("path") for each in calls if each.step.role == "file"}
    return [*(each.arguments for each in calls), *(each for each in turn.file_contents if each.get("path") in paths)]


def write_of(turn: History, call: Call, value: Scalar) -> Write:
    access = access_of(turn, call, of_a_write=True)
    return Write(turn.run_id, call.step.number, call.title, call.step.start.time_us, value, access)


def may_write(call: Call) -> bool:
    """A tool that nobody declared may keep its data in memory."""
    is_a_tool = call.step.role in ("tool", "mcp", "memory") and not sounds_like_a_read(call.name)
    return (call.is_effect or is_a_tool) and not call.failure and not call.is_paused


def _is_another_of(key: str, others: Collection[str]) -> bool:
    """Whether one of the others is an id of the same kind, and so names another row."""

    def kind_of(text: str) -> str:
        return "an address" if "@" in text else re.sub(r"\d+", "0", text) if re.search(r"\d", text) else ""

    is_an_id = " " not in key and number_of(key) is None and bool(kind_of(key))
    return is_an_id and any(kind_of(other) == kind_of(key) for other in others if " " not in other)


def _access_that_gave(turn: History, read: Call, value: Scalar) -> Access | None:
    """Of the calls inside a read, only those that returned the value. None if the tool's own code must have made it."""
    inner, whole = turn.calls_within(read), access_of(turn, read, of_a_write=False)
    if not inner or any(each.result is None or each.step.role == "file" for each in inner):
        return whole
    giving = [access_of(turn, each, of_a_write=False) for each in inner if Needle(value).is_in(each.result)]
    if not giving:
        return None
    return Access(
        frozenset().union(*(each.places for each in giving)), frozenset().union(*(each.keys for each in giving))
    )


def was_read_from(write: Write, turn: History, read: Call) -> bool | None:
    """For a read whose result holds the written value. None if it may as well have come from elsewhere."""
    ours, theirs = _access_that_gave(turn, read, write.value), write.access
    if ours is None:
        return False
    are_known = bool(ours.places and theirs.places)
    if write.began_us > (read.step.end or read.step.start).time_us or (are_known and not ours.places & theirs.places):
        return False
    if (
        theirs.places
        and read.step.kind == "tool"
        and read.step.role not in BOUNDARY_ROLES
        and not turn.calls_within(read)
    ):
        return False  # the write went to a store whose calls are recorded, and the read made none
    keys = ours.keys - {folded(str(write.value))}
    is_the_same_item = bool(keys) and keys <= theirs.keys
    if not is_distinctive(write.value):
        return is_the_same_item and (are_known or None)
    if any(_is_another_of(key, theirs.keys - ours.keys - {folded(str(write.value))}) for key in keys - theirs.keys):
        return False
    shares_a_key = any(len(key) > 2 for key in keys & theirs.keys)
    is_unique = number_of(write.value) is None or not keys
    return True if is_the_same_item or shares_a_key or (are_known and is_unique) else None


def value_set_for(field: Sighting, turn: History, read: Call, writer: History, write: Call) -> Scalar | None:
    """What a side effect gave under the name of a field in the read's result, if it was about the item that was read."""
    about = {folded(str(value)) for _, value in leaves(read.arguments)}
    ours, theirs = access_of(turn, read, of_a_write=False), access_of(writer, write, of_a_write=True)
    is_the_same_item = (
        bool(about) and about <= theirs.keys and not (ours.places and theirs.places and not ours.places & theirs.places)
    )
    given = [value for path, value in leaves(write.arguments) if key_of(path) == field.key != ""]
    return given[0] if is_the_same_item and len(given) == 1 else None


def only_passes_on(
    turn: History, write: Call, value: Scalar, read: Call | None = None, *, within_a_file: bool = False
) -> bool:
    """Whether the run had the value from the very place that it writes to, or from a call like `read`.

    So has one that loads a whole file, changes another part of it, and saves it.
    """
    needle, places = Needle(value), access_of(turn, write, of_a_write=True).places
    here = Sighting(turn.run_id, write.step.start, write.step.number, "code", "arguments", (), value)
    first = next(iter(origins_of_value(turn, write, needle)), None) or trace(turn.before(write.step.start), here)
    source = first.first
    giver = turn.turn_of(source).call_at.get(source.step or 0) if source.source == "result" else None
    kinds = ("file",) if within_a_file else ("file", "table", "database")

    def is_the_same_store(run: History, call: Call) -> bool:
        shared = places & access_of(run, call, of_a_write=False).places
        return (read is not None and call.name == read.name) or any(place.startswith(kinds) for place in shared)

    if giver:
        return is_the_same_store(turn.turn_of(source), giver)
    inner = (each for each in turn.calls_within(write) if not each.is_effect and needle.is_in(each.result))
    return not needle.is_in(write.arguments) and any(is_the_same_store(turn, each) for each in inner)


def _holds_one_of(texts: list[str], messages: Iterator[Sighting]) -> bool:
    whole = (folded(str(each.value)).strip() for each in messages)
    return any(text == each or (len(each) > _SHORT_MESSAGE_CHARS and each in text) for each in whole for text in texts)


def is_bookkeeping(turn: History, call: Call) -> bool:
    """Whether a side effect only saves the conversation: no model asked for it, and it stores whole messages.

    Code that sends the model's answer to somebody also does that. So the messages must come with their roles, or go
    into a table or a file beside the other side's, or go to one that the session reads.
    """
    if turn.asker_of(call) or (call.step.role == "program" and call.step.effect == ASSUMED):
        return False
    texts = [folded(str(value)).strip() for _, value in islice(leaves(written_by(turn, call)), _MAX_VALUES)]
    places = {place for place in access_of(turn, call, of_a_write=True).places if not place.startswith("host")}
    if not places and _ROLES_OF_MESSAGES.isdisjoint(texts):
        return False  # as most are, and the rest reads the whole session
    turns = list(islice(turn.latest_turns(), _MAX_TURNS))
    answers = (s for each in turns for step in each.steps if step.kind == "model" for s in each.at(step.start))
    has_an_answer = _holds_one_of(texts, (s for s in answers if s.source == "answer" and s.path == ("text",)))
    has_a_question = _holds_one_of(texts, (message for each in turns for message in each.said))
    has_a_model = any(step.kind == "model" for each in turns for step in each.steps)
    if has_a_model and not _ROLES_OF_MESSAGES.isdisjoint(texts):
        return has_an_answer or has_a_question or _holds_a_tools_message(turn, texts)
    reads = (access_of(each, read, of_a_write=False) for each in turns for read in each.calls if not read.is_effect)
    return has_an_answer and bool(places) and (has_a_question or any(places & read.places for read in reads))


def _holds_a_tools_message(turn: History, texts: list[str]) -> bool:
    """A history may be saved one message at a time. A tool's call and its result both carry the call's id."""
    outputs = (step.start.body for step in turn.steps if step.kind == "model")
    ids = {folded(each) for output in outputs for each in getattr(output, "tool_call_ids", ()) if each}
    return "tool" in texts or not ids.isdisjoint(texts)
