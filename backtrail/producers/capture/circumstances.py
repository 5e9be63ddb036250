"""What decides a call's consequences or its answer, and is not among its arguments: its folder, headers, options and files.

A recording stores these beside the call, and a replay works them out again. They play no part in matching, since they
can differ harmlessly from one machine to the next. But a gate does not call a run the same if they do.
"""

import os
import re
import stat
import threading
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

from backtrail.producers.capture.file_askers import has_temporary_files, is_own_temporary
from backtrail.producers.capture.file_rules import fingerprint_of, portable
from backtrail.producers.capture.own_variables import variables_given
from backtrail.producers.capture.tool_objects import code_handed_to
from backtrail.producers.capture.tool_variables import plain_data_in, variables_read_by
from backtrail.producers.port.gateway import Gateway, HttpRequest, ToolCall
from backtrail.producers.port.scope import entered
from backtrail.producers.redaction.secret_formats import RULES
from backtrail.producers.redaction.secret_names import (
    is_credential_header,
    is_credential_name,
    is_secret_header,
    is_secret_name,
)
from backtrail.producers.release.helpers import Reach, reach_of, set_up_for
from backtrail.producers.release.within_reach import code_within
from backtrail.schemas.keys import short_hash

HELPERS: Final = "helpers"
SET_UP: Final = "set-up"
WITHIN_REACH: Final = "code within reach"
NAMED_FILES: Final = "named files"
MCP_SERVER: Final = "command or variables of its MCP server"
DATABASE: Final = "database"
DATABASES_FOLDER: Final = "folder of its database"
SO_FAR: Final = "number of bytes written so far to "
EXACT_KEY: Final = "exact value of the header "  # which may be drawn, so that a difference says little by itself
_CONTEXTS: Final = "tools' contexts"
_MAX_VALUES: Final = 200  # of one call's arguments, among which paths are looked for
_MAX_FILES: Final = 100  # of one temporary folder
_ABSOLUTE_PATH: Final = re.compile(r"/[^\s'\";|&<>]+")
_PATTERN: Final = re.compile(r"/[^/*?\[{]*+[*?\[{].*")  # a shell's, which stands for the folder that it looks in
# Clients fill these in by themselves, and most of them anew for each request.
_CLIENTS_HEADER: Final = re.compile(
    r"^(?:accept-encoding|content-length|host$|connection$|expect$|te$|transfer-|baggage|x-stainless-|amz-sdk-|x-b3-|x-datadog-|sentry-)"
    r"|user-agent|trace|request-?id|correlation|invocation|nonce|date$|time(?:stamp|out|$)|retry|checksum|sha256|md5"
    r"|client(?:$|-(?:info|name|version|os|language|ver$))|telemetry"
)
_VERSION: Final = re.compile(r"[/\s\d].*")  # and all else that follows a client's name
_A_LIBRARYS: Final = re.compile(r"(?i)python|urllib|boto")
_IS_A_CHOSEN_TIME: Final = re.compile(r"until|expir|schedul|deliver|since|before|after|start|-end-|due")
_IS_AN_IDEMPOTENCY_KEY: Final = re.compile(r"idempoten|(?:paypal|repeatability)-request-id")
# Under any other name a UUID may well be a tenant's or an account's. So may one that is derived, as versions 3 and 5 are.
_NAMES_ONE_REQUEST: Final = re.compile(rf"{_IS_AN_IDEMPOTENCY_KEY.pattern}|dedup|message-?id|^x-ms-")
_DRAWN: Final = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}-[0-9a-f]{4}-[147][0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
# Of `subprocess.run`'s options, those that are among a call's arguments, or are compared in another way, or only name descriptors.
_OTHERWISE_COMPARED: Final = ("args", "input", "cwd", "env", "pass_fds")
_STREAMS: Final = ("stdin", "stdout", "stderr")


def _texts_in(arguments: Mapping[str, Any]) -> Iterator[str]:
    """Only plain containers are entered, since looking into any other object could run the agent's code."""
    values = list(arguments.values())
    for value in islice(values, _MAX_VALUES):  # the list grows
        if type(value) in (list, tuple, dict):
            values += islice(value.values() if isinstance(value, dict) else value, _MAX_VALUES)
        elif isinstance(value, str | Path) and len(text := str(value)) <= 4096:
            yield text


def _contents_of(path: str) -> str:
    """Of a file, or of the files in a folder."""
    inner = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    files = [path] if os.path.isfile(path) else sorted(filter(os.path.isfile, islice(inner, _MAX_FILES)))
    return short_hash(" ".join(sorted(map(fingerprint_of, files))))


def _temporary_files(run: Gateway, call: ToolCall) -> list[str]:
    """The contents of those that the call names. One that an earlier call named may hold what that call put there."""
    if not has_temporary_files():
        return []
    found = (path for text in _texts_in(call.arguments) for path in _ABSOLUTE_PATH.findall(text))
    named = [path for path in dict.fromkeys(_PATTERN.sub("", each) for each in found) if is_own_temporary(path)]
    new = [path for path in named if path not in run.memo.named_files]
    run.memo.named_files.update(new)
    if run.replay and call.effect:  # no call really writes there, so a gate can compare this with another replay
        run.memo.named_again += [_contents_of(path) for path in named if path not in new]
    return list(map(_contents_of, new)) if call.effect else []


def _written_so_far(run: Gateway) -> dict[str, int]:
    """What a tool or a program would find in each file that this thread still has open. The rest is in a buffer."""
    found: dict[str, int] = {}
    for file in list(run.memo.open_files.values()):
        with suppress(OSError, ValueError):  # it has just been closed
            found |= {SO_FAR + portable(file.path): file.size()} if file.thread == threading.get_ident() else {}
    return found


def _folder(run: Gateway) -> str:
    """Empty unless the run has left the folder in which it began."""
    with suppress(OSError):
        here = os.getcwd()
        if run.memo.first_folder not in ("", here):
            return "(temporary)" if is_own_temporary(here) else os.path.relpath(here, run.memo.first_folder)
    return ""


def _as_far_as_named(value: Any, reach: Reach) -> Any:
    """Of a whole state, only the members that the tool's code names."""
    data, names = plain_data_in(value, with_fields=True), reach.texts | reach.attributes
    return {name: item for name, item in data.items() if name in names} if isinstance(data, dict) else data


def circumstances_of(run: Gateway, call: ToolCall) -> dict[str, Any]:
    """Of a call that the agent makes outside any other. A value of None is not known, and is not compared."""
    found: dict[str, Any] = {}
    with entered(None), run.replay.comparing() if run.replay else nullcontext():
        if call.function is not None and (reach := reach_of(call.function, call.validator)):
            if call.name not in run.memo.described_tools:
                run.memo.described_tools.add(call.name)
                run.memo.loads_code_by_name |= reach.loads_code_by_name
                found |= {HELPERS: reach.version, **code_handed_to(call, reach)}
                found |= {WITHIN_REACH: within} if (within := code_within(reach)) else {}
                found |= {NAMED_FILES: list(reach.files)} if reach.files else {}
                # A replay lists every file, so that a statement which was removed is missed.
                if set_up := {
                    file: code for file, code in set_up_for(reach, call.context).items() if code or run.replay
                }:
                    found[SET_UP] = set_up
            for name, value in variables_read_by(call.function, call.holder, reach).items():
                found[f"value of {name}"] = value
            for name, value in call.injected.items():
                found[f"injected {name}"] = _as_far_as_named(value, reach)
        if call.context is not None and not run.memo.counts[_CONTEXTS]:  # later on, it holds what tools have put there
            run.memo.counts[_CONTEXTS] += 1
            found["context"] = plain_data_in(call.context, with_fields=True)
        elif call.context_is_its_own:
            found["context"] = plain_data_in({n: v for n, v in call.context.items() if type(v) not in (dict, list)})
        if call.role in ("tool", "program") and (files := _temporary_files(run, call)):
            found["temporary files"] = files
        if call.role in ("tool", "program"):
            found |= _written_so_far(run)
        return found | _its_own(run, call)


def circumstances_within_a_tool(run: Gateway, call: ToolCall) -> dict[str, Any]:
    """Those that do not depend on what the run has done so far, of which a replay repeats only a part."""
    with entered(None), run.replay.comparing() if run.replay else nullcontext():
        return _its_own(run, call)


def _its_own(run: Gateway, call: ToolCall) -> dict[str, Any]:
    found = dict(call.circumstances() if call.circumstances else {})
    if call.effect and call.role != "http" and (folder := _folder(run)):
        found["current folder"] = folder
    return found


def _may_be_drawn(header: str, value: str) -> bool:
    return bool(_NAMES_ONE_REQUEST.search(header) and _DRAWN.search(value))


def _as_compared(run: Gateway, header: str, value: str) -> str:
    """A drawn key is another in each run. But which requests share one decides how often the server acts."""
    if _may_be_drawn(header, value):
        run.memo.counts[slot := f"key {short_hash(value)}"] += 1
        return f"(drawn, and sent {run.memo.counts[slot]} times)"
    return "(drawn)" if "boundary=" in value else value


def is_chosen_header(header: str) -> bool:
    is_the_clients = _CLIENTS_HEADER.search(header) and not _IS_A_CHOSEN_TIME.search(header)
    return not (is_secret_header(header) or (is_the_clients and not _IS_AN_IDEMPOTENCY_KEY.search(header)))


def _may_name_a_thing(header: str) -> bool:
    """Such as `X-Tenant-Key` and `X-Auth-Role`, which are hidden all the same."""
    last_word = header.rpartition("-")[2]
    names_something_else = not (is_secret_header(last_word) or is_secret_name(header) or _CLIENTS_HEADER.search(header))
    return is_secret_header(header) and not is_credential_name(header) and (last_word == "key" or names_something_else)


def _trace_of(header: str, value: str) -> str | None:
    """Eight bits notice nearly every change, and would tell little of a weak secret. What looks like a real one gets none."""
    is_a_drawn_session = "session" in header and _DRAWN.search(value)  # which each process may draw for itself
    is_beyond_telling = is_a_drawn_session or RULES.is_worth_learning(value) or "[REDACTED:" in value
    return None if is_beyond_telling else short_hash(value)[:2]


def _is_the_host_of(url: str, host: str) -> bool:
    """Whichever of the two gives a port."""
    try:
        return urlsplit(f"//{host}").hostname == urlsplit(url).hostname
    except ValueError:
        return False


def of_a_request(run: Gateway, request: HttpRequest) -> dict[str, Any]:
    """The headers that the code chose, by their hashes: a header's value is never stored. A credential only has to be there."""
    headers = request.headers
    chosen = {f"header {n}": short_hash(_as_compared(run, n, value)) for n, value in headers if is_chosen_header(n)}
    chosen |= {f"header {n}": short_hash(v) for n, v in headers if n == "host" and not _is_the_host_of(request.url, v)}
    chosen |= {EXACT_KEY + n: short_hash(v) for n, v in headers if is_chosen_header(n) and _may_be_drawn(n, v)}
    clients = (_VERSION.sub("", value) for name, value in headers if name == "user-agent")
    chosen |= (
        {"header user-agent": short_hash(own)} if (own := next(filterfalse(_A_LIBRARYS.search, clients), "")) else {}
    )
    chosen |= {f"header {name}": "(given)" for name, _ in headers if is_credential_header(name) and name != "cookie"}
    return chosen | {f"header {n} (in part)": _trace_of(n, v) for n, v in headers if _may_name_a_thing(n)}


def _setting_of(option: str, value: Any) -> str:
    """A descriptor's number, a path and the seconds that are left of a deadline all differ from one run to the next."""
    if option in _STREAMS and not (type(value) is int and value < 0):
        return "(given)"
    return os.path.basename(str(value)) if type(value) in (bool, int, str) else "(given)"


def _options_of(options: Mapping[str, Any]) -> dict[str, str]:
    """Every option that is set, so that one which nobody thought of is compared too."""
    chosen = {name: value for name, value in options.items() if value is not None and value is not False}
    if chosen.pop("capture_output", None):
        chosen |= {"stdout": -1, "stderr": -1}  # `subprocess.PIPE`
    if chosen.pop("universal_newlines", None):
        chosen["text"] = True
    return {f"option {name}": _setting_of(name, v) for name, v in chosen.items() if name not in _OTHERWISE_COMPARED}


def of_a_program(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those of `subprocess.Popen` or `subprocess.run`."""
    found: dict[str, Any] = _options_of(options) | variables_given(options.get("env"))
    with suppress(OSError, ValueError, AttributeError):
        stdin: Any = options.get("stdin")
        source = stdin if isinstance(stdin, int) else stdin.fileno()
        if source > 2 and stat.S_ISREG(os.fstat(source).st_mode):
            found["standard input"] = fingerprint_of(f"/proc/self/fd/{source}")[:16]
    return found
