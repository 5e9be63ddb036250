"""Settings, from `BACKTRAIL_*` variables over `backtrail.toml` over defaults."""

import getpass
import importlib
import json
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from backtrail.errors import InputError, LoadError
from backtrail.schemas.keys import NAME_PATTERN
from backtrail.setting_sources import DEFAULT_HOME, DEFAULT_MAX_SPOOL_MB, config_file


def _well_formed(url: str) -> str:
    try:
        _ = urlsplit(url).port
    except ValueError:  # its message can quote a password
        raise ValueError("its host or port is malformed; percent-encode any of /?#[] in a password") from None
    return url


Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Tier = Annotated[int, Field(ge=0, le=3)]
Url = Annotated[str, Field(pattern=r"^https?://[^/]"), AfterValidator(_well_formed)]
Dollars = Annotated[float, Field(ge=0, le=1e9)]
Role = Literal["metadata", "payloads", "ingest", "scores"]
_UNITS_OF_TIME = {1: "s|secs?|seconds?", 60: "m|mins?|minutes?", 3600: "h|hrs?|hours?", 24 * 3600: "d|days?"}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Route(_Section):
    """Where findings are sent. Empty `codes` and `tenants` match everything."""

    kind: Literal["alertmanager", "webhook", "slack"]
    url: Url
    secret: SecretStr | None = None
    codes: tuple[str, ...] = ()
    tenants: tuple[str, ...] = ()


class RetentionRule(_Section):
    after_days: float = Field(ge=0)
    tier: Tier
    tenant: Name | None = None


class Price(_Section):
    """What the models that match `model` cost at the hosts that match `host`. In both, * stands for any text.

    It gives rates, in dollars for a million tokens, or `sold_by`, or only what is `free`.
    """

    model: str = "*"
    host: str = "*"
    input: Dollars | None = None
    output: Dollars = 0
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    rates: dict[str, Dollars] = {}  # for other units, under genai-prices' names, such as input_audio_mtok
    terms: dict[str, str] = {}  # that these rates are for, such as a service tier; by default, the standard ones
    sold_by: str = ""  # the id of the list in genai-prices that applies, or "maker" for each model's own maker
    free: tuple[str, ...] = ()  # fields of the usage, and kinds of request, that add nothing to the bill

    @model_validator(mode="after")
    def _has_rates_or_a_list(self) -> "Price":
        has_rates = any(
            (self.input is not None, self.output, self.cached_input, self.cache_write, self.rates, self.terms)
        )
        if has_rates and self.sold_by:
            raise ValueError("a price gives either rates or `sold_by`, and not both")
        if self.input is None and (has_rates or not (self.sold_by or self.free)):
            raise ValueError("a price needs `input`, unless it gives only `sold_by` or `free`")
        return self


def _as_seconds(given: object) -> object:
    if isinstance(given, str) and (found := re.fullmatch(r"(\d++\.?\d*+) ?([a-z]+)", given.strip().lower())):
        for seconds, spellings in _UNITS_OF_TIME.items():
            if re.fullmatch(spellings, found[2]):
                return float(found[1]) * seconds
        raise ValueError('it is a number of seconds, or a time such as "30s", "5m", "1h" or "1d"')
    return given


class Monitor(_Section):
    """`watch` raises an alert for each row that the query returns, and resolves it when the row goes."""

    name: str = Field(min_length=1, max_length=100, pattern=r"^\S([^\x00-\x1f]*\S)?$")
    sql: str = Field(min_length=1)
    every: Annotated[float, BeforeValidator(_as_seconds), Field(ge=1, le=24 * 3600)] = 60

    @property
    def query(self) -> str:
        return self.sql.strip().rstrip(";")


class Token(_Section):
    name: Name
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    tenant: Name
    roles: tuple[Role, ...]


class Grant(_Section):
    """The members of the provider's group `name` have these roles in this tenant."""

    name: str = Field(min_length=1)
    tenant: Name = "default"
    roles: tuple[Role, ...] = Field(min_length=1)


class Oidc(_Section):
    issuer: Url
    client_id: str
    client_secret: SecretStr = Field(min_length=16)  # the key that signs the console's cookie is derived from it
    scopes: tuple[str, ...] = ("openid", "email", "profile")
    groups_claim: str = "groups"
    groups: tuple[Grant, ...] = Field(min_length=1)
    session_hours: float = Field(8, gt=0, le=24 * 30)


class Settings(_Section):
    home: Path = DEFAULT_HOME
    tenant: Name | None = None
    actor: str | None = None

    enabled: bool = True
    strict: bool = False
    tier: Tier = 3
    capture_ambient: bool = True
    disabled_integrations: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    release_files: tuple[str, ...] = ()
    effects: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    link_hosts: tuple[str, ...] = ("loopback", "cluster")
    max_spool_mb: int = Field(DEFAULT_MAX_SPOOL_MB, gt=0)
    flush_s: float = Field(3.0, ge=0)
    redact_fields: tuple[str, ...] = ()
    redact_env: tuple[str, ...] = ()
    redact_hook: str | None = None

    keys: Path | None = None
    signer: str | None = None
    fingerprint_key: SecretStr | None = None

    kafka: str | None = None
    kafka_options: dict[str, str | int | bool] = {}
    kafka_oauth: str | None = None
    schema_registry_url: Url | None = None
    topic_prefix: Name = "backtrail"
    tenant_topics: tuple[Name, ...] = ()
    partitions: int = Field(12, gt=0)
    events_retention_days: float = Field(7, gt=0)
    s3_url: Url | None = None
    s3_bucket: str = "backtrail"
    s3_region: str | None = None
    s3_access_key: str | None = None
    s3_secret_key: SecretStr | None = None
    clickhouse_url: Url | None = None
    clickhouse_database: str = Field("backtrail", pattern=r"^[A-Za-z_]\w{0,127}$")
    clickhouse_replicas: tuple[Url, ...] = ()
    ca_file: Path | None = None

    invariants: tuple[str, ...] = ()
    prices: tuple[Price, ...] = ()
    store_source: bool = True
    search_index: bool = True
    memory_mb: int = Field(512, ge=8)
    idle_s: float = Field(900, gt=0)
    archive_after_s: float = Field(300, gt=0)
    session_timeout_s: float = Field(30, gt=0)

    evaluators: tuple[str, ...] = ()
    built_in_evaluators: bool = True
    monitors: tuple[Monitor, ...] = ()
    drift_every_s: float = Field(300, ge=0)

    alerts: tuple[Route, ...] = ()
    alert_interval_s: float = Field(300, ge=0)
    console_url: Url | None = None
    console_hosts: tuple[str, ...] = ()
    tokens: tuple[Token, ...] = ()
    oidc: Oidc | None = None
    retention: tuple[RetentionRule, ...] = ()

    @model_validator(mode="after")
    def _has_distinct_monitors(self) -> "Settings":
        if len({monitor.name for monitor in self.monitors}) < len(self.monitors):
            raise ValueError("two monitors have the same name")
        return self

    @model_validator(mode="after")
    def _has_an_address_to_return_to(self) -> "Settings":
        if self.oidc and not self.console_url:
            raise ValueError("`oidc` needs `console_url`, to which the provider sends people back")
        return self

    @property
    def needs_signing_in(self) -> bool:
        return bool(self.tokens or self.oidc)

    @property
    def keys_folder(self) -> Path:
        return self.keys or self.home / "keys"

    @property
    def spool_folder(self) -> Path:
        return self.home / "spool"

    @property
    def gate_answers_folder(self) -> Path:
        return self.home / "gate-answers"

    @cached_property
    def not_captured(self) -> frozenset[str]:
        """The names of the integrations that are switched off."""
        return frozenset((*self.disabled_integrations, *([] if self.capture_ambient else ["ambient", "library_reads"])))

    @property
    def own_tenant(self) -> str:
        return self.tenant or "default"

    @property
    def own_actor(self) -> str:
        try:
            return self.actor or getpass.getuser()
        except (KeyError, OSError):
            return f"uid {os.getuid()}"


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Read the settings. Relative paths are fixed now, so a later `chdir` cannot move the data."""
    path = config_file(environ)
    given: dict[str, Any] = {}
    try:
        if path:
            given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the settings in {path}: {error}") from None
    for name, field in Settings.model_fields.items():
        if text := environ.get(f"BACKTRAIL_{name.upper()}"):
            given[name] = _parse(name, text, dict if name == "oidc" else get_origin(field.annotation))
    if (secret := environ.get("BACKTRAIL_OIDC_CLIENT_SECRET")) and isinstance(given.get("oidc"), dict):
        given["oidc"]["client_secret"] = secret
    try:
        settings = Settings(**given)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise InputError(f"bad setting in {path or 'backtrail.toml'} or a BACKTRAIL_* variable: {problems}") from None
    paths = {name: value.expanduser().absolute() for name, value in settings if isinstance(value, Path)}
    return settings.model_copy(update=paths)


def _parse(name: str, text: str, container: object) -> object:
    if container is tuple and not text.lstrip().startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    if container in (tuple, dict):
        try:
            return json.loads(text)
        except ValueError as error:
            raise InputError(f"BACKTRAIL_{name.upper()} must be JSON: {error}") from None
    return text


def load_object(spec: str) -> Any:
    """Import `MODULE:NAME`, looking in the current directory too. Only operators supply `spec`, never a recording."""
    module_name, _, path = spec.partition(":")
    if not module_name or not path:
        raise LoadError(f"{spec!r} is not of the form MODULE:FUNCTION")
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module_name.removesuffix(".py").replace("/", "."))
        for attribute in path.split("."):
            found = getattr(found, attribute)
    except Exception as error:
        raise LoadError(f"cannot load {spec}: {type(error).__name__}: {error}") from error
    return found
