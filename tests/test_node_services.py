"""A TypeScript service with its sidecar, and a fault that crosses into Python."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import backtrail as bt
from infra.native import free_port
from tests.node_support import LOOP, edit, shop, sidecar, use_node, write
from tests.support import ROOT, cli, eventually, python, shell, sql

DESK = (
    """
import { agent, currentRunId, label, score, tool } from "backtrail";
import OpenAI from "openai";
const RATE = 0.5;
const post = async (url: string, body: object) => (await fetch(url, { method: "POST", body: JSON.stringify(body) })).json();
const tools: Record<string, any> = {
  get_order: tool(async ({ order }: { order: string }) => ({ cents: Number(order.slice(2)) * 100 * RATE }), { name: "get_order" }),
  refund: (asked: object) => post(process.env.PAYMENTS_URL ?? "", asked),
};
"""
    + LOOP
    + """
export const chat = agent(
  async ({ thread, text }: { thread: string; text: string }) => {
    label({ plan: "gold" });
    score(currentRunId(), "asked", true, { comment: "by the service" });
    return converse(text, (each) => tools[each.function.name](JSON.parse(each.function.arguments)));
  },
  { name: "desk", session: ({ thread }) => thread, subjects: ({ thread }) => [`${thread}@example.com`] },
);
"""
)
SERVER = """
import http from "node:http";
import { chat } from "./desk.ts";
const server = http.createServer((request, response) => {
  let body = "";
  request.on("data", (data) => (body += data)).on("end", async () => response.end(await chat(JSON.parse(body))));
}).listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => server.close()).resume();
"""
PAYMENTS = """
import json, sys, backtrail
from http.server import BaseHTTPRequestHandler, HTTPServer

@backtrail.tool(effect=True)
def pay(order, cents):
    with open("ledger.log", "a") as ledger:
        print(order, cents, file=ledger)
    return "paid"

@backtrail.agent(name="payments")
def settle(order, cents):
    return {"status": pay(order, cents)}

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        answer = json.dumps(settle(**json.loads(self.rfile.read(int(self.headers["content-length"]))))).encode()
        self.send_response(200), self.end_headers(), self.wfile.write(answer)

if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
"""
FRONT = """
import sys, httpx, backtrail
for order in (173, 291):
    with backtrail.run(name="front"):
        httpx.post(f"http://127.0.0.1:{sys.argv[1]}", json={"thread": f"t{order}", "text": f"Refund A-{order}."}, timeout=60)
"""


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    use_node(monkeypatch)
    with shop(monkeypatch) as requests:
        yield requests


def started(*command):
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_wrong_value_is_followed_from_typescript_into_python_and_its_fix_is_gated(monkeypatch):
    write(desk_ts=DESK, server_ts=SERVER, payments_py=PAYMENTS)
    with sidecar(monkeypatch), started(sys.executable, "payments.py") as payments:
        try:
            monkeypatch.setenv("PAYMENTS_URL", f"http://127.0.0.1:{payments.stdout.readline().strip()}/")
            with started("node", "server.ts") as desk:
                python("-c", FRONT, desk.stdout.readline().strip())
        finally:
            payments.kill()
    runs = {(row["agent"], row["session"]): row for row in sql("SELECT * FROM runs")}
    chat, paid = runs["desk", "t173"], runs["payments", "t173"]
    front = bt.Client().run(chat["caller_run"])
    assert (front.agent, paid["caller_run"], paid["labels"], chat["state"]) == (
        "front",
        chat["run_id"],
        {"plan": "gold"},
        "sealed",
    )
    assert round(chat["cost_usd"], 6) == 0.000468
    assert chat["run_id"] in [hit["run_id"] for hit in bt.Client().search("8650", subject="t173@example.com")]
    assert bt.Client().run(chat["run_id"]).scores[0]["comment"] == "by the service"

    suspect = cli("diagnose", paid["run_id"], "--step", "1", "--value", "8650", "--json").json["suspects"][0]
    assert (suspect["run_id"], suspect["name"]) == (chat["run_id"], "get_order")
    again = cli("replay", chat["run_id"], "--agent", "desk.ts:chat", "--json").json
    assert (again["status"], again["outcome"]) == ("FULL_REPLAY", "Refunded A-173."), again

    write(checks_py="import backtrail\n@backtrail.evaluator\ndef answers(run): return 'Refunded' in run.answer\n")
    gate = ["gate", "--where", "agent = 'desk'", "--agent", "desk=desk.ts:chat", "--agent", "payments=payments:settle"]
    gate += [
        "--sessions",
        "--live",
        "model",
        "--rerun",
        "get_order",
        "--samples",
        "2",
        "--evaluator",
        "checks:answers",
        "--json",
    ]
    same = cli(*gate).json
    assert (same["passed"], same["same"], same["scores"][0]["candidate"]) == (True, 2, 1), same
    edit("desk.ts", "RATE = 0.5", "RATE = 1")
    fixed = cli(*gate, "--expect", "true").json
    assert (fixed["passed"], fixed["changes"][0]["after"][0]["arguments"]["cents"]) == (
        True,
        17300,
    ), fixed
    assert Path("ledger.log").read_text() == "A-173 8650\nA-291 14550\n"
    assert "exports no function named talk" in shell("replay", chat["run_id"], "--agent", "desk.ts:talk").err


PACED = """
import { agent, flush, tool } from "backtrail";
import readline from "node:readline";
const lines = readline.createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const hear = tool(async () => (console.log("listening"), (await lines.next()).value), { name: "hear" });
const pad = tool((megabytes) => "x".repeat(megabytes * 2 ** 20), { name: "pad" });
const work = agent(async (name) => { for (let heard; (heard = await hear()) !== "end"; ) pad(Number(heard)); return name; }, { name: "work" });
console.log(await work("first"), await work("second"));
await lines.next();
console.log(await flush(30_000));
process.exit();
"""


def say(process, *lines):
    for line in lines:
        assert process.stdout.readline() == "listening\n"
        print(line, file=process.stdin, flush=True)


def flushed(process):
    assert process.stdout.readline() == "first second\n"
    return process.communicate("\n")[0].strip()


def gaps():
    return {bt.Client().run(row["run_id"]).task[0]: row["gaps"] for row in sql(
        "SELECT run_id, countIf(kind = 'GAP' AND JSONExtractString(body, 'reason') = 'lost') > 0 AS gaps FROM events GROUP BY run_id"
    )}  # fmt: skip


def test_runs_wait_for_a_sidecar_that_is_not_up_yet_and_keep_their_own_times(monkeypatch):
    write(paced_mjs=PACED)
    monkeypatch.setenv("BACKTRAIL_SIDECAR", address := str(Path("sidecar.sock").absolute()))
    with started("node", "paced.mjs") as service:
        say(service, "end", "end")
        before_us = sql("SELECT toUnixTimestamp64Micro(now64(6)) AS now")[0]["now"]
        with sidecar(monkeypatch, address):
            assert flushed(service) == "true"
    assert gaps() == {"first": 0, "second": 0}
    assert sql(f"SELECT count() AS n FROM runs WHERE toUnixTimestamp64Micro(ended) < {before_us}") == [{"n": 2}]


def test_a_sidecar_that_dies_leaves_a_gap_in_the_run_that_was_open(monkeypatch):
    write(paced_mjs=PACED)
    address = f"127.0.0.1:{free_port()}"
    with sidecar(monkeypatch, address) as first, started("node", "paced.mjs") as service:
        eventually(lambda: cli("runs", "--json").json)
        first.kill()
        first.wait()
        say(service, 0, 0, 0, "end", "end")  # by then it has seen the connection close
        with sidecar(monkeypatch, address):
            assert flushed(service) == "false"
    assert gaps() == {"first": 1, "second": 0}


def test_a_sidecar_that_hangs_does_not_hold_the_agent_up_and_the_gap_is_in_the_run(monkeypatch):
    write(paced_mjs=PACED)
    with sidecar(monkeypatch) as slow, started("node", "paced.mjs") as service:
        say(service, "end")
        os.kill(slow.pid, signal.SIGSTOP)
        try:
            say(service, 1, 40, "end")
        finally:
            os.kill(slow.pid, signal.SIGCONT)
        assert flushed(service) == "false"
    assert gaps() == {"first": 0, "second": 1}


def test_a_service_that_is_killed_leaves_its_run_unfinished(monkeypatch):
    write(paced_mjs=PACED)
    with sidecar(monkeypatch), started("node", "paced.mjs") as service:
        eventually(lambda: cli("runs", "--json").json)
        service.kill()
    assert (gaps(), bt.Client().run("latest").ending) == ({"first": 1}, "")
    assert "only on loopback" in shell("sidecar", "--listen", "0.0.0.0:0").err


def test_a_generators_run_lasts_to_its_end_and_concurrent_runs_keep_apart(monkeypatch):
    write(
        streams_ts="""
        import { agent, tool } from "backtrail";
        const get = async (path: string) => (await (await fetch(process.env.URL + path)).json()).drawn;
        export const tell = agent(async function* (ms: number) { yield await get(`/slow/${ms}`); yield await get(`/then/${ms}`); }, { name: "tell" });
        """,
        main_ts='import { tell } from "./streams.ts"; await Promise.all([200, 10].map((ms) => Array.fromAsync(tell(ms))));',
    )
    with sidecar(monkeypatch):
        subprocess.run(["node", "main.ts"], check=True)
    for row in bt.Client().runs():
        run = bt.Client().run(row["run_id"])
        assert [call["result"]["path"] for call in run.calls] == [f"/slow/{run.task[0]}", f"/then/{run.task[0]}"]
        again = cli("replay", run.id, "--agent", "streams.ts:tell", "--json").json
        assert (again["status"], again["outcome"]) == ("FULL_REPLAY", [call["result"]["drawn"] for call in run.calls])


BANK = """
export const config = { account: "payroll" }, fees = new Map();
export const send = (cents: number) => fetch(`${process.env.URL}/pay`, { method: "POST", body: `${config.account} ${cents - (fees.get("all") ?? 0)}` });
"""
PAYER = """
import { agent, tool } from "backtrail";
import { config, fees, send } from "./bank.ts";
const pay = tool(async (cents: number) => (await send(cents)).status, { name: "pay", effect: true });
export const payer = agent(async (cents: number) => {
  /* before */ await pay(cents); /* after */
});
"""


def test_no_gate_passes_late_work_a_crash_or_other_state_behind_a_tool(monkeypatch, seen):
    write(bank_ts=BANK, payer_ts=PAYER, main_ts='import { payer } from "./payer.ts"; await payer(100);')
    with sidecar(monkeypatch):
        subprocess.run(["node", "main.ts"], check=True)
    seen.clear()
    for place, code, said in (
        ("after", "await new Promise((resolve) => setTimeout(resolve, 5));", ""),
        ("after", "setTimeout(() => pay(5), 500);", "a timer that outlives the run"),
        ("after", "Promise.reject(new Error());", "Node.js ended with status 1"),
        ("before", 'config.account = "other";', "the code of pay has changed"),
        ("before", 'Object.assign(config, { account: "other" });', "the code of pay has changed"),
        ("before", 'fees.set("all", 5);', "when its tools are run"),
    ):
        write(payer_ts=PAYER.replace(f"/* {place} */", code))
        gated = cli("gate", "--where", "true", "--agent", "payer.ts:payer", "--json").json
        assert (gated["passed"], said in str(gated)) == (not said, True), (code, gated)
    assert seen == []


def test_a_run_that_release_3_recorded_replays_as_it_did():
    golden = ROOT / "tests/golden/node/3.0.0"
    write(desk_mts=(golden / "desk.mts").read_text())
    again = cli("replay", golden / "run.btb", "--key", golden / "signer.pem", "--agent", "desk.mts:desk", "--json").json
    assert (again["status"], again["calls_served"], again["changed_tools"]) == ("FULL_REPLAY", 2, []), again
    assert again["outcome"] == "Refunded 1250 cents."
