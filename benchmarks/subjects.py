"""What is measured, each in a process of its own: `python -m benchmarks.subjects FUNCTION ARGUMENT...` prints
its result.
"""

import gc
import importlib
import io
import json
import os
import random
import sqlite3
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, redirect_stdout
from typing import Any

import backtrail
from benchmarks.workload import answer, completion, content_of, conversations, converse, prose

Around = Callable[[int], AbstractContextManager[Any]]
READS = 20_000


def in_memory_client(respond: Callable[[bytes], bytes]) -> Callable[[Any], Any]:
    """No socket, so that the few microseconds under test are not lost in a round trip's noise."""
    import httpx2

    def handle(request: Any) -> Any:
        return httpx2.Response(
            200, headers={"content-type": "application/json"}, stream=httpx2.ByteStream(respond(request.content))
        )

    client = httpx2.Client(transport=httpx2.MockTransport(handle), headers={"authorization": "Bearer " + "k" * 40})
    return lambda body: client.post("http://model.invalid/v1/chat/completions", json=body).json()


def _recorder(name: str) -> Around:
    if name == "vcrpy":
        import vcr

        return lambda index: vcr.use_cassette(f"vcrpy/{index}.yaml", record_mode="all")
    if name == "reeltime":
        import reeltime

        return lambda index: reeltime.session(tape_dir="reeltime")
    return (lambda index: nullcontext()) if name == "bare" else lambda index: backtrail.run(task={"index": index})


def play(url: str, *names: str) -> dict[str, float]:
    """By subject, CPU seconds a model call for the whole process, once it is warm."""
    import openai
    from openai.types.chat import ChatCompletion

    def ask(body: Any) -> Any:
        return client.post("/chat/completions", body=body, cast_to=ChatCompletion)

    client, taken_s = openai.OpenAI(base_url=f"{url}/v1", api_key="k" * 40), dict.fromkeys(names, 0.0)
    arounds, declared, chance = {name: _recorder(name) for name in names}, backtrail.tool(content_of), random.Random(1)
    for index in range(-1, len(conversations())):
        if index == 0:
            gc.freeze()  # or whichever subject a full collection fell on would pay for every imported module
        for name in chance.sample(names, len(names)):
            started = time.process_time()
            with arounds[name](index):
                converse(max(index, 0), ask, declared if name == "with-tools" else content_of)
            taken_s[name] += (time.process_time() - started) * (index >= 0)
    calls = sum(message["role"] == "assistant" for messages in conversations() for message in messages)
    return {name: seconds / calls for name, seconds in taken_s.items()}


def record_all(times: str, url: str = "") -> int:
    import httpx2

    client, tool = httpx2.Client(), backtrail.tool(content_of)
    ask = (lambda body: client.post(f"{url}/v1/chat/completions", json=body)) if url else in_memory_client(answer)
    for index in list(range(len(conversations()))) * int(times):
        with backtrail.run(task={"index": index, "policy": conversations()[index][0]["content"]}):
            converse(index, ask, tool)
    assert backtrail.flush(60)
    return len(conversations()) * int(times)


def record_at_a_pace(runs: str, wait_s: str) -> int:
    """With a wait, all the runs are open at once, and each model call takes that long."""

    def answer_slowly(request: bytes) -> bytes:
        time.sleep(float(wait_s))
        return answer(request)

    def record(number: int) -> None:
        index = number % len(conversations())
        with backtrail.run(task={"index": index, "policy": conversations()[index][0]["content"]}):
            converse(index, ask, tool)

    ask, tool, _ = in_memory_client(answer_slowly), backtrail.tool(content_of), conversations()
    with ThreadPoolExecutor(int(runs) if float(wait_s) else 1) as threads:
        list(threads.map(record, range(int(runs))))
    assert backtrail.flush(60)
    return int(runs)


def read_rows(how: str) -> float:
    """CPU seconds a read, in a loop over a table in a file."""
    if how == "recorded":
        backtrail.agent(print)  # this loads the recorder, which must see the connection opened
    with closing(sqlite3.connect("shop.db")) as shop:
        shop.execute("CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY, name TEXT, cents INTEGER)")
        shop.executemany("REPLACE INTO items VALUES (?, ?, ?)", [(n, f"item {n}", 7 * n) for n in range(READS)])
        shop.commit()
        with backtrail.run() if how == "recorded" else nullcontext():
            started = time.process_time()
            for number in range(READS):
                shop.execute("SELECT name, cents FROM items WHERE id = ?", (number,)).fetchone()
            return (time.process_time() - started) / READS


def _tracer(name: str, url: str) -> tuple[Callable[..., Any], Callable[[], object]]:
    if name == "langfuse":
        os.environ["OTEL_BSP_MAX_QUEUE_SIZE"] = "100000"  # or it drops spans, and looks cheaper
        from langfuse import Langfuse

        langfuse = Langfuse(public_key="pk", secret_key="sk", base_url=url)

        def generation(ask: Callable[[Any], Any], body: Any) -> None:
            with langfuse.start_as_current_observation(
                name="chat", as_type="generation", model="gpt-4o", input=body["messages"]
            ) as span:
                span.update(output=ask(body)["choices"][0]["message"])

        return generation, langfuse.flush
    if name != "span":
        return (lambda ask, body: ask(body)), lambda: backtrail.flush(0 if name == "offline" else 60)
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces"), max_queue_size=100_000))
    tracer = provider.get_tracer("benchmark")

    def traced(ask: Callable[[Any], Any], body: Any) -> None:
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "gpt-4o",
            "gen_ai.input.messages": json.dumps(body["messages"]),
        }
        with tracer.start_as_current_span("chat", attributes=attributes) as span:
            reply = ask(body)
            span.set_attributes(
                {
                    "gen_ai.output.messages": json.dumps([reply["choices"][0]["message"]]),
                    "gen_ai.response.model": reply["model"],
                    "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
                    "gen_ai.usage.output_tokens": reply["usage"]["completion_tokens"],
                }
            )

    return traced, provider.force_flush


def trace(name: str, size: str, url: str) -> list[float]:
    """CPU and wall seconds a call, in runs of 12 calls whose conversation has this mean size and grows by a turn."""
    chance, reply = random.Random(1), completion({"role": "assistant", "content": prose(random.Random(2), 200)})
    ask, (call, flush) = in_memory_client(lambda _: reply), _tracer(name, url)
    turn, runs = min(int(size) // 8, 500), []
    for _ in range(20):
        opening = [{"role": "system", "content": prose(chance, int(size) - turn * 13 // 2)}]
        turns = [{"role": "user", "content": prose(chance, turn - 30)} for _ in range(12)]
        runs.append([{"model": "gpt-4o", "messages": opening + turns[:count]} for count in range(1, 13)])
    for number in range(-1, 400):
        if number == 0:
            flush()
            started = time.process_time(), time.monotonic()
        with backtrail.run() if name in ("backtrail", "offline") else nullcontext():
            for body in runs[number % 20]:
                call(ask, body)
    wall_s = time.monotonic() - started[1]
    flush()
    return [(time.process_time() - started[0]) / 4800, wall_s / 4800]


@backtrail.agent
def chatter(calls: int) -> int:
    """Prints its own time a call. A file or an outcome that held it would make the replay diverge."""
    reply = completion({"role": "assistant", "content": "Certainly."})
    ask, text = in_memory_client(lambda _: reply), prose(random.Random(1), 10_000)
    started = time.clock_gettime(time.CLOCK_MONOTONIC)
    for number in range(calls):
        ask(
            {
                "model": "gpt-4o",
                "messages": [{"role": "system", "content": text}, {"role": "user", "content": str(number)}],
            }
        )
    print((time.clock_gettime(time.CLOCK_MONOTONIC) - started) / calls, file=sys.stderr)
    return calls


def chat(calls: str) -> int:
    return chatter(int(calls))


def record_long(events: str) -> int:
    step = backtrail.tool(lambda number: f"the result of step {number}", name="step")
    with backtrail.run():
        for number in range(int(events) // 2):
            step(number)
    return 0


def _peak_bytes() -> int:
    """Not `ru_maxrss`, which starts at the parent's."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def judge_long() -> list[float]:
    """CPU seconds and peak bytes for `backtrail verify` to drain, archive and verify whatever is spooled."""
    from backtrail.cli.main import main

    importlib.import_module("backtrail.cli.checking")
    started = time.process_time(), _peak_bytes()
    sys.argv[1:] = ["verify", "latest"]
    try:
        with redirect_stdout(io.StringIO()):
            main()
    except SystemExit as leaving:
        assert leaving.code == 0
    return [time.process_time() - started[0], _peak_bytes() - started[1]]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
