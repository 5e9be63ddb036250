"""Asks a judge's model, through any endpoint that speaks OpenAI's chat completions."""

import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from http.client import HTTPException
from typing import Any, Final, NamedTuple
from urllib.parse import urlsplit

from backtrail.common.web_requests import post_json
from backtrail.errors import InputError
from backtrail.forensics.evaluating.definition import Result
from backtrail.forensics.evaluating.judges import ANSWER_FORMAT, Judge, messages_for, recording_of, result_in
from backtrail.forensics.evaluating.spending import Budget
from backtrail.producers.log.model_outputs import describe_model_call
from backtrail.producers.redaction.redactor import Redactor
from backtrail.providers.base import Api
from backtrail.providers.reading import read_answer, read_prompt
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.unscored import Unscored
from backtrail.settings import Settings
from backtrail.stream_processors.pricing import Pricer
from backtrail.wording import dollars

_DEFAULT_URL: Final = "https://api.openai.com/v1"
_ATTEMPTS: Final = 4
_FIRST_PAUSE_S: Final = 0.5
_MAX_PAUSE_S: Final = 60
_MAX_ANSWER_TOKENS: Final = 2000  # a reasoning model's thoughts count too
_BYTES_A_TOKEN: Final = 2.5  # few, so that an estimate errs on the high side
_WORTH_A_RETRY: Final = (408, 409, 425, 429)
_MALFORMED: Final = (400, 422)


class _Attempt(NamedTuple):
    result: Result | None = None  # None asks for another attempt
    problem: str = ""
    paid_usd: float | None = 0.0
    pause_s: float = 0.0
    was_malformed: bool = False


def _refused(error: urllib.error.HTTPError, place: str) -> _Attempt:
    with error:
        problem = f"{place} answered {error.code}: {' '.join(error.read(300).decode(errors='replace').split())}"
    if error.code >= 500 or error.code in _WORTH_A_RETRY:
        asked = error.headers.get("Retry-After", "")
        return _Attempt(problem=problem, pause_s=min(int(asked[:9]), _MAX_PAUSE_S) if asked.isdecimal() else 0)
    return _Attempt(Result.without_a_value(Unscored.UNANSWERED, problem), was_malformed=error.code in _MALFORMED)


class Judging:
    concurrency = 4

    def __init__(
        self, judge: Judge, settings: Settings, redactor: Redactor, stored_since: Callable[[float], float]
    ) -> None:
        self.terms, self._judge, self._redactor, self._price = judge.terms, judge, redactor, Pricer(settings.prices)
        base = (judge.base_url or os.environ.get("OPENAI_BASE_URL") or _DEFAULT_URL).rstrip("/")
        self._url = base.removesuffix("/chat/completions") + "/chat/completions"
        self._host = urlsplit(self._url).hostname or ""
        self.sends_to = f"{judge.model} at {self._host}"
        self._key = os.environ.get(judge.api_key_env, "").strip()
        if not (self._url.startswith(("http://", "https://")) and self._host):
            raise InputError(f"the `base_url` of {self.terms.name} must be a URL, such as http://localhost:8080/v1")
        if base == _DEFAULT_URL and not self._key:
            raise InputError(f"{self.terms.name} needs a key in {judge.api_key_env}, or another `base_url`")
        if judge.max_cost is not None and self._likely_cost(1000) is None:
            raise InputError(
                f"the price of {self.sends_to} is not known, so {self.terms.name} cannot keep to its cap; "
                "add a [[prices]] table to backtrail.toml, or give the judge max_cost=None"
            )
        self._budget = None if judge.max_cost is None else Budget(judge.max_cost, stored_since)

    def close(self) -> None:
        """Each request has a connection of its own."""

    def _cost_of(self, response: bytes) -> float | None:
        prompt, answer = read_prompt("chat", {"model": self._judge.model}), read_answer("chat", response)
        call = describe_model_call(Api("openai", "chat", ""), prompt, answer, b"", str, host=self._host, status=200)
        return self._price(call, int(time.time() * 1e6)).usd

    def _likely_cost(self, request_bytes: int) -> float | None:
        options = self._judge.options
        most = options.get("max_completion_tokens") or options.get("max_tokens") or _MAX_ANSWER_TOKENS
        usage = {"prompt_tokens": int(request_bytes / _BYTES_A_TOKEN), "completion_tokens": most}
        choice = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "stop"}
        return self._cost_of(json.dumps({"model": self._judge.model, "choices": [choice], "usage": usage}).encode())

    def _request(self, recording: str, *, is_plain: bool) -> bytes:
        """A plain request is for a server that knows neither schemas nor the newer name of the limit."""
        limit = "max_tokens" if is_plain or "max_tokens" in self._judge.options else "max_completion_tokens"
        fields: dict[str, Any] = {"model": self._judge.model, "messages": messages_for(self._judge, recording)}
        fields |= {limit: _MAX_ANSWER_TOKENS} | ({} if is_plain else {"response_format": ANSWER_FORMAT})
        return json.dumps(fields | dict(self._judge.options)).encode()

    def _send(self, request: bytes, likely_usd: float | None) -> _Attempt:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            response = post_json(self._url, request, headers, self.terms.timeout)
        except urllib.error.HTTPError as error:
            return _refused(error, self._host)
        except (OSError, HTTPException, ValueError) as error:
            was_sent = not isinstance(error, urllib.error.URLError | ValueError)  # so it may be on the bill
            problem = f"{self._host} {'did not answer' if was_sent else 'cannot be reached'} ({type(error).__name__})"
            return _Attempt(problem=problem, paid_usd=likely_usd if was_sent else 0.0)
        text, paid_usd = read_answer("chat", response).text, self._cost_of(response)
        problem = f"the answer has no single verdict: {text[:300]!r}"
        return _Attempt(result_in(text, self.terms), problem, likely_usd if paid_usd is None else paid_usd)

    def _attempt(self, request: bytes) -> _Attempt:
        likely_usd = self._likely_cost(len(request))
        if self._budget is None:
            return self._send(request, likely_usd)
        if likely_usd is None or not self._budget.reserve(likely_usd):
            why = f"one more call could pass the cap of {dollars(self._judge.max_cost or 0)} a day"
            return _Attempt(Result.without_a_value(Unscored.CAPPED, why))
        attempt = self._send(request, likely_usd)
        self._budget.settle(likely_usd, attempt.paid_usd or 0)
        return attempt

    def _ask(self, recording: str) -> Result:
        attempts, is_plain = list[_Attempt](), False
        for number in range(_ATTEMPTS):
            if attempts and not attempts[-1].was_malformed:
                time.sleep(max(attempts[-1].pause_s, _FIRST_PAUSE_S * 2 ** (number - 1)))
            attempts.append(last := self._attempt(self._request(recording, is_plain=is_plain)))
            if last.was_malformed and not is_plain:
                is_plain = True
            elif last.result:
                break
        payments = [attempt.paid_usd for attempt in attempts]
        result = last.result or Result.without_a_value(Unscored.UNANSWERED, last.problem)
        return result._replace(cost_usd=None if None in payments else sum(filter(None, payments)))

    def evaluate(self, turns: Sequence[RecordedRun]) -> Result:
        """The runs were redacted as they were recorded. Today's rules may hide more, so they are applied too."""
        if lacking := next((run for run in turns if not run.is_whole), None):
            return Result.without_a_value(Unscored.NOT_KEPT, f"run {lacking.id} lacks events or payloads")
        written = json.dumps(recording_of(turns), ensure_ascii=False, default=str).encode("utf-8", "replace")
        recording = self._redactor.redact(written).decode(errors="replace")
        if len(recording) > self._judge.max_chars:  # a part of it would not show what the rest holds
            why = f"it has {len(recording):,} characters, and the judge's `max_chars` is {self._judge.max_chars:,}"
            return Result.without_a_value(Unscored.TOO_LONG, why)
        result = self._ask(recording)
        return result._replace(comment=self._redactor.redact(result.comment.encode("utf-8", "replace")).decode())
