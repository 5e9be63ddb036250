"""Finds all that a run was billed for, with the usage that its provider reported.

A call's event holds its usage from version 3 of the events. For an earlier one, the usage is read again from the stored
response, which is how `rebuild` corrects it.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

import orjson

from backtrail.evidence.lineage import Lineage
from backtrail.providers.base import BATCH, Api, json_frames
from backtrail.providers.reading import billed_as, read_answer, read_prompt, recognise, revision_of
from backtrail.providers.traced_usage import read_traced_usage, traced_error_type, traced_host
from backtrail.providers.usage import REQUEST_KIND, billing_fields, reports_tokens
from backtrail.schemas.bodies import RETURNED, Body, ModelOutput, Span, ToolAction
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import integer, members, parse, text_of
from backtrail.schemas.wire.codec import schema_version
from backtrail.stream_processors.pricing.cost import Reason, Unpriced
from backtrail.stream_processors.pricing.price_lists import sells_only_models

_FIRST_VERSION_WITH_USAGE: Final = 3
_STILL_WORKING: Final = ("queued", "in_progress")
_UNKNOWN_API: Final = "unknown_api"  # the kind of a request that no route matches, and whose response counts tokens


class Exchange(NamedTuple):
    """A request that was recorded as plain HTTP."""

    action: Event[ToolAction]
    end: Event[Body] | None
    method: str
    url: str


def lacks_usage(event: Event[Body]) -> bool:
    return schema_version(event.raw) < _FIRST_VERSION_WITH_USAGE


def _host_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url[:100]


class Charges:
    def __init__(self, graph: Lineage) -> None:
        self._graph, self._payloads = graph, graph.payloads

    def billed_call(self, event: Event[ModelOutput]) -> ModelOutput:
        """The call with its whole usage. Raises `Unpriced` if that cannot be had."""
        call = self._read_again(event) if lacks_usage(event) and event.body.status < 400 else event.body
        return self._completed(call)

    def other_requests(self) -> Iterator[Exchange]:
        """Plain HTTP requests that may have been billed."""
        for action in self._graph.of(ToolAction):
            if action.body.billed_as or (action.body.role == "http" and action.body.effect):
                yield self._exchange(action)

    def calls_of(self, exchange: Exchange) -> Sequence[ModelOutput]:
        """The model calls that one of `other_requests` paid for. Raises `Unpriced` if they cannot be had."""
        action, end = exchange.action, exchange.end
        reply = members(self._payloads.json(end, "http")) if end else {}
        status = integer(reply.get("status")) or 0
        if status >= 400:
            return []
        host, response = _host_in(exchange.url) or action.body.name, self._response_of(exchange)
        api, kind, request = None, action.body.billed_as, None
        if lacks_usage(action):  # an earlier release marked no request as billed, and knew fewer model APIs
            request = self._payloads.get(action, "request") or (end and self._payloads.get(end, "request"))
            if request is None and sells_only_models(host):
                raise Unpriced(Reason.NOT_KEPT, f"a request to {host}, which an earlier release recorded")
            api = recognise(exchange.method, exchange.url, request)
            kind = billed_as(exchange.method, exchange.url, request)
        if api:
            ending = getattr(end.body, "ending", "") if end else ""
            call = _call_from(api, parse(request or b""), response, reply)
            return [self._completed(dataclasses.replace(call, host=host, status=status, ending=ending))]
        if kind == BATCH:
            return self._results_of_batch(text_of(members(parse(response)).get("id")), host)
        kind = kind or (_UNKNOWN_API if reports_tokens(response) else "")
        return [ModelOutput(name="", host=host, terms={REQUEST_KIND: kind})] if kind else []

    def span_attributes(self, span: Event[Body]) -> dict[str, Any] | None:
        kept = members(self._payloads.json(span, "attributes"))
        return kept if isinstance(kept.get("attributes"), dict) else None

    def _read_again(self, event: Event[ModelOutput]) -> ModelOutput:
        call = event.body
        if "http" not in event.refs:
            return self._read_import_again(event)
        http, response = members(self._payloads.json(event, "http")), self._payloads.get(event, "response")
        if not http or (response is None and "response" in event.refs):
            raise Unpriced(Reason.NOT_KEPT, f"the response of {call.name}, which an earlier release recorded")
        prompt = read_prompt(call.api, self._payloads.json(event, "request"))
        error_type = text_of(members(self._payloads.json(event, "error")).get("type")).rpartition(":")[2]
        answer = read_answer(call.api, response or b"")
        fields = billing_fields(answer, prompt.terms, _headers_in(http), "" if call.status else error_type)
        return dataclasses.replace(call, host=_host_in(text_of(http.get("url"))), **fields)

    def _read_import_again(self, event: Event[ModelOutput]) -> ModelOutput:
        """An earlier import kept a span's attributes whole, and of other formats only two counts."""
        call = event.body
        spans = (each for each in self._graph.chains[event.writer][-2:] if isinstance(each.body, Span))
        kept = next(map(self.span_attributes, spans), None)
        if kept is None and call.input_tokens is None:
            return call
        if kept is None:
            raise Unpriced(Reason.NOT_KEPT, f"the whole usage of {call.name}, which an earlier release imported")
        attributes = kept["attributes"]
        error_type = traced_error_type(attributes, kept.get("events")) if call.ending != RETURNED else ""
        fields = billing_fields(read_traced_usage(attributes), error_type=error_type)
        return dataclasses.replace(call, host=traced_host(attributes), **fields)

    def _completed(self, call: ModelOutput) -> ModelOutput:
        """A call in the background answers at once with only its id. Its usage comes when the run asks after that id."""
        if call.finish_reason not in _STILL_WORKING or call.input_tokens or not call.response_id:
            return call
        for response in self._responses_about(call.response_id):
            answer = read_answer(call.api, response)
            if answer.input_tokens is not None and answer.finish_reason not in _STILL_WORKING:
                revision = revision_of(call.name, answer.model) or call.revision
                done: dict[str, Any] = {"revision": revision, "ending": RETURNED, "finish_reason": answer.finish_reason}
                return dataclasses.replace(call, **(done | billing_fields(answer, call.terms)))
        raise Unpriced(Reason.UNFINISHED, f"the run holds no final answer of {call.name}")

    def _results_of_batch(self, batch_id: str, host: str) -> Sequence[ModelOutput]:
        """Anthropic gives the results at the batch's own address, and OpenAI in a file that the batch names."""
        states = [members(parse(response)) for response in self._responses_about(batch_id)]
        files = [text_of(state["output_file_id"]) for state in states if state.get("output_file_id")]
        for exchange in reversed(self._by_path_part.get(files[0] if files else batch_id, ())):
            is_whole = exchange.end is not None and getattr(exchange.end.body, "ending", "") == RETURNED
            if is_whole and exchange.url.partition("?")[0].endswith(("/results", "/content")):
                lines = list(json_frames(self._response_of(exchange)))
                if lines and all("custom_id" in line for line in lines):
                    return [call for line in lines if (call := _call_in_batch(line, host))]
        raise Unpriced(Reason.UNFINISHED, f"the run holds no results of its batch at {host}")

    def _exchange(self, action: Event[ToolAction]) -> Exchange:
        target = members(self._payloads.json(action, "http"))
        return Exchange(
            action, self._graph.endings.get(action.id), text_of(target.get("method")), text_of(target.get("url"))
        )

    def _response_of(self, exchange: Exchange) -> bytes:
        return (exchange.end and self._payloads.get(exchange.end, "response")) or b""

    def _responses_about(self, name: str) -> Iterator[bytes]:
        """To the requests that have `name` in their path, the latest first."""
        return map(self._response_of, reversed(self._by_path_part.get(name, ())))

    @cached_property
    def _by_path_part(self) -> dict[str, list[Exchange]]:
        found = defaultdict(list)
        for exchange in (self._exchange(action) for action in self._graph.of(ToolAction) if action.body.role == "http"):
            for part in filter(None, exchange.url.partition("?")[0].split("/")[-2:]):
                found[part].append(exchange)
        return found


def _headers_in(reply: dict[str, Any]) -> list[tuple[str, str]]:
    listed = reply.get("headers")
    pairs = (pair for pair in listed if isinstance(pair, list) and len(pair) == 2) if isinstance(listed, list) else ()
    return [(text_of(name), text_of(value)) for name, value in pairs]


def _call_from(api: Api, request: Any, response: bytes, reply: dict[str, Any]) -> ModelOutput:
    prompt, answer = read_prompt(api.name, request), read_answer(api.name, response)
    asked = (prompt.model or api.model)[:256]
    return ModelOutput(
        name=asked,
        provider=api.provider,
        api=api.name,
        revision=revision_of(asked, answer.model[:256]),
        response_id=answer.response_id,
        finish_reason=answer.finish_reason,
        **billing_fields(answer, prompt.terms, _headers_in(reply)),
    )


def _call_in_batch(line: dict[str, Any], host: str) -> ModelOutput | None:
    """None for a request that failed, which is not billed."""
    reply, message = members(line.get("response")), members(line.get("result")).get("message")
    if not message and not (reply.get("body") and (integer(reply.get("status_code")) or 0) < 400):
        return None
    api = Api("anthropic", "messages", "") if message else Api("openai", "chat", "")
    call = _call_from(api, None, orjson.dumps(message or reply["body"]), {})
    return dataclasses.replace(call, name=call.revision, host=host, terms={**call.terms, "service_tier": "batch"})
