"""A DevOps agent: rolls out an image under a lease. Its first attempt is fenced off, and its second lands."""

from contextlib import suppress
from typing import Any

from model import ask, scripted

import backtrail

cluster: dict[str, Any] = {"image": "api:41", "epoch": 10}


class Fenced(Exception):
    pass


@backtrail.tool(source="control plane", authority="cluster", scope="production/api")
def running_image() -> str:
    return str(cluster["image"])


@backtrail.tool(
    effect=True, precondition=lambda image, epoch: cluster["image"], postcondition=lambda image, epoch: cluster["image"]
)
def roll_out(image: str, epoch: int) -> None:
    if epoch < cluster["epoch"]:
        raise Fenced(f"lease {epoch} has expired")
    cluster["image"] = image


@backtrail.policy(alternatives=["roll out", "leave"])
def plan(running: str, wanted: str) -> str:
    return "leave" if running == wanted else "roll out"


@backtrail.agent(release="devops-1")
def agent(change: str, wanted: str, model: str) -> str:
    before = running_image()
    backtrail.snapshot(
        backtrail.DevOpsState("production", before, change, approver="release-managers", rollback_target=before)
    )
    backtrail.infer(ask(model, f"Why is the API failing? It runs {before}."))
    for epoch in (9, 10) if plan(before, wanted) == "roll out" else ():
        with suppress(Fenced), backtrail.attempt(f"{change}:{wanted}", lease_epoch=epoch, fenced=True):
            roll_out(wanted, epoch)
            break
    healthy = running_image() == wanted
    backtrail.verdict(wanted, healthy, verifier="health check", version="1")
    backtrail.conclude(wanted, passed=healthy)
    return wanted


if __name__ == "__main__":
    with scripted("Probably a stale image.") as url:
        print(agent("CHG-88", "api:42", url))
