"""Programs whose statements and rows depend on each other get from SQLite what they would get unrecorded."""

from pathlib import Path

import pytest

from tests.replaying import assert_replays_in_full, record_app, replay_app

START = """
    import sqlite3
    @backtrail.agent
    def main():
        db = sqlite3.connect(":memory:")
        db.execute("CREATE TABLE t (n, done DEFAULT 0)")
        def fill(numbers): db.executemany("INSERT INTO t (n) VALUES (?)", [[n] for n in numbers])
        def loop(change):
            return [n for (n,) in db.execute("SELECT n FROM t WHERE NOT done") if not change(n) or True]
        def table(): return [n for (n,) in db.execute("SELECT n FROM t")]
"""
REPLAYABLE = {
    "a generator that reuses its row": """
        def rows(row={}):
            for row["n"] in range(3): yield row
        db.executemany("INSERT INTO t (n) VALUES (:n)", rows())
        return table()
    """,
    "a generator that looks at the table": """
        db.executemany("INSERT INTO t (n) VALUES (?)", ([n] for n in (1, 1, 2) if n not in table()))
        return table()
    """,
    "a text factory that changes between fetches": """
        fill("abcd")
        db.text_factory, cursor = bytes, db.cursor()
        first = cursor.execute("SELECT n FROM t").fetchmany(2)
        db.text_factory = str
        return repr([*first, cursor.fetchone(), *cursor.fetchall()])
    """,
    "a converter that uses its own cursor": """
        cursor, calls = sqlite3.connect(":memory:", detect_types=sqlite3.PARSE_COLNAMES).cursor(), []
        sqlite3.register_converter("own", lambda _: cursor.fetchone() if calls else calls.append(1))
        try: return cursor.execute('SELECT 1 AS "n [own]" UNION SELECT 2').fetchall()
        except sqlite3.ProgrammingError as error: return str(error)
    """,
    "a loop that marks each row, past the first batch": """
        fill(range(203))
        return loop(backtrail.tool(lambda n: db.execute("UPDATE t SET done = 1 WHERE n = ?", [n]).rowcount, name="mark"))
    """,
    "a loop over a function of the program's, which is called only for the rows that are read": """
        fill(range(30))
        calls = []
        db.create_function("classify", 1, backtrail.tool(lambda n: calls.append(n) or len(calls), name="classify"))
        for n, kind in db.execute("SELECT n, Classify (n) FROM t"):
            if db.execute("UPDATE t SET done = ? WHERE n = ?", [kind, n]) and n == 5: break
        return db.execute("SELECT classify(0)").fetchone()[0]
    """,
    "a loop whose rows another connection changes, in a snapshot": """
        import tempfile
        path, seen = tempfile.mkdtemp() + "/mail.db", []
        db, other = sqlite3.connect(path), sqlite3.connect(path, isolation_level=None)
        db.execute("PRAGMA journal_mode=WAL")
        db.executescript("CREATE TABLE t (n, done DEFAULT 0); CREATE TEMP TABLE bounced (n)")
        for count, marked in ((230, lambda n: n), (30, lambda n: 25)):
            other.execute("DELETE FROM t")
            fill(range(count)), db.commit()
            bounce = lambda n: db.execute("INSERT INTO bounced VALUES (?)", [n])
            mark = lambda n: other.execute("UPDATE t SET done = 1 WHERE n = ?", [marked(n)])
            seen.append(loop(lambda n: n > 10 or (bounce if n == 10 else mark)(n)))
            db.commit()
        return seen
    """,
    "loops that hold a lock or a snapshot until their last row": """
        import tempfile
        path, seen = tempfile.mkdtemp() + "/rent.db", []
        db, other = sqlite3.connect(path), sqlite3.connect(path, isolation_level=None, timeout=0)
        other.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2), (3)")
        def add():
            try: return other.execute("UPDATE t SET n = n + 1").rowcount
            except sqlite3.OperationalError as error: return str(error)
        for mode in ("delete", "wal"):
            other.execute(f"PRAGMA journal_mode = {mode}")
            for query in ("SELECT n FROM t WHERE n > ?;", "SELECT ? UNION SELECT 8 UNION SELECT 9"):
                seen.append([[add(), *db.execute("SELECT sum(n) FROM t").fetchone()] for _ in db.execute(query, [0])])
            seen.append([db.execute("SELECT n FROM t").fetchone()[0], add()])
        return seen
    """,
    "a write after a long query is closed": """
        fill(range(300))
        cursor = db.execute("SELECT n FROM t")
        cursor.fetchone(), cursor.close()
        return db.execute("DELETE FROM t").rowcount
    """,
    "a later row that cannot be read, and is never fetched": """
        import tempfile
        db, other = (sqlite3.connect(path, timeout=0) for path in [tempfile.mkdtemp() + "/a.db"] * 2)
        db.executescript("CREATE TABLE t (n); INSERT INTO t VALUES ('a'), ('b'), (CAST(x'ff' AS TEXT)), ('d')")
        first = db.execute("SELECT n FROM t").fetchone()[0]
        other.execute("DELETE FROM t"), other.commit()
        return first
    """,
    "a loop over a query that reads the clock": """
        import time
        fill(range(230))
        db.execute("UPDATE t SET done = julianday('now', IIF(n < 5, '+1 second', '+1 day'))")
        rows = db.execute("SELECT n FROM t WHERE done > julianday('now')")
        seen = rows.fetchmany(10)
        time.sleep(1.1), db.execute("DELETE FROM t WHERE n < 0")
        return [n for (n,) in seen + rows.fetchall() if n >= 5]
    """,
    "loops over a view that shuffles": """
        db.execute("CREATE VIEW shuffled AS SELECT n FROM t ORDER BY random()")
        def seen(): return sorted(n for (n,) in db.execute("SELECT n FROM shuffled") if n > 2 or db.execute("UPDATE t SET done = 1"))
        fill(range(3))
        few = [seen() for _ in range(100)]
        fill(range(3, 230))
        return [*few, seen()]
    """,
}
CHANGING_THEIR_OWN_ROWS = {
    "a loop that marks later rows": """
        fill([1, 2, 3, 1, 4])
        return loop(lambda n: db.execute("UPDATE t SET done = 1 WHERE n = ?", [n]))
    """,
    "a loop that rolls back what it is reading": """
        fill(range(6))
        db.commit()
        db.execute("UPDATE t SET n = n * 10")
        return loop(lambda n: n == 10 and db.rollback())
    """,
    "a loop that adds rows": """
        fill([1, 2, 3])
        return loop(lambda n: n == 1 and fill([4]))
    """,
}


@pytest.mark.parametrize("name", REPLAYABLE | CHANGING_THEIR_OWN_ROWS)
def test_it_goes_as_it_does_unrecorded(name):
    source = START + (REPLAYABLE | CHANGING_THEIR_OWN_ROWS)[name]
    unrecorded = record_app(source, BACKTRAIL_ENABLED="false")
    assert record_app(source) == unrecorded
    if name in REPLAYABLE:
        assert_replays_in_full(unrecorded)
    else:
        assert any("rows that changed while" in reason["text"] for reason in replay_app()["reasons"])


def test_a_database_that_backtrail_reads_keeps_the_agents_lock():
    Path("write.py").write_text("import sqlite3; sqlite3.connect('shop.data', timeout=0).execute('BEGIN IMMEDIATE')")
    outcome = record_app("""
    import os, sqlite3, subprocess, sys
    @backtrail.tool
    def name(): return "shop.data"
    @backtrail.agent
    def main():
        db = sqlite3.connect("shop.data", isolation_level=None)
        db.execute("CREATE TABLE t (n)")
        db.execute("BEGIN IMMEDIATE")
        for _ in range(3):
            subprocess.run(["sh", "-n", name()], capture_output=True)
        other = subprocess.run([sys.executable, "write.py"], capture_output=True, text=True)
        links = (os.path.realpath(f"/proc/self/fd/{n}") for n in range(99))
        return other.stderr.splitlines()[-1:], sum(link.endswith("shop.data") for link in links)
    """)
    assert outcome == [["sqlite3.OperationalError: database is locked"], 2]
