import pytest

from backtrail.deployment import open_deployment
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.bundle import unpack
from tests.store_contract import StoreContract
from tests.support import ROOT


class TestAFolder(StoreContract):
    @pytest.fixture(params=["plain", "encrypted"])
    def deployment(self, request):
        deployment = open_deployment()
        if request.param == "encrypted":
            deployment.keyring.enable_encryption()
        return deployment


def test_a_copy_of_a_bucket_opens_with_its_first_bundles_whole_or_emptied():
    deployment, packed = open_deployment(), (ROOT / "tests/golden/v2/run.btb").read_bytes()
    bundle, claimed = unpack(packed), StreamKey("default", "claimed")
    deployment.blobs.put(f"{bundle.key.tenant}/run/{bundle.key.run_id}/first.bundle", packed)
    deployment.blobs.put("default/run/claimed/first.bundle", b"")
    stored = deployment.store.load(bundle.key)
    assert ([event.raw for event in stored.events], stored.damage) == (list(bundle.events), [])
    assert not deployment.store.holds(claimed)
