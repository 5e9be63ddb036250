"""`score`: feedback on a run, from any process and at any later time."""

from backtrail.errors import InputError
from backtrail.producers.log.scores import checked_score, write_score
from backtrail.producers.port.scope import current, current_replay, entered
from backtrail.producers.recording.lifecycle import get_recorder
from backtrail.schemas.keys import is_name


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
    run's, if that is not this process's own. Where recording is off, or `run_id` is None, it does nothing.
    """
    recorder, scope = None if current_replay() else get_recorder(), current()
    if recorder is None or not run_id:
        return
    settings = recorder.settings
    if tenant is None:
        tenant = scope.gateway.key.tenant if scope and scope.gateway.key.run_id == run_id else settings.own_tenant
    if not is_name(tenant):
        raise InputError(f"tenant {tenant!r} must be 1 to 128 letters, digits and _.@-")
    with entered(None):
        judged = checked_score(run_id, name, value, author=author or settings.own_actor, step=step)
        write_score(
            recorder.append, recorder.redactor(), tenant, judged, comment=str(comment or ""), tier=settings.tier
        )
