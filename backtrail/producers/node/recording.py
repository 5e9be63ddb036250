"""Records the runs of one Node.js process."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.producers.log.documents import write_document
from backtrail.producers.log.scores import write_score
from backtrail.producers.log.writer import value_content
from backtrail.producers.node.bridge import Bridge
from backtrail.producers.node.protocol import Message
from backtrail.producers.node.values import error_of, value_of
from backtrail.producers.port.gateway import NO_VALUE, Live, Scope
from backtrail.producers.recording.live_run import Recording
from backtrail.producers.recording.process_recorder import Recorder
from backtrail.producers.redaction.secret_names import is_secret_variable
from backtrail.schemas import bodies as b
from backtrail.schemas.keys import StreamKey, StreamKind, is_name
from backtrail.schemas.loose_json import members, text_of
from backtrail.schemas.manifests import canonical

_MAX_OPEN_RUNS: Final = 20_000
_MAX_DOCUMENTS: Final = 1000
_PUT_IT_IN_A_TOOL: Final = (
    "Put it in a function that is a tool: wrap that in `tool`, or name it in the `tools` setting."
)


class RecordingBridge(Bridge):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.runs: dict[str, Recording] = {}
        self._recorder, self._settings = recorder, recorder.settings
        self.link_hosts = recorder.settings.link_hosts
        self._documents: dict[object, str] = {}

    def take(self, message: Message) -> Message:
        """A message may have waited in Node.js, so events are dated by its clock."""
        if recording := self.runs.get(text_of(message.get("run"))):
            recording.writer.now_us = message["at"]
        return super().take(message)

    def scope_of_the_run(self, run: str) -> Scope | None:
        return Scope(self.runs[run]) if run in self.runs else None

    def used(self, scope: Scope, what: str, message: Message, *, writes: bool) -> None:
        if not scope.parent:
            scope.gateway.uncaptured(what, _PUT_IT_IN_A_TOOL)
        elif writes:
            self.runs[message["run"]].saw_write_inside(scope.parent, b.OBSERVED)

    def on_hello(self, message: Message) -> Message:
        welcome = super().on_hello(message)
        self._recorder.also_hide(members(message.get("variables")))
        return welcome

    def _document(self, tenant: str, kind: StreamKind, about: object, make: Callable[[], bytes | None]) -> str:
        if (slot := (tenant, kind, about)) not in self._documents:
            self._documents = self._documents if len(self._documents) < _MAX_DOCUMENTS else {}
            self._documents[slot] = (
                write_document(tenant, kind, data, self._recorder.append) if (data := make()) else ""
            )
        return self._documents[slot]

    def _environment(self) -> bytes:
        variables, redactor = members(self.hello.get("variables")), self._recorder.redactor()
        return canonical(
            {
                "format": "backtrail.environment.v1",
                "git": None,
                "lockfiles": {},
                "runtime": {"implementation": "node", "node": text_of(self.hello.get("node"))},
                "image": None,
                "packages": {},
                "variables": [
                    [name, redactor.fingerprint(text_of(value))[:12]] for name, value in sorted(variables.items())
                ],
                "secret_variables": sorted(
                    name for name, value in variables.items() if value and is_secret_variable(name)
                ),
            }
        )

    def _opened(self, message: Message) -> Recording:
        tenant, tier = message.get("tenant") or self._settings.own_tenant, message.get("tier")
        tier = self._settings.tier if tier is None else tier
        if not (isinstance(tenant, str) and is_name(tenant) and is_name(message["run"])) or tier not in (0, 1, 2, 3):
            raise InputError("a tenant is 1 to 128 letters, digits and _.@-, and a tier is 0, 1, 2 or 3")
        if len(self.runs) >= _MAX_OPEN_RUNS:
            self.abandon(next(iter(self.runs)))
        recording = self.runs[message["run"]] = self._recorder.recording(StreamKey(tenant, message["run"]), tier)
        recording.writer.now_us = message["at"]
        return recording

    def on_begin(self, message: Message) -> None:
        recording, redactor, sources = (
            self._opened(message),
            self._recorder.redactor(),
            self.sources.get(message["entry"]),
        )
        tenant, name = recording.key.tenant, redactor.label(text_of(message.get("release")))
        release = source_files = ""
        if sources:
            release = self._document(tenant, StreamKind.RELEASE, (sources, name), lambda: sources.manifest(name))
        if sources and recording.tier == 3 and self._settings.store_source:
            source_files = self._document(
                tenant, StreamKind.SOURCE, sources, lambda: sources.stored(self.hello["folder"], redactor)
            )
        about = recording.labeller.news(**_about(message)) or b.Label()
        recording.links.called_by = list(map(text_of, message.get("callers", ())))
        task = b.Task(
            name=redactor.label(text_of(message.get("name")) or os.path.basename(message["entry"]) or "node"),
            entry="command" if message.get("isAProgram") else "function",
            release=release,
            release_name=name,
            environment=self._document(tenant, StreamKind.ENVIRONMENT, None, self._environment),
            source_files=source_files,
            called_by=recording.links.called_by,
            tier=recording.tier,
            subjects=about.subjects,
            folded_subjects=about.folded_subjects,
            session=about.session,
            labels=about.labels,
            captured=[b.CAPTURE_V2, b.REDACTION_V2, b.RELEASE_V2, b.NODE, *[b.NODE_FINDS_TOOLS] * self.finds_tools],
            time_zone=redactor.label(text_of(self.hello.get("zone"))),
        )
        recording.emit(
            task, [value_content("task", value_of(message["task"]), redactor)] if message.get("task") else []
        )

    def on_inner(self, message: Message) -> None:
        if recording := self.runs.get(message["run"]):
            recording.label(**_about(message))

    def on_http(self, message: Message) -> Message | None:
        if (link := message.get("link")) and message["run"] in self.runs:
            self.runs[message["run"]].links.expect(text_of(link))
        return super().on_http(message)

    def end_calls_of(self, run: str) -> None:
        for number in [number for number, call in self.calls.items() if call.run == run]:
            if isinstance(ticket := self.calls.pop(number).ticket, Live):
                ticket.end(b.ABANDONED)

    def on_finish(self, message: Message) -> Message:
        self.end_calls_of(message["run"])
        if recording := self.runs.pop(message["run"], None):
            outcome = (
                (error_of if message["ending"] == b.RAISED else value_of)(message["value"])
                if message.get("value")
                else NO_VALUE
            )
            recording.finish(message["ending"], outcome)
        return {"op": "stored", "run": message["run"]}

    def on_lost(self, message: Message) -> Message | None:
        """Node.js had no room for some of the run, or sent some to a sidecar that has since gone."""
        recording = self.runs.get(message["run"]) or self._opened(message)
        recording.emit(
            b.Gap("events that the sidecar did not get", "lost", remedy="Keep the sidecar up, and give it more CPU.")
        )
        if message.get("isOver"):
            self.runs.pop(message["run"]).close()
            return {"op": "stored", "run": message["run"]}
        return None

    def abandon(self, run: str) -> None:
        """The process has gone, or is far behind. A side effect that was under way keeps no ending, so it stays unknown."""
        self.calls = {number: call for number, call in self.calls.items() if call.run != run}
        (recording := self.runs.pop(run)).emit(
            b.Gap("the rest of the run, since the service or the sidecar stopped", "lost")
        )
        recording.close()

    def on_score(self, message: Message) -> Message:
        known = self._recorder.recent_runs.get(text_of(message["of"]))
        tenant = message.get("tenant") or (known.tenant if known else self._settings.own_tenant)
        write_score(
            self._recorder.append,
            self._recorder.redactor(),
            StreamKey(tenant, message["of"]),
            name=message["name"],
            value=message["value"],
            author=message.get("author") or self._settings.own_actor,
            comment=text_of(message.get("comment")),
            step=message.get("step"),
            tier=known.tier if known and known.tenant == tenant else self._settings.tier,
        )
        return {"op": "stored"}


def _about(message: Message) -> Mapping[str, Any]:
    return {
        "session": message.get("session"),
        "labels": message.get("labels"),
        "subjects": message.get("subjects") or (),
    }
