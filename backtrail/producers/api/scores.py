"""`score`: feedback on a run, from any process and at any later time."""

from backtrail.producers.log.scores import write_score
from backtrail.producers.port.scope import current_replay, entered
from backtrail.producers.recording.lifecycle import get_recorder
from backtrail.schemas.keys import StreamKey


def score(
    run_id: str | None,
    name: str,
    value: float | bool,
    *,
    comment: str = "",
    step: int | None = None,
    author: str | None = None,
    tenant: str | None = None,
) -> None:
    """Judge a run, or its step with that number. Of one name and author, the latest counts.

    It is written to the spool, and travels as a run does, so nothing checks here that the run exists. `tenant` is the
    run's; it is needed only for a run that another process recorded under another tenant. A run at tier 0 keeps no
    comment. Where recording is off, or `run_id` is None, it does nothing.
    """
    recorder = None if current_replay() else get_recorder()
    if recorder is None or not run_id:
        return
    settings = recorder.settings
    known = recorder.recent_runs.get(run_id) if isinstance(run_id, str) else None
    if tenant is None:
        tenant = known.tenant if known else settings.own_tenant
    with entered(None):
        write_score(
            recorder.append,
            recorder.redactor(),
            StreamKey(tenant, run_id),
            name=name,
            value=value,
            author=author or settings.own_actor,
            comment=str(comment or ""),
            step=step,
            tier=known.tier if known and known.tenant == tenant else settings.tier,
        )
