"""A run as a conversation: each message, call and result once, and in order.

The outline needs no payloads, so any page of a long run can be read without the rest.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import orjson

from backtrail.evidence.contents import leaves
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, steps_of
from backtrail.forensics.reports.explain import drawn
from backtrail.forensics.reports.story import folded
from backtrail.providers.messages import Part, Turn, read_turns
from backtrail.providers.reading import read_answer, read_prompt
from backtrail.schemas import bodies as b
from backtrail.schemas.events import EdgeKind, Event
from backtrail.schemas.loose_json import parse, text_of

_SPEAKERS: Final = ("user", "system", "developer")  # the names of an imported conversation's observations
_SOURCES_OF_MESSAGES: Final = ("messages", "atif", "claude-code", "codex", "inspect")
_RETELLERS: Final = ("tool-call", "tool-response")  # roles in which a framework retells a call in prose
_RESULT_WITH_NO_ID: Final = 0  # the mark that stands for any such result
_MAX_OPEN_REQUESTS: Final = 256
_CALLS_REMEMBERED: Final = 5  # of the model calls before a page, to know what has already been said


class Item(NamedTuple):
    event: Event[b.Body]
    step: Step | None = None
    asked_as: str = ""  # the model's name for the tool, which differs where one function dispatches them all
    unmade: Sequence[int] = ()  # of a model's tool calls, the places of those that no recorded call carried out
    folded: Sequence[Step] = ()  # the housekeeping that follows this step, and that has no item of its own


class Entry(NamedTuple):
    item: Item
    heard: Sequence[Turn] = ()  # what a model was sent that is new, or what an imported conversation says here
    said: Sequence[Part] = ()  # its answer, less the calls that have entries of their own
    earlier: int = 0  # how many of the turns that it heard were said in earlier runs, or are examples
    is_a_repeat: bool = False  # a task or an outcome that only repeats the message beside it


class _Request(NamedTuple):
    model: str  # the event
    place: int
    name: str
    call_id: str


def _request_behind(graph: Lineage, action: Event[b.Body], waiting: Sequence[_Request]) -> _Request | None:
    """By call id, by name, or by the name that a dispatching tool was given. The latest answer's requests go first."""
    call_id = getattr(action.body, "call_id", "")
    fitting = [each for each in waiting if call_id and each.call_id == call_id]
    fitting = fitting or [each for each in waiting if each.name == action.body.name]
    if not fitting and waiting:
        askers = {event.id for event in graph.targets(action, EdgeKind.CAUSED)}
        given = graph.payloads.get(action, "arguments") or b"" if askers else b""
        fitting = [each for each in waiting if each.model in askers and orjson.dumps(each.name) in given]
    return next((each for each in fitting if each.model == fitting[-1].model), None)


def _is_told(graph: Lineage, event: Event[b.Body]) -> bool:
    """Bookkeeping, and what an import always lacks, are left to the lineage and the findings."""
    body = event.body
    if isinstance(body, b.Task | b.Outcome):
        return event is graph.task or event is graph.outcome
    if isinstance(body, b.Gap):
        return body.reason != "source"
    if isinstance(body, b.Ambient):
        return body.name.endswith("input")
    if isinstance(body, b.ToolAction):
        return body.incidental  # and drawn all the same, as an application's edit or a visitor is
    return not isinstance(body, b.Handoff | b.Attempt)


def _is_on_a_channel(event: Event[b.Body], steps: Mapping[str, Step]) -> bool:
    """A model call that a child program made, or a turn on a WebSocket, is part of the conversation."""
    holder = steps.get(event.parent)
    return isinstance(event.body, b.ModelOutput) and holder is not None and holder.role in ("program", "socket")


def outline(graph: Lineage) -> list[Item]:
    steps = {step.start.id: step for step in steps_of(graph)}
    endings = {event.id for event in graph.endings.values()}
    events = [
        event
        for event in drawn(graph)
        if event.id in steps
        or _is_on_a_channel(event, steps)
        or (_is_told(graph, event) and not event.parent and event.id not in endings)
    ]
    rank = {writer: position for position, writer in enumerate(graph.chains)}
    events.sort(key=lambda e: (e is graph.outcome, rank[e.writer], steps[e.id].began_at if e.id in steps else e.seq))
    waiting: deque[_Request] = deque(maxlen=_MAX_OPEN_REQUESTS)
    made: dict[str, _Request] = {}
    for event in events:
        if isinstance(event.body, b.ModelOutput):
            calls = zip(event.body.tool_calls, event.body.tool_call_ids, strict=False)
            waiting.extend(_Request(event.id, place, *call) for place, call in enumerate(calls))
        elif event.id in steps and (request := _request_behind(graph, event, waiting)):
            waiting.remove(request)
            made[event.id] = request
    done = {(request.model, request.place) for request in made.values()}
    return [
        Item(
            event=event,
            step=steps.get(event.id),
            asked_as=made[event.id].name if event.id in made else "",
            unmade=[at for at in range(len(getattr(event.body, "tool_calls", ()))) if (event.id, at) not in done],
            folded=[steps[each.id] for each in rest if each.id in steps],
        )
        for event, *rest in folded(events)
    ]


def request_turns(graph: Lineage, event: Event[b.Body]) -> list[Turn]:
    """All that a model was sent."""
    prompt = read_prompt(getattr(event.body, "api", ""), parse(graph.payloads.get(event, "request") or b""))
    instructions = [part for turn in read_turns(prompt.system) for part in turn.parts]
    return [Turn("system", instructions)] * bool(instructions) + read_turns(list(prompt.turns))


def answer_parts(graph: Lineage, event: Event[b.Body]) -> list[Part]:
    answer = read_answer(getattr(event.body, "api", ""), graph.payloads.get(event, "response") or b"")
    calls = [Part("call", call.arguments, call.name, call.id) for call in answer.tool_calls]
    return [Part("text", answer.text)] * bool(answer.text.strip()) + calls


def _mark(part: Part) -> int:
    return hash((part.kind, part.call_id or text_of(part.value).strip()))


class Narrator:
    """Remembers what has been shown. One narrator reads all the turns of a session, since each resends the ones before."""

    def __init__(self) -> None:
        self._shown: set[int] = set()
        self._beginnings: set[int] = set()  # of the requests so far: a retry repeats one whole
        self._awaited: Counter[int] = Counter()  # shown, and expected once more at the end of the next request
        # Tools, by name: frameworks resend a call under another id, or with none, and reword its result.
        self._asked: set[str] = set()
        self._answered: set[str] = set()
        self._last_answer = ""

    def skip(self, graph: Lineage, items: Sequence[Item]) -> None:
        """Take note of what came before a page."""
        calls = [at for at, item in enumerate(items) if isinstance(item.event.body, b.ModelOutput)]
        start = calls[-_CALLS_REMEMBERED:][0] if calls else len(items)
        self._answered.update(item.asked_as or item.step.name for item in items[:start] if item.step)
        for item in items[start:]:
            if item.step or item.event.body.name in _SPEAKERS:
                self._entry(graph, item)

    def tell(self, graph: Lineage, items: Iterable[Item]) -> list[Entry]:
        entries = [self._entry(graph, item) for item in items]
        if entries and entries[0].item.event is graph.task:
            first = next((entry.heard for entry in entries if any(t.role == "user" for t in entry.heard)), ())
            entries[0] = entries[0]._replace(is_a_repeat=_task_only_repeats(graph, first))
        return entries

    def _entry(self, graph: Lineage, item: Item) -> Entry:
        event, body = item.event, item.event.body
        if isinstance(body, b.ModelRequest | b.ModelOutput):
            heard = list(self._new(request_turns(graph, event)))
            said = self._answer(graph, item) if isinstance(body, b.ModelOutput) else []
            return Entry(item, [turn for turn, _ in heard], said, earlier=sum(is_earlier for _, is_earlier in heard))
        if (
            isinstance(body, b.Observation)
            and body.name in _SPEAKERS
            and graph.task
            and graph.task.body.entry == "import"
        ):
            turns = read_turns({"role": body.name, "content": graph.value(event, "result")})
            self._awaited.update(_mark(part) for turn in turns for part in turn.parts)
            return Entry(item, turns)
        if item.step:
            self._answered.add(item.asked_as or item.step.name)
            self._awaited[_RESULT_WITH_NO_ID] += bool(item.asked_as)
        if event is graph.outcome and self._last_answer:
            return Entry(item, is_a_repeat=text_of(graph.value(event, "result")).strip() == self._last_answer)
        return Entry(item)

    def _answer(self, graph: Lineage, item: Item) -> list[Part]:
        parts = answer_parts(graph, item.event)
        texts, calls = ([part for part in parts if part.kind == kind] for kind in ("text", "call"))
        self._shown.update(map(_mark, texts))
        self._shown.update(_mark(c._replace(kind="result")) for at, c in enumerate(calls) if at not in item.unmade)
        self._asked.update(call.name for call in calls)
        self._last_answer = texts[0].value.strip() if texts else self._last_answer
        return [*texts, *(call for at, call in enumerate(calls) if at in item.unmade)]

    def _new(self, turns: Sequence[Turn]) -> Iterator[tuple[Turn, bool]]:
        """Each turn that has not been shown, and whether a model has spoken since.

        A user may say the same thing twice, so after the model's last turn it is the place that counts, not the words.
        """
        spoke_at = max((at for at, turn in enumerate(turns) if turn.role == "assistant"), default=-1)
        beginning = 0
        for at, turn in enumerate(turns):
            marks = list(map(_mark, turn.parts))
            beginning = hash((beginning, *marks))
            is_resent = beginning in self._beginnings
            self._beginnings.add(beginning)
            is_said_now = at > spoke_at and turn.role == "user"
            pairs = () if is_resent else zip(turn.parts, marks, strict=True)
            if parts := [part for part, mark in pairs if self._is_new(turn.role, part, mark, is_said_now)]:
                yield Turn(turn.role, parts), at <= spoke_at
        self._awaited.clear()

    def _is_new(self, role: str, part: Part, mark: int, is_said_now: bool) -> bool:
        was_shown = mark in self._shown and not is_said_now
        self._shown.add(mark)
        if part.kind == "call" and part.name in self._answered:
            self._shown.add(_mark(part._replace(kind="result")))
        if was_shown or part.kind == "reasoning" or part.name in self._answered:
            return False
        if role in _RETELLERS and self._answered:
            return False
        if part.kind == "call":
            return part.name not in self._asked
        if role == "assistant" and part.kind == "text" and self._last_answer:
            return not part.value.strip().startswith(self._last_answer)
        awaited = _RESULT_WITH_NO_ID if part.kind == "result" and not part.call_id else mark
        self._awaited[awaited] -= 1
        return self._awaited[awaited] < 0


def _task_only_repeats(graph: Lineage, first_heard: Sequence[Turn]) -> bool:
    if graph.task is None or graph.task.body.source in _SOURCES_OF_MESSAGES:
        return True  # it holds only the instructions, and the file's notes about the run
    task = graph.value(graph.task, "task")
    said = {text_of(part.value).strip() for turn in first_heard for part in turn.parts}
    return all(str(value).strip() in said for _, value in leaves(task))
