"""The lineage graph as Mermaid and as W3C PROV-JSON. Neither holds a payload."""

from collections import defaultdict
from typing import Any, Final

from backtrail.evidence.lineage import Edge, Lineage
from backtrail.forensics.reports.explain import drawn, headline, nature
from backtrail.schemas.bodies import Attempt, Body, Branch, ToolAction
from backtrail.schemas.events import Event

_SHAPES: Final = {"observation": "[{}]", "inference": "([{}])", "effect": "[[{}]]", "structure": "[/{}/]"}
# By whether the source, and whether the target, is an activity: the relation and the roles of the two.
_RELATIONS: Final = {
    (False, False): ("wasDerivedFrom", "prov:generatedEntity", "prov:usedEntity"),
    (False, True): ("wasGeneratedBy", "prov:entity", "prov:activity"),
    (True, False): ("used", "prov:activity", "prov:entity"),
    (True, True): ("wasInformedBy", "prov:informed", "prov:informant"),
}


def _drawn(graph: Lineage) -> tuple[dict[str, Event[Body]], list[Edge]]:
    nodes = {event.id: event for event in drawn(graph)}
    return nodes, [edge for source in nodes for edge in graph.edges.get(source, ()) if edge.target in nodes]


def _quoted(text: str) -> str:
    return '"' + "".join(c if c.isalnum() or c in " _.,-" else f"#{ord(c)};" for c in text) + '"'


def mermaid(graph: Lineage) -> str:
    nodes, edges = _drawn(graph)
    names = {event_id: f"n{number}" for number, event_id in enumerate(nodes)}
    lines = [f"  {names[i]}{_SHAPES[nature(e)].format(_quoted(f'{e.kind} {headline(e)}'))}" for i, e in nodes.items()]
    lines += [
        f"  {names[e.source]} {'-.->' if e.inferred else '-->'}|{_quoted(e.kind)}| {names[e.target]}" for e in edges
    ]
    return "\n".join(["flowchart BT", *lines, ""])


def prov_json(graph: Lineage) -> dict[str, Any]:
    nodes, edges = _drawn(graph)
    document: dict[str, Any] = defaultdict(dict)
    document["prefix"] = {"bt": "urn:backtrail:", "run": f"urn:backtrail:run:{graph.key}/"}

    def is_activity(event_id: str) -> bool:
        return isinstance(nodes[event_id].body, ToolAction | Attempt | Branch)

    def name(event_id: str) -> str:
        return f"run:{event_id.replace(':', '.')}"

    for event_id, event in nodes.items():
        described = {"prov:type": event.kind, "prov:label": headline(event), "bt:hash": event.hash.hex()}
        document["activity" if is_activity(event_id) else "entity"][name(event_id)] = described
    for number, edge in enumerate(edges):
        relation, source, target = _RELATIONS[is_activity(edge.source), is_activity(edge.target)]
        ends = {source: name(edge.source), target: name(edge.target)}
        document[relation][f"_:e{number}"] = {**ends, "prov:type": edge.kind, "bt:inferred": edge.inferred}
    return dict(document)
