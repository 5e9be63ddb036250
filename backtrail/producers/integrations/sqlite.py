"""SQLite, through the standard library."""

from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration


def _read_row(row: Any) -> Fields:
    """Each value stands under its column's name, where redaction's field rules look. Names can repeat."""
    return {"columns": [{name: value} for name, value in zip(row.keys(), row, strict=True)]}


def _make_row(sqlite3: Any, fields: Fields) -> Any:
    """A row takes its names from a cursor. They are quoted, and the database is in memory."""
    names, values = zip(*(pair for column in fields["columns"] for pair in column.items()), strict=True)
    columns = ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in names)
    connection = sqlite3.connect(":memory:")
    try:
        return sqlite3.Row(connection.execute(f"SELECT {columns}"), values)
    finally:
        connection.close()


INTEGRATION: Final = Integration(
    name="sqlite", versions="the standard library", forms={"sqlite3:Row": Form(_read_row, _make_row)}
)
