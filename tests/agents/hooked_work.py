"""Small pieces of ordinary work that together pass through every hook. Each returns what its caller could observe.

The quickest come first, since a hook is tried on the first piece that reaches it.
"""

import asyncio
import atexit
import datetime
import dbm
import io
import json
import multiprocessing
import multiprocessing.connection
import os
import random
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import agents
import aiohttp
import aiosqlite
import asyncpg
import botocore.credentials
import duckdb
import freezegun
import gevent
import gevent.socket
import gevent.ssl
import grpc
import httpx
import httpx2
import langchain_core.tools
import mcp
import pandas
import psycopg
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pydantic_ai
import redis
import redis.asyncio
import starlette.applications
import starlette.background
import time_machine
import trio
import urllib3
import uvloop
import websockets
from agents.run_internal import tool_execution
from agents.tool_context import ToolContext
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.store.memory import InMemoryStore
from mcp.client import sse, stdio, streamable_http

import backtrail

HTTP, HTTPS, POSTGRESQL, REDIS, MCP_HTTP, MCP_SSE, WEBSOCKET = sys.argv[1:8]
TRUST = ssl.create_default_context(cafile="cert.pem")
GEVENTS_TRUST = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
GEVENTS_TRUST.load_verify_locations("cert.pem")
REQUEST = b"POST /echo HTTP/1.1\r\nHost: shop\r\nConnection: close\r\nContent-Length: 4\r\n\r\nkite"
FORK = multiprocessing.get_context("fork")
WORK = []
done = []  # what tools did, so that one which ran twice or not at all shows


def work(function):
    WORK.append(function)
    return function


def tried(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


async def tried_async(function, *args, **kwargs):
    try:
        return await function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__


def address_of(url):
    return urlsplit(url).hostname, urlsplit(url).port


@work
def clock():
    reads = "time time_ns monotonic monotonic_ns perf_counter perf_counter_ns localtime gmtime ctime asctime"
    values = [getattr(time, name)() for name in reads.split()]
    values += [datetime.datetime.now(), datetime.datetime.utcnow(), datetime.date.today(), time.strftime("%Y")]
    values += [getattr(uuid, name)() for name in ("uuid1", "uuid4", "uuid7") if hasattr(uuid, name)]
    return list(map(type, values))


@work
def draws():
    random.seed(7)
    two = "uniform randint randrange gauss normalvariate betavariate triangular lognormvariate"
    drawn = [getattr(random, name)(1, 9) for name in two.split()]
    return [*drawn, random.random(), random.getrandbits(9), random.randbytes(3), random.expovariate(2)]


@work
def picks():
    random.shuffle(cards := list("abc"))
    chosen = [random.choice("a"), random.choices("b", k=2), sorted(random.sample("cd", 2))]
    return sorted(cards), chosen, tried(random.choice, [])


@work
def typing():
    sys.stdin = io.StringIO("yes\n")
    return input(), tried(input)


@work
def evidence():
    seen = backtrail.observe("wet", source="window")
    backtrail.claim("stay in", sources=[backtrail.infer("rain", sources=[seen])])
    backtrail.decide("errands", "later")
    backtrail.remembered(backtrail.MemoryItem("weather", "rain"))
    backtrail.snapshot(backtrail.DevOpsState(environment="staging", revision="1"))
    with backtrail.branch("umbrella") as branch, backtrail.attempt("walk") as attempt:
        branch.score(0.5)
        branch.prune("wind")
        attempt.reject()
    backtrail.verdict(backtrail.candidate("plan"), True, verifier="eye")
    backtrail.conclude("plan", passed=True)
    return "concluded"


def charge(cents: int) -> int:
    """Charge a card."""
    done.append(cents)
    return cents + 1


async def charge_later(cents: int) -> int:
    """Charge a card."""
    return charge(cents)


def decline():
    done.append("declined")
    raise PermissionError


def receipts():
    done.append("printed")
    yield from "ab"


EFFECT = backtrail.tool(effect=True, precondition=lambda *_: "ready")
CHARGE, DECLINE, CHARGE_LATER, RECEIPTS = (
    EFFECT(charge),
    EFFECT(decline),
    EFFECT(charge_later),
    backtrail.tool(receipts),
)


@work
def tools():
    return CHARGE(1), tried(DECLINE), list(RECEIPTS()), asyncio.run(CHARGE_LATER(2))


def look_up(order):
    done.append(order)
    return "shipped"


@work
def offered_tool():
    offer = {"model": "m", "messages": [], "tools": [{"type": "function", "function": {"name": "look_up"}}]}
    with urllib.request.urlopen(f"{HTTP}/v1/chat/completions", json.dumps(offer).encode()) as response:
        return response.read(), look_up("A")


@work
def files():
    os.mkdir("desk")
    Path("desk/a").write_text("one")
    with open("desk/a", "a") as file:
        file.write("two")
    descriptor = os.open("desk/b", os.O_CREAT | os.O_EXCL | os.O_WRONLY)
    os.fchmod(descriptor, 0o644)
    os.close(descriptor)
    os.rename("desk/b", "desk/c")
    os.replace("desk/c", "desk/d")
    os.truncate("desk/a", 4)
    os.chmod("desk/a", 0o600)
    os.symlink("a", "desk/soft")
    os.link("desk/a", "desk/hard")
    shutil.copymode("desk/a", "desk/d")
    shutil.copystat("desk/a", "desk/d")
    with os.scandir("desk") as entries:
        seen = [sorted(entry.name for entry in entries), Path("desk/a").read_text(), os.stat("desk/d").st_mode]
    seen += [os.lstat("desk/soft").st_size, os.readlink("desk/soft"), os.access("desk/a", os.R_OK)]
    os.mkfifo("desk/pipe"), os.utime("desk/pipe"), os.remove("desk/pipe")
    seen += [tried(os.listxattr, "desk"), tried(os.getxattr, "desk", "user.absent")]
    seen += [sorted(map(str, Path("desk").glob("*"))), tried(open, "desk/none")]
    os.remove("desk/hard")
    os.unlink("desk/soft")
    os.rmdir(tempfile.mkdtemp(dir="desk"))
    with tempfile.NamedTemporaryFile(dir="desk"):
        seen.append(len(os.listdir("desk")))
    shutil.rmtree("desk")
    return seen


@work
def sqlite():
    with closing(sqlite3.connect(":memory:")) as database, closing(sqlite3.connect(":memory:")) as copy:
        database.executescript("CREATE TABLE t (n); CREATE TABLE pictures AS SELECT x'00ff' AS data")
        with database:
            database.executemany("INSERT INTO t VALUES (?)", ((n,) for n in range(205)))
        cursor = database.cursor()
        seen = [cursor.execute("INSERT INTO t VALUES (-1)").lastrowid, cursor.rowcount]
        database.rollback()
        cursor.execute("DELETE FROM t WHERE n = 0")
        database.commit()
        cursor.execute("SELECT n FROM t")
        seen += [cursor.fetchone(), cursor.fetchmany(2), next(cursor), cursor.fetchall()]
        for (n,) in database.execute("SELECT n FROM t WHERE n < 4"):
            seen.append(database.execute("DELETE FROM t WHERE n = ?", [n + 2]).rowcount)
        database.commit()
        seen += [database.total_changes, database.in_transaction]
        cursor.close()
        database.backup(copy)
        with database.blobopen("pictures", "data", 1) as blob:
            seen += [blob.read(), len(database.serialize())]
        return seen, tried(cursor.fetchall), tried(database.execute, "SELECT none")


@work
async def async_sqlite():
    async with aiosqlite.connect(":memory:") as database:
        return await database.execute_fetchall("SELECT 1")


@work
def threads():
    thread = threading.Thread(target=charge, args=(1,))
    thread.start()
    thread.join()
    assert threading.active_count()
    with ThreadPoolExecutor(1) as pool:
        return sorted(future.result() for future in as_completed([pool.submit(charge, n) for n in (2, 3)]))


@work
def event_loops():
    async def in_a_task():
        return await asyncio.create_task(charge_later(1))

    async def in_a_nursery():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(charge_later, 2)

    return asyncio.run(in_a_task()), uvloop.run(in_a_task()), trio.run(in_a_nursery), gevent.spawn(charge, 3).get()


@work
def programs():
    log = ["sh", "-c", "echo ran >> ran; cat ran"]
    seen = [subprocess.run(log, capture_output=True).stdout, subprocess.call(["false"]), os.system("echo too >> ran")]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(b"hello\n")
        seen += [child.stdout.readline(), child.poll(), child.send_signal(0), child.communicate(b"bye"), child.wait()]
    seen += [Path("ran").read_text(), tried(subprocess.run, ["no-such-program"])]
    os.remove("ran")
    return seen


@work
async def async_programs():
    first = await asyncio.create_subprocess_exec("echo", "one", stdout=subprocess.PIPE)
    second = await asyncio.create_subprocess_shell("echo two; exit 3", stdout=subprocess.PIPE)
    return await first.communicate(), await second.stdout.read(), await second.wait()


@work
def terminals():
    os.close(os.openpty()[0])
    pid, terminal = os.forkpty()
    if pid == 0:
        os.execvp("cat", ["cat"])
    os.write(terminal, b"a\n")
    shown = b""
    while shown.count(b"a") < 2:  # its echo, and then the program's answer
        shown += os.read(terminal, 1)
    seen = [shown, os.getpgid(pid) == os.getsid(pid), os.fstat(terminal).st_size]
    if hasattr(os, "readinto"):
        seen.append(os.readinto(terminal, bytearray()))
    if hasattr(os, "pidfd_open"):  # which conda-forge's builds lack
        os.close(os.pidfd_open(pid))
    os.killpg(pid, 0)
    os.kill(pid, 9)
    seen += [os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT).si_status, os.waitpid(pid, 0)[1]]
    os.close(terminal)
    return seen


@work
def whole_programs():
    os.chdir(".")
    signal.raise_signal(signal.SIGWINCH)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        client.connect_ex(server.getsockname())
        with server.accept()[0] as accepted:
            accepted.sendmsg([b"a", b"b"])
            seen = [client.recv(2), len(os.urandom(8)), sys.__stdin__.isatty(), sys.__stdout__.write("")]

    one, other = gevent.socket.socketpair()
    with one, other:
        seen.append(one.sendmsg([b"c"]))

    async def serve():
        (await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", 0)).close()

    return seen, uvloop.run(serve())


@work
def native_files():
    pyarrow.parquet.write_table(table := pyarrow.table({"n": [1]}), "one.parquet")
    pyarrow.feather.write_feather(table, "one.feather")
    for form in ("parquet", "feather", "orc"):
        getattr(pandas.DataFrame({"n": [1]}), f"to_{form}")(f"two.{form}")
    pyarrow.memory_map("one.feather").close()
    pyarrow.feather.read_table("one.feather")
    dbm.open("one", "n").close()
    return os.path.getsize("one.parquet"), os.path.getsize("one.feather")


@work
def query_loops():
    with closing(sqlite3.connect(":memory:")) as database:
        return [database.execute("SELECT ? + 1", (number,)).fetchone() for number in range(24)]


@work
def managers():
    with multiprocessing.connection.Listener() as listener, multiprocessing.connection.Client(listener.address) as near:
        near.send("hello")
        with listener.accept() as far:
            return far.recv()


@work
def uvloops_programs():
    return uvloop.run(async_programs())


@work
def programs_model_calls():
    ask = "import os, urllib.request as u; print(u.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', b'{}').read())"
    variables = os.environ | {"OPENAI_BASE_URL": f"{HTTP}/v1"}
    return subprocess.run([sys.executable, "-S", "-c", ask], env=variables, capture_output=True).stdout


@work
def websockets_of_each_kind():
    async def talk():
        async with websockets.connect(WEBSOCKET, proxy=None) as first:
            seen = [await first.send("a"), await first.recv()]
        async with aiohttp.ClientSession() as session, session.ws_connect(WEBSOCKET) as second:
            return [*seen, await second.send_str("b"), await second.receive_str()]

    return asyncio.run(talk()), uvloop.run(talk())


def exchange(sockets, trust, url):
    sockets.getaddrinfo(*address_of(url))
    with sockets.socket() as plain:
        plain.connect(address_of(url))
        with trust.wrap_socket(plain, server_hostname="127.0.0.1") if trust else plain as connection:
            connection.sendall(REQUEST[connection.send(REQUEST[:9]) :])
            connection.recv_into(start := bytearray(1))
            return start + b"".join(iter(partial(connection.recv, 999), b""))[-4:]


@work
def sockets():
    return exchange(socket, None, HTTP), exchange(socket, TRUST, HTTPS)


@work
def gevents_sockets():
    return exchange(gevent.socket, None, HTTP), exchange(gevent.socket, GEVENTS_TRUST, HTTPS)


@work
async def streams():
    reader, writer = await asyncio.open_connection(*address_of(HTTP))
    writer.write(REQUEST[:9])
    writer.writelines([REQUEST[9:]])
    answer = await reader.read()
    writer.close()
    reader.set_exception(ConnectionResetError())
    return answer[-4:], await tried_async(reader.read)


@work
def http_clients():
    seen = []
    for library in (httpx, httpx2):
        with library.Client(verify=TRUST) as client:
            seen += [client.post(HTTP, content=body).text for body in (b"kite", iter([b"ki", b"te"]))]
    with urllib3.PoolManager() as pool, urllib3.ProxyManager(HTTP, ssl_context=TRUST, retries=False) as proxy:
        seen += [pool.request("POST", HTTP, body=body).data for body in (b"kite", iter([b"ki", b"te"]))]
        return seen, tried(proxy.request, "GET", HTTPS)


@work
async def async_http_clients():
    seen = []
    for library in (httpx, httpx2):
        async with library.AsyncClient(verify=TRUST) as client:
            seen.append((await client.post(HTTP, content=b"kite")).text)
    async with aiohttp.ClientSession() as session, session.post(HTTP, data=b"kite") as response:
        return seen, await response.text()


@work
def credentials():
    keys = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up-too"}
    found = botocore.credentials.CredentialResolver([botocore.credentials.EnvProvider(keys)]).load_credentials()
    fields = {"access_key": "new", "secret_key": "newer", "token": "t", "expiry_time": "2999-01-01T00:00:00Z"}
    return found.access_key, botocore.credentials.DeferredRefreshableCredentials(lambda: fields, "test").access_key


@work
def cache():
    with redis.from_url(REDIS) as client, client.pipeline() as pipeline, client.pubsub() as subscription:
        client.delete("n")
        pipeline.watch("n")
        pipeline.multi()
        subscription.subscribe("news")
        no_cluster = object.__new__(redis.RedisCluster)
        return pipeline.incr("n").execute(), client.incr("n"), tried(no_cluster.execute_command, "PING")


@work
async def async_cache():
    async with redis.asyncio.from_url(REDIS) as client, client.pipeline() as pipeline, client.pubsub() as subscription:
        await client.delete("n")
        await pipeline.watch("n")
        pipeline.multi()
        await subscription.subscribe("news")
        seen = [await pipeline.incr("n").execute(), await client.incr("n")]
    no_cluster = redis.asyncio.RedisCluster(*address_of(REDIS))
    return seen, await tried_async(no_cluster.execute_command, "PING")


@work
def postgresql():
    with psycopg.connect(POSTGRESQL) as database, database.cursor() as cursor:
        with database.transaction():
            cursor.execute("CREATE TEMPORARY TABLE t (n int)")
        cursor.executemany("INSERT INTO t VALUES (%s) RETURNING n", ((n,) for n in (1, 2)), returning=True)
        seen = [cursor.fetchall(), cursor.nextset(), cursor.fetchall()]
        database.commit()
        with cursor.copy("COPY t FROM STDIN") as copy:
            copy.write_row([3])
        with database.cursor("named") as on_the_server:
            seen += [on_the_server.execute("TABLE t").fetchall(), list(cursor.stream("TABLE t"))]
        seen.append(tried(cursor.execute, "SELECT none"))
        database.rollback()
        return seen, cursor.execute("TABLE t").fetchall()


@work
def postgresqls_facts():
    with psycopg.connect(POSTGRESQL) as database:
        facts = "host hostaddr port dbname user options dsn vendor server_version full_protocol_version encoding"
        seen = [getattr(database.info, name) for name in facts.split()]
        seen += [
            database.info.backend_pid > 0,
            database.info.parameter_status("TimeZone"),
            database.info.get_parameters(),
        ]
        mogrify = psycopg.AsyncClientCursor.mogrify
        return seen, [
            each(psycopg.ClientCursor(database), "%s", [1]) for each in (psycopg.ClientCursor.mogrify, mogrify)
        ]


@work
async def async_postgresql():
    async with await psycopg.AsyncConnection.connect(POSTGRESQL) as database, database.cursor() as cursor:
        async with database.transaction():
            await cursor.execute("CREATE TEMPORARY TABLE t (n int)")
        await cursor.executemany("INSERT INTO t VALUES (%s)", ((n,) for n in (1, 2)))
        await database.commit()
        async with cursor.copy("COPY t FROM STDIN") as copy:
            await copy.write_row([3])
        async with database.cursor("named") as on_the_server:
            seen = [await (await on_the_server.execute("TABLE t")).fetchall()]
        seen += [row async for row in cursor.stream("TABLE t")]
        await database.rollback()
        return seen, await (await cursor.execute("TABLE t")).fetchall()


@work
async def asyncpgs_statements():
    database = await asyncpg.connect(POSTGRESQL)
    await database.execute("CREATE TEMPORARY TABLE t (n int)")
    insert = "INSERT INTO t VALUES ($1) RETURNING n"
    prepared = await database.prepare(insert)
    seen = [prepared.get_attributes()[0].name]
    for owner, query in ((database, [insert]), (prepared, [])):
        seen += [await getattr(owner, name)(*query, 1) for name in ("fetch", "fetchrow", "fetchval")]
        seen += [await getattr(owner, name)(*query, iter([[2], [3]])) for name in ("executemany", "fetchmany")]
    seen.append(await database.fetch("TABLE t"))
    await database.close()
    return seen


@work
async def asyncpgs_extras():
    database, output = await asyncpg.connect(POSTGRESQL), io.BytesIO()
    await database.execute("CREATE TEMPORARY TABLE t (n int); CREATE DOMAIN pg_temp.word AS text")
    await database.copy_records_to_table("t", records=[[1]])
    await database.copy_to_table("t", source=io.BytesIO(b"2\n"))
    await database.copy_from_table("t", output=output)
    await database.copy_from_query("TABLE t", output=output)
    await database.add_listener("news", lambda *_: None)
    await database.set_type_codec("json", schema="pg_catalog", encoder=json.dumps, decoder=json.loads)
    seen = [await tried_async(database.set_builtin_type_codec, "none", codec_name="text")]
    await database.reload_schema_state()
    async with database.transaction():
        seen += [row async for row in database.cursor("SELECT n, '[1]'::json FROM t")]
    await database.close()
    return seen, output.getvalue()


@work
def native_clients():
    Path("t.csv").write_text("n\n1\n")
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("t.csv"), "t.parquet")
    duckdb.connect().close()
    for name in ("sql", "execute", "query", "read_csv", "read_parquet", "read_json"):
        tried(getattr(duckdb, name), "none")
    with grpc.insecure_channel(urlsplit(REDIS).netloc) as no_grpc_server:
        errors = tried(no_grpc_server.unary_unary("/shop/Order"), b"", timeout=0)
        no_grpc_server.unary_stream("/shop/Orders")(b"", timeout=0).cancel()
    return pyarrow.parquet.read_table("t.parquet").to_pylist(), errors


LANGCHAINS_TOOL = langchain_core.tools.tool(charge)
LANGCHAINS_ASYNC_TOOL = langchain_core.tools.tool(charge_later)
AGENTS_TOOL = agents.function_tool(charge)
PYDANTIC_AGENT = pydantic_ai.Agent("test", tools=[charge])


@work
async def frameworks_tools():
    seen = [LANGCHAINS_TOOL.invoke({"cents": 1}), await LANGCHAINS_ASYNC_TOOL.ainvoke({"cents": 2})]
    arguments = '{"cents": 3}'
    context = ToolContext(None, tool_name="charge", tool_call_id="1", tool_arguments=arguments)
    for module in (agents.tool, tool_execution):
        invoke = module._invoke_function_tool_with_metadata
        seen.append((await invoke(function_tool=AGENTS_TOOL, context=context, arguments=arguments)).output)
    return seen, (await PYDANTIC_AGENT.run("Charge.")).output


@work
async def stores():
    store, place = InMemoryStore(), ("orders",)
    store.put(place, "A", {"n": 1})
    await store.aput(place, "B", {"n": 2})
    seen = [store.get(place, "A").value, (await store.aget(place, "B")).value, store.list_namespaces()]
    store.delete(place, "A")
    seen += [await store.alist_namespaces(), len(store.search(place))]
    await store.adelete(place, "B")
    return seen, await store.asearch(place)


@work
async def checkpointers():
    """Whatever each saver makes of these arguments, if only an error, is what its caller must get."""
    seen, where = [], {"configurable": {"thread_id": "1", "checkpoint_ns": "", "checkpoint_id": "1"}}
    checkpoint = {"v": 4, "id": "1", "channel_values": {}, "channel_versions": {}}
    calls = {
        "put": ({"configurable": {"thread_id": "1", "checkpoint_ns": ""}}, checkpoint, {}, {}),
        "put_writes": (where, [("n", 1)], "task"),
        "get_tuple": (where,),
        "get_transcript": (where,),
        "copy_thread": ("1", "2"),
        "delete_for_runs": (["1"],),
        "prune": (["1"],),
        "delete_thread": ("2",),
    }
    for saver in (BaseCheckpointSaver(), InMemorySaver()):
        for name, args in calls.items():
            seen += [tried(getattr(saver, name), *args), await tried_async(getattr(saver, f"a{name}"), *args)]
        seen.append(tried(saver.get_delta_channel_history, config=where, channels=["n"]))
        seen.append(await tried_async(saver.aget_delta_channel_history, config=where, channels=["n"]))
        seen += [tried(lambda each: list(each.list(where)), saver), await tried_async(anext, saver.alist(where))]
    return seen


GRAPH = StateGraph(int).add_node("charge", charge).set_entry_point("charge")


@work
def graph():
    return GRAPH.compile(checkpointer=InMemorySaver()).invoke(1, {"configurable": {"thread_id": "1"}})


@work
def time_travel():
    with time_machine.travel(datetime.datetime(2001, 2, 3, 12, tzinfo=datetime.UTC), tick=False):
        return datetime.datetime.now(datetime.UTC).year


@work
def fork():
    if (child := os.fork()) == 0:
        atexit._run_exitfuncs()
        os._exit(3)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@work
def process_pools():
    with FORK.Pool(1) as pool:
        seen = [pool.apply(abs, [-1]), pool.map(abs, [-2]), *pool.imap(abs, [-3]), *pool.imap_unordered(abs, [-4])]
    with ProcessPoolExecutor(1, FORK) as executor:
        return seen, executor.submit(abs, -5).result()


@work
async def mcp_over_pipes():
    async with stdio.stdio_client(mcp.StdioServerParameters(command="cat")) as (incoming, outgoing):
        ping = mcp.types.JSONRPCRequest(jsonrpc="2.0", id=1, method="ping")
        await outgoing.send(mcp.shared.message.SessionMessage(ping))
        return (await incoming.receive()).message


async def tools_of(transport):
    async with transport as streams, mcp.ClientSession(*streams) as session:
        await session.initialize()
        return [tool.name for tool in (await session.list_tools()).tools]


@work
async def mcp_over_http():
    return await tools_of(streamable_http.streamable_http_client(MCP_HTTP))


@work
async def mcp_over_events():
    return await tools_of(sse.sse_client(MCP_SSE))


@work
async def served_request():
    async def handler(request):
        return starlette.responses.PlainTextResponse("served")

    app = starlette.applications.Starlette(routes=[starlette.routing.Route("/", handler)])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        return (await client.get("http://app.invalid/")).text


@work
def background_task():
    return starlette.background.BackgroundTask(len, "ab").args


@work
def frozen_time():
    with freezegun.freeze_time("2001-02-03"):
        return datetime.date.today().year
