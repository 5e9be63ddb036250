-- Links between runs, what each run did, evaluators' scores, and alerts.

-- A row that was written before these columns existed has `has_behaviour` false, until a rebuild.
ALTER TABLE run_rows
    ADD COLUMN IF NOT EXISTS has_behaviour Bool,
    ADD COLUMN IF NOT EXISTS tools_called Array(LowCardinality(String)),
    ADD COLUMN IF NOT EXISTS tools_failed Array(LowCardinality(String)),
    ADD COLUMN IF NOT EXISTS tools_refused Array(LowCardinality(String)),
    ADD COLUMN IF NOT EXISTS models Array(LowCardinality(String)),
    ADD COLUMN IF NOT EXISTS error LowCardinality(String);

-- A called run counts under its caller's session, labels and subjects.
-- `called_by` has the links that a run was sent, the nearest caller's first. `links` has those that it sent, with their steps.
ALTER TABLE run_rows
    ADD COLUMN IF NOT EXISTS called_by Array(String),
    ADD COLUMN IF NOT EXISTS links Map(String, UInt32);

CREATE OR REPLACE VIEW _links_received AS
SELECT tenant, run_id, link, depth FROM run_rows FINAL ARRAY JOIN called_by AS link, arrayEnumerate(called_by) AS depth;

CREATE OR REPLACE VIEW _links_sent AS
SELECT tenant, run_id, link, step, session, labels, subjects, folded_subjects
FROM run_rows FINAL ARRAY JOIN mapKeys(links) AS link, mapValues(links) AS step;

-- A row for each run above a called run, with what that caller says of itself.
CREATE OR REPLACE VIEW _callers AS
SELECT received.tenant AS tenant, received.run_id AS run_id, depth, sent.run_id AS caller_run, step AS caller_step,
       session, labels, subjects, folded_subjects
FROM _links_sent AS sent
JOIN _links_received AS received ON received.tenant = sent.tenant AND received.link = sent.link
WHERE received.run_id != sent.run_id;

CREATE OR REPLACE VIEW runs AS
SELECT r.tenant AS tenant, r.run_id AS run_id, state, erased, agent, source, release, release_name, environment, tier,
       fromUnixTimestamp64Micro(started_us, 'UTC') AS started, fromUnixTimestamp64Micro(ended_us, 'UTC') AS ended,
       events, ending, verdict, model_calls, tool_calls, side_effects, input_tokens, output_tokens, completeness,
       payloads, if(a.rechecked, least(r.payloads_available, a.found), r.payloads_available) AS payloads_available,
       toBool(r.intact AND NOT a.altered) AS intact,
       arrayUniq(arrayConcat(arrayFilter((i, s) -> s = 'violation', r.findings.id, r.findings.severity), a.violated)) AS violations,
       arraySort(arrayDistinct(arrayConcat(r.findings.code, a.all_codes))) AS codes, missing,
       arrayDistinct(arrayConcat(r.subjects, c.their_subjects)) AS subjects, trace_id,
       if(c.their_session = '', r.session, c.their_session) AS session,
       if(c.nearest = '', r.labels, arrayFold((known, nearer) -> mapUpdate(known, nearer), arrayPushBack(c.their_labels, r.labels), CAST(map(), 'Map(String, String)'))) AS labels,
       cost_usd, cost_unknown, c.nearest AS caller_run, nullIf(c.at_step, 0) AS caller_step,
       tools_called, tools_failed, tools_refused, models, error
FROM run_rows AS r FINAL
LEFT JOIN (
    SELECT tenant, run_id, max(scope = 'store') AS rechecked, minIf(available, scope = 'store') AS found,
           max(NOT intact) AS altered, groupArrayArray(codes) AS all_codes,
           groupArrayArray(arrayFilter((i, s) -> s = 'violation', ids, severities)) AS violated
    FROM _audits WHERE notEmpty(ids) GROUP BY tenant, run_id
) AS a ON a.tenant = r.tenant AND a.run_id = r.run_id
LEFT JOIN (
    SELECT tenant, run_id, argMin(caller_run, (depth, caller_run)) AS nearest, argMin(caller_step, (depth, caller_run)) AS at_step,
           argMaxIf(session, (depth, caller_run), session != '') AS their_session,
           arraySort(groupArrayArray(subjects)) AS their_subjects,
           arrayReverseSort((_, place) -> place, groupArray(labels), groupArray((depth, caller_run))) AS their_labels
    FROM _callers GROUP BY tenant, run_id
) AS c ON c.tenant = r.tenant AND c.run_id = r.run_id
WHERE position(r.run_id, ':') = 0;

-- A called run adds to its caller's session, and is none of its turns.
-- Costs are added in order of size, so that the sum's last digit does not depend on the order of the rows.
CREATE OR REPLACE VIEW sessions AS
WITH (tenant, run_id) NOT IN (SELECT tenant, run_id FROM _callers WHERE session != '') AS is_a_turn
SELECT tenant, session, countIf(is_a_turn) AS runs, min(r.started) AS started, max(r.ended) AS ended,
       arrayMap(turn -> turn.2, arraySort(groupArrayIf((r.started, run_id), is_a_turn))) AS run_ids,
       arraySort(groupUniqArray(agent)) AS agents, sum(r.model_calls) AS model_calls, sum(r.side_effects) AS side_effects,
       sum(r.input_tokens) AS input_tokens, sum(r.output_tokens) AS output_tokens,
       if(count(r.cost_usd) = count(), arraySum(arraySort(groupArray(r.cost_usd))), NULL) AS cost_usd,
       sum(r.violations) AS violations
FROM runs AS r
WHERE session != ''
GROUP BY tenant, session;

-- The latest record of each run, name, author and step. One that says "superseded" wins whenever it was written.
CREATE OR REPLACE VIEW _scores AS
SELECT tenant, run_id, author, step, argMax(fields, (fields.5 = 'superseded', at, record_id)) AS latest, max(at) AS time
FROM (
    SELECT tenant, name AS run_id, record_id, time AS at,
           JSONExtract(body, 'Tuple(score String, value Float64, version String, flagged Bool, unscored String, author String, step Nullable(Int64))') AS fields,
           fields.6 AS author, fields.7 AS step
    FROM _records
    WHERE kind = 'SCORE' AND (name, tenant) NOT IN (SELECT run_id, tenant FROM erased_rows)
)
GROUP BY tenant, run_id, lowerUTF8(fields.1), author, step;

CREATE OR REPLACE VIEW scores AS
SELECT tenant, run_id, latest.1 AS name, latest.2 AS value, author, step, time, latest.3 AS version, latest.4 AS flagged
FROM _scores WHERE latest.5 = '';

CREATE OR REPLACE VIEW unscored AS
SELECT tenant, run_id, latest.1 AS name, latest.5 AS why, time, latest.3 AS version
FROM _scores WHERE why NOT IN ('', 'superseded', 'not_applicable');

-- `watch` repeats a firing alert every hour. One that nobody has repeated for a day has lapsed, as in Alertmanager.
CREATE OR REPLACE VIEW alerts AS
SELECT tenant, name AS alert_id, last AS time,
       if(JSONExtractString(latest, 'status') = 'firing' AND last < now() - INTERVAL 1 DAY, 'lapsed', JSONExtractString(latest, 'status')) AS status,
       JSONExtractString(latest, 'source') AS source, JSONExtractString(latest, 'code') AS code,
       JSONExtractString(latest, 'subject') AS subject, JSONExtractString(latest, 'release') AS release,
       JSONExtractString(latest, 'detail') AS detail, JSONExtractString(latest, 'remedy') AS remedy,
       JSONExtractString(latest, 'link') AS link, fromUnixTimestamp64Micro(JSONExtractInt(latest, 'since_us'), 'UTC') AS since
FROM (SELECT tenant, name, argMax(body, (time, record_id)) AS latest, max(time) AS last FROM _records WHERE kind = 'ALERT' GROUP BY tenant, name);

-- One row for each run and each replay, as before. Whatever is averaged is a decimal, since a sum of floats depends on
-- the order of the rows, which a rebuild changes.
CREATE OR REPLACE VIEW _quality AS
SELECT tenant, release, toDate(started) AS day, 1 AS is_run, toDecimal128(completeness, 12) AS completeness, payloads,
       payloads_available, toUInt8(intact) AS is_intact, '' AS status, 0 AS is_diverged,
       CAST(NULL, 'Nullable(UInt8)') AS is_sensitive, 0 AS missing, 0 AS calls_served, 0 AS calls_unknown, 0 AS verdicts,
       0 AS verdicts_agreed, CAST(NULL, 'Nullable(Decimal128(12))') AS cpu_ms,
       CAST(NULL, 'Nullable(Decimal128(12))') AS latency_ms, 0 AS live_tokens
FROM (SELECT * EXCEPT missing FROM runs WHERE state != 'open' AND NOT erased)
UNION ALL
SELECT tenant, release, toDate(time), 0, NULL, 0, 0, 0, status, toUInt8(diverged), toUInt8(schedule_sensitive), missing,
       calls_served, calls_unknown, verdicts, verdicts_agreed, toDecimal128(cpu_ms, 12), toDecimal128(latency_ms, 12), live_tokens
FROM replays;
