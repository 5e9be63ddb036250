-- Every table is idempotent under redelivery: its sort key holds nothing that differs between two deliveries, and the
-- row with the highest version, which counts distinct events, wins. Read them through the views, which use FINAL.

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
    findings Array(Tuple(id String, code String, severity String, detail String, remedy String, events Array(String)))
) ENGINE = ReplacingMergeTree(version) ORDER BY (run_id, tenant);

-- The hash is in the key, so that two events which claim one place both stay visible.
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
    INDEX by_identity identities TYPE bloom_filter GRANULARITY 1
) ENGINE = ReplacingMergeTree(version) ORDER BY (run_id, tenant, writer, seq, hash);

-- The events of records. `name` is the run or release that one is about.
CREATE TABLE IF NOT EXISTS record_rows AS event_rows
ENGINE = ReplacingMergeTree(version) ORDER BY (kind, name, tenant, run_id, writer, seq, hash);

-- Masks whatever a stale worker inserts for a run after its erasure.
CREATE TABLE IF NOT EXISTS erased_rows (
    tenant LowCardinality(String),
    run_id String
) ENGINE = ReplacingMergeTree ORDER BY (run_id, tenant);
