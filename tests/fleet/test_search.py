import pytest

from tests.refund_story import AGENT, recorded_shop
from tests.search_contract import *  # noqa: F403
from tests.support import cli, eventually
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


def test_the_deployment_guide_runs(settle):
    follow(FLEET_GUIDE, patience_s=60)
