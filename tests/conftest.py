import json
import os
import signal
import ssl
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from tests.support import AGENTS, DATA, cli, program, python, shared_data

pytest.register_assert_rewrite("tests.store_contract", "tests.search_contract", "tests.replaying", "tests.browser")
settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")

# A shell starts a background job with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

for name in [name for name in os.environ if name.startswith("BACKTRAIL_") and name != "BACKTRAIL_TEST_DATA"]:
    del os.environ[name]
os.environ.update(
    PATH=os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"])),  # `python` is this one
    PYTHONPATH=os.pathsep.join((str(AGENTS), str(DATA.parent / "workloads"))),
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    PYDANTIC_AI_NO_BANNER="1",
    NO_PROXY="127.0.0.1,localhost",
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BACKTRAIL_HOME", str(tmp_path / ".backtrail"))
    return tmp_path / ".backtrail"


@pytest.fixture
def data():
    return shared_data()


@pytest.fixture
def module(tmp_path):
    """Writes a module into the test's folder."""

    def write(source, name="app"):
        (tmp_path / f"{name}.py").write_text("import backtrail\n" + textwrap.dedent(source))
        return f"{name}.py"

    return write


class Airline(NamedTuple):
    home: Path
    ledger: Path
    outcomes: dict


def record_airline(folder, env, processes=4):
    """All 200 conversations, with the model server stopped afterwards. Returns each run's outcome."""
    server = subprocess.Popen(
        [sys.executable, shared_data().parent / "workloads/airline.py"],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | env,
    )
    try:
        env = (
            os.environ | env | {"OPENAI_BASE_URL": server.stdout.readline().strip(), "OPENAI_API_KEY": "not-a-real-key"}
        )
        script = [sys.executable, AGENTS / "airline_agent.py"]
        agents = [subprocess.Popen([*script, str(n), str(processes)], env=env, cwd=folder) for n in range(processes)]
        assert [agent.wait() for agent in agents] == [0] * processes
    finally:
        server.kill()
        server.communicate()
    return {
        run_id: outcome
        for n in range(processes)
        for run_id, outcome in json.loads((folder / f"outcomes-{n}.json").read_text()).items()
    }


@pytest.fixture(scope="session")
def airline_recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("airline")
    # The ledger is the tests' probe and no part of the workload, so it lies where files are never recorded.
    (ledger := folder / ".backtrail" / "ledger").parent.mkdir()
    env = {"BACKTRAIL_HOME": str(folder / "home"), "AIRLINE_LEDGER": str(ledger)}
    outcomes = record_airline(folder, env)
    python("-m", "backtrail", "sql", "SELECT 1", env=env)
    return Airline(folder / "home", ledger, outcomes)


@pytest.fixture
def airline(airline_recording, home, monkeypatch):
    """A private copy of the 200 recorded runs."""
    subprocess.run(["cp", "-a", airline_recording.home, home], check=True)
    monkeypatch.setenv("AIRLINE_LEDGER", str(airline_recording.ledger))
    assert cli("runs").status == 0
    return airline_recording._replace(home=home)


@pytest.fixture
def tls():
    request = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=mock -addext"
    subprocess.run(
        [program("openssl"), *request.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    return context
