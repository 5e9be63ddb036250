"""The Agent Trajectory Interchange Format. A continuation or a subagent's file is a run of its own."""

from functools import partial
from typing import Any

from backtrail.errors import InputError
from backtrail.producers.importers.reading import storable
from backtrail.producers.importers.scores import reward_in
from backtrail.producers.importers.transcript import Importable, Target, Transcript, chat_response, time_us_of
from backtrail.providers.reading import content_text
from backtrail.providers.traced_usage import read_traced_usage
from backtrail.providers.usage import billing_fields
from backtrail.schemas.loose_json import members, objects, text_of


def is_atif(item: Any) -> bool:
    return text_of(members(item).get("schema_version")).upper().startswith("ATIF")


def read(item: dict[str, Any], run_id: str, where: str) -> Importable:
    steps = item.get("steps")
    if not isinstance(steps, list) or not steps:
        raise InputError(f'{where} is an ATIF trajectory with no "steps"')
    for number, step in enumerate(steps, 1):
        if members(step).get("source") not in ("system", "user", "agent"):
            raise InputError(f'{where}: the "source" of step {number} is not system, user or agent')
    metrics = members(item.get("final_metrics"))
    reward = reward_in(item, item.get("extra"), metrics, metrics.get("extra"))
    return Importable(run_id, "atif", partial(_write, run_id, storable(item)), reward)


def _time_us(step: dict[str, Any]) -> int:
    return time_us_of(step.get("timestamp"))


def _write(run_id: str, trajectory: dict[str, Any], target: Target) -> None:
    transcript, agent, steps = Transcript(target, run_id, ""), members(trajectory.get("agent")), trajectory["steps"]
    task = {name: value for name, value in trajectory.items() if name != "steps"}
    transcript.begin(
        text_of(agent.get("name")) or "agent", "atif", task, _time_us(steps[0]), text_of(agent.get("version"))
    )
    transcript.label(_time_us(steps[0]), session=text_of(trajectory.get("session_id")))
    history: list[dict[str, Any]] = []
    answer = None
    for step in steps:
        text, results = content_text(step.get("message")), objects(members(step.get("observation")).get("results"))
        calls = [
            (text_of(c.get("tool_call_id")), text_of(c.get("function_name")), c.get("arguments"))
            for c in objects(step.get("tool_calls"))
        ]
        metrics = members(step.get("metrics"))
        response = chat_response(
            text, calls, usage={name: metrics.get(name) for name in ("prompt_tokens", "completion_tokens")}
        )
        # Copied context repeats steps that another file records, and must not be counted again.
        if not step.get("is_copied_context"):
            if step["source"] != "agent":
                transcript.heard(step["source"], step.get("message"), _time_us(step))
            elif step.get("llm_call_count") != 0:
                model = text_of(step.get("model_name") or agent.get("model_name"))
                transcript.model({"model": model, "messages": history}, response, _time_us(step), **_billed(metrics))
                answer = text or answer
            _write_calls(transcript, calls, results, _time_us(step))
        history.append(
            response["choices"][0]["message"]
            if step["source"] == "agent"
            else {"role": step["source"], "content": text}
        )
        history += [
            {"role": "tool", "tool_call_id": r.get("source_call_id"), "content": r.get("content")} for r in results
        ]
    transcript.end(answer, _time_us(steps[-1]))
    if not any(map(_time_us, steps)):
        transcript.stamp()


def _billed(metrics: dict[str, Any]) -> dict[str, Any]:
    """The format leaves a provider's own counts, such as writes to its cache, to `extra`."""
    named = {name: metrics.get(name) for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd")}
    counts = members(metrics.get("extra")) | {name: value for name, value in named.items() if value is not None}
    return billing_fields(read_traced_usage({f"gen_ai.usage.{name}": value for name, value in counts.items()}))


def _write_calls(
    transcript: Transcript, calls: list[tuple[str, str, Any]], results: list[dict[str, Any]], time_us: int
) -> None:
    unclaimed = list(results)
    for call_id, name, arguments in calls:
        action = transcript.action(name, arguments, call_id, time_us)
        own = [r for r in unclaimed if r.get("source_call_id") == call_id]
        for result in (own or [r for r in unclaimed if not r.get("source_call_id")])[:1]:
            unclaimed.remove(result)
            transcript.result(action, name, result.get("content", result), time_us)
    for result in unclaimed:
        transcript.heard("environment", result.get("content", result), time_us)
