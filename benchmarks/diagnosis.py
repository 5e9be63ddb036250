"""How often `diagnose` names the right step: in passing runs with one planted fault, and in real failures.

It needs τ-bench trajectories, of any domain. Their `actions` and rewards are used only for scoring and for `--good`.
"""

import json
import os
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import httpx2

import backtrail
from backtrail.deployment import open_deployment
from backtrail.evidence.contents import leaves
from backtrail.evidence.lineage import Lineage
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.usual import Profile
from backtrail.forensics.investigation.diagnosis import diagnose
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import text_of
from benchmarks.harness import Bench, say

Message = dict[str, Any]
CAUSES = ("data", "model", "code", "tool")
_HAND_OVER = "transfer_to_human_agents"  # changes no record, so the tasks do not list it
_ONLY_READS = ("get_", "search_", "list_", "find_", "calculate", "think")


class Fault(NamedTuple):
    cause: str
    entry: int  # the message at which it enters
    asked: int  # the message that asks for the side effect
    right: Any
    wrong: Any


def _request_in(message: Message) -> tuple[str, dict[str, Any]] | None:
    calls = message.get("tool_calls")
    return (calls[0]["function"]["name"], json.loads(calls[0]["function"]["arguments"])) if calls else None


def _effects_in(messages: Sequence[Message]) -> list[tuple[int, str, dict[str, Any]]]:
    asked = ((at, request) for at, message in enumerate(messages[:-1]) if (request := _request_in(message)))
    return [(at, name, arguments) for at, (name, arguments) in asked if not name.startswith(_ONLY_READS)]


def _whole_word(value: Any) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w.-]){re.escape(str(value))}(?![\w-]|\.\d)")


def _swapped(value: Any, fault: Fault) -> Any:
    if isinstance(value, dict):
        return {name: _swapped(item, fault) for name, item in value.items()}
    if isinstance(value, list):
        return [_swapped(item, fault) for item in value]
    if isinstance(value, str):
        return _whole_word(fault.right).sub(str(fault.wrong), value)
    return fault.wrong if value == fault.right and not isinstance(value, bool) else value


def plant(messages: Sequence[Message], cause: str, chance: random.Random) -> Fault | None:
    """In an id, a date or an amount of a side effect. Where it enters is found by plain search, and not by Backtrail."""
    texts, options = [text_of(each.get("content")) + text_of(_request_in(each)) for each in messages], []
    for asked, _, arguments in _effects_in(messages):
        for _, value in leaves(arguments):
            is_an_amount = type(value) in (int, float) and float(value) >= 10
            if is_an_amount or (isinstance(value, str) and re.fullmatch(r"[\w#-]*\d[\w-]*", value)):
                first = next((at for at, text in enumerate(texts) if _whole_word(value).search(text)), asked)
                was_looked_up = messages[first]["role"] == "tool" and first - 1 not in [
                    at for at, *_ in _effects_in(messages)
                ]
                if cause in ("model", "code") or was_looked_up:
                    options.append((asked if cause in ("model", "code") else first, asked, value))
    if not options:
        return None
    entry, asked, right = chance.choice(options)
    wrong: Any = right
    while wrong == right:
        if isinstance(right, str):
            wrong = re.sub(r"\d(?=\D*$)", lambda _: str(chance.randrange(10)), right)
        else:
            wrong = right + chance.randrange(1, 60)
    return Fault(cause, entry, asked, right, wrong)


def play(messages: Sequence[Message], fault: Fault | None = None) -> str:
    """Record an agent that holds this conversation, and return its run. Each message after the first is one step."""
    script = list(messages)
    for at in range(fault.entry, len(script)) if fault and fault.cause != "code" else ():
        if fault and (fault.cause != "tool" or script[at]["role"] == "assistant"):
            script[at] = _swapped(script[at], fault)
    said: list[Message] = [script[0]]

    def answer(**_: Any) -> Any:
        if fault and (fault.cause, fault.entry) == ("tool", len(said)):
            raise TimeoutError("the service did not answer")
        return script[len(said)]["content"]

    def model(_: Any) -> Any:
        return httpx2.Response(200, json={"model": "played-2024-05-13", "choices": [{"message": script[len(said)]}]})

    with backtrail.run(name="support") as run, httpx2.Client(transport=httpx2.MockTransport(model)) as client:
        while len(said) < len(script):
            if script[len(said)]["role"] == "assistant":
                reply = client.post(
                    "http://model.invalid/v1/chat/completions", json={"model": "played", "messages": said}
                )
                said.append(reply.json()["choices"][0]["message"])
            elif request := _request_in(said[-1]):
                name, arguments = request
                if fault and (fault.cause, fault.asked) == ("code", len(said) - 1):
                    arguments = _swapped(arguments, fault)
                try:
                    result = backtrail.tool(name=name, effect=not name.startswith(_ONLY_READS))(answer)(**arguments)
                except TimeoutError:
                    result = "{}"
                said.append({"role": "tool", "tool_call_id": said[-1]["tool_calls"][0]["id"], "content": result})
            else:
                said.append({"role": "user", "content": backtrail.tool(name="listen")(answer)()})
    return run.id


def _histories(run_ids: Sequence[str]) -> list[History]:
    deployment = open_deployment()
    deployment.catch_up()
    keys = (StreamKey("default", run_id) for run_id in run_ids)
    return [History(Lineage(key, deployment.store.load(key).events)) for key in keys]


def planted_faults(
    conversations: Sequence[Any], seed: int = 0, shown: list[bool] | None = None
) -> dict[str, list[int | None]]:
    """By cause, the rank that each fault was given: its event and its cause must both be right.

    `shown` gains, for each suspect that was shown, whether it was right.
    """
    chance, ranks = random.Random(seed), {}
    for cause in CAUSES:
        passing = (each["traj"] for each in conversations if each["reward"] == 1)
        faults = [
            (messages, fault) for messages in passing for _ in range(2) if (fault := plant(messages, cause, chance))
        ]
        ranks[cause] = list[int | None]()
        for (_, fault), history in zip(faults, _histories([play(*each) for each in faults]), strict=True):
            effect, entered = history.steps[fault.asked], history.steps[fault.entry - 1]
            event = effect.start if cause == "code" else entered.end
            suspects = diagnose(history, step=effect, value=str(fault.wrong)).suspects
            found = (rank for rank, s in enumerate(suspects, 1) if event and (s.event, s.cause) == (event.id, cause))
            ranks[cause].append(next(found, None))
            if shown is not None and event:
                shown += [(s.event, s.cause) == (event.id, cause) for s in suspects if s.shown]
    return ranks


def real_failures(conversations: Sequence[Any], shown: list[bool] | None = None) -> dict[str, list[int | None]]:
    """By method, the rank given to the first change that the task did not call for, or to the answer that asked for it."""
    histories = _histories([play(each["traj"]) for each in conversations])
    good = [Profile.of(history) for each, history in zip(conversations, histories, strict=True) if each["reward"] == 1]
    ranks: defaultdict[str, list[int | None]] = defaultdict(list)
    for each, history in zip(conversations, histories, strict=True):
        wanted = [(action["name"], action["kwargs"]) for action in each["info"]["task"]["actions"]]
        effects = _effects_in(each["traj"])
        made = [effect for effect in effects if not each["traj"][effect[0] + 1]["content"].startswith("Error")]
        wrong = next((at for at, name, given in made if (name, given) not in wanted and name != _HAND_OVER), None)
        if each["reward"] < 1 and wrong is not None:
            ranks["side effects in order"].append(1 + [at for at, *_ in effects].index(wrong))
            ranks["the same, less those refused"].append(1 + [at for at, *_ in made].index(wrong))
            for method, runs in (("diagnose", []), ("diagnose --good", good)):
                suspects = diagnose(history, good=runs).suspects
                if shown is not None:
                    shown += [suspect.step in (wrong, wrong + 1) for suspect in suspects if suspect.shown]
                steps = (suspect.step for suspect in suspects)
                ranks[method].append(next((n for n, step in enumerate(steps, 1) if step in (wrong, wrong + 1)), None))
    return dict(ranks)


def within(ranks: Sequence[int | None], most: int) -> int:
    return sum(rank is not None and rank <= most for rank in ranks)


def accuracy(bench: Bench) -> None:
    conversations = json.loads(bench.trajectories.read_text(encoding="utf-8")) if bench.trajectories else []
    if not (conversations and "reward" in conversations[0]):
        say("skipped: it needs τ-bench trajectories", "")
        return
    with patch.dict(os.environ, bench.environment(), clear=True):
        shown: dict[str, list[bool]] = {"planted": [], "real": []}
        planted = planted_faults(conversations, shown=shown["planted"])
        real = real_failures(conversations, shown["real"])
    for title, are_right in shown.items():
        say(f"{title}: suspects that were shown", f"{len(are_right)}, of which {are_right.count(False)} wrong")
    planted["all"] = [rank for ranks in planted.values() for rank in ranks]
    for title, ranks in {**{f"planted: {cause}": each for cause, each in planted.items()}, **real}.items():
        say(f"{title}, of {len(ranks)}", f"first {within(ranks, 1)}, first three {within(ranks, 3)}")
