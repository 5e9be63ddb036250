"""A fleet of its own (topics, bucket, database and keys) on a running stack, for one test or benchmark."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from confluent_kafka import Message

from backtrail.common.kafka import topics_of
from backtrail.settings import load_settings
from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.sinks.topics.kafka_log import KafkaLog
from infra.stack import Stack


class TestFleet:
    __test__ = False

    def __init__(self, stack: Stack, folder: Path, **settings: str) -> None:
        name = f"t{os.urandom(4).hex()}"
        own = {
            "HOME": str(folder / "home"), "KEYS": str(folder / "keys"), "TOPIC_PREFIX": name, "S3_BUCKET": name,
            "CLICKHOUSE_DATABASE": name, "PARTITIONS": "4", "SESSION_TIMEOUT_S": "4",
        }  # fmt: skip
        self.stack, self.folder = stack, folder
        self.environment = stack.settings | {
            f"BACKTRAIL_{setting}": value for setting, value in (own | settings).items()
        }
        self.settings = load_settings(self.environment)
        self.topics = topics_of(self.settings)
        self._processes: list[subprocess.Popen[bytes]] = []
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        self.run("init")
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def run(self, *words: str) -> str:
        done = subprocess.run(
            [sys.executable, "-m", "backtrail", *words],
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"backtrail {words[0]} failed: {done.stdout}{done.stderr}")
        return done.stdout

    def spawn(
        self, command: Sequence[str], env: dict[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[bytes]:
        with (self.folder / "fleet.log").open("ab") as log:
            environment = os.environ | self.environment | (env or {})
            self._processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log, **options))
        return self._processes[-1]

    def worker(self, engine: str = "confluent", *words: str) -> subprocess.Popen[bytes]:
        return self.spawn([sys.executable, "-m", "backtrail", "process", "--engine", engine, *words])

    def log(self) -> KafkaLog:
        return KafkaLog(self.settings, "tests")

    def records(self, topic: str) -> list[Message]:
        log = self.log()
        found = [
            m
            for partition in log.partitions(topic)
            for batch in log.read(partition, *log.bounds(partition))
            for m in batch
        ]
        log.close()
        return found

    def query(self, sql: str) -> list[dict[str, Any]]:
        warehouse = Warehouse(self.settings)
        try:
            return warehouse.query(sql)
        finally:
            warehouse.close()

    def count(self, rows: str) -> int:
        return int(self.query(f"SELECT count() AS n FROM {rows}")[0]["n"])
