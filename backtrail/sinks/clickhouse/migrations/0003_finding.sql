-- Sessions, labels, scores, cost and search. Runs that are already stored gain cost and search by a rebuild.

ALTER TABLE run_rows
    ADD COLUMN IF NOT EXISTS session String,
    ADD COLUMN IF NOT EXISTS labels Map(String, String),
    ADD COLUMN IF NOT EXISTS folded_subjects Array(String),
    ADD COLUMN IF NOT EXISTS cost_usd Nullable(Float64),
    ADD COLUMN IF NOT EXISTS word_key LowCardinality(String);

ALTER TABLE event_rows ADD COLUMN IF NOT EXISTS cost_usd Nullable(Float64);

ALTER TABLE record_rows ADD COLUMN IF NOT EXISTS cost_usd Nullable(Float64);

-- Keyed hashes of each run's words. It is read without FINAL: an older row can only add a candidate.
CREATE TABLE IF NOT EXISTS word_rows (
    tenant LowCardinality(String),
    run_id String,
    version UInt64,
    words Array(UInt32),
    INDEX by_word words TYPE bloom_filter(0.01) GRANULARITY 1
) ENGINE = ReplacingMergeTree(version) ORDER BY (run_id, tenant) SETTINGS index_granularity = 1024;

CREATE OR REPLACE VIEW runs AS
SELECT r.tenant AS tenant, r.run_id AS run_id, state, erased, agent, source, release, release_name, environment, tier,
       fromUnixTimestamp64Micro(started_us, 'UTC') AS started, fromUnixTimestamp64Micro(ended_us, 'UTC') AS ended,
       events, ending, verdict, model_calls, tool_calls, side_effects, input_tokens, output_tokens, completeness,
       payloads, if(a.rechecked, least(r.payloads_available, a.found), r.payloads_available) AS payloads_available,
       toBool(r.intact AND NOT a.altered) AS intact,
       arrayUniq(arrayConcat(arrayFilter((i, s) -> s = 'violation', r.findings.id, r.findings.severity), a.violated)) AS violations,
       arraySort(arrayDistinct(arrayConcat(r.findings.code, a.all_codes))) AS codes, missing, subjects, trace_id,
       session, labels, cost_usd
FROM run_rows AS r FINAL
LEFT JOIN (
    SELECT tenant, run_id, max(scope = 'store') AS rechecked, minIf(available, scope = 'store') AS found,
           max(NOT intact) AS altered, groupArrayArray(codes) AS all_codes,
           groupArrayArray(arrayFilter((i, s) -> s = 'violation', ids, severities)) AS violated
    FROM _audits WHERE notEmpty(ids) GROUP BY tenant, run_id
) AS a ON a.tenant = r.tenant AND a.run_id = r.run_id
WHERE position(r.run_id, ':') = 0;

CREATE OR REPLACE VIEW model_calls AS
SELECT tenant, run_id, concat(writer, ':', toString(seq)) AS event_id, fromUnixTimestamp64Micro(time_us, 'UTC') AS time,
       name AS model, JSONExtractString(body, 'provider') AS provider,
       JSONExtractString(body, 'revision') AS revision, JSONExtractString(body, 'ending') AS ending,
       JSONExtractInt(body, 'status') AS status, JSONExtractInt(body, 'attempt') AS attempt,
       JSONExtract(body, 'input_tokens', 'Nullable(Int64)') AS input_tokens,
       JSONExtract(body, 'output_tokens', 'Nullable(Int64)') AS output_tokens,
       JSONExtractInt(body, 'latency_us') / 1000 AS latency_ms,
       JSONExtract(body, 'temperature', 'Nullable(Float64)') AS temperature,
       JSONExtractString(body, 'finish_reason') AS finish_reason,
       JSONExtract(body, 'tool_calls', 'Array(String)') AS tool_calls,
       JSONExtractString(body, 'system_sha256') AS system_sha256, JSONExtractString(body, 'tools_sha256') AS tools_sha256,
       cost_usd, JSONExtract(body, 'cached_tokens', 'Nullable(Int64)') AS cached_tokens,
       JSONExtract(body, 'reasoning_tokens', 'Nullable(Int64)') AS reasoning_tokens
FROM event_rows FINAL
WHERE kind = 'MODEL_OUTPUT' AND NOT shadowed AND (run_id, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows);

-- A call's two events are grouped, not joined, so that a filter on the run reaches both.
CREATE OR REPLACE VIEW tool_calls AS
SELECT tenant, run_id, event_id, anyIf(at, is_start) AS time, anyIf(called, is_start) AS name,
       anyIf(JSONExtractString(body, 'role'), is_start) AS role, anyIf(JSONExtractString(body, 'version'), is_start) AS version,
       max(JSONExtractString(body, 'effect')) AS effect, anyIf(JSONExtractString(body, 'ending'), NOT is_start) AS ending,
       anyIfOrNull(JSONExtractInt(body, 'latency_us') / 1000, NOT is_start) AS latency_ms, anyIf(inside, is_start) AS parent
FROM (
    SELECT tenant, run_id, kind = 'TOOL_ACTION' AS is_start, name AS called, parent AS inside, body,
           if(is_start, concat(writer, ':', toString(seq)), edges[1].2) AS event_id,
           fromUnixTimestamp64Micro(time_us, 'UTC') AS at
    FROM event_rows FINAL
    WHERE (is_start OR (kind IN ('OBSERVATION', 'SIDE_EFFECT') AND NOT edges[1].3)) AND NOT shadowed
      AND (run_id, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows)
)
GROUP BY tenant, run_id, event_id
HAVING max(is_start AND NOT JSONExtractBool(body, 'incidental'));

CREATE OR REPLACE VIEW scores AS
SELECT tenant, run_id, argMax(spelled, (at, record_id)) AS name, argMax(given, (at, record_id)) AS value, author, step,
       max(at) AS time
FROM (
    SELECT tenant, name AS run_id, record_id, time AS at, JSONExtractString(body, 'score') AS spelled,
           JSONExtractFloat(body, 'value') AS given, JSONExtractString(body, 'author') AS author,
           JSONExtract(body, 'step', 'Nullable(Int64)') AS step
    FROM _records
    WHERE kind = 'SCORE' AND (name, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows)
)
GROUP BY tenant, run_id, lowerUTF8(spelled), author, step;

CREATE OR REPLACE VIEW sessions AS
SELECT tenant, session, count() AS runs, min(r.started) AS started, max(r.ended) AS ended,
       arrayMap(turn -> turn.2, arraySort(groupArray((r.started, run_id)))) AS run_ids,
       arraySort(groupUniqArray(agent)) AS agents, sum(r.model_calls) AS model_calls, sum(r.side_effects) AS side_effects,
       sum(r.input_tokens) AS input_tokens, sum(r.output_tokens) AS output_tokens,
       if(count(r.cost_usd) = count(), sum(r.cost_usd), NULL) AS cost_usd, sum(r.violations) AS violations
FROM runs AS r
WHERE session != ''
GROUP BY tenant, session;
