"""The user's own functions, as tools. `tool_finding/found_tools.py` finds them, unless this is switched off."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(name="tools", versions="CPython", patches={"builtins": lambda _: None})
