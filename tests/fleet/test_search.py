import pytest

import backtrail
from tests.parcel_desk import booked, harmed_sessions, parcel_desk
from tests.refund_story import AGENT, recorded_shop
from tests.search_contract import *  # noqa: F403
from tests.support import cli, eventually, sql
from tests.test_docs import FLEET_GUIDE, follow

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]


@pytest.fixture
def settle(make_fleet):
    make_fleet(FINGERPRINT_KEY="the key that the fleet shares").worker()
    return eventually


def test_an_incident_is_worked_on_the_fleet_too(settle, monkeypatch):
    with recorded_shop(monkeypatch, settle) as shop:
        run = shop.runs["ORD-1"]
        assert cli("diagnose", run, "--value", "4000", "--json").json["suspects"][0]["step"] == 4
        exposed = cli("impact", "--from", f"{run}:4", "--json").json
        assert (len(exposed), shop.orders(row for row in exposed if row["harmed"])) == (5, ["ORD-1", "ORD-3"])
        shop.fix()
        gate = cli("gate", "--where", "true", *AGENT, "--rerun", "find_policy", "--live", "model", "--json").json
        assert (gate["same"], shop.orders(gate["changes"])) == (3, ["ORD-1", "ORD-3"])


def test_a_fault_is_followed_across_two_services(settle):
    with parcel_desk() as desk:
        desk.send("before", "cust-1", 12.6)
        desk.per_kilo = 4.83
        run = desk.send("stale-1", "cust-2", 17.4)
        desk.send("stale-2", "cust-3", 23.9)
    assert backtrail.flush(30)
    settle(lambda: len(sql("SELECT 1 FROM runs WHERE state = 'sealed' AND session != ''")) == 9)
    (called,) = sql(f"SELECT run_id, session FROM runs WHERE caller_run = '{run}'")
    first = cli("diagnose", run, "--value", booked("cust-2"), "--json").json["suspects"][0]
    assert (first["run_id"], first["name"], first["shown"], called["session"]) == (
        called["run_id"],
        "rate_card",
        True,
        "stale-1",
    )
    assert harmed_sessions(cli("impact", "--cause", run, "--value", booked("cust-2"), "--json").json) == [
        "stale-1",
        "stale-2",
    ]
    cli("erase", "--subject", "cust-2", "--purpose", "a request")
    assert sql(f"SELECT erased FROM runs WHERE run_id = '{called['run_id']}'") == [{"erased": True}]


def test_the_deployment_guide_runs(settle):
    follow(FLEET_GUIDE, patience_s=60)
