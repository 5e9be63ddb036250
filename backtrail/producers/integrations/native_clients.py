"""Clients that reach the world from native code, where no hook sees it. A run that uses one outside a tool says so."""

from functools import partial
from typing import Any, Final

from backtrail.producers.capture.uncaptured import report_use
from backtrail.producers.integration import Integration

# By module: the functions, and whether they read files, as a replay's sandbox lets them do.
_FUNCTIONS: Final = {
    "duckdb": (("connect", "sql", "execute", "query", "read_csv", "read_parquet", "read_json"), True),
    "pyarrow.parquet": (("read_table",), True),
    "pyarrow.csv": (("read_csv",), True),
    "polars": (("read_csv", "read_parquet", "read_json", "scan_csv", "scan_parquet"), True),
    "faiss": (("read_index",), True),
    "chromadb.api.models.Collection": (("Collection.query", "Collection.get"), True),
    "psycopg2": (("connect",), False),
    "pyodbc": (("connect",), False),
    "MySQLdb": (("connect",), False),
    "grpc._channel": (("_UnaryUnaryMultiCallable._prepare", "_UnaryStreamMultiCallable.__call__"), False),
}


def _patch(name: str, module: Any) -> None:
    paths, reads_files = _FUNCTIONS[name]
    for owner, _, function in (path.rpartition(".") for path in paths):
        holder = getattr(module, owner, None) if owner else module
        if hasattr(holder, function):
            report_use(holder, function, name.partition(".")[0], stops_a_replay=not reads_files)


INTEGRATION: Final = Integration(
    name="native_clients", versions="any", patches={name: partial(_patch, name) for name in _FUNCTIONS}
)
