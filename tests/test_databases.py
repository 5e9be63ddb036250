"""SQLite, PostgreSQL and Redis, on real servers: a replay sees the data as it was, with the servers stopped."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx2
import psycopg
import pytest
import redis

from backtrail.replay.matching.stored_functions import hidden_write_in
from backtrail.schemas.bodies import Gap, SideEffect
from infra import databases
from infra.native import free_port
from tests.replaying import (
    assert_replays_in_full,
    doubts_of_the_gate,
    edit_app,
    record_app,
    replay_app,
    run_app,
    spooled,
    write_app,
)
from tests.support import ROOT, cli, eventually, http_server, shell, unavailable, verified

pytestmark = pytest.mark.xdist_group("databases")
TABLES = """
CREATE TABLE orders (id text PRIMARY KEY, item text, cents integer);
INSERT INTO orders VALUES ('A', 'kite', 1250), ('B', 'line', 300);
CREATE TABLE refunds (id text, cents integer);
CREATE TABLE customers (email text, name text, plan text, password text);
INSERT INTO customers VALUES ('ann@example.com', 'Ann', 'gold', 'plumplumplum');
"""


@pytest.fixture(scope="module")
def servers():
    try:
        with databases.postgresql() as postgresql, databases.redis() as cache:
            yield postgresql, cache
    except RuntimeError as error:
        unavailable(str(error))


class World:
    def __init__(self, servers):
        self.postgresql, self.redis = servers

    def query(self, sql):
        """In both SQL databases."""
        self.postgresql.start()
        with psycopg.connect(self.postgresql.url) as server, closing(sqlite3.connect("shop.db")) as file, file:
            cursor = server.execute(sql)
            return (cursor.fetchall() if cursor.description else []) + file.execute(sql).fetchall()

    def reset(self):
        self.postgresql.start(), self.redis.start()
        Path("shop.db").unlink(missing_ok=True)
        with psycopg.connect(self.postgresql.url) as server, closing(sqlite3.connect("shop.db")) as file:
            server.execute(f"DROP SCHEMA public CASCADE; CREATE SCHEMA public; {TABLES}")
            file.executescript(TABLES)
        with redis.from_url(self.redis.url) as cache:
            cache.flushall()
            cache.hset("order:A", mapping={"item": "kite", "cents": 1250})

    def move_on_and_stop(self):
        self.query("UPDATE orders SET cents = 1")
        self.query("UPDATE customers SET plan = 'none'")
        self.postgresql.stop(), self.redis.stop()


@pytest.fixture
def world(servers, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", servers[0].url)
    monkeypatch.setenv("REDIS_URL", servers[1].url)
    made = World(servers)
    made.reset()
    return made


SQLALCHEMY = """
    import os, uuid, sqlalchemy as sa, sqlalchemy.exc, sqlalchemy.orm
    from sqlalchemy.ext.asyncio import create_async_engine
    class Base(sa.orm.DeclarativeBase): pass
    class Refund(Base):
        __tablename__ = "refunds"
        id = sa.Column(sa.Text, primary_key=True, default=lambda: str(uuid.uuid4()))
        cents = sa.Column(sa.Integer)
    server = os.environ["DATABASE_URL"].partition(":")[2]
    def work(connection):
        with sa.orm.Session(connection) as session:
            cents = session.scalar(sa.text("SELECT cents FROM orders WHERE id = :id"), {"id": "A"})
            session.add(Refund(cents=cents + 0))
            session.commit()
        try:
            connection.execute(sa.text("SELECT * FROM nowhere"))
        except sa.exc.DBAPIError as error:
            return [cents, type(error).__name__]
"""
SYNC_ENGINE = """
    engine = sa.create_engine({url}, pool_pre_ping=True)
    with engine.connect() as warm: pass
    @backtrail.agent
    def main():
        with engine.connect() as connection: return work(connection)
"""
ASYNC_ENGINE = """
    @backtrail.agent
    async def main():
        engine = create_async_engine({url})
        async with engine.connect() as connection: result = await connection.run_sync(work)
        await engine.dispose()
        return result
"""
AGENTS = {
    "sqlite3, opened before anything else": """
        import sqlite3
        db = sqlite3.connect("shop.db"); db.row_factory = sqlite3.Row; cursor = db.cursor()
        db.execute("CREATE TABLE IF NOT EXISTS notes (text)")
        @backtrail.agent
        def main():
            row = cursor.execute("SELECT * FROM orders WHERE id = ?", ("A",)).fetchone()
            with db: added = db.executemany("INSERT INTO refunds VALUES (?, ?)", (("A", row["cents"] + 0) for _ in "x"))
            cursor.execute("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 999) SELECT i FROM n")
            try: db.execute("INSERT INTO orders VALUES ('A', '', 0)")
            except sqlite3.IntegrityError as error: refused = str(error)
            db.rollback()
            return [dict(row), added.rowcount, len(cursor.fetchmany(3)), sum(r[0] for r in cursor), refused]
    """,
    "aiosqlite": """
        import aiosqlite
        @backtrail.agent
        async def main():
            async with aiosqlite.connect("shop.db") as db:
                async with db.execute("SELECT cents FROM orders ORDER BY id") as rows: found = [r[0] async for r in rows]
                await db.execute("INSERT INTO refunds VALUES ('A', ?)", (found[0] + 0,))
                await db.commit()
            return found
    """,
    "psycopg, pooled": """
        import os, atexit, psycopg, psycopg.rows, psycopg_pool
        pool = psycopg_pool.ConnectionPool(os.environ["DATABASE_URL"], open=True, check=psycopg_pool.ConnectionPool.check_connection)
        atexit.register(pool.close)
        @backtrail.agent
        def main():
            with pool.connection() as db:
                cursor = db.cursor(row_factory=psycopg.rows.namedtuple_row).execute("SELECT * FROM orders ORDER BY id")
                order, names = cursor.fetchone(), [column.name for column in cursor.description]
                with db.transaction(): added = db.execute("INSERT INTO refunds VALUES (%s, %s)", ("A", order.cents + 0))
                try:
                    with db.transaction(): db.execute("INSERT INTO orders VALUES ('A', '', 0)")
                except psycopg.errors.UniqueViolation as error: refused = error.sqlstate
                return [order.cents, names, [row.item for row in cursor], added.rowcount, refused]
    """,
    "psycopg, async": """
        import os, psycopg
        @backtrail.agent
        async def main():
            async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]) as db:
                cents, = await (await db.execute("SELECT cents FROM orders WHERE id = 'A'")).fetchone()
                await db.cursor().executemany("INSERT INTO refunds VALUES (%s, %s)", [("A", cents + 0)])
            return cents
    """,
    "psycopg, beside its rows": """
        import os, psycopg
        @backtrail.agent
        def main():
            with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as db:
                kinds = "'192.0.2.0/24'::cidr, '::1'::inet, int4range(1, 3), 'empty'::daterange, '{[1,2)}'::int4multirange"
                cents, *values = db.execute(f"SELECT cents, {kinds} FROM orders WHERE id = 'A'").fetchone()
                psycopg.ClientCursor(db).execute("INSERT INTO refunds VALUES ('A', %s)", [cents + 0])
                try: db.execute("INSERT INTO orders VALUES ('A', '', 0)")
                except psycopg.Error as error: why = [error.diag.constraint_name, error.diag.message_detail, error.diag.context]
                facts = [db.info.dbname, db.info.server_version, db.info.parameter_status("server_encoding")]
                return [cents, repr(values), why, facts, psycopg.ClientCursor(db).mogrify("SELECT %s", ["it's"])]
    """,
    "redis, on one connection": """
        import asyncio, os, redis, redis.asyncio
        async def read():
            async with redis.asyncio.Redis.from_url(os.environ["REDIS_URL"], single_connection_client=True) as cache:
                return int(await cache.hget("order:A", "cents"))
        @backtrail.agent
        def main():
            cache, cents = redis.Redis.from_url(os.environ["REDIS_URL"], single_connection_client=True), asyncio.run(read())
            return [cents, cache.set("refund", cents + 0)]
    """,
    "asyncpg, pooled": """
        import os, asyncpg
        @backtrail.agent
        async def main():
            async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=2) as pool:
                order = await pool.fetchrow("SELECT *, md5(id)::uuid AS key FROM orders WHERE id = $1", "A")
                async with pool.acquire() as db, db.transaction():
                    status = await db.execute("INSERT INTO refunds VALUES ('A', $1)", order["cents"] + 0)
                    items = await (await db.prepare("SELECT item FROM orders ORDER BY id")).fetch()
                try: await pool.execute("INSERT INTO orders VALUES ('A', '', 0)")
                except asyncpg.UniqueViolationError as error: refused = error.constraint_name
            return [order["cents"], str(order["key"]), status, [item[0] for item in items], refused]
    """,
    "redis": """
        import os, redis
        cache = redis.from_url(os.environ["REDIS_URL"]); cache.ping()
        @backtrail.agent
        def main():
            cents = int(cache.hgetall("order:A")[b"cents"])
            with cache.pipeline() as pipe:
                pipe.watch("order:A"); item = pipe.hget("order:A", "item"); pipe.multi()
                done = pipe.set("refund", cents + 0).expire("refund", 60).execute()
            try: cache.incr("order:A")
            except redis.ResponseError as error: return [cents, item.decode(), done, str(error)[:9]]
    """,
    "redis, async": """
        import os, redis.asyncio
        @backtrail.agent
        async def main():
            async with redis.asyncio.from_url(os.environ["REDIS_URL"], decode_responses=True) as cache:
                cents = int(await cache.hget("order:A", "cents"))
                return [cents, await cache.pipeline().set("refund", cents + 0).get("refund").execute()]
    """,
    "SQLAlchemy on sqlite3": SQLALCHEMY + SYNC_ENGINE.format(url='"sqlite:///shop.db"'),
    "SQLAlchemy on psycopg": SQLALCHEMY + SYNC_ENGINE.format(url='"postgresql+psycopg:" + server'),
    "SQLAlchemy on aiosqlite": SQLALCHEMY + ASYNC_ENGINE.format(url='"sqlite+aiosqlite:///shop.db"'),
    "SQLAlchemy on asyncpg": SQLALCHEMY + ASYNC_ENGINE.format(url='"postgresql+asyncpg:" + server'),
}


@pytest.mark.parametrize("name", AGENTS)
def test_statements_replay_as_they_were_and_a_changed_write_is_seen(world, name):
    write_app(AGENTS[name], runs=2)
    unrecorded, refunds = run_app(BACKTRAIL_ENABLED="false"), len(world.query("SELECT * FROM refunds"))
    world.reset()
    assert run_app() == unrecorded
    assert "1250" in json.dumps(unrecorded)
    assert "committed" in [effect.body.state for effect in verified().graph.of(SideEffect)]
    world.move_on_and_stop()
    assert_replays_in_full(unrecorded)
    edit_app("+ 0", "+ 1")
    assert "[-1250-]{+1251+}" in replay_app("--allow-write", ".")["divergence"]["diff"]
    assert len(world.query("SELECT * FROM refunds")) == refunds


def test_a_write_that_is_rolled_back_is_never_recorded_as_committed(world):
    source = """
    import sqlite3
    @backtrail.agent
    def main():
        db = sqlite3.connect("shop.db")
        db.execute("DELETE FROM orders"); db.rollback()
        db.execute("INSERT INTO refunds VALUES ('A', 1)"); db.commit()
    """
    record_app(source)
    graph = verified().graph
    asked = [graph.value(graph.targets(effect)[0], "arguments")["statement"][:6] for effect in graph.of(SideEffect)]
    states = [effect.body.state for effect in graph.of(SideEffect)]
    assert list(zip(asked, states, strict=True)) == [
        ("DELETE", "uncommitted"),
        ("INSERT", "uncommitted"),
        ("COMMIT", "committed"),
    ]


def test_passwords_in_rows_parameters_and_hashes_are_stored_nowhere(world):
    source = """
    import os, sqlite3, psycopg, redis
    @backtrail.agent
    def main():
        secret, cache = "plum" * 3, redis.from_url(os.environ["REDIS_URL"])
        with sqlite3.connect("shop.db") as file, psycopg.connect(os.environ["DATABASE_URL"]) as server:
            file.execute("UPDATE customers SET password = ?", (secret,))
            server.execute("UPDATE customers SET password = %(password)s", {"password": secret})
            rows = [db.execute("SELECT name, password FROM customers").fetchone() for db in (file, server)]
        cache.hset("user", mapping={"password": secret, "name": "Ann"})
        return [rows[0][0], rows[1][0], cache.hgetall("user")[b"name"].decode()]
    """
    assert record_app(source) == ["Ann"] * 3
    assert b"plumplum" not in spooled()
    assert_replays_in_full(["Ann"] * 3)


def test_a_server_that_was_down_is_down_in_the_replay_too(world):
    source = """
    import os, psycopg, redis
    @backtrail.agent
    def main():
        try: psycopg.connect(os.environ["DATABASE_URL"])
        except psycopg.OperationalError:
            try: redis.from_url(os.environ["REDIS_URL"], retry=None).get("a")
            except redis.ConnectionError: return "both down"
    """
    world.move_on_and_stop()
    assert record_app(source) == "both down"
    world.reset()
    assert_replays_in_full("both down")


def test_what_is_read_at_start_up_or_past_the_hooks_never_passes_for_a_full_replay(world):
    source = """
    import os, sqlite3, psycopg
    LIMIT, = sqlite3.connect("shop.db").execute("SELECT max(cents) FROM orders").fetchone()
    @backtrail.agent
    def main(): return LIMIT > 0
    """
    record_app(source)
    report = replay_app()
    assert (report["status"], "`SELECT max(cents) FROM orders`" in str(report["assumptions"])) == (
        "PARTIAL_REPLAY",
        True,
    )
    edit_app("LIMIT > 0", 'list(psycopg.connect(os.environ["DATABASE_URL"]).cursor().stream("SELECT 1"))')
    run_app()
    (gap,) = verified().graph.of(Gap)
    assert (gap.body.name, gap.body.site) == ("psycopg's stream", "app.py:6 in main")
    assert replay_app()["status"] == "REPLAY_INCOMPLETE"


def chat_model(handler, body):
    last = json.loads(body)["messages"][-1]["content"]
    deltas = [{"content": word} for word in ("Noted: ", last)]
    for cue, name, arguments in (("broke", "get_order", {}), ("kite", "refund", {"cents": 1250})):
        if cue in last:
            function = {"name": name, "arguments": json.dumps({"order_id": "A", **arguments})}
            deltas = [{"tool_calls": [{"index": 0, "id": f"call_{name}", "type": "function", "function": function}]}]
    head = {"id": f"c{len(body)}", "object": "chat.completion.chunk", "model": "gpt-4o-2024-08-06"}
    frames = [head | {"choices": [{"index": 0, "delta": {"role": "assistant", **delta}}]} for delta in deltas]
    handler.stream([*(f"data: {json.dumps(frame)}\n\n".encode() for frame in frames), b"data: [DONE]\n\n"])


def test_every_turn_of_the_chat_example_replays_in_full_with_the_servers_stopped(world, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples/chat"))
    monkeypatch.setenv("OPENAI_API_KEY", "only-for-the-mock")
    port, turns = free_port(), [{"text": "Hello"}, {"text": "Order A broke"}, {"approved": True}, {"text": "Thanks"}]
    command = [sys.executable, "-m", "uvicorn", "service:app", "--port", str(port), "--log-level", "warning"]

    def say(turn):
        try:
            given = {"customer": "ann@example.com", **turn}
            return httpx2.post(f"http://127.0.0.1:{port}/chats/7", json=given, timeout=60).raise_for_status().text
        except httpx2.ConnectError:
            return None

    with http_server(chat_model) as (url, _):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        with subprocess.Popen(command) as service:
            try:
                said = [eventually(lambda turn=turn: say(turn)) for turn in turns]
            finally:
                service.terminate()
    assert said == [
        "Noted: Hello",
        "[waiting for approval: Refund 1250 cents for A?]",
        "Noted: refunded",
        "Noted: Thanks",
    ]
    world.move_on_and_stop()
    run_ids = [run["run_id"] for run in reversed(cli("runs", "--json").json)]
    for run_id, text in zip(run_ids, said, strict=True):
        report = shell("replay", run_id, "--agent", "service:turn", "--json").json
        assert (report["status"], report["divergence"], report["findings"]) == ("FULL_REPLAY", None, []), report
        assert "".join(report["outcome"]) == text
    refunds = [[e.body.state for e in verified(r).graph.of(SideEffect) if e.body.name == "refund"] for r in run_ids]
    assert refunds == [[], [], ["committed"], []]
    assert world.query("SELECT * FROM refunds") == [("A", 1250)]


@pytest.mark.parametrize("start", ["BEGIN;", "PRAGMA foreign_keys = ON;", "SELECT 1;", "-- pay\\nSAVEPOINT one;"])
def test_a_script_that_writes_is_a_side_effect_however_it_starts(start):
    sqlite3.connect("shop.db").execute("CREATE TABLE refunds (cents)").connection.close()
    script = f"{start} INSERT INTO refunds VALUES (100);"
    record_app(f"import sqlite3\n@backtrail.agent\ndef main(): sqlite3.connect('shop.db').executescript('{script}')")
    assert_replays_in_full(None)
    edit_app("100", "999")
    (proposed,) = replay_app()["proposed_effects"]
    assert proposed["arguments"]["statement"].endswith("VALUES (999);")


@pytest.mark.parametrize("closed", ["cursor", "cursor.connection"])
def test_reading_rows_after_closing_is_refused_as_it_is_unrecorded(closed):
    source = f"""
    import sqlite3
    @backtrail.agent
    def main():
        cursor = sqlite3.connect("shop.db").execute("SELECT 1 UNION SELECT 2")
        {closed}.close()
        try: return cursor.fetchall()
        except sqlite3.ProgrammingError as error: return str(error)
    """
    refusal = record_app(source, BACKTRAIL_ENABLED="false")
    assert "closed" in refusal
    assert record_app(source) == refusal
    assert_replays_in_full(refusal)


UNDOING = """
    import contextlib, os, sqlite3, psycopg
    @backtrail.agent
    def main():
        db, server = sqlite3.connect("shop.db"), psycopg.connect(os.environ["DATABASE_URL"])
        db.execute("INSERT INTO refunds VALUES ('A', 1)")
        db.rollback()
        db.execute("INSERT INTO refunds VALUES ('A', 2)")
        db.execute("SAVEPOINT trying"); db.execute("INSERT INTO refunds VALUES ('A', 3)")
        db.execute("INSERT INTO refunds VALUES ('A', 4)")
        db.execute("ROLLBACK TO trying")
        db.commit()
        try: server.execute("INSERT INTO orders VALUES ('A', 'twice', 0)")
        except psycopg.IntegrityError: server.rollback()
        server.execute("INSERT INTO refunds VALUES ('A', 5)")
        with contextlib.suppress(KeyError), server.transaction():
            server.execute("INSERT INTO refunds VALUES ('A', 6)")
            raise KeyError
        server.commit()
"""


def test_the_gate_notices_writes_that_are_no_longer_undone(world):
    record_app(UNDOING)
    assert world.query("SELECT cents FROM refunds") == [(5,), (2,)]
    assert_replays_in_full(None)

    def doubts(old, new):
        write_app(UNDOING.replace(old, new))
        return doubts_of_the_gate()

    savepoint, third = 'db.execute("SAVEPOINT trying")', """db.execute("INSERT INTO refunds VALUES ('A', 3)")"""
    assert doubts("import contextlib", "import json, contextlib") == ""
    assert "sqlite is no longer rolled back" in doubts("db.rollback()", "")
    assert "sqlite is no longer rolled back" in doubts("ROLLBACK TO", "RELEASE")
    assert "not the same number of writes that it undoes" in doubts(f"{savepoint}; {third}", f"{third}; {savepoint}")
    assert "postgresql is no longer rolled back" in doubts(", server.transaction()", "")
    assert "not the same failure before it" in doubts("server.rollback()", "pass")


def test_a_query_that_calls_a_stored_function_is_missed_if_dropped_and_is_never_run_live(world):
    with psycopg.connect(world.postgresql.url) as server:
        server.execute("CREATE TABLE fees (n int)")
        server.execute(
            "CREATE FUNCTION late_fee() RETURNS int LANGUAGE sql AS 'INSERT INTO fees VALUES (1) RETURNING n'"
        )
    write_app("""
    import os, psycopg
    @backtrail.agent
    def main():
        with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as db:
            db.execute("SELECT count(*), coalesce(max(n), 0)::numeric(9, 2) FROM fees WHERE n IN (1, 2)")
            db.execute("SELECT late_fee()")
    """)
    run_app()
    assert "late_fee, which may write" in json.dumps(replay_app("--live", "postgresql"))
    with psycopg.connect(world.postgresql.url) as server:
        assert server.execute("SELECT n FROM fees").fetchall() == [(1,)]
    edit_app('db.execute("SELECT count', 'str("SELECT count')
    assert doubts_of_the_gate() == ""
    edit_app('db.execute("SELECT late', 'str("SELECT late')
    assert "late_fee, which may write" in doubts_of_the_gate()


def test_a_stored_function_is_not_taken_for_a_built_in_one_by_a_part_of_its_name():
    for name in ("make_payment", "generate_invoice", "to_archive", "set_value", "update_rank", "arrange", "date_order"):
        assert name in hidden_write_in("postgresql", f"SELECT {name}(1)")
    built_in = (
        "SELECT to_char(date_trunc('day', now()), 'D'), jsonb_agg(n), btrim(s) FROM generate_series(1, 2) AS t (n)"
    )
    assert hidden_write_in("postgresql", built_in) == ""


SET_UP = """
    import asyncio, enum, os, asyncpg, psycopg, redis
    from psycopg.types.json import Json
    class State(str, enum.Enum): PAID = "paid"
    URL = os.environ["DATABASE_URL"]
    async def count():
        connection = await asyncpg.connect(URL, server_settings={"search_path": "public"})
        return await connection.fetchval("SELECT count(*) FROM orders")
    @backtrail.agent
    def main():
        cache = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)
        with psycopg.connect(URL) as server:
            server.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            server.execute("SET TIME ZONE 'UTC'")
            server.execute("INSERT INTO refunds VALUES ('A', 5)")
            server.execute("DELETE FROM orders WHERE cents = ANY(%s)", [[1, 2]])
            server.execute("INSERT INTO refunds VALUES (%s, 1)", [Json("B")])
        cache.pipeline().set("state", State.PAID).execute(raise_on_error=False)
        return cache.hget("order:A", "item") == "kite", asyncio.run(count())
"""


def test_the_gate_notices_a_connection_that_is_opened_or_set_up_otherwise(world):
    record_app(SET_UP)

    def doubts(old, new):
        assert old in SET_UP
        write_app(SET_UP.replace(old, new))
        return doubts_of_the_gate()

    assert doubts("psycopg.connect(URL)", "psycopg.connect(URL, connect_timeout=None, application_name='a')") == ""
    assert "connection of database redis" in doubts(", decode_responses=True", "")
    assert "connection of database postgresql" in doubts("psycopg.connect(URL)", "psycopg.connect(URL + '_copy')")
    assert "connection of database postgresql" in doubts("SERIALIZABLE", "READ_COMMITTED")
    assert "connection of database postgresql" in doubts("'UTC'", "'Asia/Tokyo'")
    assert "connection of database postgresql" in doubts('"public"', '"archive"')
    assert "connection of database redis" in doubts("raise_on_error=False", "")
    assert "connection of database redis" in doubts("pipeline()", "pipeline(transaction=False)")
    assert "parameters of database redis" in doubts("(str, enum", "(enum")
    assert "parameters of database postgresql" in doubts("[[1, 2]]", "[(1, 2)]")
    assert "parameters of database postgresql" in doubts('Json("B")', '"B"')
    assert doubts('[Json("B")]', '(Json("B"),)') == ""
    assert "connection of database postgresql" in doubts('fetchval("SELECT count', 'fetchrow("SELECT count')


DRIVEN = """
    import asyncio, os, asyncpg, psycopg, redis.asyncio
    URL, CACHE = os.environ["DATABASE_URL"], redis.asyncio.from_url(os.environ["REDIS_URL"])
    async def refund():
        await CACHE.get("paused")
        async with asyncpg.create_pool(URL, min_size=1) as pool:
            async with pool.acquire() as connection:
                await connection.fetch("SELECT id FROM orders")
                async with connection.transaction():
                    await connection.execute("SET LOCAL search_path = public")
                    await connection.execute("INSERT INTO refunds VALUES ('A', 1)")
                price = await connection.prepare("SELECT cents, 0 FROM orders")
                cents = await price.fetchval()
        return cents
    async def both(): return await refund(), await CACHE.incr("refunds")
    @backtrail.agent
    def main():
        with psycopg.connect(URL) as server:
            cursor = server.cursor()
            cursor.executemany("INSERT INTO refunds VALUES (%s, 2) RETURNING cents", [["B"]], returning=True)
            cursor.fetchone()
        return asyncio.run(both())
"""


def test_the_gate_doubts_any_other_use_of_a_driver_that_has_no_server(world):
    record_app(DRIVEN)

    def doubts(old, new):
        assert old in DRIVEN
        write_app(DRIVEN.replace(old, new))
        gated = cli("gate", "--where", "true", "--agent", "app:main", "--json").json
        assert not gated["changed"]
        return " ".join(gated["unknown_runs"].values())

    block, setting = (
        "async with connection.transaction():",
        'await connection.execute("SET LOCAL search_path = public")',
    )
    assert doubts("refund()", "pay_back()") == ""
    assert doubts('await connection.fetch("SELECT id FROM orders")', "pass") == ""
    assert "--trust-library asyncpg" in doubts(f"{block}\n{' ' * 20}{setting}", f"{setting}\n{' ' * 16}{block}")
    assert "--trust-library asyncpg" in doubts("fetchval()", "fetchval(column=1)")
    assert "--trust-library asyncpg" in doubts("    cents = await", "cents = await")
    assert "--trust-library psycopg" in doubts(", returning=True", "")
    assert "event loop" in doubts("asyncio.run(both())", 'asyncio.run(refund()), asyncio.run(CACHE.incr("refunds"))')


HANDED = """
    import asyncio, os, asyncpg, pandas, psycopg, sqlalchemy
    URL = os.environ["DATABASE_URL"]
    class Desk:
        def open(self): self.server = psycopg.connect(URL, options="")
        @backtrail.tool(effect=True, operation=lambda self: "A")
        def refund(self): self.server.execute("INSERT INTO refunds VALUES ('A', 1)")
    async def add():
        await (await asyncpg.connect(URL)).executemany(command="INSERT INTO refunds VALUES ($1, 3)", args=iter([["C"]]))
    @backtrail.agent
    def main():
        desk = Desk()
        desk.open(), desk.refund(), desk.server.commit()
        desk.server.execute("SELECT 1 FROM orders FOR UPDATE")
        engine = sqlalchemy.create_engine(URL.replace(":", "+psycopg:", 1))
        pandas.DataFrame({"id": ["B"], "cents": [2]}).to_sql("refunds", engine, if_exists="append", index=False)
        asyncio.run(add())
"""


def test_the_gate_sees_a_tools_connection_a_librarys_writes_and_the_variables_that_steer_a_driver(world):
    record_app(HANDED)
    assert world.query("SELECT cents FROM refunds") == [(1,), (2,), (3,)]
    assert_replays_in_full(None)
    recorded = Path("app.py").read_text()

    def doubts(old, new):
        assert old in recorded
        Path("app.py").write_text(recorded.replace(old, new))
        gated = cli("gate", "--where", "true", "--agent", "app:main", "--json").json
        assert not gated["changed"]
        return " ".join(gated["unknown_runs"].values())

    assert doubts("import asyncio", "import json, asyncio") == ""
    assert "of the connection" in doubts(
        "desk.open(), ", "setattr(desk, 'server', psycopg.connect(URL, options='-c a.b=1')), "
    )
    assert "a library writes" in doubts('.to_sql("refunds", engine, if_exists="append", index=False)', "")
    assert "os.environ" in doubts("class Desk", "os.environ['PGTZ'] = 'Asia/Tokyo'\nclass Desk")
    assert "locks rows" in doubts('desk.server.execute("SELECT 1 FROM orders FOR UPDATE")', "pass")
