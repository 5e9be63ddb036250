"""The names under which the console answers."""

from hashlib import sha256

import pytest
from fastapi.testclient import TestClient

from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from backtrail.settings import Token, load_settings
from tests.support import cli
from tests.test_intake import request_of, span

TOKEN = Token(name="pods", sha256=sha256(b"pass").hexdigest(), tenant="default", roles=("ingest", "metadata"))
IN_A_CLUSTER = ["bt-console:4318", "bt-console.agents", "bt-console.agents.svc.cluster.local.:4318", "10.0.0.7:4318"]


def console(**settings):
    return TestClient(make_app(open_deployment(load_settings().model_copy(update=settings))))


def test_a_program_with_a_token_may_use_any_name_that_leads_to_the_console():
    client = console(tokens=(TOKEN,))

    def statuses(**headers):
        sent = request_of(span("01"))
        return {client.post("/v1/traces", json=sent, headers={"Host": h, **headers}).status_code for h in IN_A_CLUSTER}

    assert statuses(Authorization="Bearer wrong") == {401}
    assert statuses() == statuses(Authorization="Basic OnBhc3M=") == {421}
    assert cli("runs", "--json").json == []
    assert statuses(Authorization="Bearer pass") == {200}
    assert len(cli("runs", "--json").json) == 1


def test_a_console_without_tokens_is_not_opened_by_a_made_up_one():
    answer = console().get("/api/runs", headers={"Host": "rebound.example", "Authorization": "Bearer any"})
    assert (answer.status_code, "console_hosts" in answer.json()["message"]) == (421, True)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("trail.example", "TRAIL.example.:443", "ops.example", "[fd00::7]:80", "[::1]")),
        *((host, 421) for host in ("trail.example.org", "example", "", "[", ".")),
    ],
)
def test_a_browser_must_use_a_name_from_the_settings_however_that_is_spelled(host, status):
    client = console(console_url="https://Trail.example/", console_hosts=("Ops.example:8080", "fd00::7"))
    assert client.get("/api/runs", headers={"Host": host}).status_code == status
