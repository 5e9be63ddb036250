"""Agents as people write them: unchanged code replays, and changed code does not pass."""

import asyncio
import gc
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest

import backtrail
from backtrail.schemas.bodies import SideEffect
from tests.replaying import assert_program_replays, assert_replays_in_full, record_app, record_program
from tests.support import cli, eventually, http_server, python, shell, verified


def replayed(*words, **env):
    done = shell("replay", "latest", "--json", *(words or ("--agent", "app:main")), env=env)
    return done.status, done.json


def assert_same(*words, **env):
    status, report = replayed(*words, **env)
    assert (status, report["status"]) == (0, "FULL_REPLAY"), report["divergence"] or report
    return report


def test_identical_requests_of_an_async_agent_go_to_the_tasks_that_made_them(module):
    source = """
    import asyncio, itertools, os
    numbers = itertools.count()
    @backtrail.tool
    async def ticket(): return next(numbers)
    async def queue_up(place):
        await asyncio.sleep(0.1 * (place if os.environ.get("FAIR") else 1 - place))
        return await ticket()
    @backtrail.agent
    async def main(): return await asyncio.gather(queue_up(0), queue_up(1))
    if __name__ == "__main__": asyncio.run(main())
    """
    python(module(source))
    for words in ((), ("--", sys.executable, "app.py")):
        assert assert_same(*words, FAIR="1")["outcome"] == [1, 0]


def test_the_users_own_objects_are_compared_and_restored_and_a_handle_is_passed_along(module):
    source = """
    import os, threading
    class Order:
        def __init__(self, cents): self.cents = cents
    class Session:
        def __init__(self): self.lock = threading.Lock()
    @backtrail.tool
    def fetch(): return Order(100)
    @backtrail.tool
    def connect(): return Session()
    @backtrail.tool(effect=True)
    def refund(order, session=None): return "done"
    @backtrail.agent
    def main(): return refund(Order(fetch().cents + int(os.environ.get("MORE", 0))))
    @backtrail.agent
    def handled(): return refund(None, connect())
    """
    module(source)
    python("-c", "import app; app.main()")
    assert_same()
    assert replayed(MORE="1")[1]["divergence"]["path"] == "$.order.cents"
    python("-c", "import app; app.handled()")
    status, report = replayed("--agent", "app:handled")
    assert (status, report["status"], report["calls_served"]) == (0, "PARTIAL_REPLAY", 2)


def test_a_method_is_told_apart_by_its_operation_or_else_the_report_says_that_it_was_not(module):
    source = """
    import os
    class Account:
        def __init__(self, name): self.name = name
        @backtrail.tool(effect=True)
        def warn(self): pass
        @backtrail.tool(effect=True, operation=lambda self: f"close-{self.name}")
        def close(self): pass
    @backtrail.agent
    def main(): (account := Account(os.environ.get("WHO", "ada"))).warn(), account.close()
    if __name__ == "__main__": main()
    """
    python(module(source))
    assert "what warn was called on was not compared" in " ".join(assert_same()["assumptions"])
    status, report = replayed(WHO="bo")
    assert (status, report["divergence"]["diff"]) == (1, "close-[-ada-]{+bo+}")


def test_library_values_errors_and_cookies_come_back(module):
    source = """
    import asyncio, os, pathlib, sqlite3, subprocess, tempfile, aiohttp, httpx2, numpy, pydantic, requests
    class Age(pydantic.BaseModel):
        years: int = pydantic.Field(gt=0)
    @backtrail.tool
    def values(path):
        connection = sqlite3.connect(":memory:"); connection.row_factory = sqlite3.Row
        row = connection.execute('SELECT 7 AS "a""b"').fetchone()
        return subprocess.run(["cat", path], capture_output=True, text=True), row, numpy.eye(2), numpy.int64(3)
    @backtrail.tool
    def failing(how):
        Age(years=-1) if how == "age" else globals()[how].get(os.environ["URL"] + "/absent").raise_for_status()
    async def cookies():
        async with aiohttp.request("GET", os.environ["URL"]) as response: return list(response.cookies)
    @backtrail.agent
    def main():
        with tempfile.TemporaryDirectory() as folder:
            (path := pathlib.Path(folder, "note")).write_text("hello")
            process, row, matrix, count = values(str(path))
        seen = [process.stdout, row['a"b'], dict(row), float((matrix * count).sum()), asyncio.run(cookies())]
        for how in ("httpx2", "requests"):
            seen.append(list(globals()[how].get(os.environ["URL"]).cookies.keys()))
            try: failing(how)
            except Exception as error: seen.append(str(error.request.url)[-7:])
        try: failing("age")
        except pydantic.ValidationError as error: return [*seen, error.errors()[0]["ctx"], str(error)]
    if __name__ == "__main__": main()
    """
    cookie = os.urandom(12).hex()

    def respond(handler, _):
        handler.reply({}, 404 if "absent" in handler.path else 200, {"Set-Cookie": f"sid={cookie}; Path=/; HttpOnly"})

    with http_server(respond) as (url, _):
        python(module(source), env={"URL": url})
    assert not any(cookie.encode() in event.raw for event in verified().graph.events)
    assert assert_same(URL=url)["outcome"][:-1] == [
        "hello",
        7,
        {'a"b': 7},
        6,
        ["sid"],
        *[["sid"], "/absent"] * 2,
        {"gt": 0},
    ]


def test_the_ids_and_times_that_frameworks_stamp_on_an_outcome_are_no_divergence(module):
    source = """
    import os
    from langchain_core.messages import HumanMessage
    from pydantic_ai.messages import UserPromptPart
    @backtrail.agent
    def main(): return HumanMessage(os.environ.get("TEXT", "hi"), id=os.urandom(4).hex()), UserPromptPart("hi")
    if __name__ == "__main__": main()
    """
    python(module(source))
    assert_same()
    assert replayed(TEXT="bye")[1]["divergence"]["path"] == "$[0].content"


@pytest.mark.parametrize("kind", ["async def", "def"])
def test_a_streamed_response_is_part_of_its_handlers_run(module, kind):
    source = f"""
    from starlette.applications import Starlette
    from starlette.responses import StreamingResponse
    from starlette.routing import Route
    @backtrail.tool(effect=True)
    def email(): return "sent"
    @backtrail.agent
    {kind} main():
        {kind} body():
            yield "it was "
            yield email()
        return StreamingResponse(body())
    if __name__ == "__main__":
        from starlette.testclient import TestClient
        {kind} handler(request): return {"await" * kind.startswith("async")} main()
        assert TestClient(Starlette(routes=[Route("/", handler)])).get("/").text == "it was sent"
    """
    python(module(source))
    assert len(verified().graph.of(SideEffect)) == 1
    assert assert_same()["outcome"] == ["it was ", "sent"]


def test_leaving_an_async_stream_early_logs_only_what_it_logs_unrecorded():
    """An event loop closes the generators that are left in the order of their addresses in memory.

    In some orders the SDK and httpx2 log an error, with or without us. So the order is set here, and both are compared.
    """

    async def first_chunk():
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
        async for chunk in await client.chat.completions.create(model="m", messages=[], stream=True):
            return chunk.id
        return None

    async def main():
        return await asyncio.gather(first_chunk())

    def closed_in_order(function, seed):
        logged = []
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            loop.set_exception_handler(lambda _, context: logged.append(context["asyncgen"].__qualname__))
            assert runner.run(function()) == ["c"]
            loop._asyncgens = sorted(loop._asyncgens, key=lambda generator: generator.__qualname__)
            random.Random(seed).shuffle(loop._asyncgens)
            left = [generator.__qualname__ for generator in loop._asyncgens]
        return left, logged

    gc.disable()  # a collection would close some of them earlier
    try:
        with http_server(lambda handler, _: handler.stream([b'data: {"id": "c"}\n\n'] * 3)) as (url, _):
            for seed in range(12):
                assert closed_in_order(backtrail.agent(main), seed) == closed_in_order(main, seed)
    finally:
        gc.enable()


def test_a_live_call_takes_its_key_from_dotenv_and_never_sends_a_stand_in(module):
    source = """
    import os, dotenv, httpx2
    dotenv.load_dotenv(".env")
    @backtrail.agent
    def main(): httpx2.post(os.environ["URL"] + "/v1/chat/completions", headers={"api-key": os.environ["MODEL_API_KEY"]})
    if __name__ == "__main__": main()
    """
    Path(".env").write_text("MODEL_API_KEY=from-the-file\n")
    with http_server(lambda handler, _: handler.reply({})) as (url, seen):
        python(module(source), env={"URL": url})
        assert replayed("--agent", "app:main", "--live", "model", URL=url)[0] == 0
        Path(".env").unlink()
        status, report = replayed("--agent", "app:main", "--live", "model", URL=url)
    assert [headers["api-key"] for _, headers, _ in seen] == ["from-the-file"] * 2
    assert status == 3
    assert "MODEL_API_KEY" in report["missing"][0]
    assert "whole response body" in cli("replay", "latest", "--agent", "app:main", "--override", '1="hi"').err


def test_a_program_gets_its_piped_input_its_end_of_input_and_a_new_log_file(module):
    source = """
    import sys
    @backtrail.tool
    def echo(text): return text
    open("agent.log", "a").write(echo(sys.stdin.read()))
    try: input()
    except EOFError: echo("ended")
    """
    command = ["--", sys.executable, module(source)]
    assert shell("record", *command, input="piped").status == 0
    Path("agent.log").unlink()
    assert "agent.log (in a scratch copy)" in shell("replay", "latest", *command, input="piped").out
    assert not Path("agent.log").exists()
    done = shell("replay", "latest", "--json", "--allow-write", "agent.log", *command, input="piped")
    assert (done.status, done.json["status"], done.json["real_writes"]) == (0, "FULL_REPLAY", ["agent.log"])


WAITING = """
    import os, queue, threading, time
    @backtrail.tool(effect=True)
    def send(message): pass
    waiting = queue.Queue()
    threading.Thread(target=lambda: (send(waiting.get()), waiting.task_done()), daemon=True).start()
    @backtrail.agent
    def main():
        if os.environ.get("STUCK"): print("stuck", flush=True); time.sleep(300)
        waiting.put("hello"); waiting.join()
    if __name__ == "__main__": main()
"""


def test_a_replay_that_stopped_the_thread_which_the_agent_waits_for_ends(module):
    python(module(WAITING))
    assert "tool send was called" in replayed("--agent", "app:main", "--timeout", "60")[1]["divergence"]["message"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_replay_ends_with_the_command_that_started_it(module, ending, tmp_path):
    python(module(WAITING))
    command = [sys.executable, "-m", "backtrail", "replay", "latest", "--agent", "app:main"]
    environment = os.environ | {"STUCK": "1", "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as replay:
        assert replay.stderr.readline() == b"stuck\n"
        (child,) = psutil.Process(replay.pid).children()
        replay.send_signal(ending)
        eventually(lambda: not psutil.wait_procs([child], 0.1)[1] or child.status() == psutil.STATUS_ZOMBIE, 20)
    assert ending == signal.SIGKILL or not list(tmp_path.glob("backtrail-replay-*"))


def test_a_file_that_is_appended_to_has_the_originals_length_and_folder():
    Path("out").mkdir()
    Path("out/ledger").write_text("one\n")
    outcome = record_app("""
        @backtrail.agent
        def main():
            with open("out/ledger", "a") as file:
                return [file.tell(), file.write("two\\n"), file.tell()]
    """)
    assert outcome == [4, 4, 8]
    assert_replays_in_full(outcome)
    Path("out/ledger").unlink()
    Path("out").rmdir()
    assert_replays_in_full(outcome)
    assert not Path("out").exists()


def test_a_found_tool_that_speaks_another_protocol_than_http_is_assumed_to_change_something():
    record_app("""
        import socket
        from langchain_core.tools import tool
        server = socket.create_server(("127.0.0.1", 0))
        @tool
        def courier():
            "Tell the courier."
            with socket.create_connection(server.getsockname()) as line:
                line.sendall(b"EHLO shop\\r\\n")
        @backtrail.agent
        def main(): courier.invoke({})
    """)
    effects = verified("latest").graph.of(SideEffect)
    assert [(each.body.name, each.body.effect) for each in effects] == [("send", "assumed"), ("courier", "assumed")]


def test_a_program_gets_its_own_module_where_backtrail_has_loaded_one_of_that_name():
    Path("shop/queue").mkdir(parents=True)
    Path("shop/queue/__init__.py").write_text("LENGTH = 7")
    Path("shop/secrets.py").write_text("GREETING = 'hello'")
    Path("shop/calendar.py").write_text("print('nobody imports this')")
    Path("shop/app.py").write_text("import queue\nfrom secrets import GREETING\nprint(GREETING, queue.LENGTH)")
    printed = record_program("", sys.executable, "shop/app.py")
    assert printed == "hello 7\n"
    assert_program_replays(printed, sys.executable, "shop/app.py")


def test_a_program_that_closes_every_descriptor_gets_no_event_in_its_files_and_loses_none():
    record_program("""
    import os
    os.listdir(".")
    os.closerange(3, 256)
    files = [open(f"out{number}.csv", "w") for number in range(8)]
    os.listdir(".")
    for file in files: file.write("row"), file.close()
    """)
    assert {path.read_bytes() for path in Path().glob("out*.csv")} == {b"row"}
    assert cli("verify", "latest", "--json").json["complete"]


def test_a_child_that_detaches_keeps_the_files_that_take_the_numbers_of_old_sockets(module):
    source = """
    import os, sys, requests
    requests.get(sys.argv[1])
    if (child := os.fork()) == 0:
        os.closerange(3, 256)
        files = [open(f"part{number}", "w") for number in range(12)]
        import gc; gc.collect()
        for file in files:
            file.write("x")
            file.close()
        os._exit(0)
    print(os.waitpid(child, 0)[1], "".join(open(f"part{number}").read() for number in range(12)))
    """
    with http_server(lambda handler, _: handler.reply({})) as (url, _):
        assert shell("record", "--", sys.executable, module(source), url).out == f"0 {'x' * 12}\n"
