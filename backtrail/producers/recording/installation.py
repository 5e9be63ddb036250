"""Puts the integrations' patches in place. A patch that does not fit is reported, in the log and in each run."""

import logging
import threading
from contextlib import suppress
from functools import cache, partial
from types import ModuleType

import wrapt

from backtrail.errors import BacktrailError
from backtrail.producers.capture import uncaptured
from backtrail.producers.integration import Integration, integrations
from backtrail.producers.port.scope import current_replay, entered, process
from backtrail.producers.recording.lifecycle import get_recorder, ship_on_sigterm
from backtrail.producers.recording.process_recorder import Recorder
from backtrail.producers.tool_finding.found_tools import declare_tools
from backtrail.settings import Settings, load_settings

log = logging.getLogger("backtrail")
_mutex = threading.RLock()


@cache
def install(disabled: frozenset[str]) -> None:
    """Patches are never taken out again, so this only ever adds to them."""
    with _mutex, entered(None):
        if not process.integrations:
            uncaptured.install()
        for name in sorted(disabled - {integration.name for integration in integrations()}):
            log.warning("`disabled_integrations` names %r, and there is no such integration", name)
        for integration in integrations():
            if integration.name not in disabled and integration.name not in process.integrations:
                process.integrations.add(integration.name)
                for module in integration.patches:
                    wrapt.register_post_import_hook(partial(_apply, integration, module), module)


_declare_once = cache(declare_tools)


def _follow(settings: Settings) -> None:
    install(settings.not_captured)
    _declare_once(settings.tools)
    process.release_files = settings.release_files
    if settings.kafka:
        ship_on_sigterm()


def prepare() -> Recorder | None:
    """Return this process's recorder, with the hooks in place; or None if recording is off."""
    recorder = get_recorder()
    if recorder:
        _follow(recorder.settings)
    return recorder


def prepare_early() -> None:
    """Put the hooks in place as an agent is defined, so that they see what is opened between then and its first run."""
    with suppress(BacktrailError):  # the first run reports bad settings
        if not current_replay() and (settings := load_settings()).enabled:
            _follow(settings)


def _apply(integration: Integration, name: str, module: ModuleType) -> None:
    try:
        integration.patches[name](module)
    except Exception as error:
        process.unsupported.setdefault(name, integration.versions)
        log.warning("calls through %s are not captured: Backtrail supports %s (%r)", name, integration.versions, error)
