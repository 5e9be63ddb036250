CREATE OR REPLACE VIEW events AS
SELECT tenant, run_id, concat(writer, ':', toString(seq)) AS event_id, writer, seq, kind, name,
       fromUnixTimestamp64Micro(time_us, 'UTC') AS time, lane, branch, parent, trace_id, span_id, shadowed, body,
       identities, hash
FROM event_rows FINAL
WHERE (run_id, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows);

CREATE OR REPLACE VIEW edges AS
SELECT tenant, run_id, concat(writer, ':', toString(seq)) AS source, edge.1 AS kind, edge.2 AS target, edge.3 AS inferred
FROM event_rows FINAL
ARRAY JOIN edges AS edge
WHERE (run_id, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows);

CREATE OR REPLACE VIEW _records AS
SELECT tenant, run_id AS record_id, kind, name, fromUnixTimestamp64Micro(time_us, 'UTC') AS time, body
FROM record_rows FINAL
WHERE (run_id, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows);

CREATE OR REPLACE VIEW _audits AS
SELECT tenant, name AS run_id, JSONExtractString(body, 'scope') AS scope, argMax(body, (time, record_id)) AS latest,
       JSONExtractBool(latest, 'intact') AS intact, JSONExtractUInt(latest, 'payloads_available') AS available,
       JSONExtract(latest, 'finding_ids', 'Array(String)') AS ids, JSONExtract(latest, 'codes', 'Array(String)') AS codes,
       JSONExtract(latest, 'severities', 'Array(String)') AS severities
FROM _records
WHERE kind = 'AUDIT' AND (name, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows)
GROUP BY tenant, run_id, scope;

CREATE OR REPLACE VIEW runs AS
SELECT r.tenant AS tenant, r.run_id AS run_id, state, erased, agent, source, release, release_name, environment, tier,
       fromUnixTimestamp64Micro(started_us, 'UTC') AS started, fromUnixTimestamp64Micro(ended_us, 'UTC') AS ended,
       events, ending, verdict, model_calls, tool_calls, side_effects, input_tokens, output_tokens, completeness,
       payloads, if(a.rechecked, least(r.payloads_available, a.found), r.payloads_available) AS payloads_available,
       toBool(r.intact AND NOT a.altered) AS intact,
       arrayUniq(arrayConcat(arrayFilter((i, s) -> s = 'violation', r.findings.id, r.findings.severity), a.violated)) AS violations,
       arraySort(arrayDistinct(arrayConcat(r.findings.code, a.all_codes))) AS codes, missing, subjects, trace_id
FROM run_rows AS r FINAL
LEFT JOIN (
    SELECT tenant, run_id, max(scope = 'store') AS rechecked, minIf(available, scope = 'store') AS found,
           max(NOT intact) AS altered, groupArrayArray(codes) AS all_codes,
           groupArrayArray(arrayFilter((i, s) -> s = 'violation', ids, severities)) AS violated
    FROM _audits WHERE notEmpty(ids) GROUP BY tenant, run_id
) AS a ON a.tenant = r.tenant AND a.run_id = r.run_id
WHERE position(r.run_id, ':') = 0;

CREATE OR REPLACE VIEW _findings AS
SELECT tenant, run_id, f.id AS finding_id, f.code AS code, f.severity AS severity, f.detail AS detail, f.remedy AS remedy,
       f.events AS event_ids, 'processor' AS found_by
FROM run_rows FINAL
ARRAY JOIN findings AS f
UNION ALL
SELECT tenant, run_id, ids[i], codes[i], severities[i], JSONExtractString(latest, 'details', i),
       JSONExtractString(latest, 'remedies', i), splitByWhitespace(JSONExtractString(latest, 'event_ids', i)),
       concat('audit:', scope)
FROM _audits
ARRAY JOIN arrayEnumerate(ids) AS i;

CREATE OR REPLACE VIEW findings AS
SELECT tenant, run_id, finding_id, code, severity, any(detail) AS detail, any(remedy) AS remedy,
       any(event_ids) AS event_ids, max(found_by) AS found_by
FROM _findings GROUP BY tenant, run_id, finding_id, code, severity;

CREATE OR REPLACE VIEW replays AS
SELECT tenant, record_id AS replay_id, name AS run_id, time,
       JSONExtractString(body, 'mode') AS mode, JSONExtractString(body, 'status') AS status,
       toBool(JSONExtractBool(body, 'diverged')) AS diverged, JSONExtractString(body, 'release') AS release,
       JSONExtractString(body, 'replayed_release') AS replayed_release, JSONExtractString(body, 'sandbox') AS sandbox,
       JSONExtractUInt(body, 'calls_recorded') AS calls_recorded, JSONExtractUInt(body, 'calls_served') AS calls_served,
       JSONExtractUInt(body, 'calls_unknown') AS calls_unknown,
       JSONExtract(body, 'live_called', 'Array(String)') AS live_called, JSONExtractUInt(body, 'blocked') AS blocked,
       JSONExtractUInt(body, 'missing') AS missing,
       JSONExtract(body, 'schedule_sensitive', 'Nullable(Bool)') AS schedule_sensitive,
       JSONExtractUInt(body, 'verdicts') AS verdicts, JSONExtractUInt(body, 'verdicts_agreed') AS verdicts_agreed,
       JSONExtractUInt(body, 'latency_us') / 1000 AS latency_ms, JSONExtractUInt(body, 'cpu_us') / 1000 AS cpu_ms,
       JSONExtractUInt(body, 'live_tokens') AS live_tokens, JSONExtract(body, 'codes', 'Array(String)') AS codes
FROM _records WHERE kind = 'REPLAY';

CREATE OR REPLACE VIEW model_calls AS
SELECT tenant, run_id, event_id, time, name AS model, JSONExtractString(body, 'provider') AS provider,
       JSONExtractString(body, 'revision') AS revision, JSONExtractString(body, 'ending') AS ending,
       JSONExtractInt(body, 'status') AS status, JSONExtractInt(body, 'attempt') AS attempt,
       JSONExtract(body, 'input_tokens', 'Nullable(Int64)') AS input_tokens,
       JSONExtract(body, 'output_tokens', 'Nullable(Int64)') AS output_tokens,
       JSONExtractInt(body, 'latency_us') / 1000 AS latency_ms,
       JSONExtract(body, 'temperature', 'Nullable(Float64)') AS temperature,
       JSONExtractString(body, 'finish_reason') AS finish_reason,
       JSONExtract(body, 'tool_calls', 'Array(String)') AS tool_calls,
       JSONExtractString(body, 'system_sha256') AS system_sha256, JSONExtractString(body, 'tools_sha256') AS tools_sha256
FROM events WHERE kind = 'MODEL_OUTPUT' AND NOT shadowed;

CREATE OR REPLACE VIEW side_effects AS
SELECT tenant, run_id, event_id, time, name, JSONExtractString(body, 'effect') AS effect,
       JSONExtractString(body, 'state') AS state, JSONExtractString(body, 'operation_id') AS operation_id,
       JSONExtractString(body, 'attempt_id') AS attempt_id, JSONExtractString(body, 'worker_id') AS worker_id,
       JSONExtract(body, 'lease_epoch', 'Nullable(Int64)') AS lease_epoch,
       JSONExtractString(body, 'idempotency_key') AS idempotency_key,
       JSONExtractString(body, 'precondition') AS precondition, JSONExtractString(body, 'postcondition') AS postcondition,
       JSONExtractString(body, 'request_fingerprint') AS request_fingerprint,
       JSONExtractString(body, 'response_fingerprint') AS response_fingerprint
FROM events WHERE kind = 'SIDE_EFFECT';

CREATE OR REPLACE VIEW decisions AS
SELECT tenant, run_id, event_id, time, name AS policy, JSONExtractString(body, 'version') AS version,
       JSONExtractString(body, 'selected') AS selected, JSONExtract(body, 'alternatives', 'Array(String)') AS alternatives,
       JSONExtract(body, 'expected_cost', 'Nullable(Float64)') AS expected_cost,
       JSONExtract(body, 'expected_value', 'Nullable(Float64)') AS expected_value,
       JSONExtractString(body, 'reason_code') AS reason_code
FROM events WHERE kind = 'POLICY_DECISION';

CREATE OR REPLACE VIEW access_log AS
SELECT tenant, name AS run_id, time, JSONExtractString(body, 'action') AS action,
       JSONExtractString(body, 'actor') AS actor, JSONExtractString(body, 'purpose') AS purpose
FROM _records WHERE kind = 'ACCESS';

CREATE OR REPLACE VIEW missing_artifacts AS
SELECT tenant, release, toDate(started) AS day, artifact, count() AS runs, sum(missing[artifact]) AS occurrences
FROM runs ARRAY JOIN mapKeys(missing) AS artifact
WHERE state != 'open'
GROUP BY tenant, release, day, artifact;

-- One row for each run and each replay, so that rates can be taken over any grouping. Open runs are not yet judged.
CREATE OR REPLACE VIEW _quality AS
SELECT tenant, release, toDate(started) AS day, 1 AS is_run, completeness, payloads, payloads_available,
       toUInt8(intact) AS is_intact, '' AS status, 0 AS is_diverged, CAST(NULL, 'Nullable(UInt8)') AS is_sensitive,
       0 AS missing, 0 AS calls_served, 0 AS calls_unknown, 0 AS verdicts, 0 AS verdicts_agreed,
       CAST(NULL, 'Nullable(Float64)') AS cpu_ms, CAST(NULL, 'Nullable(Float64)') AS latency_ms, 0 AS live_tokens
FROM (SELECT * EXCEPT missing FROM runs WHERE state != 'open' AND NOT erased)
UNION ALL
SELECT tenant, release, toDate(time), 0, NULL, 0, 0, 0, status, toUInt8(diverged), toUInt8(schedule_sensitive), missing,
       calls_served, calls_unknown, verdicts, verdicts_agreed, cpu_ms, latency_ms, live_tokens
FROM replays;

CREATE OR REPLACE VIEW replay_quality AS
SELECT tenant, release, day, $RATES FROM _quality GROUP BY tenant, release, day;
