"""Where settings come from. Unlike `settings`, it loads no pydantic, so `record` can start its program sooner."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Final

DEFAULT_HOME: Final = Path(".backtrail")
DEFAULT_MAX_SPOOL_MB: Final = 8192


def config_file(environ: Mapping[str, str] = os.environ) -> Path | None:
    path = Path(environ.get("BACKTRAIL_CONFIG") or "backtrail.toml")
    return path if environ.get("BACKTRAIL_CONFIG") or os.path.exists(path) else None


def home_if_all_else_is_default(environ: Mapping[str, str] = os.environ) -> Path | None:
    """None if there are other settings, which must be loaded and checked."""
    names = {name for name, value in environ.items() if value and name.startswith("BACKTRAIL_")}
    if config_file(environ) or names - {"BACKTRAIL_HOME"}:
        return None
    return Path(environ.get("BACKTRAIL_HOME") or DEFAULT_HOME).expanduser().absolute()
