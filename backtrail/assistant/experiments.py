"""The tools that run the user's code. They are offered only on standard input, and run the commands of the same names."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Annotated, Final

import anyio
from pydantic import Field

from backtrail.assistant.pages import CHARS_A_TOKEN, TOKENS, as_data
from backtrail.assistant.tools import RunId

_MAX_S: Final = 3600
_STATUSES: Final = {
    0: "It passed.",
    1: "It did not pass: the code did otherwise.",
    2: "It could not run as it was asked.",
    3: "Not known: evidence is missing, so this is no pass.",
    4: "A service could not be reached.",
}

Function = Annotated[str, Field(description="MODULE:FUNCTION of the agent, from the project's folder")]
Command = Annotated[Sequence[str], Field(description="In place of a function: the program, if it was recorded as one")]
Rerun = Annotated[
    Sequence[str], Field(description="Tools whose present code should run. Others give their recorded results")
]
Live = Annotated[
    bool, Field(description="Ask the real model, which costs money. Needed once a prompt or a result changes")
]


def _options(**given: str | int | float | bool | Sequence[str] | None) -> list[str]:
    """With `=`, so that no value can pass for another option."""
    words = []
    for name, value in given.items():
        flag = "--" + name.replace("_", "-")
        values = value if isinstance(value, list | tuple) else [value] if value else []
        words += [flag if each is True else f"{flag}={each}" for each in values]
    return words


async def _run(words: Sequence[str], command: Sequence[str]) -> str:
    """A cancelled call ends the command, which then removes its own scratch folders and processes."""
    argv = [sys.executable, "-m", "backtrail", *words, "--purpose=an assistant", *(["--", *command] if command else [])]
    with tempfile.TemporaryFile() as output:
        process = await anyio.open_process(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            with anyio.move_on_after(_MAX_S):
                await process.wait()
        finally:
            if process.returncode is None:
                process.terminate()
        size, half = output.seek(0, os.SEEK_END), TOKENS * CHARS_A_TOKEN // 2
        text = os.pread(output.fileno(), 2 * half, 0)
        if size > 2 * half:
            text = text[:half] + b"\n[... cut here ...]\n" + os.pread(output.fileno(), half, size - half)
    status = _STATUSES.get(-1 if process.returncode is None else process.returncode, "It was stopped, with no result.")
    return as_data(text.decode("utf-8", "replace").strip(), notes=[status])


async def replay(
    run_id: RunId, agent: Function = "", command: Command = (), rerun: Rerun = (), live_model: Live = False
) -> str:
    """Run the project's present code on one recorded run, in a sandbox, and say where it first does otherwise.
    No side effect is made."""
    options = _options(agent=agent, rerun=rerun, live=live_model and "model")
    return await _run(["replay", run_id.lstrip("-"), *options], command)


async def gate(
    where: Annotated[
        str, Field(description="The runs to try: a condition on the `runs` view, such as agent = 'support'")
    ],
    agents: Annotated[
        Sequence[str], Field(description="MODULE:FUNCTION, or NAME=MODULE:FUNCTION for each of several agents")
    ] = (),
    command: Command = (),
    rerun: Rerun = (),
    expect: Annotated[str, Field(description="The runs that should change: a condition, or their ids")] = "",
    sessions: Annotated[bool, Field(description="Take whole sessions, so that a fix carries into later turns")] = False,
    live_model: Live = False,
    ignore_outcome: Annotated[bool, Field(description="Compare only side effects, as with a live model")] = False,
    ignore: Annotated[Sequence[str], Field(description="TOOL.ARGUMENT: free text to leave out of comparisons")] = (),
    borrow: Annotated[Sequence[str], Field(description="Tools whose unrecorded calls other runs may answer")] = (),
    evaluators: Annotated[
        Sequence[str], Field(description="MODULE:FUNCTION: score both sides, and fail if worse")
    ] = (),
    samples: Annotated[
        int | None, Field(ge=1, le=20, description="Run each this often, to tell change from chance")
    ] = None,
    max_cost: Annotated[float, Field(gt=0, description="With a live model: stop at this many dollars")] | None = None,
) -> str:
    """Prove a fix: run the project's present code on many recorded runs, in a sandbox, and list each side effect that
    changes. It passes if only the expected runs change. No side effect is made. An option that its answer suggests,
    such as --borrow, is the argument of that name here."""
    options = _options(
        where=where, agent=agents, rerun=rerun, expect=expect, sessions=sessions, live=live_model and "model",
        ignore_outcome=ignore_outcome, ignore=ignore, borrow=borrow, evaluator=evaluators, samples=samples,
        max_cost=max_cost,
    )  # fmt: skip
    return await _run(["gate", *options], command)
