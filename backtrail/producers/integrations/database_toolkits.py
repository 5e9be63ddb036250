"""Toolkits and ORMs. They say what their caller says, so their statements are recorded as that caller's own."""

from typing import Final

from backtrail.producers.integration import Integration

INTEGRATION: Final = Integration(
    name="database_toolkits",
    versions="any",
    conduits=["sqlalchemy", "sqlmodel", "django.db", "peewee", "playhouse", "tortoise", "databases", "pandas.io.sql"],
)
