"""Where judged evidence goes: blob stores, ClickHouse, compacted topics and alert receivers."""
