"""AWS credentials. Finding and renewing them is not the agent's doing, and a replay needs none. Calls go by urllib3."""

from typing import Any, Final

from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.scope import current_replay, outside_run


def _patch(module: Any) -> None:
    @replace(module.CredentialResolver, "load_credentials")
    def _(load: Function) -> Function:
        def quietly(self: Any) -> Any:
            if (replay := current_replay()) and not replay.calls_anything_live:
                return module.Credentials("ASTANDINFORAKEY", "a-stand-in-for-a-secret")
            return outside_run(load, self)

        return quietly

    replace(module.RefreshableCredentials, "_refresh")(lambda refresh: lambda self: outside_run(refresh, self))


INTEGRATION: Final = Integration(
    name="botocore",
    versions="botocore 1",
    patches={"botocore.credentials": _patch},
    bystanders=["botocore.credentials", "botocore.tokens"],
)
