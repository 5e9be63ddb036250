"""Decides which programs are pointed at the relay, through which their model calls join the run."""

import os
from collections.abc import Mapping
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

from backtrail.common.relayed_variables import ORIGINALS
from backtrail.producers.capture.commands import SHELLS
from backtrail.producers.capture.own_servers import is_on_loopback
from backtrail.producers.port.gateway import Scope
from backtrail.producers.port.scope import process


class _Api(NamedTuple):
    variable: str
    key: str = ""  # the variable that shows that the program may call the default address
    default: str = ""


_APIS: Final = (
    _Api("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "https://api.anthropic.com"),
    _Api("OPENAI_BASE_URL", "OPENAI_API_KEY", "https://api.openai.com/v1"),
    _Api("OPENAI_API_BASE"),
    _Api("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "https://generativelanguage.googleapis.com"),
)
_PROXIES: Final = ("http_proxy", "https_proxy", "all_proxy")  # the relay could not repeat the program's use of one
_AUTHORITIES: Final = ("NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")  # files of trusted certificates


def with_models_relayed(scope: Scope, command: Any, given: Mapping[Any, Any] | None, *, is_a_driver: bool) -> Any:
    """The variables to start a program with. `scope` is the one inside its call.

    A shell is left alone, since it runs anything, tests with their own mocks included. So is a program that would
    call a provider's default address, unless the agent drives it over its pipes.
    """
    is_a_shell = not isinstance(command, list | tuple) or os.path.basename(os.fsdecode(command[0])) in SHELLS
    if is_a_shell or "program_models" not in process.integrations:
        return given
    variables = {
        os.fsdecode(name): os.fsdecode(value) for name, value in (os.environ if given is None else given).items()
    }
    servers = {
        api.variable: variables.get(api.variable) or (api.default if is_a_driver and variables.get(api.key) else "")
        for api in _APIS
    }
    servers = {name: url for name, url in servers.items() if url.startswith(("http://", "https://")) and "@" not in url}
    if any(name.lower() in _PROXIES and value for name, value in variables.items()):
        servers = {name: url for name, url in servers.items() if is_on_loopback(urlsplit(url).hostname)}
    if not servers:
        return given
    from backtrail.producers.capture.relayed_calls import relayed  # few programs need it

    trusted = tuple(filter(None, map(variables.get, _AUTHORITIES)))
    originals = " ".join(f"{name}={variables.get(name, '')}" for name in servers)
    return variables | {name: relayed(scope, url, trusted) for name, url in servers.items()} | {ORIGINALS: originals}
