"""Finds or fetches the programs that the native launcher runs: `python -m infra.tools` fetches them all."""

import os
import shutil
import subprocess
from hashlib import sha256
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "backtrail"
_POM = Path(__file__).parent / "kafka" / "pom.xml"


def required(*names: str, hint: str) -> str:
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        raise RuntimeError(f"{names[0]} is not installed: {hint}")
    return found


def kafka_classpath() -> str:
    jars = CACHE / f"kafka-{sha256(_POM.read_bytes()).hexdigest()[:8]}"
    if not (jars / "complete").exists():
        maven = required("mvn", hint="install Maven and a JDK, 17 or later")
        subprocess.run(
            [maven, "-q", "-B", "-f", _POM, "dependency:copy-dependencies", f"-DoutputDirectory={jars}"], check=True
        )
        (jars / "complete").touch()
    return f"{jars}/*"


def _fetch(package: str, folder: Path, *, hint: str) -> None:
    mamba = required("micromamba", "mamba", "conda", hint=hint)
    only_conda_forge = ["--override-channels", "-c", "conda-forge"]
    subprocess.run([mamba, "create", "-q", "-y", "-p", folder, *only_conda_forge, package], check=True)


def from_conda_forge(program: str, package: str) -> str:
    path = CACHE / package / "bin" / program
    if not path.exists():
        if found := shutil.which(program):
            return found
        _fetch(package, CACHE / package, hint=f"put {program} on PATH, or install micromamba to fetch it")
    return str(path)


def python(version: str) -> str:
    """Always conda-forge's build, since a name such as `python3.13` on PATH is often a shim with nothing behind it."""
    folder = CACHE / f"python-{version}"
    if not (folder / "bin" / "python").exists():
        _fetch(f"python={version}", folder, hint=f"it is needed to fetch Python {version}")
    return str(folder / "bin" / "python")


def node() -> Path:
    """The folder of `node` and `npm`, at the oldest version that the package supports."""
    folder = CACHE / "nodejs-22"
    if not (folder / "bin" / "node").exists():
        _fetch("nodejs=22", folder, hint="it is needed to fetch Node.js 22")
    return folder / "bin"


def minio() -> str:
    return from_conda_forge("minio", "minio-server")


def docker_compose() -> str:
    return from_conda_forge("docker-compose", "docker-compose")


def helm() -> str:
    return from_conda_forge("helm", "kubernetes-helm")


def kubernetes() -> tuple[str, str]:
    """The API server, and the database that it needs."""
    return from_conda_forge("kube-apiserver", "kubernetes-server"), from_conda_forge("etcd", "etcd")


def zookeeper() -> str:
    if not (jar := Path("/usr/share/java/zookeeper.jar")).exists():
        raise RuntimeError("ZooKeeper is not installed: on Debian, apt-get install zookeeper")
    return str(jar)


def alertmanager() -> str:
    return required(
        "alertmanager", "prometheus-alertmanager", hint="on Debian, apt-get install prometheus-alertmanager"
    )


def has_docker_engine() -> bool:
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=20).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


if __name__ == "__main__":
    print(kafka_classpath(), minio(), docker_compose(), helm(), node(), *kubernetes(), sep="\n")
