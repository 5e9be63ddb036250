"""Kafka, MinIO, ClickHouse and Alertmanager as plain processes on loopback, for machines without Docker."""

import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from infra import tools

ACCESS_KEY, SECRET_KEY = "development-user", "development-only"
SERVICES = ("kafka", "minio", "clickhouse")
_START_S = 90
# The cleaner and the retention check run often, so that compaction and expiry can be watched.
_BROKER = """
process.roles=broker,controller
node.id={node}
controller.quorum.voters={voters}
listeners=PLAINTEXT://127.0.0.1:{kafka},CONTROLLER://127.0.0.1:{controller}{listener}
inter.broker.listener.name=PLAINTEXT
controller.listener.names=CONTROLLER
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL
log.dirs={folder}
auto.create.topics.enable=false
offsets.topic.replication.factor={brokers}
offsets.topic.num.partitions=2
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
broker.session.timeout.ms=4000
broker.heartbeat.interval.ms=500
log.cleaner.backoff.ms=500
log.cleaner.dedupe.buffer.size=16777216
"""


_REPLICA = """<clickhouse>
  <zookeeper><node><host>127.0.0.1</host><port>{port}</port></node></zookeeper>
  <macros><replica>{name}</replica></macros>
</clickhouse>"""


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


def answers(url: str, certificate: tuple[Path, Path] | None = None) -> bool:
    trust = ssl.create_default_context(cafile=certificate[0]) if certificate else None
    try:
        with urllib.request.urlopen(url, timeout=2, context=trust):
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
        self,
        folder: Path,
        ports: Mapping[str, int] = {},
        listener: str = "",
        broker_settings: str = "",
        brokers: int = 1,
    ) -> None:
        """The brokers are named kafka, kafka2 and so on. clickhouse2 is a second ClickHouse, for tests of replicas."""
        self.folder = folder.absolute()
        self.brokers = ["kafka", *(f"kafka{number}" for number in range(2, brokers + 1))]
        controllers = [f"{name}-controller" for name in self.brokers]
        named = (*SERVICES, *self.brokers, *controllers, "minio-console", "alertmanager", "zookeeper", "clickhouse2")
        self.ports = {name: free_port() for name in named} | dict(ports)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.certificate: tuple[Path, Path] | None = None  # with its key: MinIO and ClickHouse then speak TLS
        self._listener, self._broker_settings = listener, broker_settings
        self.folder.mkdir(parents=True, exist_ok=True)

    def url(self, name: str) -> str:
        return f"{'https' if self.certificate else 'http'}://127.0.0.1:{self.ports[name]}"

    @property
    def settings(self) -> dict[str, str]:
        return settings_for(
            ",".join(f"127.0.0.1:{self.ports[name]}" for name in self.brokers),
            self.url("minio"),
            self.url("clickhouse"),
        )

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
        starters = {name: partial(self._start_broker, name) for name in self.brokers}
        starters["clickhouse2"] = partial(self._start_clickhouse, "clickhouse2")
        wanted = [name for name in dict.fromkeys(names or (*self.brokers, *SERVICES)) if name not in self.processes]
        checks = {name: (starters.get(name) or getattr(self, f"_start_{name}"))() for name in wanted}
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

    def _start_broker(self, name: str) -> Callable[[], bool]:
        from confluent_kafka import KafkaException
        from confluent_kafka.admin import AdminClient

        properties, node = self.folder / f"{name}.properties", self.brokers.index(name) + 1
        voters = (f"{n}@127.0.0.1:{self.ports[f'{each}-controller']}" for n, each in enumerate(self.brokers, 1))
        settings = _BROKER.format(
            node=node,
            voters=",".join(voters),
            brokers=len(self.brokers),
            kafka=self.ports[name],
            controller=self.ports[f"{name}-controller"],
            listener=self._listener,
            folder=self.folder / name,
        )
        properties.write_text(settings + self._broker_settings)
        java = [
            tools.required("java", hint="install a JDK, 17 or later"),
            "-Xmx1g",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
        ]
        java += ["-cp", f"{tools.kafka_classpath()}:{self.folder / 'plugins'}"]
        if not (self.folder / name / "meta.properties").exists():
            formatting = ["kafka.tools.StorageTool", "format", "-t", "YmFja3RyYWlsLW5hdGl2ZQ", "-c", str(properties)]
            subprocess.run([*java, *formatting], check=True, capture_output=True)
        self.spawn(name, [*java, "kafka.Kafka", properties])

        def is_ready() -> bool:
            options = {
                "bootstrap.servers": self.settings["BACKTRAIL_KAFKA"],
                "log_level": 0,
                "enable.metrics.push": False,
            }
            try:
                return node in AdminClient(dict(options)).list_topics(timeout=0.5).brokers  # type: ignore[arg-type]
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
        if self.certificate:
            (self.folder / "certs").mkdir(exist_ok=True)
            for source, name in zip(self.certificate, ("public.crt", "private.key"), strict=True):
                shutil.copy(source, self.folder / "certs" / name)
        addresses += ["--certs-dir", str(self.folder / "certs")]
        self.spawn("minio", [tools.minio(), "server", "--quiet", *addresses, self.folder / "minio"], environment)
        return lambda: answers(f"{self.url('minio')}/minio/health/cluster", self.certificate)

    def _start_clickhouse(self, name: str = "clickhouse") -> Callable[[], bool]:
        """The engine can create replicated tables if ZooKeeper is running."""
        front = Path(__file__).with_name("clickhouse_front.py")
        config, pem = self.folder / f"{name}.xml", self.folder / "tls.pem"
        config.write_text(_REPLICA.format(port=self.ports["zookeeper"], name=name))
        pem.write_bytes(b"".join(path.read_bytes() for path in self.certificate or ()))
        optional = [config if "zookeeper" in self.processes else "", pem if self.certificate else ""]
        self.spawn(name, [sys.executable, "-P", front, self.folder / name, self.ports[name], *optional])
        return lambda: answers(f"{self.url(name)}/ping", self.certificate)

    def _start_zookeeper(self) -> Callable[[], bool]:
        config, port = self.folder / "zoo.cfg", self.ports["zookeeper"]
        config.write_text(
            f"dataDir={self.folder}/zookeeper\nclientPort={port}\nclientPortAddress=127.0.0.1\nadmin.enableServer=false\n"
        )
        self.spawn(
            "zookeeper", ["java", "-cp", tools.zookeeper(), "org.apache.zookeeper.server.ZooKeeperServerMain", config]
        )

        def is_serving() -> bool:
            """ZooKeeper listens before it has loaded its data, and until then it hangs up on every client."""
            try:
                with socket.create_connection(("127.0.0.1", port), timeout=2) as connection:
                    connection.sendall(b"srvr")
                    return b"Mode: standalone" in connection.makefile("rb").read()
            except OSError:
                return False

        return is_serving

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
