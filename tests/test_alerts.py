import base64
import json
import time
from unittest.mock import Mock

import pytest
from confluent_kafka import KafkaError, KafkaException, TopicPartition
from standardwebhooks import Webhook

from backtrail.errors import InputError
from backtrail.operations.alerting import starting_offsets
from backtrail.settings import Route
from backtrail.sinks.alerts.alerter import Alerter
from backtrail.sinks.alerts.formats import Violation
from infra.native import free_port
from tests.support import http_server

SECRET = "whsec_" + base64.b64encode(b"a secret for the tests").decode()


def violation(number, **changes):
    fields = {
        "version": 1,
        "status": "firing",
        "id": f"f{number}",
        "code": "DUPLICATE_COMMIT",
        "tenant": "acme",
        "run_id": f"r{number}",
    }
    return Violation(**fields | changes)


def settle(alerter, now_s):
    for _ in range(200):
        alerter.deliver(now_s)
        if not alerter.is_sending:
            return
        time.sleep(0.01)


def test_a_bad_release_pages_once_and_then_once_an_interval():
    with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
        alerter, now_s = Alerter([Route(kind="webhook", url=url, secret=SECRET)], 60), time.time()
        for number in range(10_000):
            alerter.accept(violation(number // 2), 0, number, now_s)
            if number % 1000 == 0:
                settle(alerter, now_s)
        assert len(seen) == 1
        assert alerter.floor() == {0: 2}
        settle(alerter, now_s + 61)
    first, summary = (Webhook(SECRET).verify(body, headers)["data"] for _, headers, body in seen)
    assert (first["new"], summary["new"], summary["open"], alerter.floor()) == (1, 4999, 5000, {})


def test_a_retry_keeps_its_id_and_a_dead_route_delays_no_other():
    statuses = iter((503, 429, 200))
    with http_server(lambda handler, _: handler.reply(b"", next(statuses))) as (url, seen):
        routes = [
            Route(kind="slack", url=f"http://127.0.0.1:{free_port()}"),
            Route(kind="webhook", url=url, secret=SECRET),
        ]
        alerter = Alerter(routes, 60)
        alerter.accept(violation(1), 0, 5, 0)
        for now_s in (0, 10, 20, 30):
            settle(alerter, now_s)
    assert len(seen) == 3
    assert len({headers["Webhook-Id"] for _, headers, _ in seen}) == 1
    assert alerter.floor() == {0: 5}
    assert alerter.totals["delivered"] == 1


def test_routes_filter_by_code_and_tenant_and_text_stays_text():
    with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
        alerter = Alerter([Route(kind="slack", url=url, codes=["HASH_MISMATCH"], tenants=["acme"])], 0)
        findings = [
            violation(1),
            violation(2, code="HASH_MISMATCH", tenant="globex"),
            violation(3, code="HASH_MISMATCH", detail="<!channel>"),
        ]
        for offset, finding in enumerate([*findings, findings[2].model_copy(update={"status": "resolved"})]):
            alerter.accept(finding, 0, offset, 0)
            settle(alerter, 1)
    firing, resolved = (json.loads(body)["text"] for _, _, body in seen)
    assert "&lt;!channel&gt;" in firing
    assert "acme/r3" in firing
    assert "resolved" in resolved


def test_a_cure_whose_finding_came_before_a_restart_closes_no_group():
    with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
        alerter = Alerter([Route(kind="slack", url=url)], 0)
        alerter.accept(violation(1).model_copy(update={"status": "resolved"}), 0, 0, 0)
        settle(alerter, 1)
    assert (seen, alerter.floor()) == ([], {})


def test_a_webhook_without_a_secret_is_refused_at_the_start():
    with pytest.raises(InputError, match="whsec_"):
        Alerter([Route(kind="webhook", url="http://127.0.0.1:1")], 0)


def test_alertmanager_is_told_again_every_minute_also_of_what_an_earlier_alerter_sent():
    with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
        alerter = Alerter([Route(kind="alertmanager", url=url), Route(kind="slack", url=url + "/slack")], 300)
        alerter.accept(violation(1), 0, 0, 1000, was_delivered=True)
        for now_s in (2000, 2030, 2061, 1000 + 24 * 3600):
            settle(alerter, now_s)
    assert [path for path, *_ in seen] == ["/api/v2/alerts"] * 2
    assert {json.loads(body)[0]["startsAt"] for *_, body in seen} == {"1970-01-01T00:16:40+00:00"}
    assert alerter.floor() == {}


def test_a_webhook_may_take_six_seconds():
    with http_server(lambda handler, _: (time.sleep(6), handler.reply(b""))) as (url, seen):
        alerter = Alerter([Route(kind="webhook", url=url, secret=SECRET)], 0)
        alerter.accept(violation(1), 0, 0, 0)
        while not alerter.totals:
            settle(alerter, 1)
    assert (len(seen), alerter.totals) == (1, {"delivered": 1})


def test_an_outage_while_partitions_are_assigned_is_waited_out():
    partitions, stopping = [TopicPartition("violations", number) for number in (0, 1)], Mock(is_set=lambda: False)
    consumer = Mock()
    consumer.committed.side_effect = [
        KafkaException(KafkaError(KafkaError._TIMED_OUT)),
        [TopicPartition("violations", 0, 9), TopicPartition("violations", 1, 5)],
    ]
    consumer.offsets_for_times.return_value = [TopicPartition("violations", 0, 4), TopicPartition("violations", 1, -1)]
    assert starting_offsets(consumer, partitions, stopping) == {("violations", 0): (4, 9), ("violations", 1): (5, 5)}
