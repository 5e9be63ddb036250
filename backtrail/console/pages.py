"""Renders pages.

Recorded text is hostile: templates escape everything, and the content security policy allows no script.
"""

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from typing import Any, Final
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from backtrail.console import figures
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics import explain
from backtrail.forensics.checklist import checklist
from backtrail.forensics.summary import summarise
from backtrail.providers.reading import Message, read_answer, read_conversation
from backtrail.queries.quality import METRICS, shown
from backtrail.schemas.bodies import Body, ModelOutput, SideEffect
from backtrail.schemas.events import Event
from backtrail.schemas.wire.payloads import Absent

EVENTS_A_PAGE: Final = 200
MAX_EXPORTED_EVENTS: Final = 10_000
MAX_SHOWN_CHARS: Final = 200_000
STYLE: Final = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
POLICY: Final = (
    f"default-src 'none'; style-src 'sha256-{base64.b64encode(sha256(STYLE.encode()).digest()).decode()}'; "
    "img-src data:; base-uri 'none'; form-action 'self'"
)


def _when(time_us: int) -> str:
    return (
        datetime.fromtimestamp(min(time_us, 9 * 10**15) / 1e6, UTC).strftime("%Y-%m-%d %H:%M:%S") if time_us > 0 else ""
    )


def _clip(text: str, limit: int = MAX_SHOWN_CHARS) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n… {len(text) - limit:,} more characters"


def _pretty(value: Any) -> str:
    return _clip(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False))


_templates = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_templates.filters.update(when=_when, clip=_clip, pretty=_pretty)
_templates.globals.update(
    style=Markup(STYLE),
    policy=POLICY,
    metrics=METRICS,
    shown=shown,
    trend=figures.trend,
    standalone=False,
    path=lambda *parts: "/" + "/".join(quote(str(part), safe=":") for part in parts),
)


def render(name: str, **values: Any) -> str:
    return _templates.get_template(f"{name}.html").render(values).encode("utf-8", "replace").decode()


def conversation(graph: Lineage, event: Event[Body], *, whole: bool) -> list[Message]:
    """With `whole=False`, only the turns since the model last spoke."""
    request, api = graph.payloads.json(event, "request"), getattr(event.body, "api", "")
    turns = (
        [Message("missing", "The request is not kept.")]
        if isinstance(request, Absent)
        else read_conversation(api, request)
    )
    if not whole:
        spoke = [number for number, turn in enumerate(turns) if turn.role in ("assistant", "model", "function_call")]
        turns = turns[spoke[-1] + 1 :] if spoke else turns
    answer = read_answer(api, graph.payloads.get(event, "response") or b"")
    said = "\n".join([answer.text, *map(str, answer.tool_calls)])
    return [*turns, Message("answer", said.strip() or explain.preview(graph, event))]


def run_page(
    verified: Verification,
    *,
    payloads: bool,
    page: int = 1,
    replays: Sequence[dict[str, Any]] | None = (),
    audited: Sequence[dict[str, Any]] = (),
    standalone: bool = False,
) -> str:
    graph, run = verified.graph, summarise(verified)
    findings = list({f["id"]: f for f in (*(f.model_dump() for f in run.findings), *audited)}.values())
    findings.sort(key=lambda finding: ("violation", "incomplete", "notice").index(finding["severity"]))
    drawable = explain.drawn(graph)
    size = MAX_EXPORTED_EVENTS if standalone else EVENTS_A_PAGE
    pages = max(-(-len(drawable) // size), 1)
    visible = drawable[(min(page, pages) - 1) * size :][:size]
    flags = defaultdict(list)
    violated: dict[tuple[str, str], str] = {}
    for finding in findings:
        if finding["events"] and finding["severity"] != "notice":
            flags[finding["events"][0]].append(finding)
            violated |= {(finding["events"][0], other): finding["code"] for other in finding["events"][1:]}
    ids = {event.id for event in visible}
    steps = [step for step in steps_of(graph) if step.start.id in ids]
    numbers = {step.start.id: step.number for step in steps}
    rows = [
        {
            "event": event,
            "at": figures.node_position(event, row),
            "nature": explain.nature(event),
            "step": numbers.get(event.id),
            "headline": explain.headline(event),
            "preview": explain.preview(graph, event) if payloads else "",
            "flags": flags[event.id],
        }
        for row, event in enumerate(visible)
    ]
    calls = [event for event in visible if isinstance(event.body, ModelOutput)]
    return render(
        "run",
        run=run,
        task=graph.task,
        findings=findings,
        rows=rows,
        arcs=figures.arcs(graph, visible, violated),
        height=len(rows) * figures.ROW_PX,
        page=min(page, pages),
        pages=pages,
        total=len(drawable),
        payloads=payloads,
        page_of={event.id: number // size + 1 for number, event in enumerate(drawable)},
        bars=figures.timeline(graph, steps),
        calls=[(e, numbers.get(e.id), conversation(graph, e, whole=False) if payloads else []) for e in calls],
        effects=graph.of(SideEffect)[:size],
        checklist=checklist(verified),
        replays=replays,
        standalone=standalone,
    )


def standalone_page(verified: Verification) -> str:
    return run_page(verified, payloads=True, standalone=True)


def event_page(verified: Verification, event: Event[Body], *, payloads: bool) -> str:
    graph = verified.graph
    edges = [(edge, graph.by_id.get(edge.target)) for edge in graph.edges.get(event.id, ())]
    users = [
        (edge, graph.by_id[edge.source]) for found in graph.edges.values() for edge in found if edge.target == event.id
    ]
    kept = {name: graph.payloads.get(event, name) is not None for name in event.refs}
    return render(
        "event",
        run=summarise(verified),
        event=event,
        fields=vars(event.body),
        edges=edges,
        users=users[:100],
        kept=kept,
        headline=explain.headline,
        nature=explain.nature,
        values={name: graph.value(event, name) for name in event.refs if payloads},
        turns=conversation(graph, event, whole=True) if payloads and isinstance(event.body, ModelOutput) else [],
    )
