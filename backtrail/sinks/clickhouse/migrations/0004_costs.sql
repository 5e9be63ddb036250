-- How each cost was found, or why it is not known. Runs that are already stored are priced again by a rebuild.

ALTER TABLE run_rows ADD COLUMN IF NOT EXISTS cost_unknown Array(String);

-- `billed` is JSON: a model call's usage, where a stored or a later response says more than the event's body does.
ALTER TABLE event_rows
    ADD COLUMN IF NOT EXISTS cost_source LowCardinality(String),
    ADD COLUMN IF NOT EXISTS cost_unknown String,
    ADD COLUMN IF NOT EXISTS billed String CODEC(ZSTD);

ALTER TABLE record_rows
    ADD COLUMN IF NOT EXISTS cost_source LowCardinality(String),
    ADD COLUMN IF NOT EXISTS cost_unknown String,
    ADD COLUMN IF NOT EXISTS billed String CODEC(ZSTD);

CREATE OR REPLACE VIEW runs AS
SELECT r.tenant AS tenant, r.run_id AS run_id, state, erased, agent, source, release, release_name, environment, tier,
       fromUnixTimestamp64Micro(started_us, 'UTC') AS started, fromUnixTimestamp64Micro(ended_us, 'UTC') AS ended,
       events, ending, verdict, model_calls, tool_calls, side_effects, input_tokens, output_tokens, completeness,
       payloads, if(a.rechecked, least(r.payloads_available, a.found), r.payloads_available) AS payloads_available,
       toBool(r.intact AND NOT a.altered) AS intact,
       arrayUniq(arrayConcat(arrayFilter((i, s) -> s = 'violation', r.findings.id, r.findings.severity), a.violated)) AS violations,
       arraySort(arrayDistinct(arrayConcat(r.findings.code, a.all_codes))) AS codes, missing, subjects, trace_id,
       session, labels, cost_usd, cost_unknown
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
       JSONExtract(if(billed = '', body, billed), 'input_tokens', 'Nullable(Int64)') AS input_tokens,
       JSONExtract(if(billed = '', body, billed), 'output_tokens', 'Nullable(Int64)') AS output_tokens,
       JSONExtractInt(body, 'latency_us') / 1000 AS latency_ms,
       JSONExtract(body, 'temperature', 'Nullable(Float64)') AS temperature,
       JSONExtractString(body, 'finish_reason') AS finish_reason,
       JSONExtract(body, 'tool_calls', 'Array(String)') AS tool_calls,
       JSONExtractString(body, 'system_sha256') AS system_sha256, JSONExtractString(body, 'tools_sha256') AS tools_sha256,
       cost_usd,
       JSONExtract(if(billed = '', body, billed), 'cached_tokens', 'Nullable(Int64)') AS cached_tokens,
       JSONExtract(if(billed = '', body, billed), 'reasoning_tokens', 'Nullable(Int64)') AS reasoning_tokens,
       JSONExtract(if(billed = '', body, billed), 'cache_write_tokens', 'Nullable(Int64)') AS cache_write_tokens,
       JSONExtract(if(billed = '', body, billed), 'other_usage', 'Map(String, Float64)') AS other_usage,
       JSONExtract(if(billed = '', body, billed), 'terms', 'Map(String, String)') AS terms,
       JSONExtractString(if(billed = '', body, billed), 'host') AS host, cost_source, cost_unknown
FROM event_rows FINAL
WHERE kind = 'MODEL_OUTPUT' AND NOT shadowed AND (run_id, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows);
