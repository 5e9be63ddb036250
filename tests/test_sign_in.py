"""Single sign-on, in a real browser against a real provider."""

import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

import backtrail as bt
from infra import node, tools
from infra.native import free_port
from tests.browser import browsing, faults_of, serving
from tests.support import ROOT, cli, shell, sql

SECRET = "a secret of the test's provider"
OF_THE_PROVIDER = ["autocomplete", "404"]  # its form, and its missing icon
GROUPS = """
groups = [
  {name = "support", tenant = "acme", roles = ["payloads", "scores"]},
  {name = "audit", tenant = "globex", roles = ["metadata"]},
]
"""


@pytest.fixture
def console(monkeypatch):
    runs = {}
    for tenant in ("acme", "globex"):
        with bt.run(f"secret of {tenant}", name="desk", tenant=tenant) as run:
            runs[tenant] = run.id
    port, script = free_port(), node.installed(ROOT / "tests/node") / "provider.mjs"
    url, token = (
        f"http://localhost:{port}",
        cli("keys", "token", "robot", "--tenant", "acme", "--role", "metadata", "--json").json,
    )
    with subprocess.Popen([tools.node() / "node", script, url, SECRET], stdout=subprocess.PIPE, text=True) as provider:
        try:
            issuer = next(line for line in provider.stdout if line.startswith("issuer ")).split()[1]
            Path("backtrail.toml").write_text(
                f'console_url = "{url}"\n[oidc]\nissuer = "{issuer}"\nclient_id = "console"{GROUPS}'
                f'[[tokens]]\nname = "robot"\ntenant = "acme"\nroles = ["metadata"]\nsha256 = "{token["entry"]["sha256"]}"\n'
            )
            monkeypatch.setenv("BACKTRAIL_OIDC_CLIENT_SECRET", SECRET)
            with serving("--port", str(port)) as client:
                client.base_url, client.token, client.runs = url, token["token"], runs
                yield client
        finally:
            provider.kill()


def sign_in(page, login):
    page.locator("[name=login]").fill(login)
    page.locator("[name=password]").fill("any")
    page.get_by_role("button", name="Sign-in").click()
    page.get_by_role("button", name="Continue").click()


def test_groups_give_each_tenant_its_own_roles_and_signing_out_ends_them(console):
    home, acme, globex = str(console.base_url), *(f"/runs/{tenant}/{run}" for tenant, run in console.runs.items())
    with browsing(errors=OF_THE_PROVIDER) as page:
        page.goto(home + acme)
        sign_in(page, "ann+support+audit")
        expect(page.locator("main")).to_contain_text("secret of acme")
        expect(page.locator(".who")).to_have_text("Signed in as ann@example.com · acme")
        assert faults_of(page) == []
        page.get_by_text("Add a score or a note").click()
        page.locator("[name=comment]").fill("Looks wrong")
        page.get_by_role("button", name="Add").click()
        expect(page.locator(".score")).to_contain_text("by ann@example.com")

        page.goto(home + globex)
        expect(page.locator("main")).to_contain_text("needs the role payloads")
        assert "secret of" not in page.content()
        page.get_by_role("link", name="Switch to acme").click()
        expect(page.locator(".who")).to_contain_text("acme")

        cookie = {"cookie": "backtrail=" + next(c["value"] for c in page.context.cookies() if c["name"] == "backtrail")}
        assert console.get("/api/runs", headers=cookie).json()["runs"][0]["run_id"] == console.runs["acme"]
        elsewhere = cookie | {"origin": "https://elsewhere.example", "sec-fetch-site": "cross-site"}
        for path in (f"{acme}/scores", f"/api{acme}/scores", "/sign-out"):
            assert console.post(path, json={"name": "x", "value": 1}, headers=elsewhere).status_code == 403
        assert console.post("/mcp", json={}, headers=cookie).status_code == 401

        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("You have signed out")
        assert console.get("/api/runs", headers=cookie).status_code == 401
        page.goto(home + acme)
        expect(page.locator("[name=password]")).to_be_visible()
    reads = sql("SELECT DISTINCT actor, tenant FROM access_log WHERE action = 'read'")
    assert reads == [{"actor": "ann@example.com", "tenant": "acme"}]


def test_a_stranger_gets_nothing_and_a_token_goes_on_working(console):
    with browsing(errors=[*OF_THE_PROVIDER, "403"]) as page:
        page.goto(str(console.base_url))
        sign_in(page, "bob+sales")
        expect(page.locator("main")).to_contain_text("is in no group")
    assert console.get("/runs?q=x").headers["location"] == "/sign-in?next=%2Fruns%3Fq%3Dx"
    assert console.get("/sign-in/done?code=made-up&state=made-up").status_code == 401
    assert console.get("/api/runs", headers={"cookie": "backtrail=made.up.value"}).status_code == 401
    listed = console.get("/api/runs", headers={"authorization": f"Bearer {console.token}"}).json()["runs"]
    assert [run["tenant"] for run in listed] == ["acme"]


def test_signing_in_needs_an_address_to_come_back_to():
    Path("backtrail.toml").write_text(
        f'[oidc]\nissuer = "http://localhost"\nclient_id = "c"\nclient_secret = "{SECRET}"{GROUPS}'
    )
    done = shell("serve")
    assert (done.status, "needs `console_url`" in done.err, SECRET in done.err) == (2, True, False)
