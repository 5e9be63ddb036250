-- Each table as it stands after the last migration. A replica can join a table only with the columns that the table
-- has now, so replicas are created from this file, and the migrations then find nothing to add to their tables.
-- A migration that changes a table changes this file too; tests/test_clickhouse.py compares the two.

CREATE TABLE IF NOT EXISTS run_rows (
    tenant LowCardinality(String),
    run_id String,
    version UInt64,
    state LowCardinality(String),
    erased Bool,
    agent LowCardinality(String),
    source LowCardinality(String),
    release LowCardinality(String),
    release_name LowCardinality(String),
    environment String,
    task_event String,
    tier UInt8,
    subjects Array(String),
    trace_id String,
    started_us Int64,
    ended_us Int64,
    events UInt64,
    ending LowCardinality(String),
    verdict LowCardinality(String),
    model_calls UInt64,
    tool_calls UInt64,
    side_effects UInt64,
    input_tokens UInt64,
    output_tokens UInt64,
    completeness Nullable(Float64),
    payloads UInt64,
    payloads_available UInt64,
    intact Bool DEFAULT true,
    missing Map(String, UInt64),
    findings Array(Tuple(id String, code String, severity String, detail String, remedy String, events Array(String))),
    session String,
    labels Map(String, String),
    folded_subjects Array(String),
    cost_usd Nullable(Float64),
    word_key LowCardinality(String),
    cost_unknown Array(String),
    has_behaviour Bool,
    tools_called Array(LowCardinality(String)),
    tools_failed Array(LowCardinality(String)),
    tools_refused Array(LowCardinality(String)),
    models Array(LowCardinality(String)),
    error LowCardinality(String),
    called_by Array(String),
    links Map(String, UInt32)
) ENGINE = ReplacingMergeTree(version) ORDER BY (run_id, tenant);

CREATE TABLE IF NOT EXISTS event_rows (
    tenant LowCardinality(String),
    run_id String,
    writer String,
    seq UInt64,
    hash String,
    version UInt64,
    kind LowCardinality(String),
    name String,
    time_us Int64,
    lane String,
    branch String,
    parent String,
    trace_id String,
    span_id String,
    shadowed Bool,
    body String CODEC(ZSTD),
    identities Array(String),
    edges Array(Tuple(String, String, Bool)),
    cost_usd Nullable(Float64),
    cost_source LowCardinality(String),
    cost_unknown String,
    billed String CODEC(ZSTD),
    INDEX by_identity identities TYPE bloom_filter GRANULARITY 1
) ENGINE = ReplacingMergeTree(version) ORDER BY (run_id, tenant, writer, seq, hash);

CREATE TABLE IF NOT EXISTS record_rows AS event_rows
ENGINE = ReplacingMergeTree(version) ORDER BY (kind, name, tenant, run_id, writer, seq, hash);

CREATE TABLE IF NOT EXISTS erased_rows (
    tenant LowCardinality(String),
    run_id String
) ENGINE = ReplacingMergeTree ORDER BY (run_id, tenant);

CREATE TABLE IF NOT EXISTS word_rows (
    tenant LowCardinality(String),
    run_id String,
    version UInt64,
    words Array(UInt32),
    INDEX by_word words TYPE bloom_filter(0.01) GRANULARITY 1
) ENGINE = ReplacingMergeTree(version) ORDER BY (run_id, tenant) SETTINGS index_granularity = 1024;
