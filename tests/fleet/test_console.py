import pytest

from tests.browser import browsing, serving, text_of, work_the_incident
from tests.refund_story import recorded_shop
from tests.support import eventually, verified

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]


def test_an_incident_is_worked_in_a_browser_and_the_pages_say_when_clickhouse_is_down(make_fleet, monkeypatch):
    fleet = make_fleet(FINGERPRINT_KEY="the key that the fleet shares")
    fleet.worker()
    with recorded_shop(monkeypatch, eventually) as shop, serving() as client:
        with browsing() as page:
            work_the_incident(shop, client, page)
        run_id = shop.runs["ORD-1"]
        release = verified(run_id).graph.task.body.release
        fleet.stack.stop("clickhouse")
        for path in ("/", "/runs", "/releases", f"/runs/default/{run_id}/harmed?step=4"):
            answer = client.get(path)
            assert (answer.status_code, "ClickHouse" in text_of(answer.text)) == (503, True), path
        said = text_of(client.get(f"/runs/default/{run_id}?step=6").text)
        assert "ClickHouse is not available" in said
        assert "50% from the result of find_policy at step 4" in said
        assert "Its runs and gates cannot be shown" in client.get(f"/releases/default/{release}").text
