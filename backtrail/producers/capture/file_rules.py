"""Which files are recorded, and how: as an observation, as part of the release, by hash alone, or not at all."""

import csv
import io
import os
import re
import sysconfig
from fnmatch import fnmatch
from functools import cache, lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Final

from backtrail.common.peeking import peeking
from backtrail.producers.port.origins import is_importing, origin
from backtrail.producers.port.scope import process
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.redaction.secret_names import is_credential_name, is_secret_name
from backtrail.producers.release.environment import git
from backtrail.producers.release.manifest import data_files_in_use
from backtrail.producers.release.named_files import EDITED_BY_OWNERS

MAX_STORED_BYTES: Final = 8 * 1024**2
_MAX_HASHED_BYTES: Final = 512 * 1024**2
# An application's own files may lie in these folders too, so not all that is in them is the system's.
_MACHINES: Final = tuple(
    f"/{name}/" for name in ("proc", "sys", "dev", "etc", "run", "var/run", "usr/lib", "usr/share")
)
_SYSTEM: Final = re.compile(
    r"/(?:proc|sys|dev(?!/shm)|s?bin|lib\w*|usr/(?:local/)?(?:s?bin|lib\w*|include)|usr/X11\w*|nix/store|System|Library)(?:/|$)"
    r"|/var/lib/libuuid/|.*/openssl\.cnf$|/(?:usr/local/|private/)?etc/(?:\w+/)*mime\.types$"
    r"|/(?:usr/(?:local/)?share|var/cache)/(?:zoneinfo|locale|i18n|ca-certificates|fonts|fontconfig|mime|terminfo|misc|icu"
    r"|python[\w.]*|ssl|crypto-policies|file|dict|xml|X11|alsa|poppler|ghostscript|tesseract-ocr|tessdata|ImageMagick[\w-]*"
    r"|hunspell|enchant[\w-]*|git-core|glib-2\.0|publicsuffix|tabset|tcltk|vulkan|glvnd|drirc\.d)(?:/|$)"
    r"|/(?:private/)?etc/(?:ld\.so\.[\w.]+|localtime|timezone|ssl|pki|ca-certificates|crypto-policies|gnutls|fonts|terminfo"
    r"|inputrc|passwd|group|shells|hosts|hostname|machine-id|services|protocols|locale\.\w+|python[\w.]*"
    r"|magic(?:\.\w+)?|mailcap|papersize|xml|X11|alsa|pulse|OpenCL|vulkan|ImageMagick[\w-]*|alternatives|mtab|gss|networks"
    r"|(?:nsswitch|netsvc|svc|resolv|host|gai|krb5)\.conf|[\w-]+[-_](?:release|version))(?:/|$)"
)
_INSTALLED: Final = re.compile(
    r"/(?:site|dist)-packages(?:/|$)|\.(?:dist|egg)-info(?:/|$)|\.(?:so(?:\.\d+)*|dylib)$|/python\d+\.zip$"
)
_NOT_THE_AGENTS: Final = re.compile(r"/__pycache__/|/\.backtrail/")
_NAMES_OF_KEYS: Final = (
    r"\.env[^/]*|[^/]*\.env|_netrc|\.(?:netrc|pgpass|pypirc|npmrc|git-credentials)|id_(?:rsa|dsa|ecdsa|ed25519)[^/]*"
)
# Of the files whose names suggest a secret, these surely hold keys or a program's variables.
_KEYS: Final = re.compile(
    rf"(?i)/(?:{_NAMES_OF_KEYS}"
    r"|[^/]*\.(?:pem|crt|key|p12|pfx|jks|keystore)|(?:credentials|service[_-]account[^/]*)\.json|huggingface/token)$"
    r"|/(?:\.(?:ssh|aws|gnupg|kube|azure|docker)|run/secrets|gcloud)/"
)
_SECRET: Final = re.compile(
    rf"(?i)/(?:{_NAMES_OF_KEYS}"
    r"|[^/]*\.(?:pem|key|p12|pfx|jks|keystore|kdbx)|[^/]*(?:credential|secret|password)[^/]*"
    r"|(?:[^/]*[._-])?(?:token|api_?key|key)(?:\.\w+)?|service[_-]account[^/]*)$"
    r"|/(?:\.(?:ssh|aws|gnupg|kube|azure|docker|secrets)|secrets|gcloud)/"
)
_APPLICATIONS_KEYS: Final = re.compile(
    r"(?i)/\.?(?:[\w-]+[._-])?(?:(?:api_?)?keys?|tokens?|o?auth|secrets?|cred(?:ential)?s|hosts|cookies)"
    r"(?:\.(?:json|ya?ml|toml|ini|txt))?$"
)
_LOG_OR_CACHE: Final = re.compile(r"(?i)\.(?:log|lock)(?:\.[\w-]+)?$|(?:^|[/_.-])(?:caches?|logs|pycache)(?:[/_.-]|$)")
_STANDARD_LIBRARY: Final = os.path.join(sysconfig.get_path("stdlib"), "")
_SETTINGS_FILES: Final = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".json")
_SETTING: Final = re.compile(
    r"""(?m)((?:^|[{,])[ \t-]*["']?([\w.-]{1,80})["']?[ \t]*[:=][ \t]*)("[^"\n]+"|'[^'\n]+'|[^\s"'#{\[|>][^\n]*)"""
)


def is_the_systems(path: str) -> bool:
    """The operating system's own files, Python's, and installed packages. `path` is absolute, here and below."""
    return bool(_SYSTEM.match(path) or _INSTALLED.search(path)) or path.startswith(_STANDARD_LIBRARY)


def may_hold_secrets(path: str) -> bool:
    return path.startswith(_MACHINES) or bool(_SECRET.search(path))


def holds_keys(path: str) -> bool:
    return bool(_KEYS.search(path))


def may_hold_a_librarys_keys(path: str) -> bool:
    """Applications keep their keys under many more names, and often under none that redaction knows."""
    return holds_keys(path) or bool(_APPLICATIONS_KEYS.search(path))


def is_no_input(path: str) -> bool:
    """Whether a run records nothing at all of this file."""
    return is_the_systems(path) or bool(_NOT_THE_AGENTS.search(path))


def is_never_recorded(path: str) -> bool:
    """Whether this file's content is never stored."""
    return is_no_input(path) or may_hold_secrets(path)


def looks_like_settings(path: str) -> bool:
    """Whether a file is more likely something that the agent's owner edits than data that moves on by itself."""
    return bool(EDITED_BY_OWNERS.search(portable(path)))


def portable(path: str) -> str:
    """As it would be named on another machine: from the current folder, or else from the home folder."""
    try:
        here = [(os.getcwd(), ".")]
    except OSError:  # the current folder has been removed
        here = []
    for folder, name in (*here, (os.path.expanduser("~"), "~")):
        if path == folder or path.startswith(f"{folder}/"):
            return (name + path[len(folder) :]).removeprefix("./")
    return path


def is_hidden(path: str) -> bool:
    return any(part.startswith(".") and part != "." for part in portable(path).split("/"))


def is_a_log_or_a_cache(path: str) -> bool:
    """Whether a library that writes this is likely to do so for itself."""
    return is_hidden(path) or bool(_LOG_OR_CACHE.search(portable(path)))


def is_the_projects(path: str) -> bool:
    """Whether a library that reads this is likely to do so for the user. Its own caches lie elsewhere, or are hidden."""
    name = portable(path)
    return not (name.startswith(("/", "~")) or is_hidden(path) or name.endswith((".py", ".pyc")))


@lru_cache(maxsize=256)
def _repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


@lru_cache(maxsize=16)
def _tracked_in(repository: Path) -> frozenset[Path]:
    return frozenset(repository / os.fsdecode(name) for name in (git(repository, "ls-files", "-z") or b"").split(b"\0"))


def is_named_in_the_release(path: str) -> bool:
    """What an application's libraries read as they are imported is their own state, and no part of the release."""
    is_read_at_import = is_importing() and not (process.is_the_agent and origin().is_housekeeping)
    is_listed = any(fnmatch(portable(path), pattern) for pattern in process.release_files)
    return path in data_files_in_use or is_read_at_import or is_listed


def is_tracked(path: str) -> bool:
    """A repository that the agent only works on, away from the current folder, is its world and not its release."""
    try:
        repository = _repository_of(Path.cwd())
    except OSError:  # the current folder has been removed
        return False
    return repository is not None and Path(path) in _tracked_in(repository)


@cache
def _installation() -> tuple[str, ...]:
    return tuple({os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "scripts")})


def leads_to_the_installation(path: str) -> bool:
    """Resolving any module's path asks about each of these folders."""
    return any(folder.startswith(os.path.join(path, "")) for folder in _installation())


def fingerprint_of(path: str) -> str:
    """The SHA-256 of its content or, where that would hold the agent up, its size and time."""
    status = os.stat(path)
    if status.st_size > _MAX_HASHED_BYTES:
        return f"{status.st_size} bytes, changed at {status.st_mtime_ns}"
    with peeking(path) as file:
        return file_digest(file, "sha256").hexdigest()


def stamp_of(path: str) -> str:
    """Tells that a file is untouched, and gives nothing of its content away, as even a hash would."""
    status = os.stat(path)
    return f"{status.st_size} bytes, changed at {status.st_mtime_ns} and {status.st_ctime_ns}"


def _without_secret_columns(content: bytes, redactor: Redactor) -> bytes:
    """A table that has no such column is left byte for byte as it is."""
    text = content.decode("utf-8", "surrogateescape")
    header = text.partition("\n")[0]
    delimiter = max(",;\t|", key=header.count)
    names = (name.strip('"\ufeff \r') for name in header.split(delimiter))
    if not (secret := {at for at, name in enumerate(names) if len(name) <= 80 and is_credential_name(name)}):
        return content
    rows, out = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), io.StringIO()
    table = csv.writer(out, delimiter=delimiter, lineterminator="\r\n" if header.endswith("\r") else "\n")
    table.writerow(next(rows))
    for row in rows:
        table.writerow(
            redactor.placeholder(cell, "field") if cell and at in secret else cell for at, cell in enumerate(row)
        )
    return out.getvalue().encode("utf-8", "surrogateescape")


def without_secret_settings(path: str, content: bytes, redactor: Redactor) -> bytes:
    """In a table or a file of settings, a value is as secret as its name says, whatever it looks like."""

    def hidden(setting: re.Match[str]) -> str:
        start, name, value = setting.groups()
        if not is_secret_name(name) or value[:1] == "$" or re.match(r"(?:true|false|null|\d{1,5})\b", value):
            return setting[0]
        is_bare = value[0] not in "\"'" and not path.endswith((".yaml", ".yml", ".json"))
        placeholder = redactor.hide(value.strip("\"'"), "field")
        return start + (placeholder if is_bare else f'"{placeholder}"')

    if path.endswith((".csv", ".tsv")):
        return _without_secret_columns(content, redactor)
    if not path.endswith(_SETTINGS_FILES):
        return content
    return _SETTING.sub(hidden, content.decode("utf-8", "surrogateescape")).encode("utf-8", "surrogateescape")
