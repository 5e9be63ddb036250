"""Two ClickHouse engines join the same tables through a real ZooKeeper, which checks that their columns agree.

chDB has no port for other replicas, so its replicated tables stay read-only and refuse every ALTER. A proxy answers the
ALTERs instead. tests/test_clickhouse.py shows that on tables made from `current_tables` they change nothing.
"""

import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from uuid import uuid4

import pytest

from backtrail.deployment.fleet import Fleet
from backtrail.errors import ServiceError
from backtrail.operations.clickhouse_checks import check_clickhouse
from backtrail.operations.instructions import for_clickhouse
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.replicas import on_server, replicated
from backtrail.sinks.clickhouse.warehouse import TABLES, Warehouse, migrations
from infra import tools
from infra.native import NativeStack
from tests.support import http_server, unavailable

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("replicas")]
SERVERS = ("clickhouse", "clickhouse2")


def answering_alters(engine_url):
    def respond(handler, body):
        if b"ALTER TABLE" in body:
            return handler.reply(b"")
        try:
            with urllib.request.urlopen(engine_url + handler.path, body) as answer:
                return handler.reply(answer.read())
        except urllib.error.HTTPError as error:
            code = "X-ClickHouse-Exception-Code"
            return handler.reply(error.read(), error.code, {code: error.headers[code]})

    return http_server(respond)


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    try:
        tools.zookeeper()
    except RuntimeError as error:
        unavailable(str(error))
    stack = NativeStack(tmp_path_factory.mktemp("services"))
    with ExitStack() as running:
        running.callback(stack.stop)
        stack.start("zookeeper", *SERVERS)
        yield tuple(running.enter_context(answering_alters(stack.url(name)))[0] for name in SERVERS)


@pytest.fixture
def pair(urls, home):
    return Settings(clickhouse_url=urls[0], clickhouse_replicas=urls, clickhouse_database=f"t{uuid4().hex}", home=home)


def migrate(settings, *replicas):
    with closing(Warehouse(settings.model_copy(update={"clickhouse_replicas": replicas}))) as warehouse:
        warehouse.migrate()


def assert_both_have_joined(pair):
    for url, name in zip(pair.clickhouse_replicas, SERVERS, strict=True):
        with closing(Warehouse(on_server(pair, url))) as replica:
            sql = "SELECT table, replica_name, total_replicas FROM system.replicas WHERE database = currentDatabase()"
            assert sorted(tuple(row.values()) for row in replica.query(sql)) == [(t, name, 2) for t in sorted(TABLES)]
            assert replica.pending_migrations() == []
            assert replica.query("SELECT cost_usd FROM runs") == []


def test_init_sets_up_both_replicas_and_doctor_looks_at_each(pair):
    migrate(pair, *pair.clickhouse_replicas)
    assert_both_have_joined(pair)
    said = [check.detail.partition(";")[0] for check in check_clickhouse(Fleet(pair), mend=False)]
    assert said[1:] == [f"replica {url.removeprefix('http://')} is read-only" for url in pair.clickhouse_replicas]


def test_a_replica_that_is_added_later_joins_though_the_first_migration_alone_is_refused(pair):
    first, second = pair.clickhouse_replicas
    migrate(pair, first)
    assert "lacks migration 0001" in list(check_clickhouse(Fleet(pair), mend=False))[-1].detail
    urllib.request.urlopen(second, f"CREATE DATABASE {pair.clickhouse_database}".encode()).close()
    first_statement = replicated(migrations()[0][1][0], pair.clickhouse_database)
    with closing(Warehouse(on_server(pair, second))) as late, pytest.raises(ServiceError, match="columns structure"):
        late.command(first_statement)
    migrate(pair, second, first)
    assert_both_have_joined(pair)


def test_the_printed_script_can_be_run_on_each_replica_in_turn(pair):
    script = "\n".join(for_clickhouse(pair)).partition("-- Roles")[0]
    create_database, *statements = filter(str.strip, script.split(";\n"))
    for url in pair.clickhouse_replicas:
        urllib.request.urlopen(url, create_database.encode()).close()
        for statement in statements:
            urllib.request.urlopen(f"{url}/?database={pair.clickhouse_database}", statement.encode()).close()
    assert_both_have_joined(pair)
