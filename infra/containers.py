"""The same services under testcontainers, with the images and settings of the compose file."""

import re
import time
from pathlib import Path
from typing import Any

import yaml
from testcontainers.core.container import DockerContainer

from infra.native import SERVICES, answers, free_port, settings_for

_HERE = Path(__file__).parent
_INNER_PORTS = {"kafka": 9092, "minio": 9000, "clickhouse": 8123, "alertmanager": 9093}
_HEALTH = {"minio": "/minio/health/cluster", "clickhouse": "/ping", "alertmanager": "/-/ready"}
_START_S = 180


def service_definition(name: str) -> dict[str, Any]:
    """One service of the compose file, with each `${VARIABLE:-default}` at its default."""
    text = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (_HERE / "docker-compose.yml").read_text())
    return dict(yaml.safe_load(text)["services"][name])


class ContainerStack:
    """Host ports are fixed at the start, so that a restarted service is found where it was."""

    def __init__(self) -> None:
        self.ports = {name: free_port() for name in _INNER_PORTS}
        self._containers: dict[str, Any] = {}

    def url(self, name: str) -> str:
        return f"http://127.0.0.1:{self.ports[name]}"

    @property
    def settings(self) -> dict[str, str]:
        login = service_definition("clickhouse")["environment"]
        clickhouse = (
            f"http://{login['CLICKHOUSE_USER']}:{login['CLICKHOUSE_PASSWORD']}@127.0.0.1:{self.ports['clickhouse']}"
        )
        return settings_for(f"127.0.0.1:{self.ports['kafka']}", self.url("minio"), clickhouse)

    def _container(self, name: str) -> Any:
        defined = service_definition(name)
        container = DockerContainer(defined["image"]).with_kwargs(hostname=name, user=defined.get("user"))
        container.with_bind_ports(_INNER_PORTS[name], ("127.0.0.1", self.ports[name]))  # type: ignore[arg-type]
        for variable, value in defined.get("environment", {}).items():
            container.with_env(variable, str(value).replace("127.0.0.1:9092", f"127.0.0.1:{self.ports['kafka']}"))
        if name == "alertmanager":
            container.with_volume_mapping(str(_HERE / "alertmanager.yml"), "/etc/alertmanager/alertmanager.yml")
        return container.with_command(defined["command"]) if "command" in defined else container

    def _is_ready(self, name: str) -> bool:
        if name in _HEALTH:
            return answers(self.url(name) + _HEALTH[name])
        return bool(self._containers[name].exec(service_definition(name)["healthcheck"]["test"][1:]).exit_code == 0)

    def start(self, *names: str) -> None:
        for name in names or SERVICES:
            if name in self._containers:
                self._containers[name].get_wrapped_container().start()
            else:
                self._containers[name] = self._container(name).start()
        deadline = time.monotonic() + _START_S
        while not all(map(self._is_ready, names or SERVICES)):
            if time.monotonic() > deadline:
                raise RuntimeError(f"{', '.join(names or SERVICES)} did not start within {_START_S} s")
            time.sleep(0.5)

    def stop(self, *names: str) -> None:
        """Named services are killed and keep their data. With no names, all are removed."""
        for name in names:
            self._containers[name].get_wrapped_container().kill()
        while self._containers and not names:
            self._containers.popitem()[1].stop()
