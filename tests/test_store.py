import pytest

from backtrail.deployment import open_deployment
from tests.store_contract import StoreContract


class TestAFolder(StoreContract):
    @pytest.fixture(params=["plain", "encrypted"])
    def deployment(self, request):
        deployment = open_deployment()
        if request.param == "encrypted":
            deployment.keyring.enable_encryption()
        return deployment
