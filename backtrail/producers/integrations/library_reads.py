"""Libraries' reads of `datetime` and `uuid`. The patches of `ambient` record them, unless this is switched off."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(name="library_reads", versions="CPython", patches={"builtins": lambda _: None})
