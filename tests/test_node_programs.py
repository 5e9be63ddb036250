"""Node.js programs that know nothing of Backtrail are recorded and replayed."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import backtrail as bt
from infra import node
from tests.node_support import LOOP, assert_replays_in_full, edit, recorded, replayed, shop, use_node, write
from tests.support import ROOT, cli, shell, sql


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    use_node(monkeypatch)
    with shop(monkeypatch) as requests:
        yield requests


def test_the_packages_own_lint_and_tests_pass():
    for script in ("lint", "test"):
        done = subprocess.run(["npm", "run", script], cwd=node.installed(ROOT / "node"), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


GET = 'return { cents: Number(fs.readFileSync("price.dat", "utf8")) };'
PAY = 'fs.appendFileSync("ledger.dat", `${order} ${cents}\\n`); return "paid";'
ESM = 'import OpenAI from "openai"; import fs from "node:fs";' + LOOP
ASK = 'console.log(await converse("Refund A-17.", CALL));'
BY_NAME = "(each) => tools[each.function.name](JSON.parse(each.function.arguments))"
PROGRAMS = {
    "functions.mjs": ESM + f"""
        function getOrder({{ order }}) {{ {GET} }}
        const refund = async ({{ order, cents = 0 }}) => {{ {PAY} }};
        const tools = {{ get_order: getOrder, refund }};""" + ASK.replace("CALL", BY_NAME + ", true"),
    "methods.ts": ESM + f"""
        class Shop {{
          private calls: number = 0;
          get_order<T extends {{ order: string }}>(input: T): {{ cents: number }} {{ this.calls++; {GET} }}
          async refund({{ order, cents }}: {{ order: string; cents: number }}): Promise<string> {{ {PAY} }}
        }}
        const tools: any = new Shop();""" + ASK.replace("CALL", BY_NAME),
    "dispatcher.cjs": 'const OpenAI = require("openai"), fs = require("fs");' + LOOP + f"""
        function logCall(name, args) {{ console.log(name); }}
        function runTool(name, {{ order, cents }}) {{ if (name === "get_order") {{ {GET} }} {PAY} }}
        if (require.main === module) converse("Refund A-17.", ({{ function: f }}) => {{
          logCall(f.name, JSON.parse(f.arguments));
          return runTool(f.name, JSON.parse(f.arguments));
        }}).then(console.log);""",
    "described.mjs": ESM + f"""
        const listed = [
          {{ name: "get_order", execute: async (input) => {{ {GET} }} }},
          {{ name: "refund", needsApproval: (input) => false, execute({{ order, cents }}) {{ {PAY} }} }},
        ];
        const tools = Object.fromEntries(listed.map((each) => [each.name, (a) => each.needsApproval?.(a) || each.execute(a)]));"""
    + ASK.replace("CALL", BY_NAME),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_tools_are_found_however_they_are_written_and_never_run_again(name, seen):
    Path(name).write_text(PROGRAMS[name])
    Path("price.dat").write_text("1250")
    original = recorded(name)
    assert (original.json["obstacles"], "Refunded A-17." in original.err) == ([], True)
    calls = [(call["name"], call["arguments"], call["effect"]) for call in bt.Client().run("latest").calls]
    assert calls[1:] == [("refund", {"order": "A-17", "cents": 1250}, True)]
    assert calls[0] == ("get_order", {"order": "A-17"}, False)
    assert sql("SELECT model_calls, round(cost_usd, 6) AS usd FROM runs") == [{"model_calls": 3, "usd": 0.000468}]
    Path("price.dat").write_text("1")
    seen.clear()
    assert_replays_in_full(original, name)
    edit(name, "Help with", "Refuse all")
    words = replayed(name).json["divergence"]["words"]
    assert next(text for change, text in words if change == "added").startswith("Refuse")
    assert (Path("ledger.dat").read_text(), seen) == ("A-17 1250\n", [])
    assert b"the-shops-own-key" not in b"".join(
        f.read_bytes() for f in Path(os.environ["BACKTRAIL_HOME"]).rglob("*") if f.is_file()
    )


def test_a_gate_knows_which_edits_reach_a_tool():
    write(
        rates_ts='export const SHARE = 1;\nexport const GREETING = "Hello";\n',
        shop_ts=f"""import fs from "node:fs"; import {{ SHARE }} from "./rates.ts";
            const scaled = (cents: number) => cents * SHARE;
            export const tools = {{ get_order: () => ({{ cents: scaled(1250) }}), refund({{ order, cents }}) {{ {PAY} }} }};""",
        main_ts=ESM + 'import { tools } from "./shop.ts";' + ASK.replace("CALL", BY_NAME),
    )
    recorded("main.ts")

    def gated(*options):
        return cli("gate", "--where", "true", *options, "--json", "--", "node", "main.ts").json

    edit("rates.ts", "Hello", "Good day")
    assert gated()["same"] == 1
    edit("rates.ts", "SHARE = 1", "SHARE = 0.8")
    assert (gated()["unknown"], gated()["changed_tools"]) == (1, ["get_order"])
    (change,) = gated("--rerun", "get_order", "--live", "model")["changes"]
    assert [effect["arguments"]["cents"] for effect in change["after"]] == [1000]
    assert Path("ledger.dat").read_text() == "A-17 1250\n"


EVERYDAY = {
    "node:http": """
        import http from "node:http"; import { text } from "node:stream/consumers";
        const got = await new Promise((resolve) => http.get(`${process.env.URL}/missing`, resolve));
        console.log(got.statusCode, await text(got));
        const request = http.request(`${process.env.URL}/orders`, { method: "POST", headers: { "x-shop": "1" } }, async (response) => {
          console.log(await text(response), (await (await fetch(`${process.env.URL}/after`)).json()).drawn);
        });
        request.write("one"); request.end("two");
        await new Promise((resolve) => http.get("http://127.0.0.1:1/").on("error", (error) => resolve(console.log(error.code))));""",
    "fetch": """
        const response = await fetch(new Request(`${process.env.URL}/a`, { method: "POST", body: new URLSearchParams({ q: "é" }) }));
        console.log(response.ok, response.url, await response.clone().text(), await response.json());
        await fetch(`${process.env.URL}/never-read`);
        await fetch(`${process.env.URL}/slow/1500`, { signal: AbortSignal.timeout(100) }).catch((error) => console.log(error.name));
        await fetch("http://127.0.0.1:2/").catch((error) => console.log(error instanceof TypeError, error.cause.code));
        console.log(await (await fetch("data:,plain")).text());""",
    "redirects and buffers": """
        const moved = await fetch(`${process.env.URL}/moved`);
        console.log(moved.redirected, new URL(moved.url).pathname, [...moved.headers.keys()].some((name) => /backtrail/.test(name)));
        console.log((await moved.body.getReader({ mode: "byob" }).read(new Uint8Array(8))).value, process.execArgv);""",
    "a script that is read late": """
        import { spawn } from "node:child_process"; import { text } from "node:stream/consumers";
        const child = spawn("sh", ["slow.sh"]);
        await new Promise((resolve) => setTimeout(resolve, 100));
        console.log(await text(child.stdout));""",
    "thenables": """
        class Query { #rows = [Math.random()]; count() { return this.#rows.length; } then(resolve) { fetch(process.env.URL).then(() => resolve(this.#rows)); } }
        function look(kind) { return kind ? new Query() : Object.assign(Promise.resolve(1), { cancel: () => "cancelled" }); }
        const [query, plain] = [look(1), look(0)];
        if (query.count && (query.count() !== 1 || plain.cancel() !== "cancelled")) process.exit(1);
        console.log(await query, await plain);""",
    "concurrent": """
        const order = [];
        await Promise.all([400, 10, 200].map(async (ms) => order.push((await (await fetch(`${process.env.URL}/slow/${ms}`)).json()).path)));
        console.log((await (await fetch(`${process.env.URL}/order${order.join("")}`)).json()).path);""",
    "clocks": """
        import { randomUUID, randomBytes, randomInt } from "node:crypto";
        console.log(Date.now(), new Date(), Date(), new Date(5), new Date() instanceof Date, Math.random(), performance.now());
        console.log(randomUUID(), crypto.randomUUID(), randomBytes(4).toString("hex"), randomInt(1e9), crypto.getRandomValues(new Uint32Array(2)));""",
    "programs": """
        import { exec, execSync, execFileSync, spawn, spawnSync } from "node:child_process"; import { promisify } from "node:util";
        console.log(execSync("date +%N").toString(), execFileSync("cat", { input: "in", encoding: "utf8" }), spawnSync("date", ["+%N"]).stdout.toString());
        try { execSync("exit 3", { stdio: "pipe" }); } catch (error) { console.log(error.status); }
        console.log((await promisify(exec)("echo $$ >> made.dat; date +%N")).stdout);
        await promisify(exec)("exit 4").catch((error) => console.log(error.code));
        const child = spawn("tr", ["a-z", "A-Z"]);
        child.stdout.on("data", (data) => console.log(String(data)));
        child.stdin.end("quiet");
        await new Promise((resolve) => child.on("close", resolve));
        await new Promise((resolve) => spawn("no-such-program").on("error", (error) => resolve(console.log(error.code))));""",
    "values": """
        class Refused extends Error { constructor(why) { super(why); this.status = 409; } }
        class Money { constructor(cents) { this.cents = cents; } get dollars() { return this.cents / 100; } }
        function look(kind) {
          if (kind === "bad") throw new Refused(`no ${Math.random()}`);
          return [new Money(Date.now()), new Map([[1n, new Date()]]), Buffer.from([255, 0]), undefined, NaN, { $: 1 }];
        }
        const [money, ...rest] = look("good");
        console.log(money.dollars, rest);
        try { look("bad"); } catch (error) { console.log(error instanceof Refused, error.status, error.message); }""",
}


@pytest.mark.parametrize("name", EVERYDAY)
def test_everyday_code_sees_what_it_saw(name, seen, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_TOOLS", "main.mjs:look")
    write(main_mjs=EVERYDAY[name], slow_sh="date +%N; sleep 1")
    original = recorded("main.mjs")
    files = {path: path.read_bytes() for path in Path().glob("*.dat")}
    seen.clear()
    assert_replays_in_full(original, "main.mjs")
    assert (seen, {path: path.read_bytes() for path in files}) == ([], files)
    assert name != "redirects and buffers" or "true /new false" in original.err
    assert name != "concurrent" or "/order/slow/10/slow/200/slow/400" in original.err


UNCAPTURED = {
    "a read of notes.dat": 'fs.readFileSync("notes.dat")',
    "a write to notes.dat": 'await fs.promises.writeFile("notes.dat", String(Math.random()))',
    "node:sqlite": 'new (await import("node:sqlite")).DatabaseSync("shop.db").prepare("INSERT INTO t VALUES (1)").run()',
    "a socket": '(await import("node:net")).connect(new URL(process.env.URL).port, "127.0.0.1").end().resume()',
    "a worker thread": 'new (await import("node:worker_threads")).Worker("1", { eval: true })',
    "standard input": "process.stdin.isTTY",
}


@pytest.mark.parametrize("what", UNCAPTURED)
def test_what_is_not_captured_is_named_and_no_gate_passes_it(what):
    write(main_mjs=f'import fs from "node:fs";\n{UNCAPTURED[what]};', notes_dat="a note")
    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("CREATE TABLE t (n)")
    (obstacle,) = recorded("main.mjs").json["obstacles"]
    assert (what in obstacle, "main.mjs:2" in obstacle) == (True, True), obstacle
    files = {name: Path(name).read_bytes() for name in ("notes.dat", "shop.db")}
    assert replayed("main.mjs").json["status"] in ("PARTIAL_REPLAY", "REPLAY_INCOMPLETE")
    assert cli("gate", "--where", "true", "--json", "--", "node", "main.mjs").json["unknown"] == 1
    assert {name: Path(name).read_bytes() for name in files} == files


def test_new_code_cannot_touch_anything_even_past_the_package(seen):
    write(main_mjs='console.log("nothing");', kept_dat="kept")
    recorded("main.mjs")
    connect = 'const { TCP, TCPConnectWrap } = process.binding("tcp_wrap"); new TCP(0).connect(new TCPConnectWrap(), "127.0.0.1", +new URL(process.env.URL).port);'
    for code in (
        'await fetch(`${process.env.URL}/pay`, { method: "POST" });',
        connect,
        'process.report.writeReport("kept.dat");',
    ):
        write(main_mjs=code)
        assert cli("gate", "--where", "true", "--json", "--", "node", "main.mjs").json["same"] == 0, code
    assert (seen, Path("kept.dat").read_text()) == ([], "kept")


def test_a_prompt_file_is_part_of_the_release_and_the_exit_status_is_the_outcome():
    write(
        prompt_md="Be kind.",
        main_mjs='import fs from "fs"; fs.readFileSync("prompt.md"); process.exit(Number(process.argv[2]));',
    )
    done = shell("record", "--try", "--json", "--", "node", "main.mjs", "7")
    assert (done.status, done.json["replayable"]) == (7, True), done.json
    write(prompt_md="Be brief.")
    report = replayed("main.mjs").json
    assert (report["status"], report["release_changes"], report["outcome"]) == (
        "COUNTERFACTUAL_REPLAY",
        ["files/prompt.md"],
        {"exit_status": 7},
    )
    assert "`-- node agent.ts`" in shell("replay", "latest", "--", "python", "-c", "pass").err
    assert "`node agent.ts`" in shell("record", "--", "npm", "start").err
