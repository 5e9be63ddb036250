"""`backtrail record -- node …`: this process records what the program tells it, as one run."""

import logging
import os
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from backtrail.errors import BacktrailError, InputError
from backtrail.evidence.integrity import REPLAY_TIER
from backtrail.producers.capture.scripts import hashes_of_scripts, note_scripts
from backtrail.producers.node.protocol import (
    PIPES_VARIABLE,
    Message,
    Pipes,
    check_the_version,
    messages_in,
    pipes_in,
    with_the_package,
)
from backtrail.producers.node.recording import RecordingBridge
from backtrail.producers.recording.launching import Begun, RecordedCommand, exit_outcome
from backtrail.producers.recording.process_recorder import Recorder
from backtrail.producers.recording.signals import Forwarder
from backtrail.schemas.loose_json import members
from backtrail.settings import load_settings

log = logging.getLogger("backtrail")


class _ProgramBridge(RecordingBridge):
    finds_tools = True

    def __init__(self, recorder: Recorder, argv: Sequence[str], options: Mapping[str, Any]) -> None:
        super().__init__(recorder)
        self.run, self.named_tools = os.urandom(16).hex(), recorder.settings.tools
        self._described = {**options, "task": {"tree": {"argv": recorder.redactor().command(argv)}}}

    def on_hello(self, message: Message) -> Message:
        return super().on_hello(message) | {"run": self.run, "isAProgram": True}

    def on_begin(self, message: Message) -> None:
        super().on_begin(message | self._described)

    def on_call(self, message: Message) -> Message | None:
        if message["role"] == "program":
            given = members(message["arguments"]["tree"])
            note_scripts(self.runs[self.run], hashes_of_scripts(given["command"], given.get("cwd")))
        return super().on_call(message)

    def serve(self, pipes: Pipes) -> None:
        """The program waits for some answers, so it is given one whatever goes wrong."""
        for message in messages_in(pipes.asks):
            try:
                reply = self.take(message)
            except Exception as error:
                reply = {}
                if self.run in self.runs:
                    self.runs[self.run].hook_failed(f"the message `{message['op']}` from Node.js", error)
                else:
                    log.error("%s", error if isinstance(error, BacktrailError) else repr(error))
            if message.get("waits"):
                with suppress(BrokenPipeError):
                    pipes.answer(reply)


def record_node(command: Sequence[str], options: Mapping[str, Any], *, to_stderr: bool) -> RecordedCommand:
    check_the_version(command[0])
    recorder = Recorder(load_settings())
    bridge = _ProgramBridge(recorder, command[1:], options)
    with tempfile.TemporaryDirectory(prefix="backtrail-") as folder, pipes_in(Path(folder)) as pipes:
        (serving := threading.Thread(target=bridge.serve, args=(pipes,), daemon=True)).start()
        variables = os.environ | {PIPES_VARIABLE: folder}
        child = subprocess.Popen(with_the_package(command), env=variables, stdout=2 if to_stderr else None)
        with Forwarder(child):
            status = child.wait()
        pipes.hang_up()
        serving.join()
    if (recording := bridge.runs.get(bridge.run)) is None:
        raise InputError("nothing was recorded, since Node.js did not start the program")
    recording.writer.now_us = None
    bridge.end_calls_of(bridge.run)
    recording.finish(*exit_outcome(status))
    recorder.leave()
    obstacles = [*recording.obstacles, *["some events could not be written"] * recording.writer.has_lost_events]
    obstacles += [f"tier {recording.tier} keeps no requests or results"] * (recording.tier < REPLAY_TIER)
    return RecordedCommand(
        Begun(*recording.key, recording.tier, "", recorder.redactor().command(command)), status, obstacles
    )
