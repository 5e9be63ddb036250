"""Each database client, reading and writing."""

import os
import sqlite3
from contextlib import closing

import aiosqlite
import asyncpg
import psycopg
import redis

import backtrail


def blocking():
    with closing(sqlite3.connect("shop.db")) as file, file:
        seen = file.execute("SELECT * FROM orders WHERE id = ?", ("A",)).fetchall()
        file.execute("INSERT INTO orders VALUES ('B', 300)")
        try:
            file.execute("INSERT INTO orders VALUES ('A', 0)")
        except sqlite3.IntegrityError as error:
            seen.append(str(error))
    with psycopg.connect(os.environ["DATABASE_URL"]) as server:
        cursor = server.execute("SELECT id, cents, 1.50::numeric AS rate FROM orders WHERE id = %s", ("A",))
        seen += [cursor.fetchall(), [column.name for column in cursor.description]]
        with server.transaction():
            seen.append(server.execute("INSERT INTO orders VALUES ('B', 300)").rowcount)
    with redis.from_url(os.environ["REDIS_URL"]) as cache:
        return [*seen, cache.get("stock"), cache.pipeline().incr("sold").hset("order:B", "cents", 300).execute()]


@backtrail.agent
async def databases():
    seen = blocking()
    async with aiosqlite.connect("shop.db") as file, file.execute("SELECT sum(cents) FROM orders") as rows:
        seen.append(await rows.fetchall())
    server = await asyncpg.connect(os.environ["DATABASE_URL"])
    seen.append(dict(await server.fetchrow("SELECT * FROM orders WHERE id = $1", "B")))
    async with server.transaction():
        seen.append(await server.execute("DELETE FROM orders WHERE id = 'B'"))
    await server.close()
    return seen
