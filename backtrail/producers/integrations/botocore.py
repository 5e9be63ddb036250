"""AWS credentials. Finding and renewing them is not the agent's doing, and a replay needs none. Calls go by urllib3."""

from typing import Any, Final

from backtrail.producers.integration import Integration
from backtrail.producers.runtime.patching import Function, replace
from backtrail.producers.runtime.scope import beneath, process


def _patch(module: Any) -> None:
    @replace(module.CredentialResolver, "load_credentials")
    def _(load: Function) -> Function:
        def quietly(self: Any) -> Any:
            if process.replaying and not process.replaying.calls_anything_live:
                return module.Credentials("ASTANDINFORAKEY", "a-stand-in-for-a-secret")
            return beneath(load, self)

        return quietly

    replace(module.RefreshableCredentials, "_refresh")(lambda refresh: lambda self: beneath(refresh, self))


INTEGRATION: Final = Integration(
    name="botocore",
    versions="botocore 1",
    patches={"botocore.credentials": _patch},
    bystanders=["botocore.credentials", "botocore.tokens"],
)
