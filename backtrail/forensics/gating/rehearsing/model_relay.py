"""Asks the live model for the rehearsals: within a rate and a cap, and never twice for the same sample."""

import json
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

from backtrail.common.files import write_private
from backtrail.common.web_requests import exchange
from backtrail.errors import InputError
from backtrail.producers.log.model_outputs import describe_model_call
from backtrail.providers.reading import read_answer, read_prompt, recognise
from backtrail.replay.line import Message
from backtrail.schemas.loose_json import members, parse
from backtrail.settings import Settings
from backtrail.stream_processors.pricing import Pricer
from backtrail.wording import dollars

CAP_REACHED: Final = "the model's next answer: --max-cost was reached"
_ATTEMPTS: Final = 4
_MAX_PAUSE_S: Final = 60
_TIMEOUT_S: Final = 300
_KEPT_FOR_S: Final = 24 * 3600
_OF_ONE_CONNECTION: Final = (
    "host",
    "content-length",
    "accept-encoding",
    "connection",
    "transfer-encoding",
    "keep-alive",
)


def _is_passing(status: int) -> bool:
    """0 stands for no answer."""
    return status in (0, 408, 409, 429) or status >= 500


def with_another_model(request: Message, models: Mapping[str, str]) -> Message:
    """The model's name is in the body or, as at Gemini, in the address."""
    body = members(parse(request["body"].encode("latin-1")))
    api = recognise(request["method"], request["url"], request["body"].encode("latin-1"))
    asked = str(body.get("model") or (api.model if api else ""))
    if not (other := models.get(asked) or models.get("")):
        return request
    if any(name == "authorization" and value.startswith("AWS4") for name, value in request["headers"]):
        raise InputError("--model cannot alter a request that is signed for AWS; change the model in the code")
    if "model" in body:
        return request | {"body": json.dumps(body | {"model": other})}
    return request | {"url": re.sub(rf"(?<=/){re.escape(asked)}(?=[:/])", lambda _: other, request["url"], count=1)}


class ModelRelay:
    """Answers are kept in the home until the gate has ended, so that one which was stopped pays for none of them again."""

    def __init__(self, settings: Settings, *, per_minute: int | None, max_cost: float | None) -> None:
        self._price, self._folder, self._max_cost = Pricer(settings.prices), settings.gate_answers_folder, max_cost
        self._apart_s, self._next_s = 60 / per_minute if per_minute else 0.0, 0.0
        self._lock, self._used = threading.Lock(), set[Path]()
        self._dearest_usd, self._in_flight = 0.0, 0
        self.spent_usd: float | None = 0.0  # by this command; None once a call has had no price
        self.is_capped = self.is_stopping = False
        self.calls = self.reused = 0
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _KEPT_FOR_S:
                    path.unlink()

    def forget(self) -> None:
        for path in self._used:
            path.unlink(missing_ok=True)

    def charge(self, usd: float) -> None:
        """For a judge."""
        with self._lock:
            self.spent_usd = None if self.spent_usd is None else self.spent_usd + usd

    def _admit(self) -> bool:
        """Each call under way is taken to cost as much as the dearest so far."""
        with self._lock:
            likely_usd = (self.spent_usd or 0) + (self._in_flight + 1) * self._dearest_usd
            self.is_capped |= self._max_cost is not None and likely_usd > self._max_cost
            self._in_flight += not self.is_capped
            return not self.is_capped

    def _wait_for_a_turn(self) -> None:
        with self._lock:
            at_s = max(self._next_s, time.monotonic())
            self._next_s = at_s + self._apart_s
        time.sleep(max(at_s - time.monotonic(), 0))

    def _send(self, request: Message) -> Message:
        headers = {name: value for name, value in request["headers"] if name not in _OF_ONE_CONNECTION}
        began_s = time.monotonic()
        try:
            status, given, body = exchange(
                request["method"], request["url"], request["body"].encode("latin-1"), headers, _TIMEOUT_S
            )
        except (OSError, HTTPException, ValueError) as error:
            return {
                "status": 0,
                "headers": [],
                "body": type(error.reason if isinstance(error, urllib.error.URLError) else error).__name__,
            }
        kept = [(name, value) for name, value in given if name not in (*_OF_ONE_CONNECTION, "set-cookie")]
        return {
            "status": status,
            "headers": kept,
            "body": body.decode("latin-1"),
            "latency_us": int((time.monotonic() - began_s) * 1e6),
        }

    def send(self, request: Message) -> Message:
        """An outage is no fault of the code, so it ends the rehearsal as unknown."""
        host = urlsplit(request["url"]).hostname
        for attempt in range(1, _ATTEMPTS + 1):
            self._wait_for_a_turn()
            answer = self._send(request)
            if answer["status"] in (401, 403):
                raise InputError(f"{host} answered {answer['status']}; give the gate the key that the agent uses")
            if not _is_passing(answer["status"]):
                return answer
            if attempt < _ATTEMPTS and not self.is_stopping:
                asked = dict(answer["headers"]).get("retry-after", "")
                time.sleep(min(int(asked[:9]), _MAX_PAUSE_S) if asked.isdecimal() else 0.25 * 2**attempt)
        if not answer["status"] and not self.calls:
            raise InputError(f"the model at {host} cannot be reached ({answer['body']})")
        options = ["--rate N"] if answer["status"] == 429 else []
        return {"lacks": f"the model's answer: {host} gave {answer['status'] or answer['body']}", "options": options}

    def _cost_of(self, request: Message, answer: Message) -> tuple[float | None, str]:
        body, label = request["body"].encode("latin-1"), str
        if "lacks" in answer or not (api := recognise(request["method"], request["url"], body)):
            return 0.0, ""
        prompt, said = read_prompt(api.name, parse(body)), read_answer(api.name, answer["body"].encode("latin-1"))
        about = {"host": urlsplit(request["url"]).hostname or "", "status": answer["status"]}
        cost = self._price(describe_model_call(api, prompt, said, b"", label, headers=answer["headers"], **about), 0)
        return cost.usd, cost.unknown

    def _paid_for(self, request: Message) -> Message:
        if self.is_stopping or not self._admit():
            return {"lacks": CAP_REACHED}
        try:
            answer = self.send(request)
        finally:
            with self._lock:
                self._in_flight -= 1
        usd, why = self._cost_of(request, answer)
        with self._lock:
            self.calls, self._dearest_usd = self.calls + 1, max(self._dearest_usd, usd or 0)
            self.spent_usd = None if usd is None or self.spent_usd is None else self.spent_usd + usd
        if usd is None and self._max_cost is not None:
            cap = f"the cap of {dollars(self._max_cost)}"
            raise InputError(f"a call's cost is not known ({why}), so the gate cannot keep to {cap}; add [[prices]]")
        return answer | {"usd": usd}

    def ask(self, request: Message, sample: str) -> Message:
        """`sample` tells this asking from every other of the same request in one gate."""
        path = self._folder / sha256(json.dumps([sample, request["url"], request["body"]]).encode()).hexdigest()
        self._used.add(path)
        with suppress(FileNotFoundError):
            if kept := members(parse(path.read_bytes())):
                self.reused += 1
                return kept
        if (answer := self._paid_for(request)).get("status") == 200:
            write_private(path, json.dumps(answer).encode(), durable=False)
        return answer
