"""`make up` and `make down`, with Docker where an engine runs and natively elsewhere; and the stack that tests use."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import psutil

from infra import tools
from infra.native import SECRET_KEY, SERVICES, NativeStack, is_free, settings_for

ROOT = Path(__file__).parents[1]
STATE = ROOT / ".services"
_PORTS = {"kafka": 9092, "minio": 9000, "clickhouse": 8123, "alertmanager": 9093}
_COMPOSE = ["docker", "compose", "-f", str(ROOT / "infra" / "docker-compose.yml")]


class Stack(Protocol):
    @property
    def settings(self) -> dict[str, str]: ...
    def url(self, name: str) -> str: ...
    def start(self, *names: str) -> None: ...
    def stop(self, *names: str) -> None: ...


@contextmanager
def temporary_stack(folder: Path, brokers: int = 1) -> Iterator[Stack]:
    stack: Stack
    if brokers == 1 and tools.has_docker_engine():
        from infra.containers import ContainerStack

        stack = ContainerStack()
    else:
        stack = NativeStack(folder, brokers=brokers)
    try:
        stack.start()
        yield stack
    finally:
        stack.stop()


def _up_with_docker() -> dict[str, str]:
    (STATE / "keys").mkdir(mode=0o700, parents=True, exist_ok=True)
    subprocess.run(
        [*_COMPOSE, "up", "--detach", "--build", "--wait"],
        check=True,
        env=os.environ | {"BACKTRAIL_USER": f"{os.getuid()}:{os.getgid()}"},
    )
    return settings_for("127.0.0.1:9092", "http://127.0.0.1:9000", f"http://backtrail:{SECRET_KEY}@127.0.0.1:8123")


def _up_natively() -> dict[str, str]:
    if (STATE / "pids.json").exists():
        raise RuntimeError("the services are already up, or were not stopped; run `make down` first")
    if taken := [str(port) for port in _PORTS.values() if not is_free(port)]:
        raise RuntimeError(f"another program listens on port {', '.join(taken)}; stop it first")
    stack, backtrail = NativeStack(STATE, _PORTS), [sys.executable, "-m", "backtrail"]
    alerts = json.dumps([{"kind": "alertmanager", "url": stack.url("alertmanager")}])
    environment = stack.settings | {
        "BACKTRAIL_HOME": str(STATE / "home"),
        "BACKTRAIL_KEYS": str(STATE / "keys"),
        "BACKTRAIL_ALERTS": alerts,
    }
    try:
        stack.start(*SERVICES, "alertmanager")
        subprocess.run([*backtrail, "init"], env=os.environ | environment, check=True)
        stack.spawn("processor", [*backtrail, "process", "--listen", "9464"], environment)
        stack.spawn("alerter", [*backtrail, "alerts", "--listen", "9465"], environment)
        stack.spawn("watcher", [*backtrail, "watch", "--listen", "9466"], environment)
        stack.spawn("auditor", [*backtrail, "audit", "--across-runs", "--every", "300"], environment)
    except BaseException:
        stack.stop()
        raise
    started = [(process.pid, psutil.Process(process.pid).create_time()) for process in stack.processes.values()]
    (STATE / "pids.json").write_text(json.dumps(started))
    return stack.settings


def up() -> None:
    settings = (_up_with_docker() if tools.has_docker_engine() else _up_natively()) | {
        "BACKTRAIL_KEYS": str(STATE / "keys")
    }
    (STATE / "env").write_text("".join(f"export {name}='{value}'\n" for name, value in settings.items()))
    print("The fleet is up. Point a shell at it with: . .services/env")


def down() -> None:
    """Data stays in .services, or in Docker's volumes."""
    if not (STATE / "pids.json").exists():
        if tools.has_docker_engine():
            subprocess.run([*_COMPOSE, "down"], check=True)
        return
    for pid, created in reversed(json.loads((STATE / "pids.json").read_text())):
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).create_time() == created:  # the id may since belong to another program
                process.send_signal(signal.SIGTERM)
                deadline = time.monotonic() + 30
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.1)
                process.kill()
    (STATE / "pids.json").unlink()


if __name__ == "__main__":
    try:
        {"up": up, "down": down}[sys.argv[1]]()
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
