"""`watch` in a fleet: a bad release pages, and no failure doubles a score or pays a judge twice."""

import json
import os
import sys
import threading

import httpx

from backtrail.deployment import open_deployment
from backtrail.sinks.clickhouse.warehouse import Warehouse
from infra.native import free_port
from tests.judging import by_manners, judge_server, write_checks
from tests.support import cli, eventually, python

WATCH = [sys.executable, "-m", "backtrail", "watch"]
TRAFFIC = """
import sys, backtrail
from gym import CAREFUL, CARELESS, visit
release, first, last = sys.argv[1], *map(int, sys.argv[2:])
for number in range(first, last):
    visit(*(CAREFUL if release == "gym-1" else CARELESS), release=release, said=f"I am {number}.", session=f"s{number // 2}")
assert backtrail.flush(60)
"""


def test_a_bad_release_reaches_alertmanager_and_each_run_has_each_score_once(make_fleet, stack, monkeypatch):
    stack.start("alertmanager")
    write_checks()
    fleet = make_fleet(
        ALERTS=json.dumps([{"kind": "alertmanager", "url": stack.url("alertmanager")}]),
        CONSOLE_URL="http://console",
        TENANT=f"t{os.urandom(4).hex()}",
        EVALUATORS="checks:waiver_first,checks:turns,checks:polite",
        DRIFT_EVERY_S="2",
    )
    fleet.worker()
    fleet.spawn([sys.executable, "-m", "backtrail", "alerts"])
    released = threading.Event()

    def respond(handler, body):
        if len(seen) > 10:
            released.wait(120)
        by_manners(handler, body)

    def counts():
        rows = fleet.query("SELECT name, count() AS runs, sum(value) AS total FROM scores GROUP BY name")
        return {row["name"]: (row["runs"], row["total"]) for row in rows if not row["name"].startswith("no_")}

    def alerts():
        listed = httpx.get(stack.url("alertmanager") + "/api/v2/alerts").json()
        return [alert for alert in listed if alert["labels"]["tenant"] == fleet.settings.tenant]

    with judge_server(monkeypatch, respond) as seen:
        python("-c", TRAFFIC, "gym-1", 0, 41)
        doomed = fleet.spawn(WATCH)
        eventually(lambda: len(seen) > 10 and counts().get("waiver_first") == (41, 41))  # the judge holds up no other
        stored = eventually(lambda: counts().get("polite"))[0]
        doomed.kill()
        in_flight = len(seen) - stored
        assert (alerts(), 0 < in_flight <= 8) == ([], True)
        released.set()

        port = free_port()
        watchers = [fleet.spawn(WATCH), fleet.spawn([*WATCH, "--listen", str(port)])]
        expected = {"waiver_first": (41, 41), "polite": (41, 41), "turns": (21, 41)}
        eventually(lambda: counts() == expected)
        python("-c", TRAFFIC, "gym-2", 41, 66)
        expected = {"waiver_first": (66, 41), "polite": (66, 66), "turns": (33, 66)}
        eventually(lambda: counts() == expected)
        (alert,) = eventually(alerts)
        assert (alert["labels"]["alertname"], alert["labels"]["subject"]) == ("DRIFT", "desk")
        assert "check_waiver fell from 100% to 0%" in alert["annotations"]["description"]
        assert "release gym-2" in alert["annotations"]["description"]
        assert alert["generatorURL"].startswith("http://console/runs?agent=desk")
        eventually(lambda: 'lag_runs{evaluator="polite"} 0.0' in httpx.get(f"http://127.0.0.1:{port}/metrics").text)
        for watcher in watchers:
            watcher.terminate()
        assert [watcher.wait() for watcher in watchers] == [0, 0]
        asked, told = len(seen), len(fleet.records(fleet.topics.violations))
        assert asked <= 66 + in_flight

        eventually(lambda: fleet.count("alerts WHERE status = 'firing'"))
        Warehouse(fleet.settings).drop()
        assert cli("rebuild").status == 0
        again = python(*WATCH[1:], "--once", "--since", "1h", "--json", check=False).json  # each run is delivered again
    assert [each["code"] for each in again["firing"]] == ["DRIFT"]
    assert [each["scored"] for each in again["evaluators"]] == [0] * 6
    assert (counts(), len(seen), len(fleet.records(fleet.topics.violations))) == (expected, asked, told)
    assert fleet.count("findings WHERE severity = 'violation'") == 0
    run = open_deployment().reader.resolve("latest")
    names = [score["name"] for score in cli("show", run.run_id, "--json").json["scores"]]
    assert sorted(name for name in names if not name.startswith("no_")) == ["polite", "turns", "waiver_first"]
