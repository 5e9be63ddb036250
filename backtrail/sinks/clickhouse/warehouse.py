"""ClickHouse, on a server or in process (chDB), through one client and one set of migrations."""

import errno
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit
from uuid import uuid4

import orjson

from backtrail.common.disks import disk_error, likely_refusal
from backtrail.errors import DiskError, InputError, MissingExtraError, ServiceError
from backtrail.schemas.keys import StreamKey
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.replicas import Quorum, QuorumError, current_tables, on_server, replicated
from backtrail.sinks.clickhouse.vetting import Catalogue, check_text, check_tree

Row = dict[str, Any]

TABLES: Final = ("run_rows", "event_rows", "record_rows", "erased_rows", "word_rows")
_PURGED: Final = (("event_rows", ""), ("record_rows", ""), ("word_rows", ""), ("run_rows", " AND NOT erased"))
AMONG: Final = "run_id IN %(ids)s AND concat(tenant, '/', run_id) IN %(names)s"
MIGRATIONS_TABLE: Final = (
    "CREATE TABLE IF NOT EXISTS migrations (name String) ENGINE = ReplacingMergeTree ORDER BY name"
)
MAX_RESULT_BYTES: Final = 1024**3
# The metrics, over rows of `_quality`. Dividing by nullIf makes a rate with no data null, never 100%.
RATES: Final = """
    sum(is_run) AS runs,
    countIf(status != '') AS replays,
    round(avg(completeness), 6) AS manifest_completeness,
    sum(payloads_available) / nullIf(sum(payloads), 0) AS artifact_availability_rate,
    sum(is_intact) / nullIf(runs, 0) AS hash_verification_rate,
    countIf(status = 'FULL_REPLAY' AND NOT is_diverged)
        / nullIf(countIf(status IN ('FULL_REPLAY', 'PARTIAL_REPLAY', 'REPLAY_INCOMPLETE')), 0) AS full_replay_success_rate,
    countIf(status = 'PARTIAL_REPLAY') / nullIf(replays, 0) AS partial_replay_rate,
    countIf(missing > 0) / nullIf(replays, 0) AS missing_artifact_rate,
    avg(is_sensitive) AS schedule_sensitivity_rate,
    countIf(status = 'COUNTERFACTUAL_REPLAY' AND calls_unknown = 0)
        / nullIf(countIf(status = 'COUNTERFACTUAL_REPLAY'), 0) AS counterfactual_coverage,
    sum(verdicts_agreed) / nullIf(sum(verdicts), 0) AS verifier_replay_agreement,
    round(avg(cpu_ms), 3) AS replay_cost_cpu_ms,
    sum(live_tokens) / nullIf(replays, 0) AS replay_cost_tokens,
    round(avg(latency_ms), 3) AS replay_latency_ms
"""
_VETTED: Final = {"max_execution_time": 30, "max_memory_usage": 2 * 1024**3, "max_result_bytes": 32 * 1024**2}
# Otherwise a condition could be tried on another tenant's row first, and quote that row's value in an error.
_AFTER_THE_TENANTS_FILTER: Final = {
    "query_plan_filter_push_down": 0,
    "query_plan_merge_filters": 0,
    "enable_optimize_predicate_expression": 0,
}
_QUOTING: Final = "output_format_json_quote_64bit_integers"
_JSON: Final = {_QUOTING: 0, "output_format_json_validate_utf8": 1}
# Error codes that a retry can cure: too many parts or queries, memory, timeouts, read-only replicas, lost sessions.
_TRANSIENT: Final = frozenset((159, 202, 209, 210, 241, 242, 243, 252, 394, 999))
_UNKNOWN_TABLE, _UNKNOWN_DATABASE = 60, 81
_NO_QUORUM: Final = frozenset((285, 286, 319))  # too few live replicas, or an insert that they did not confirm in time
# ClickHouse drops a block that repeats an earlier one, but among rows of one version the last must count. The second
# setting came with 26.2, and overrides the first.
_KEEP_REPEATS: Final = {"insert_deduplicate": "0", "deduplicate_insert": "disable"}


def migrations() -> list[tuple[str, list[str]]]:
    folder = files(__package__).joinpath("migrations")
    scripts = sorted(
        (path.name, path.read_text(encoding="utf-8")) for path in folder.iterdir() if path.name.endswith(".sql")
    )
    return [(name, [s for s in text.replace("$RATES", RATES).split(";\n") if s.strip()]) for name, text in scripts]


def _check_chdb_fits() -> None:
    """chDB's wheel installs on any Python, and aborts the process on a Python for which it has no library."""
    spec, version = find_spec("chdb"), "{}.{}".format(*sys.version_info)
    libraries = list(Path(spec.origin).parent.glob("libpybind11nonlimitedapi_chdb_*")) if spec and spec.origin else []
    if libraries and not any(path.stem.endswith(f"_{version}") for path in libraries):
        raise InputError(f"SQL needs chDB, and this one does not run on Python {version}; use an earlier Python")


class Warehouse:
    def __init__(self, settings: Settings, local_folder: Path | None = None, *, quorum: Quorum | None = None) -> None:
        """A writer that reconnects passes the same `quorum` each time, which remembers that a replica is away."""
        self.database = settings.clickhouse_database
        try:
            import clickhouse_connect
            import urllib3

            if local_folder:
                _check_chdb_fits()
                import chdb  # noqa: F401
        except ImportError:
            raise MissingExtraError("local" if local_folder else "pipeline", "SQL") from None
        options: dict[str, Any]
        if local_folder:
            self.place, options = str(local_folder), {"interface": "chdb", "path": str(local_folder)}
        elif settings.clickhouse_url:
            address = urlsplit(settings.clickhouse_url)
            self.place = address.netloc.rpartition("@")[2]
            options = {
                "dsn": settings.clickhouse_url,
                "interface": address.scheme,
                "connect_timeout": 3,
                "send_receive_timeout": 120,
                "autogenerate_session_id": False,
                "query_retries": 0,
            }
            if settings.ca_file and address.scheme == "https":
                from backtrail.common.tls import tls_context  # ssl is slow to import

                options["pool_mgr"] = urllib3.PoolManager(ssl_context=tls_context(settings.ca_file))
        else:
            raise InputError("the fleet deployment needs ClickHouse; set BACKTRAIL_CLICKHOUSE_URL")
        self._local_folder, self._settings, self._selected = local_folder, settings, False
        self._replicas = () if local_folder else tuple(dict.fromkeys(settings.clickhouse_replicas))
        self._quorum = quorum or Quorum(settings.model_copy(update={"clickhouse_replicas": self._replicas}))
        with self._discarding_a_broken_folder(), self._translated():
            self._client = clickhouse_connect.get_client(**options)

    @contextmanager
    def _discarding_a_broken_folder(self) -> Iterator[None]:
        """A full disk can leave chDB with an empty definition of a table, after which its folder never opens again.

        The folder holds only copies of what the bundles hold, so the next command makes it anew.
        """
        try:
            yield
        except ServiceError as error:
            if self._local_folder is None:
                raise
            shutil.rmtree(self._local_folder, ignore_errors=True)
            if isinstance(error, DiskError):
                raise
            raise ServiceError(f"{error}; the next command makes that folder anew from the bundles") from None

    @contextmanager
    def _translated(self, users_sql: bool = False) -> Iterator[None]:
        from clickhouse_connect.driver.exceptions import Error, OperationalError

        try:
            yield
        except Error as error:
            code, text = getattr(error, "code", None), _server_message(str(error))
            is_users_fault = users_sql and code not in _TRANSIENT and code != _UNKNOWN_DATABASE
            refusal = likely_refusal(self._local_folder) if self._local_folder else None
            if refusal in (errno.ENOSPC, errno.EROFS) and not is_users_fault:  # chDB reports these in many ways
                raise disk_error(self.place, refusal) from None
            if code is None and isinstance(error, OperationalError):
                raise ServiceError(f"ClickHouse at {self.place} cannot be reached") from None
            if code in _NO_QUORUM:
                raise QuorumError(f"ClickHouse at {self.place} has too few replicas: {text}") from None
            if is_users_fault:
                raise InputError(f"ClickHouse refused the query: {text}") from None
            remedy = "; run `backtrail init`" if code in (_UNKNOWN_TABLE, _UNKNOWN_DATABASE) else ""
            raise ServiceError(f"ClickHouse at {self.place} failed: {text}{remedy}") from None

    def _select_database(self) -> None:
        if not self._selected:
            self._client.database = self.database
            if self._local_folder:
                self._client.command(f"USE {self.database}")
            self._selected = True

    def close(self) -> None:
        self._client.close()

    def pending_migrations(self) -> list[tuple[str, list[str]]]:
        """The migrations that this server lacks. Each replica keeps its own list, since views are not replicated."""
        with self._discarding_a_broken_folder(), self._translated():
            exists = self._client.command(f"EXISTS TABLE {self.database}.migrations", use_database=False)
            applied = {row["name"] for row in self.query("SELECT name FROM migrations")} if exists else set()
        return [(name, statements) for name, statements in migrations() if name not in applied]

    def migrate(self) -> list[str]:
        """Each statement is idempotent, so a migration that was interrupted, or raced, is simply run again."""
        with ExitStack() as connections:
            replicas = [
                connections.enter_context(closing(Warehouse(on_server(self._settings, url)))) for url in self._replicas
            ]
            # A new replica can join only tables that are up to date, so the replicas that have tables go first.
            for replica in sorted(replicas, key=Warehouse._count_tables, reverse=True):
                replica._migrate_this_server()
        with self._discarding_a_broken_folder():
            return self._migrate_this_server()

    def _count_tables(self) -> int:
        sql = "SELECT count() FROM system.tables WHERE database = %(database)s"
        with self._translated():
            return int(str(self._client.command(sql, {"database": self.database}, use_database=False)))

    def _migrate_this_server(self) -> list[str]:
        pending = self.pending_migrations()
        if pending:
            with self._translated():
                if not self._client.command(f"EXISTS DATABASE {self.database}", use_database=False):
                    self._client.command(f"CREATE DATABASE IF NOT EXISTS {self.database}", use_database=False)
            self.command(MIGRATIONS_TABLE)
            for statement in current_tables() if self._replicas else ():
                self.command(replicated(statement, self.database))
        for name, statements in pending:
            for statement in statements:
                self._apply(statement)
            self.insert("migrations", [{"name": name}])
        return [name for name, _ in pending]

    def _apply(self, statement: str) -> None:
        if not self._replicas:
            self.command(statement)
            return
        with self._translated():
            # A replica refuses an ALTER until it has applied the last one, so each ALTER waits for every replica.
            self._client.command(replicated(statement, self.database), settings={"alter_sync": 2})

    def drop(self) -> None:
        with self._translated():
            self._client.command(f"DROP DATABASE IF EXISTS {self.database} SYNC", use_database=False)
        self._selected = False

    def command(self, sql: str, parameters: Mapping[str, Any] | None = None) -> None:
        with self._translated():
            self._select_database()
            self._client.command(sql, parameters=dict(parameters) if parameters else None)

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        if not rows:
            return
        block = orjson.dumps(rows)  # JSONEachRow takes an array too

        def send(quorum_settings: Mapping[str, Any]) -> None:
            # An asynchronous insert would be acknowledged, and its offsets committed, before it is stored.
            settings = {"async_insert": 0, "input_format_skip_unknown_fields": 0, **self._keeping_repeats()}
            with self._translated():
                self._select_database()
                self._client.raw_insert(
                    f"{self.database}.{table}",
                    insert_block=block,
                    fmt="JSONEachRow",
                    settings={**settings, **quorum_settings},
                )

        self._quorum.insert(send)

    def _keeping_repeats(self) -> dict[str, str]:
        """Sent to every server, since ClickHouse Cloud and Replicated databases replicate plain tables by themselves."""
        known = {name: value for name, value in _KEEP_REPEATS.items() if name in self._client.server_settings}
        if any(map(self._is_fixed, known)):
            return {"insert_deduplication_token": uuid4().hex}  # blocks with different tokens never count as repeats
        return known

    def write(self, runs: Sequence[Row], events: Sequence[Row]) -> None:
        """Events go first, so that a run is never listed before its graph can be read."""
        self.insert("erased_rows", [{"tenant": r["tenant"], "run_id": r["run_id"]} for r in runs if r.get("erased")])
        self.insert("event_rows", [row for row in events if ":" not in row["run_id"]])
        self.insert("record_rows", [row for row in events if ":" in row["run_id"]])
        self.insert("run_rows", [r for r in runs if ":" not in r["run_id"] or r["findings"] or r.get("erased")])

    def query(self, sql: str, **parameters: Any) -> list[Row]:
        return self._query(sql, parameters, _JSON, users_sql=False)

    def vetted_query(self, sql: str, tenant: str | None, *, limit: int, offset: int = 0) -> list[Row]:
        """As `users_query`, for someone who is not trusted: the query can read only the views."""
        asking = "SELECT formatQuerySingleLine({sql:String}) AS sql"  # which parses it whole, and runs none of it
        sql = self._query(asking, {"sql": sql.strip().rstrip(";")}, _JSON, users_sql=True)[0]["sql"]
        if not sql.lstrip("(").startswith(("SELECT ", "WITH ")):
            raise InputError("the query may only be a SELECT; `SELECT * FROM runs LIMIT 1` shows a view's columns")
        check_text(sql)
        tree = self._query(f"SELECT explain FROM (EXPLAIN AST SELECT * FROM ({sql}))", {}, _JSON, users_sql=True)
        tables = self.query("SELECT name, engine FROM system.tables WHERE database = {name:String}", name=self.database)
        views = {row["name"] for row in tables if row["engine"] == "View" and not row["name"].startswith("_")}
        databases = {"system", self.database, *(row["name"] for row in self.query("SELECT name FROM system.databases"))}
        check_tree([row["explain"] for row in tree], Catalogue(views, {r["name"] for r in tables} - views, databases))
        wanted = _VETTED | (_AFTER_THE_TENANTS_FILTER if tenant else {})
        settings = {name: value for name, value in wanted.items() if name in self._client.server_settings}
        return self.users_query(f"SELECT * FROM ({sql}) LIMIT {limit:d} OFFSET {offset:d}", tenant, limits=settings)

    def users_query(
        self, sql: str, tenant: str | None = None, *, max_seconds: int = 0, limits: Mapping[str, int] | None = None
    ) -> list[Row]:
        """The user's SQL is wrapped as a subquery, which can only read."""
        settings: dict[str, Any] = {**_JSON, "max_result_bytes": MAX_RESULT_BYTES, **(limits or {})}
        settings |= {"max_execution_time": max_seconds} if max_seconds else {}
        if tenant and self._is_fixed("additional_table_filters"):
            if self.query("SELECT 1 FROM run_rows WHERE tenant != {tenant:String} LIMIT 1", tenant=tenant):
                raise InputError(
                    "a read-only user can be held to one tenant only by row policies; `backtrail keys tenant` writes them"
                )
        elif tenant:
            filters = (f"'{self.database}.{table}': 'tenant = \\'{tenant}\\''" for table in TABLES)
            settings["additional_table_filters"] = f"{{{', '.join(filters)}}}"
        sql = sql.strip().rstrip(";")
        if not sql.lower().startswith(("show ", "describe ", "desc ", "explain ")) or ";" in sql:
            sql = f"SELECT * FROM (\n{sql}\n)"
        return self._query(sql, {}, settings, users_sql=True)

    def _is_fixed(self, setting: str) -> bool:
        """Whether this ClickHouse user is barred from changing the setting, as one with `readonly = 1` is from all."""
        described = self._client.server_settings.get(setting)
        return bool(described and described.readonly)

    def _query(self, sql: str, parameters: dict[str, Any], settings: Mapping[str, Any], users_sql: bool) -> list[Row]:
        with self._translated(users_sql):
            self._select_database()
            allowed = {name: value for name, value in settings.items() if not self._is_fixed(name)}
            if _QUOTING not in allowed and self._client.server_settings[_QUOTING].value != "0":
                raise InputError(f"this ClickHouse user may change no setting, so its profile needs {_QUOTING} = 0")
            data = self._client.raw_query(sql, parameters or None, allowed, fmt="JSONEachRow")
        return [orjson.loads(line) for line in data.splitlines()]

    def erased_among(self, keys: Sequence[StreamKey]) -> set[StreamKey]:
        sql = f"SELECT tenant, run_id FROM erased_rows WHERE {AMONG}"
        return {StreamKey(**row) for parameters in in_batches(keys) for row in self.query(sql, **parameters)}

    def unpurged(self) -> list[StreamKey]:
        """Erased streams that still have rows, because a stale worker wrote them or a purge failed."""
        erased = "(run_id, tenant) IN (SELECT run_id, tenant FROM erased_rows)"
        each = (f"SELECT DISTINCT tenant, run_id FROM {table} WHERE {erased}{more}" for table, more in _PURGED)
        return [StreamKey(**row) for sql in each for row in self.query(sql)]

    def purge(self, keys: Sequence[StreamKey]) -> None:
        """Rewrite the parts that hold these runs' rows. A lightweight DELETE would only mask them until a merge."""
        for parameters in in_batches(keys):
            for table, more in _PURGED:
                self.command(f"ALTER TABLE {table} DELETE WHERE {AMONG}{more} SETTINGS mutations_sync = 2", parameters)

    def unused_parts(self) -> list[Path]:
        """The folders of chDB's parts that newer ones have replaced. No part is merged from now until it is closed."""
        self.command("SYSTEM STOP MERGES")
        ours = "database = currentDatabase()"
        tables = self.query(f"SELECT arrayJoin(data_paths) AS path FROM system.tables WHERE {ours}")
        active = {Path(row["path"]) for row in self.query(f"SELECT path FROM system.parts WHERE active AND {ours}")}
        folders = (each for table in tables for each in Path(table["path"]).iterdir() if each.is_dir())
        return [folder for folder in folders if folder not in active and folder.name != "detached"]

    def forget_words(self, keys: Sequence[StreamKey]) -> None:
        """A newer row would only hide the words of a lowered run until a merge."""
        for parameters in in_batches(keys):
            self.command(f"ALTER TABLE word_rows DELETE WHERE {AMONG} SETTINGS mutations_sync = 2", parameters)


def in_batches(keys: Sequence[StreamKey]) -> Iterator[dict[str, Any]]:
    """Parameters for `AMONG`. The client puts them in the query's text, which may be 256 KB; a URL may be much less."""
    for start in range(0, len(keys), 300):
        batch = keys[start : start + 300]
        yield {"ids": [key.run_id for key in batch], "names": list(map(str, batch))}


def _server_message(text: str) -> str:
    message = text.rpartition("DB::Exception: ")[2].partition("(version ")[0]
    return " ".join(message.partition("Expected one of:")[0].split())[:500]


def row_policies(database: str, tenant: str) -> str:
    """A role for one tenant.

    Once a table has a policy, other users need one too, or they see no rows or all of them.
    """
    role = f"`backtrail_{tenant}`"
    policies = (
        f"CREATE ROW POLICY OR REPLACE {role} ON {database}.{table} FOR SELECT USING tenant = '{tenant}' TO {role};"
        for table in TABLES
    )
    return "\n".join((f"CREATE ROLE IF NOT EXISTS {role};", *policies, f"GRANT SELECT ON {database}.* TO {role};"))
