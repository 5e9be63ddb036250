"""Kafka, MinIO, ClickHouse and Alertmanager as plain processes on loopback, for machines without Docker."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from infra import tools

ACCESS_KEY, SECRET_KEY = "development-user", "development-only"
SERVICES = ("kafka", "minio", "clickhouse")
_START_S = 90
# The cleaner and the retention check run often, so that compaction and expiry can be watched.
_BROKER = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
listeners=PLAINTEXT://127.0.0.1:{kafka},CONTROLLER://127.0.0.1:{controller}{listener}
inter.broker.listener.name=PLAINTEXT
controller.listener.names=CONTROLLER
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL
log.dirs={folder}/kafka
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=2
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
log.cleaner.backoff.ms=500
log.cleaner.dedupe.buffer.size=16777216
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=2):
            return True
    except OSError:
        return False


def settings_for(kafka: str, s3: str, clickhouse: str) -> dict[str, str]:
    return {
        "BACKTRAIL_KAFKA": kafka,
        "BACKTRAIL_S3_URL": s3,
        "BACKTRAIL_S3_ACCESS_KEY": ACCESS_KEY,
        "BACKTRAIL_S3_SECRET_KEY": SECRET_KEY,
        "BACKTRAIL_CLICKHOUSE_URL": clickhouse,
    }


class NativeStack:
    def __init__(
        self, folder: Path, ports: Mapping[str, int] = {}, listener: str = "", broker_settings: str = ""
    ) -> None:
        self.folder = folder.absolute()
        self.ports = {name: free_port() for name in (*SERVICES, "controller", "minio-console", "alertmanager")} | dict(
            ports
        )
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._broker = _BROKER.format(folder=self.folder, listener=listener, **self.ports) + broker_settings
        self.folder.mkdir(parents=True, exist_ok=True)

    def url(self, name: str) -> str:
        return f"http://127.0.0.1:{self.ports[name]}"

    @property
    def settings(self) -> dict[str, str]:
        return settings_for(f"127.0.0.1:{self.ports['kafka']}", self.url("minio"), self.url("clickhouse"))

    def spawn(self, name: str, command: Sequence[object], environment: Mapping[str, str] = {}) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
                start_new_session=True,
            )

    def start(self, *names: str) -> None:
        checks = {name: getattr(self, f"_start_{name}")() for name in names or SERVICES if name not in self.processes}
        deadline = time.monotonic() + _START_S
        for name, is_ready in checks.items():
            while not is_ready():
                if self.processes[name].poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} did not start:\n{(self.folder / f'{name}.log').read_text()[-2000:]}")
                time.sleep(0.1)

    def stop(self, *names: str) -> None:
        """Abruptly, as a crash would."""
        for name in names or list(self.processes):
            if process := self.processes.pop(name, None):
                process.kill()
                process.wait()

    def _start_kafka(self) -> Callable[[], bool]:
        from confluent_kafka import KafkaException
        from confluent_kafka.admin import AdminClient

        properties = self.folder / "kafka.properties"
        properties.write_text(self._broker)
        java = [
            tools.required("java", hint="install a JDK, 17 or later"),
            "-Xmx1g",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
        ]
        java += ["-cp", tools.kafka_classpath()]
        if not (self.folder / "kafka" / "meta.properties").exists():
            formatting = ["kafka.tools.StorageTool", "format", "-t", "YmFja3RyYWlsLW5hdGl2ZQ", "-c", str(properties)]
            subprocess.run([*java, *formatting], check=True, capture_output=True)
        self.spawn("kafka", [*java, "kafka.Kafka", properties])

        def is_ready() -> bool:
            options = {
                "bootstrap.servers": self.settings["BACKTRAIL_KAFKA"],
                "log_level": 0,
                "enable.metrics.push": False,
            }
            try:
                return bool(AdminClient(dict(options)).list_topics(timeout=0.5).brokers)  # type: ignore[arg-type]
            except KafkaException:
                return False

        return is_ready

    def _start_minio(self) -> Callable[[], bool]:
        addresses = [
            "--address",
            f"127.0.0.1:{self.ports['minio']}",
            "--console-address",
            f"127.0.0.1:{self.ports['minio-console']}",
        ]
        environment = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        self.spawn("minio", [tools.minio(), "server", "--quiet", *addresses, self.folder / "minio"], environment)
        return lambda: answers(f"{self.url('minio')}/minio/health/cluster")

    def _start_clickhouse(self) -> Callable[[], bool]:
        front = Path(__file__).with_name("clickhouse_front.py")
        self.spawn("clickhouse", [sys.executable, "-P", front, self.folder / "clickhouse", self.ports["clickhouse"]])
        return lambda: answers(f"{self.url('clickhouse')}/ping")

    def _start_alertmanager(self) -> Callable[[], bool]:
        self.spawn(
            "alertmanager",
            [
                tools.alertmanager(),
                f"--config.file={Path(__file__).with_name('alertmanager.yml')}",
                "--cluster.listen-address=",
                f"--storage.path={self.folder / 'alertmanager'}",
                f"--web.listen-address=127.0.0.1:{self.ports['alertmanager']}",
            ],
        )
        return lambda: answers(f"{self.url('alertmanager')}/-/ready")
