import pytest

from infra.fleet import TestFleet
from infra.stack import temporary_stack
from tests.support import unavailable


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    services = temporary_stack(tmp_path_factory.mktemp("services"))
    try:
        running = services.__enter__()
    except RuntimeError as error:
        unavailable(str(error))
    yield running
    services.__exit__(None, None, None)


@pytest.fixture
def make_fleet(stack, tmp_path, monkeypatch):
    """A new fleet, which this process and its children then use."""
    made = []

    def make(**settings):
        made.append(TestFleet(stack, tmp_path / f"fleet{len(made)}", **settings).__enter__())
        for name, value in made[-1].environment.items():
            monkeypatch.setenv(name, value)
        return made[-1]

    yield make
    for fleet in made:
        fleet.__exit__()
        log = fleet.folder / "fleet.log"
        print(log.read_text()[-4000:] if log.exists() else "")
    stack.start()


@pytest.fixture
def fleet(make_fleet):
    return make_fleet()


@pytest.fixture(params=["faust", "confluent"])
def engine(request):
    return request.param
