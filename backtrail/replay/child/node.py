"""The process of a Node.js program's replay. It confines itself, starts Node.js, and answers it from the recording."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NoReturn

from backtrail.errors import LoadError
from backtrail.producers.capture.scripts import recorded_scripts
from backtrail.producers.node.bridge import Bridge
from backtrail.producers.node.protocol import (
    PIPES_VARIABLE,
    Message,
    Pipes,
    messages_in,
    package_file,
    pipes_in,
    with_the_package,
)
from backtrail.producers.node.sources import Sources
from backtrail.producers.node.values import THROWN, error_of, value_of
from backtrail.producers.port.gateway import Live, Scope, Served, as_it_came
from backtrail.producers.port.scope import entered
from backtrail.producers.values.restoration import Restorer
from backtrail.replay.child.answers import Overridden, Recorded
from backtrail.replay.child.checking import judge
from backtrail.replay.child.gateway import ReplayGateway
from backtrail.replay.child.main import Child
from backtrail.replay.child.openings import tell_the_kernels_witness_to_begin
from backtrail.replay.child.sandbox import admit_the_witness
from backtrail.replay.child.session import Session
from backtrail.replay.child.state import ReplayStopped
from backtrail.replay.plan import Observed, Why
from backtrail.schemas import bodies as b
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.values import plain
from backtrail.settings import load_object


class _Thrown(Exception):
    """Its one argument is what JavaScript threw, encoded."""


class _AsRecorded(Restorer):
    """Values stay encoded, since it is Node.js that makes them again."""

    def restore(self, tree: Any) -> Any:
        return _Thrown(members(tree.get("v")).get(THROWN)) if members(tree).get("$") == "exception" else tree


class _ReplayBridge(Bridge):
    """It outlasts a turn, since a rehearsal's turns all run in one Node.js process."""

    session: "NodeSession"

    def __init__(self) -> None:
        super().__init__()
        self._due: deque[int] = deque()
        self._loop = asyncio.new_event_loop()
        self._waited_for: set[int] = set()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @property
    def _gateway(self) -> ReplayGateway:
        return self.session.gateway

    def scope_of_the_run(self, run: str) -> Scope:
        return self.session.scope

    def used(self, scope: Scope, what: str, message: Message, *, writes: bool) -> None:
        gateway, is_in_a_live_tool = self._gateway, bool(scope.parent) and not scope.is_rerun
        if (
            not gateway.has_begun
            or (is_in_a_live_tool and not writes)
            or (writes and gateway.may_write(message.get("path", "/")))
        ):
            return  # the kernel still bars what a replay may not do, and its witness sees what is read
        if message.get("isLate"):
            gateway.note_reason(
                Why.EFFECT_NOT_COMPARED, f"it leaves {what}, and what that would go on to do was not compared"
            )
        elif writes or message.get("stops"):
            gateway.lack(f"{what}, which is not captured")
        else:
            gateway.substituted(f"{what} is not captured, so it gave today's data")

    def opened(self, message: Message, ticket: Live | Served) -> Message:
        if isinstance(ticket, Live) and ticket.double:
            arguments = plain(members(message.get("arguments")).get("tree"))
            ticket.end(
                b.RETURNED,
                result := ticket.double(*arguments["arguments"])
                if list(arguments) == ["arguments"]
                else ticket.double(**arguments),
            )
            ticket = Overridden(parse(self._gateway.encoded(result)))
        super().opened(message, ticket)
        if not isinstance(ticket, Served):
            return {}
        reply: Message = {"served": True, "ending": ticket.ending} | (
            {"awaited": ticket.awaited} if isinstance(ticket, Recorded) else {}
        )
        if isinstance(ticket, Recorded):
            reply["lastedMs"] = ticket.lasted_us / 1000
        if message["op"] == "http":
            answer = as_it_came(ticket.reply()) if message.get("isRaw") else ticket.reply()
            reply |= {"status": answer.status, "reason": answer.reason, "headers": answer.headers}
            reply |= {"chunks": list(map(len, answer.chunks)), "body": b"".join(answer.chunks)}
        return reply

    def on_hello(self, message: Message) -> Message:
        gateway = self._gateway
        self.named_tools = gateway.plan.tools if self.finds_tools else ()
        return super().on_hello(message) | {
            "run": gateway.key.run_id,
            "isReplay": True,
            "isAProgram": bool(gateway.plan.command),
        }

    def on_begin(self, message: Message) -> None:
        self.session.identify(self.sources.get(message["entry"]), message.get("release"))
        self._gateway.has_begun = True

    def on_inner(self, message: Message) -> None:
        if "entry" in message and not self._gateway.observed.release:
            self.session.identify(self.sources.get(message["entry"]), message.get("release"))

    def on_next(self, _: Message) -> Message:
        return {"function": self._gateway.plan.function}

    def on_unloadable(self, message: Message) -> NoReturn:
        raise LoadError(f"cannot load {self._gateway.plan.function}: {message['why']}")

    def on_task(self, _: Message) -> Message:
        self._gateway.begin_here()
        return {"value": self.session.task()}

    def on_look_alike(self, message: Message) -> None:
        self._gateway.substituted(f"{message['type']} is a library's class, so a look-alike stood in for it")

    def on_turn(self, message: Message) -> None:
        async def wait(ticket: Served) -> None:
            await ticket.turn()
            self._due.append(message["call"])

        if isinstance(ticket := self.calls[message["call"]].ticket, Served):
            self._waited_for.add(message["call"])
            asyncio.run_coroutine_threadsafe(wait(ticket), self._loop)

    def on_due(self, _: Message) -> Message:
        return {"call": self._due.popleft()} if self._due else {}

    def on_result(self, message: Message) -> Message | None:
        if not isinstance(ticket := self.calls[message["call"]].ticket, Served):
            return None
        if message["call"] not in self._waited_for:
            ticket.wait()
        try:
            return {"value": ticket.result()}
        except _Thrown as thrown:
            return {"error": thrown.args[0]}

    def on_finish(self, message: Message) -> None:
        self.session.ended(
            message["ending"], (error_of if message["ending"] == b.RAISED else value_of)(message.get("value"))
        )


class _Node:
    """The Node.js process, and the pipes to it."""

    def __init__(self, command: list[str], folder: Path, pipes: Pipes) -> None:
        self.bridge, self._pipes = _ReplayBridge(), pipes
        self.process = subprocess.Popen(with_the_package(command), env=os.environ | {PIPES_VARIABLE: str(folder)})
        self._messages: Iterator[Message] = messages_in(pipes.asks)
        self._unanswered: Message | None = None
        threading.Thread(target=self._hang_up_at_its_end, daemon=True).start()

    def _hang_up_at_its_end(self) -> None:
        self.process.wait()
        self._pipes.hang_up()

    def serve(self, session: "NodeSession") -> bool:
        """Until the turn is finished, or else the process has ended. It waits for its answer until the next turn."""
        self.bridge.session, reply = session, self._unanswered
        while True:
            if reply is not None:
                with suppress(BrokenPipeError):
                    self._pipes.answer(reply)
            if (message := next(self._messages, None)) is None:
                self.process.wait()
                return False
            reply = self.bridge.take(message)  # in a replay, Node.js waits after every message
            if message["op"] == "finish":
                self._unanswered = reply
                return True


class NodeSession(Session):
    node: _Node  # of the class, since one serves every turn

    def identify(self, sources: Sources | None, declared: str | None) -> None:
        """A program that is replayed has no name for its release, and is compared under the recorded one."""
        name = self._task.release_name if self._task.entry == "command" else self.redactor.label(text_of(declared))
        if sources:
            document = sources.manifest(name, self._plan.release.original_hashes if self._plan.release else {})
            self._observed.release = sha256(document).hexdigest()
            self._observed.candidate_document = self._observed.release_document = document.decode()

    def task(self) -> Any:
        return self._task_to_give(self._graph.task or self.gateway.lack("the event that began the run"))

    def ended(self, ending: str, value: Any) -> None:
        self._ended(ending, value)
        self._outcome = plain(self._observed.outcome)

    def run_function(self) -> None:
        gateway = self.gateway
        gateway.restorer = _AsRecorded(gateway.lack)
        self.node.bridge.finds_tools = b.NODE_FINDS_TOOLS in self._task.captured
        gateway.live.load_doubles()
        with suppress(ReplayStopped):
            has_finished = self.node.serve(self)
            if self.node.process.returncode == -signal.SIGSYS:
                gateway.block("reach the network from native code")
            if not (has_finished or self._plan.command):
                gateway.lack(
                    f"an outcome: Node.js ended with status {self.node.process.returncode} before the agent had"
                )
            if self._plan.check and self._graph.task:
                with entered(None):
                    judge(
                        load_object(self._plan.check),
                        self._observed,
                        self._outcome,
                        self._graph.value(self._graph.task, "task"),
                    )

    def finish(self) -> Observed:
        for script in recorded_scripts(self._graph):  # which this process reads, to compare their hashes
            self.gateway.account_for(os.path.abspath(script))
        observed = super().finish()
        if program := self.node.bridge.hello.get("program"):
            observed.openings.prefixes.append(os.path.dirname(os.path.dirname(program)))
        return observed


class NodeChild(Child):
    session_type = NodeSession

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        admit_the_witness()
        plan = self._enter(folder, starts_a_program=True)
        gateway = self.session.gateway
        command = [*plan.command] or ["node", str(package_file("runner.ts"))]
        recorded = (
            members(gateway.graph.value(gateway.graph.task, "task")).get("argv", []) if gateway.graph.task else []
        )
        if plan.command and (own := _arguments_in(command[1:])) != (original := _arguments_in(recorded)):
            gateway.assume(
                f"the program was given {'other arguments than' if own else 'no arguments, so it got those of'} the original"
            )
            command += [] if own else original
        pipes = cleanup.enter_context(pipes_in(folder / "out"))
        tell_the_kernels_witness_to_begin()
        NodeSession.node = _Node(command, folder / "out", pipes)

    def _take_over_from(self, earlier: ReplayGateway) -> None:
        self.session.gateway.witness = earlier.witness

    def leave(self, error: str = "") -> NoReturn:
        """With the program's own exit status, which is its outcome."""
        process = NodeSession.node.process
        status = process.poll() or 0
        process.kill()
        self.report(error)
        os._exit(max(status, 0))


def _arguments_in(words: list[str]) -> list[str]:
    """What follows the script among Node's own words."""
    script = next(
        (
            at
            for at, word in enumerate(words)
            if word.endswith(("js", "ts"))
            and words[at - 1 : at] not in (["--import"], ["-r"], ["--require"])
            and not word.startswith("-")
        ),
        len(words),
    )
    return words[script + 1 :]


if __name__ == "__main__":
    with ExitStack() as stack:
        running = NodeChild(Path(sys.argv[1]), stack)
        running.leave(running.run())
