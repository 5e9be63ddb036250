"""What each filter means, written once for both deployments.

The conditions are ClickHouse's SQL on `run_rows`. A fleet sends them to ClickHouse. The embedded deployment runs the
same text on its SQLite index, where `local_runs` supplies the views and functions that they name. So a condition here
may use no lambda, and a function that is new here must be added there.
"""

from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.queries.filters import Condition, Selection
from backtrail.schemas.keys import StreamKey

# The one thing that the two engines spell differently: whether any label's `key` and `value` meet a condition.
ANY_LABEL_IN_CLICKHOUSE: Final = "arrayExists((key, value) -> %s, mapKeys(labels), mapValues(labels))"
LACKS_PAYLOADS: Final[Condition] = ("NOT erased AND (payloads_available < payloads OR NOT intact)", {})

_BY_ID_OR_AGENT: Final = """startsWith(lower(run_id), lower({q:String})) OR trace_id = lower({q:String})
    OR position(lowerUTF8(agent), lowerUTF8({q:String})) > 0"""
_MAX_WORDS_ASKED: Final = 100  # any few of a phrase's words narrow the runs enough


def among(view: str, condition: str) -> str:
    """The run has a row in this view that meets the condition."""
    return f"(tenant, run_id) IN (SELECT tenant, run_id FROM {view} WHERE {condition})"


def _its_own_or_a_callers(condition: str) -> str:
    """A called run counts under its callers' session, labels and subjects."""
    return f"{condition} OR {among('_callers', condition)}"


def with_a_link(view: str, links: Sequence[str]) -> Condition:
    """`view` is `_links_sent` or `_links_received`."""
    return among(view, "has({links:Array(String)}, link)"), {"links": list(links)}


def _same_text(column: str, parameter: str) -> str:
    return f"lowerUTF8({column}) = lowerUTF8({{{parameter}:String}})"


def _has_subject(parameter: str) -> str:
    """Runs that were recorded by 1.0.0 have only `subjects`."""
    prints = f"{{{parameter}:Array(String)}}"
    return _its_own_or_a_callers(f"hasAny(subjects, {prints}) OR hasAny(folded_subjects, {prints})")


def _conditions(selection: Selection, any_label: str) -> Iterator[Condition]:
    wanted, (earliest, latest), (started, run_id) = selection.wanted, selection.started_us, selection.cursor
    yield "position(run_id, ':') = 0", {}
    yield "started_us BETWEEN {earliest:Int64} AND {latest:Int64}", {"earliest": earliest, "latest": latest}
    yield "(started_us, run_id) < ({started:Int64}, {run_id:String})", {"started": started, "run_id": run_id}
    if selection.tenant:
        yield "tenant = {tenant:String}", {"tenant": selection.tenant}
    for column in ("agent", "state"):
        if given := getattr(wanted, column):
            yield _same_text(column, column), {column: given}
    if wanted.session:
        yield _its_own_or_a_callers(_same_text("session", "session")), {"session": wanted.session}
    if wanted.q:
        yield _BY_ID_OR_AGENT, {"q": wanted.q}
    if wanted.release:
        by_id = "startsWith(lower(release), lower({release:String}))"
        yield f"{by_id} OR {_same_text('release_name', 'release')}", {"release": wanted.release}
    if wanted.code:
        yield among("_findings", "lower({code:String}) IN (lower(code), severity)"), {"code": selection.code}
    if wanted.subject:
        yield _has_subject("prints"), {"prints": list(selection.subject_prints)}
    for at, (name, value) in enumerate(selection.labels):
        is_the_label = _same_text("key", f"label{at}")
        if value is not None:
            is_the_label += " AND " + _same_text("value", f"value{at}")
        yield _its_own_or_a_callers(any_label % is_the_label), {f"label{at}": name, f"value{at}": value or ""}
    for at, test in enumerate(selection.scores):
        passes = f"{_same_text('name', f'score{at}')} AND value {test.operator} {{bound{at}:Float64}}"
        yield among("scores", passes), {f"score{at}": test.name, f"bound{at}": repr(test.value)}
    if words := selection.words:
        # An open run may have said more since it was indexed.
        not_indexed = "state = 'open' OR word_key != {word_key:String}"
        holders = "SELECT run_id FROM word_rows WHERE hasAll(words, {words:Array(UInt32)})"
        asked = {"word_key": words.key_id, "words": words.numbers()[:_MAX_WORDS_ASKED]}
        yield f"({not_indexed} OR run_id IN ({holders})) AND NOT erased", asked
    yield from selection.also


def where_of(selection: Selection, any_label: str = ANY_LABEL_IN_CLICKHOUSE) -> Condition:
    conditions = list(_conditions(selection, any_label))
    values = {name: value for _, parameters in conditions for name, value in parameters.items()}
    return " AND ".join(f"({sql})" for sql, _ in conditions), values


def matching_anything(text: str, subject_prints: Sequence[str], holders: Sequence[StreamKey]) -> Condition:
    """For a search box: `text` may be an id, an agent, a session or a subject, or be among the words of `holders`.

    Only ClickHouse can answer this.
    """
    either = (
        _BY_ID_OR_AGENT,
        _its_own_or_a_callers(_same_text("session", "q")),
        _has_subject("q_prints"),
        "position({q:String}, '/') > 0 AND startsWith(lower(concat(tenant, '/', run_id)), lower({q:String}))",
        "concat(tenant, '/', run_id) IN {holders:Array(String)}",
    )
    return " OR ".join(either), {"q": text, "q_prints": list(subject_prints), "holders": list(map(str, holders))}
