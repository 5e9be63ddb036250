"""What differs when ClickHouse is replicated: how tables are created, and how many replicas must hold an insert."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any, Final
from urllib.parse import urlsplit

from backtrail.errors import ServiceError
from backtrail.settings import Settings

_QUORUM_TIMEOUT_MS: Final = 10_000  # the server's own ten minutes would outlast Kafka's poll interval
_ALONE_S: Final = 30  # how long to go without a quorum before asking for one again

log = logging.getLogger("backtrail")


class QuorumError(ServiceError):
    """Too few replicas confirmed an insert. Its rows may have been stored, and may safely be inserted again."""


def current_tables() -> list[str]:
    """The statements that create each table as it stands after the last migration."""
    script = files(__package__).joinpath("current_tables.sql").read_text(encoding="utf-8")
    return [statement.strip() for statement in re.sub(r"(?m)^--.*", "", script).split(";\n") if statement.strip()]


def replicated(statement: str, database: str) -> str:
    """The same statement for a replica, which the server's own `{replica}` macro names."""
    if not (table := re.search(r"CREATE TABLE IF NOT EXISTS (\w+)", statement)):
        return statement

    def engine(found: re.Match[str]) -> str:
        version = f", {found[1]}" if found[1] else ""
        return f"ReplicatedReplacingMergeTree('/backtrail/{database}/{table[1]}', '{{replica}}'{version})"

    return re.sub(r"ReplacingMergeTree(?:\((\w+)\))?", engine, statement)


def on_server(settings: Settings, url: str | None) -> Settings:
    return settings.model_copy(update={"clickhouse_url": url})


def writing_urls(settings: Settings) -> list[str | None]:
    """`clickhouse_url`, and then the same URL at each replica's host and port.

    The user and the scheme stay those of `clickhouse_url`, since the replicas' own URLs may name an administrator.
    """
    if not settings.clickhouse_url:
        return [None]
    own = urlsplit(settings.clickhouse_url)
    login = "".join(own.netloc.rpartition("@")[:2])
    hosts = (
        urlsplit(url).netloc.rpartition("@")[2] for url in (settings.clickhouse_url, *settings.clickhouse_replicas)
    )
    return [own._replace(netloc=login + host).geturl() for host in dict.fromkeys(hosts)]


class Quorum:
    """Makes an insert wait for a majority of the replicas.

    A majority of two is both, so a restart of either would stop every insert. A pair therefore goes on with one replica
    while the other does not answer, and says so in the log and in `inserts_on_one_replica`.
    """

    def __init__(self, settings: Settings, monotonic_s: Callable[[], float] = time.monotonic) -> None:
        self.inserts_on_one_replica = 0
        self._replicas, self._monotonic_s = len(set(settings.clickhouse_replicas)), monotonic_s
        self._alone_until_s: float | None = None

    def insert(self, send: Callable[[Mapping[str, Any]], None]) -> None:
        """`send` inserts with the ClickHouse settings that it is given, and may be called twice."""
        if not self._replicas:
            send({})
        elif self._replicas != 2:
            send({"insert_quorum": "auto", "insert_quorum_timeout": _QUORUM_TIMEOUT_MS})
        elif not self._inserted_on_both(send):
            send({"insert_quorum": 0})
            self.inserts_on_one_replica += 1

    def _inserted_on_both(self, send: Callable[[Mapping[str, Any]], None]) -> bool:
        if self._alone_until_s is not None and self._monotonic_s() < self._alone_until_s:
            return False
        try:
            # Given "auto", ClickHouse 26.2 waits out the timeout even for a replica that it knows to be down.
            send({"insert_quorum": 2, "insert_quorum_timeout": _QUORUM_TIMEOUT_MS})
        except QuorumError as error:
            if self._alone_until_s is None:
                log.warning(
                    "writing to one ClickHouse replica of two (%s). If its disk is lost before the other catches up, "
                    "run `backtrail rebuild --from-archive`",
                    error,
                )
            self._alone_until_s = self._monotonic_s() + _ALONE_S
            return False
        if self._alone_until_s is not None:
            log.info("writing to both ClickHouse replicas again")
        self._alone_until_s = None
        return True
