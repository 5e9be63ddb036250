"""For each invariant, a run that breaks it and a near miss that does not. Both deployments are held to these."""

import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import backtrail as bt
from backtrail.deployment import open_deployment
from backtrail.governance import audit
from backtrail.producers.log.writer import Content
from backtrail.schemas.bodies import Observation, Replay, Task, ToolAction
from backtrail.schemas.events import EdgeKind, link
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.codec import decode
from tests.support import Chain, reencoded, spool, sql

QUIET = {"WRITER_NOT_CLOSED", "CHAIN_GAP", "MISSING_OBSERVATION"}  # incomplete, and no reason to wake anyone
RECORDED = {}  # each takes whether to break the rule, inside a run
FORGED = {}  # each takes that and a chain, and returns its events


def recorded(code):
    return lambda function: RECORDED.setdefault(function.__name__, (code, function))[1]


def forged(code):
    return lambda function: FORGED.setdefault(function.__name__, (code, function))[1]


def unique():
    return os.urandom(6).hex()


@recorded("CANDIDATE_HASH_MISSING")
def selected_by_alias(broken):
    bt.conclude(bt.Alias("latest") if broken else "latest")


@recorded("CANDIDATE_HASH_MISSING")
def verdict_on_no_exact_candidate(broken):
    bt.verdict(object() if broken else {"rows": 3}, True, verifier="checks")


@recorded("VERIFICATION_EVIDENCE_MISSING")
def pass_without_evidence(broken):
    bt.conclude("patch", passed=broken)


@recorded("VERIFICATION_EVIDENCE_DETACHED")
def pass_of_another_candidate(broken):
    bt.verdict("b " if broken else "b", True, verifier="tests")
    bt.verdict("a", True, verifier="tests")
    bt.conclude("b", passed=True)


@recorded("VERDICT_CONTRADICTED")
def pass_against_the_verdict(broken):
    for passed in (broken, not broken):
        bt.verdict("a", passed, verifier="tests")
    bt.conclude("a", passed=True)


@recorded("SIDE_EFFECT_PROVENANCE_MISSING")
def effect_without_operation(broken):
    bt.tool(lambda: 1, name="pay", effect=True, operation=(lambda: None) if broken else None)()


@recorded("DUPLICATE_COMMIT")
def committed_twice(broken):
    pay = bt.tool(lambda: 1, name="pay", effect=True, operation=unique(), idempotency_key=None if broken else "once")
    pay()
    pay()


@recorded("DUPLICATE_COMMIT")
def committed_by_two_attempts(broken):
    operation, pay = unique(), bt.tool(lambda fails: 1 / (not fails), name="pay", effect=True)
    for fails in (not broken, False):
        with suppress(ZeroDivisionError), bt.attempt(operation):
            pay(fails)


@recorded("LEASE_EPOCH_MISSING")
def fenced_without_a_lease(broken):
    with bt.attempt(unique(), fenced=broken):
        pass


@recorded("STALE_LEASE_ACCEPTED")
def stale_result(broken):
    with bt.attempt("op", lease_epoch=9) as stale:
        with bt.attempt("op", lease_epoch=10):
            pass
        if not broken:
            stale.reject()


@recorded("STALE_LEASE_ACCEPTED")
def stale_result_from_another_worker(broken):
    tokens = []
    with bt.attempt("op", lease_epoch=1):
        tokens += [bt.handoff()] if broken else []
    with bt.resume((tokens or [bt.handoff()])[0]), bt.attempt("op", lease_epoch=2):
        pass


@recorded("OBSERVATION_UNSOURCED")
def observation_without_source(broken):
    bt.observe(1, source="" if broken else "kubectl")


@recorded("OBSERVATION_UNSOURCED")
def cached_without_snapshot(broken):
    bt.observe(1, source="cache", freshness="cached", snapshot=None if broken else "etag-7")


@recorded("MEMORY_TEMPORAL_LEAKAGE")
def memory_from_the_future(broken):
    written = datetime.now(UTC) + timedelta(seconds=3600 if broken else 1)
    bt.memory(name="recall")(lambda: bt.MemoryItem(unique(), "fact", written))()


@recorded("MEMORY_TEMPORAL_LEAKAGE")
def memory_already_superseded(broken):
    then = datetime(2026, 1, 1, tzinfo=UTC)
    item = bt.MemoryItem(unique(), "fact", then, superseded_at=then + timedelta(days=2))
    bt.memory(name="recall")(lambda as_of: [item])(then + timedelta(days=3 if broken else 1))


@recorded("EFFECT_OUTCOME_UNKNOWN")
def effect_that_timed_out(broken):
    def pay():
        raise TimeoutError if broken else ValueError

    with suppress(TimeoutError, ValueError):
        bt.tool(pay, effect=True)()


@recorded("WRITER_NOT_CLOSED")
def hand_off_never_taken_up(broken):
    token = bt.handoff()
    with bt.resume(None if broken else token):
        bt.observe(1, source="worker")


def _observed(chain, *targets):
    return chain.emit(Observation("o", source="s"), [Content("result", b"1")], link(EdgeKind.DERIVED_FROM, *targets))


def _closed(chain):
    chain.close()
    return chain.raw


@forged("DANGLING_EDGE")
def dangling(broken, chain):
    _observed(chain, "nobody:1" if broken else "w:0")
    return _closed(chain)


@forged("LINEAGE_CYCLE")
def cycle(broken, chain):
    _observed(chain, "w:2")
    _observed(chain, "w:1" if broken else "w:0")
    return _closed(chain)


@forged("CHAIN_FORKED")
def forked(broken, chain):
    _observed(chain)
    twin = reencoded(chain.events[1], time_us=1) if broken else chain.raw[1]
    return [*_closed(chain)[:2], twin, chain.raw[2]]


@forged("CHAIN_GAP")
def broken_chain(broken, chain):
    _observed(chain)
    return _closed(chain)[::2] if broken else _closed(chain)[::-1]


@forged("HASH_MISMATCH")
def altered_payload(broken, chain):
    _observed(chain)
    payload = chain.events[1].payloads["result"]
    changed = {**payload, "parts": [{**payload["parts"][0], "literal": b"2" if broken else b"1"}]}
    return [chain.raw[0], reencoded(chain.events[1], [changed]), _closed(chain)[2]]


@forged("MISSING_OBSERVATION")
def missing_payload(broken, chain):
    _observed(chain)
    return [chain.raw[0], reencoded(chain.events[1], [] if broken else None), _closed(chain)[2]]


@forged("EFFECT_OUTCOME_UNKNOWN")
def effect_begun(broken, chain):
    chain.emit(ToolAction("pay", version="1", effect="declared" if broken else "assumed", operation_id="op"))
    return _closed(chain)


def _replay_record(body):
    chain = Chain(StreamKey("default", f"replay:gone:{unique()}"))
    chain.emit(body)
    spool(_closed(chain))
    return chain.writer.key.run_id


def plant_all():
    """The codes that each new run, by its id, must raise, with the scenario's name."""
    planted = {}
    for broken in (True, False):

        def plant(run_id, name, code, broken=broken):
            planted[run_id] = (name, {code} if broken else set())

        for name, (code, scenario) in RECORDED.items():
            with bt.run(name=name) as run:
                scenario(broken)
            plant(run.id, name, code)
        for name, (code, scenario) in FORGED.items():
            chain = Chain(StreamKey("default", unique()))
            chain.emit(Task(name))
            spool(scenario(broken, chain))
            plant(decode(chain.raw[0]).key.run_id, name, code)
        with bt.run(release="f" * 64 if broken else bt.Alias("stable")) as run:
            pass
        plant(run.id, "unresolved_release", "MISSING_RELEASE_ARTIFACT")
        operation = unique()
        for key in ("first", "second" if broken else "first"):
            with bt.run() as run:
                bt.tool(lambda: 1, name="pay", effect=True, operation=operation, idempotency_key=key)()
        plant(run.id, "committed_across_runs", "DUPLICATE_COMMIT")
        plant(_rewritten_memory(broken), "memory_rewritten_by_another_run", "MEMORY_TEMPORAL_LEAKAGE")
        live = Replay("gone", live_called=["search"], live_allowed=[] if broken else ["search"])
        plant(_replay_record(live), "silently_live", "LIVE_CALL_IN_REPLAY")
        concealed = Replay("gone", status="FULL_REPLAY" if broken else "REPLAY_INCOMPLETE", missing=1)
        plant(_replay_record(concealed), "concealed", "MISSING_ARTIFACT_CONCEALED")
    return planted


def _rewritten_memory(broken):
    item = unique()
    for content in ("old", "new"):
        with bt.run():
            bt.remembered(bt.MemoryItem(item, content))
    with bt.run() as run:
        later = datetime.now(UTC) + timedelta(minutes=1)
        bt.memory(name="recall")(lambda as_of: bt.MemoryItem(item, "old" if broken else "new"))(later)
    return run.id


def audit_without_grace():
    deployment = open_deployment()
    with patch.object(audit, "RELEASE_GRACE_S", 0):
        audit.audit(deployment, store=False, checkpoint=None)
    deployment.deliver()


def expected(planted):
    return {run_id: codes for run_id, (_, codes) in planted.items() if codes}


def found(planted):
    rows = sql("SELECT run_id, groupUniqArray(code) AS codes FROM findings WHERE severity != 'notice' GROUP BY run_id")
    return {row["run_id"]: set(row["codes"]) for row in rows}
