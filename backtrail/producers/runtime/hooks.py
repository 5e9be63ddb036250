"""Puts the integrations' patches in place. A patch that does not fit is reported, in the log and in each run."""

import logging
import threading
from functools import cache, partial
from types import ModuleType

import wrapt

from backtrail.producers.integration import Integration, integrations
from backtrail.producers.runtime import uncaptured
from backtrail.producers.runtime.lifecycle import get_recorder
from backtrail.producers.runtime.process_recorder import Recorder

log = logging.getLogger("backtrail")
unsupported: list[str] = []  # the modules whose patches did not fit
_installed: set[str] = set()
_mutex = threading.RLock()


@cache
def install(disabled: frozenset[str]) -> None:
    """Patches are never taken out again, so this only ever adds to them."""
    with _mutex:
        if not _installed:
            uncaptured.install()
        for name in sorted(disabled - {integration.name for integration in integrations()}):
            log.warning("`disabled_integrations` names %r, and there is no such integration", name)
        for integration in integrations():
            if integration.name not in disabled and integration.name not in _installed:
                _installed.add(integration.name)
                for module in integration.patches:
                    wrapt.register_post_import_hook(partial(_apply, integration, module), module)


def prepare() -> Recorder | None:
    """Return this process's recorder, with the hooks in place; or None if recording is off."""
    recorder = get_recorder()
    if recorder:
        install(recorder.settings.not_captured)
    return recorder


def _apply(integration: Integration, name: str, module: ModuleType) -> None:
    try:
        integration.patches[name](module)
    except Exception as error:
        unsupported.append(name)
        log.warning("calls through %s are not captured: Backtrail supports %s (%r)", name, integration.versions, error)
