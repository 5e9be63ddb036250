"""The ClickHouse client and its migrations."""
