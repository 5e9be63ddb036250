"""The console in a real browser, and its access rules."""

import base64
import contextlib
import html
import json
import os
import pty
import re
import shlex
import subprocess
import sys
from itertools import chain
from pathlib import Path
from urllib.parse import urlencode

import httpx2
from playwright.sync_api import expect

import backtrail as bt
from tests.browser import browsing, faults_of, serving, text_of, work_the_incident
from tests.refund_story import AGENT, recorded_shop
from tests.support import cli, eventually, http_server, shell, sql, verified
from tests.test_intake import request_of, span

HOSTILE = "<script>document.title='owned'</script><img src=x onerror=alert(1)>\"'"


def test_from_the_fleet_to_the_violation_to_its_evidence_to_a_divergence():
    with serving() as client:
        assert "No runs here yet" in client.get("/").text
        assert shell("demo").status == 0
        with browsing() as page:
            page.goto(str(client.base_url))
            page.get_by_role("link", name="VERIFICATION_EVIDENCE_DETACHED").click()
            expect(page.locator("tbody tr")).to_have_count(2)
            page.locator("td a").click()
            page.get_by_role("link", name="Lineage").click()
            expect(page.locator(".lineage .edge.violated")).to_have_count(1)
            colours = {
                page.locator(f".lineage .node.{kind}").first.evaluate("e => getComputedStyle(e).stroke")
                for kind in ("observation", "inference")
            }
            assert len(colours) == 2
            page.get_by_role("link", name="Evidence", exact=True).click()
            expect(page.locator("aside h2")).to_contain_text("unit_tests")
            expect(page.locator("aside .finding")).to_contain_text("VERIFICATION_EVIDENCE_DETACHED")
            page.get_by_role("link", name="Replay", exact=True).click()
            page.get_by_role("link", name="COUNTERFACTUAL_REPLAY").click()
            assert (page.locator("del").inner_text(), page.locator("ins").inner_text()) == ("Never", "Rarely")


def hostile_run(text, tenant="default"):
    answer = {
        "model": text,
        "choices": [{"message": {"content": text, "tool_calls": [{"id": text, "function": {"name": text}}]}}],
    }
    release = bt.Release(text, prompts={text: text}, models={text: text})
    with (
        http_server(lambda handler, _: handler.reply(answer)) as (url, _),
        bt.run(task=text, name=text, release=release, tenant=tenant, session=text, labels={text: text}) as run,
    ):
        httpx2.post(f"{url}/v1/chat/completions", json={"model": text, "messages": [{"role": text, "content": text}]})
        with bt.branch(text) as branch, bt.attempt(text, worker=text, idempotency_key=text):
            bt.tool(lambda value: value, name=text, effect=True)(f"{text} {tenant}-payload")
            bt.decide(text, text, alternatives=[text], sources=[bt.observe(text, source=text)])
            branch.score({text: 1})
        bt.verdict(text, True, verifier=text, evidence=text)
        bt.conclude(bt.Alias(text), passed=True)
        run.outcome = text
    Path("evidence").write_text(text)
    cli("release", "promote", run.id, "--to", text, "--reason", text, "--evidence", "evidence")
    cli("score", run.id, "calm", 1, "--comment", text)
    return run.id


def routes_of(run_id, other, tenant="default"):
    run, replay = verified(run_id), cli("replay", run_id, "--json").json["replay_id"]
    shared = [
        f"/runs/{tenant}/{run_id}",
        f"/replays/{tenant}/{replay}",
        f"/releases/{tenant}/{run.graph.task.body.release}",
    ]
    pages = [
        *shared,
        f"/diff/{tenant}?run={run_id}&run={other}",
        f"/sessions/{tenant}?{urlencode({'name': run.graph.task.body.session})}",
        *(f"{shared[0]}?view={view}" for view in ("lineage", "timeline", "effects", "diagnosis", "replay")),
        *(f"{shared[0]}/events/{e.id}" for e in run.graph.events[:-1]),
    ]
    return pages, [
        f"/api{path}" for path in (*shared, f"{shared[0]}/scores", f"{shared[0]}/events/{run.graph.task.id}/task")
    ]


def test_script_tags_in_every_recorded_field_show_as_text():
    run_id = hostile_run(HOSTILE)
    pages, _ = routes_of(run_id, hostile_run("calm"))
    assert cli("export", run_id, "--html", "-o", "report.html").status == 0
    with serving() as client, browsing() as page:
        assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
        for url in [
            *(str(client.base_url.join(path)) for path in ("/", "/runs", "/releases", *pages)),
            Path("report.html").absolute().as_uri(),
        ]:
            page.goto(url)
            assert page.locator("main script, img").count() == 0, url
            assert "<script>" in page.locator("main").text_content(), url
        assert page.locator("a[href^='/'], link[href^='http']").count() == 0


def test_no_route_gives_one_tenants_token_another_tenants_data(monkeypatch):
    ours, theirs = (hostile_run(f"{tenant}-marker", tenant) for tenant in ("acme", "globex"))
    made = {
        role: cli("keys", "token", f"{role}-holder", "--tenant", "acme", "--role", role, "--json").json
        for role in ("metadata", "payloads", "ingest")
    }
    monkeypatch.setenv("BACKTRAIL_TOKENS", json.dumps([token["entry"] for token in made.values()]))
    own, foreign = ([*chain(*routes_of(run, run, name))] for run, name in ((ours, "acme"), (theirs, "globex")))
    lists = [
        "/",
        "/runs",
        "/runs?q=marker",
        "/releases",
        "/api/report",
        "/api/runs",
        f"/api/runs?q={theirs}",
        "/api/runs?code=violation",
        "/api/search?words=marker",
        "/api/runs?q=%27+OR+1%3D1+--",
    ]
    with serving() as client:

        def get(path, role):
            return client.get(path, headers={"Authorization": f"Bearer {made[role]['token']}"})

        assert {get(path, "payloads").status_code for path in own + lists} == {200}
        assert {
            get(path, "payloads").status_code
            for path in [
                *foreign,
                f"/runs/acme/{theirs}",
                f"/diff/acme?run={ours}&run={theirs}",
                *(f"/runs/globex/{theirs}/{part}" for part in ("panel?step=1", "progress", "harmed?step=2")),
            ]
        } == {404}
        assert not any(mark in get(path, "payloads").text for path in lists for mark in ("globex", theirs))
        assert {client.get(path, auth=("", "wrong")).status_code for path in (own[0], own[-1], *lists)} == {401}
        assert {get(path, "ingest").status_code for path in (own[0], own[-1], *lists)} == {403}
        assert (get(own[-1], "metadata").status_code, get(own[1], "metadata").status_code) == (403, 403)
        pages = [path for path in (*own, "/runs", "/runs?q=marker") if not path.startswith("/api")]
        assert any("acme-payload" in get(path, "payloads").text for path in pages)
        assert [path for path in pages if "acme-payload" in get(path, "metadata").text] == []
        assert "Signed in as metadata-holder" in get("/", "metadata").text
        assert "not known here" in client.get("/", auth=("", "wrong")).text
        assert client.get("/", auth=("anyone", made["metadata"]["token"])).status_code == 200
        documented = {path for path in client.get("/openapi.json").json()["paths"] if path.startswith("/api")}
        assert len(documented) == 8  # a new route belongs in this test
        for role, status in (("payloads", 403), ("ingest", 200)):
            headers = {"Authorization": f"Bearer {made[role]['token']}"}
            assert client.post("/v1/traces", json=request_of(span("01")), headers=headers).status_code == status
    assert sql("SELECT DISTINCT actor FROM access_log WHERE action = 'read'") == [{"actor": "payloads-holder"}]
    assert sql("SELECT tenant FROM runs WHERE source = 'otlp'") == [{"tenant": "acme"}]


def test_it_checks_the_host_and_will_not_leave_loopback_without_tokens():
    with serving() as client:
        assert client.get("/api/runs", headers={"Host": "rebound.example"}).status_code == 421
        assert client.get("/api/runs?state=nonsense").status_code == 400
    assert "needs tokens" in cli("serve", "--host", "0.0.0.0").err


def test_long_lists_and_long_runs_are_paged():
    for _ in range(60):
        bt.agent(lambda: None)()
    with bt.run() as long:
        for number in range(10_000):
            bt.observe(number, source="sensor")
    with serving() as client:
        first = client.get("/api/runs").json()
        second = client.get("/api/runs", params={"before": first["next"]}).json()
        assert (len({run["run_id"] for run in first["runs"] + second["runs"]}), second["next"]) == (61, None)
        assert "61 runs" in text_of(client.get("/runs").text)
        last = text_of(client.get(f"/runs/default/{long.id[:12].upper()}?page=51").text)
        assert "10,001 to 10,002 of 10,002 rows" in last
        assert "result 9999" in last
        assert long.id in client.get(f"/api/runs/default/{long.id[:12]}?limit=1").text
        assert len(client.get(f"/runs/default/{long.id}").text) < 200_000
        event = verified(long.id).graph.events[5000]
        assert f'<li id="e-{event.id}"' in client.get(f"/runs/default/{long.id}/events/{event.id}").text
        assert cli("erase", long.id).status == 0
        assert "9999" not in text_of(client.get(f"/runs/default/{long.id}?page=51").text).replace(long.id, "")


def test_an_incident_is_worked_by_keyboard_and_no_page_has_a_serious_fault(monkeypatch):
    with recorded_shop(monkeypatch) as shop, serving() as client, browsing() as page:
        work_the_incident(shop, client, page)
        gate, run = page.url, f"/runs/default/{shop.runs['ORD-1']}"
        release = page.get_by_role("link", name=re.compile("^[0-9a-f]{12}$")).first.get_attribute("href")
        command = shlex.split(html.unescape(re.search(r'copy">(.*?)<', client.get(f"{run}?view=replay").text)[1]))
        assert command[1:] == ["replay", f"default/{shop.runs['ORD-1']}", *AGENT]
        assert "code/desk.py" in client.get(release).text
        views = [f"{run}?view={view}" for view in ("lineage", "timeline", "effects", "diagnosis", "replay")]
        paths = [
            "/",
            "/runs",
            "/releases",
            gate,
            release,
            f"{run}?step=6&value=4000",
            *views,
            "/sessions/default?name=ord-1",
        ]
        for path in (*paths, f"{run}/harmed?step=4"):
            page.goto(str(client.base_url.join(path)))
            assert faults_of(page) == [], path
        page.goto(f"{client.base_url}/runs")
        for order in ("ORD-1", "ORD-2"):
            page.get_by_label(f"Compare {shop.runs[order][:12]}").check()
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("h1")).to_have_text("The task changed first.")
        assert faults_of(page) == []
        assert cli("erase", shop.runs["ORD-1"]).status == 0
        rows = text_of(client.get(gate).text)
        assert ("cents=4000" in rows, "cents=6170" in rows) == (False, True)


def test_every_count_opens_exactly_the_runs_that_it_counts(data):
    assert shell("demo").status == 0
    cli("import", *(data / "otlp").glob("*/*.json"))
    cli("score", "latest", "Thumbs", 0)
    with serving() as client:
        release = re.search(r'href="(/releases/[^"]+)"', client.get("/releases").text)[1]
        pages = "".join(client.get(path).text for path in ("/", "/?days=7", "/releases", release))
        counts = re.findall(r'<a class="count" href="([^"]+)">([\d,]+)</a>', pages)
        counts += re.findall(
            r'<td class="number"><a href="(/runs\?since[^"]+\+\d\d%3A\d\d(?:&amp;having=(?:failed|violation))?)">(\d+)<',
            pages,
        )
        opened = {
            link: re.search(r'id="count">([\d,]+) ', client.get(html.unescape(link)).text)[1] for link, _ in set(counts)
        }
    assert [(link, number) for link, number in counts if opened[link] != number] == []
    assert {"0", "1", "2", "8", "12", "20"} <= set(opened.values())
    assert any("until" in link for link in opened)


def test_a_release_that_fails_more_is_said_to_be_doing_worse():
    for name, failures in (("v1", 1), ("v2", 15)):
        for number in range(20):
            with contextlib.suppress(KeyError), bt.run(name="desk", release=bt.Release(name, prompts={"system": name})):
                if number < failures:
                    raise KeyError
    newer, older = (cli("runs", "--release", name, "--json").json[0]["release"][:12] for name in ("v2", "v1"))
    with serving() as client:
        said = text_of(client.get(f"/releases/default/{newer}").text)
        assert "No earlier release" in client.get(f"/releases/default/{older}").text
    assert f"It is doing worse than v1 {older}" in said
    assert "Failed 5% · 1 of 20 75% · 15 of 20 worse" in said
    assert "prompts/system" in said


def test_a_form_from_another_site_adds_no_score():
    with bt.run() as run:
        pass
    with serving() as client:

        def post(**headers):
            form = {"name": "thumbs", "value": "1"}
            return client.post(f"/runs/default/{run.id}/scores", data=form, headers=headers).status_code

        foreign = [post(), post(origin="http://elsewhere.example"), post(**{"sec-fetch-site": "same-site"})]
        assert (foreign, sql("SELECT name FROM scores")) == ([403] * 3, [])
        assert post(origin=str(client.base_url)) == 303
    assert sql("SELECT name, value FROM scores") == [{"name": "thumbs", "value": 1}]


PIXEL = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


def test_an_open_run_updates_as_it_goes_and_shows_only_raster_images():
    drawing = "data:image/png;base64," + base64.b64encode(b"<svg onload='alert(1)' xmlns='x'></svg>").decode()
    with serving() as client, browsing() as page, bt.run(task="Look") as run:
        bt.tool(lambda: {"photo": PIXEL, "drawing": drawing}, name="camera")()
        eventually(lambda: client.get(f"/runs/default/{run.id}").status_code == 200)
        page.goto(f"{client.base_url}/runs/default/{run.id}")
        expect(page.locator(".talk li", has_text="camera").first.locator("img")).to_have_js_property("naturalWidth", 1)
        page.locator(".tree > summary").first.click()
        bt.tool(lambda: "later", name="second")()
        expect(page.locator(".talk")).to_contain_text("later")
        expect(page.locator(".tree[open]")).to_contain_text(drawing)
        page.get_by_role("link", name="camera").click()
        with page.expect_download() as saved:
            page.get_by_role("link", name="Download result").click()
        assert drawing in saved.value.path().read_text()


def test_the_exported_page_holds_whole_payloads_the_diagnosis_and_links_that_work_offline(monkeypatch):
    with recorded_shop(monkeypatch) as shop:
        cli("replay", shop.runs["ORD-1"], *AGENT)
        cli("export", shop.runs["ORD-1"], "--html", "-o", "refund.html")
    with bt.run() as run:
        bt.tool(lambda: "word " * 100_000 + "the end", name="long")()
    cli("export", run.id, "--html", "-o", "long.html")
    assert "word " * 100_000 + "the end" in Path("long.html").read_text()
    with browsing() as page:
        page.goto(Path("refund.html").absolute().as_uri())
        expect(page.locator("#replay")).to_contain_text("FULL_REPLAY")
        dead = "[...document.links].filter(a => !document.getElementById(a.getAttribute('href').slice(1))).map(a => a.href)"
        assert page.evaluate(dead) == []
        page.get_by_role("link", name="step 4, the data that a tool returned").click()
        expect(page.locator(":target")).to_contain_text("Opened items are refunded at 50%.")
        assert faults_of(page) == []


def test_on_a_terminal_a_step_is_readable_and_in_a_pipe_it_is_json():
    with bt.run():
        bt.tool(lambda: "first line\nsecond \x1b[2Jline", name="read")()
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-m", "backtrail", "show", "latest", "--event", "1"], stdout=theirs, check=True)
    shown = os.read(ours, 10_000).decode()
    assert "    first line\r\n    second" in shown
    assert "\x1b[2J" not in shown
    assert cli("show", "latest", "--event", "1").json[1]["values"]["result"].startswith("first line\n")
