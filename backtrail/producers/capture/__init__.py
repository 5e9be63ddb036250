"""Hooks that route a run's calls through its gateway. Outside a run each one passes straight through.

Libraries are patched when they are imported, never imported by us. Several hooks are private to their library, so a
patch that does not fit is reported, in the log and in each run, instead of being trusted.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from backtrail.producers.capture import aiohttp, ambient, audit, concurrency, frameworks, httpx, mcp, urllib3
from backtrail.producers.recorder import Recorder
from backtrail.producers.registry import get_recorder

log = logging.getLogger("backtrail")

_PATCHES: dict[str, Callable[[Any], None]] = {
    "httpx2": httpx.patch,
    "httpx": httpx.patch,
    "urllib3": urllib3.patch,
    "aiohttp": aiohttp.patch,
    "uvloop": concurrency.patch_uvloop,
    "concurrent.futures.process": concurrency.patch_process_executor,
    "multiprocessing.pool": concurrency.patch_pool,
    "langchain_core.tools.base": frameworks.patch_langchain,
    "agents.run_internal.tool_execution": frameworks.patch_agents_sdk,
    "pydantic_ai.toolsets.function": frameworks.patch_pydantic_ai,
    "mcp.client.session": mcp.patch_session,
    "mcp.client.sse": mcp.patch_sse,
    "mcp.client.stdio": mcp.patch_stdio,
    "mcp.client.streamable_http": mcp.patch_http,
}

unsupported: list[str] = []
_mutex = threading.RLock()
_installed: list[bool] = []


def install() -> None:
    if _installed:
        return
    with _mutex:
        if not _installed:
            audit.install()
            concurrency.install()
            for name, patch in _PATCHES.items():
                wrapt.register_post_import_hook(partial(_apply, name, patch), name)
            _installed.append(True)


def prepare() -> Recorder | None:
    """Put the hooks in place, and return this process's recorder if there is one."""
    install()
    recorder = get_recorder()
    if recorder and recorder.settings.capture_ambient:
        ambient.install()
    return recorder


def _apply(name: str, patch: Callable[[Any], None], module: Any) -> None:
    try:
        patch(module)
    except Exception as error:
        unsupported.append(name)
        log.warning("calls through %s are not captured: this version is not supported (%r)", name, error)
