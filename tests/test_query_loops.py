"""The small queries of a loop share steps, and replay as if each had its own."""

import sqlite3
from contextlib import closing

import pytest

from backtrail.evidence.steps import steps_of
from tests.replaying import edit_app, record_app, replay_app, spooled
from tests.support import verified

LOOP = """
    import sqlite3
    from backtrail.producers.integrations import _sqlite_cursors
    _sqlite_cursors.QUICK_S = 60  # so that a busy machine makes no read a slow one
    shop = sqlite3.connect("shop.db")
    def price(number):
        try: return shop.execute("SELECT name, cents, password FROM items WHERE id = ?", (number,)).fetchone()[:2]
        except (TypeError, sqlite3.ProgrammingError) as error: return type(error).__name__
    @backtrail.tool
    def total(): return sum(price(number)[1] for number in range(40))
    @backtrail.agent
    def main():
        seen = [price(number) for number in (*range(60), 999, object(), 60, 7)]
        shop.execute("UPDATE items SET cents = 0 WHERE id = 7")
        seen += [price(7), price(8), total()]
        return repr(seen)
"""


@pytest.fixture
def outcome():
    with closing(sqlite3.connect("shop.db")) as shop, shop:
        shop.execute("CREATE TABLE items (id, name, cents, password)")
        rows = [(n, b"\xff" if n == 60 else f"item {n}", n + 0.5, "correct horse 9") for n in range(61)]
        shop.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", rows)
    recorded = record_app(LOOP)
    with closing(sqlite3.connect("shop.db")) as shop, shop:
        shop.execute("DELETE FROM items")
    return recorded


def test_a_loop_of_queries_takes_few_steps_hides_its_secrets_and_replays_around_a_write(outcome):
    assert outcome.endswith(
        "('item 59', 59.5), 'TypeError', 'ProgrammingError', (b'\\xff', 60.5), ('item 7', 7.5), ('item 7', 0), "
        "('item 8', 8.5), 792.5]"
    )
    assert spooled().count(b"correct horse") == 0 < spooled().count(b"item 59")
    graph = verified().graph
    later = [len(graph.value(step.start, "arguments").get("reads", ())) for step in steps_of(graph)[20:]]
    assert later == [41, 0, 0, 1, 0, 2, 0]
    report = replay_app("--rerun", "total")
    assert (report["outcome"], report["divergence"], report["calls_served"]) == (outcome, None, 26)


@pytest.mark.parametrize(
    ("loop", "kind", "change"), [("range(59)", "never_made", ""), ("range(45), 77", "changed", "[-45-]{+77+}")]
)
def test_a_loop_that_asks_for_less_or_for_other_rows_diverges(outcome, loop, kind, change):
    edit_app("range(60)", loop)
    divergence = replay_app()["divergence"]
    assert (divergence["kind"], divergence["step"]) == (kind, 21)
    assert change in divergence["diff"]
