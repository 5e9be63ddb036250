import pytest

from tests.finding_contract import *  # noqa: F403
from tests.support import eventually

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]


@pytest.fixture
def settle(make_fleet):
    make_fleet(FINGERPRINT_KEY="the key that the fleet shares").worker()
    return eventually
