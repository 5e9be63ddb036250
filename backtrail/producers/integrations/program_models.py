"""The model calls of child programs. The patches of `programs` relay them, unless this is switched off."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(name="program_models", versions="any", patches={"builtins": lambda _: None})
