import pytest

from backtrail.deployment import open_deployment
from tests.store_contract import StoreContract

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]


class TestMinio(StoreContract):
    @pytest.fixture
    def deployment(self, fleet):
        return open_deployment()
