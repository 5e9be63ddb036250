"""Threads, tasks and handoffs; every kind of evidence; values of many types; and runs that end badly."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import backtrail


class Size(enum.Enum):
    LARGE = "large"


@dataclasses.dataclass
class Kite:
    size: Size
    price: decimal.Decimal


@backtrail.tool(version="1")
def weigh(parcel):
    print("ran for real")
    time.sleep(0.03 - parcel / 100)
    return parcel * 100


@backtrail.tool(version="1")
async def quote(carrier):
    print("ran for real")
    await asyncio.sleep(0.04 / len(carrier))
    return len(carrier)


@backtrail.tool(version="1")
def catalogue():
    print("ran for real")
    yield Kite(Size.LARGE, decimal.Decimal("12.50"))
    yield {(1, 2): {3}, "day": datetime.date(2026, 1, 5), "path": PurePosixPath("a/b"), "bytes": b"\xff", "big": 2**70}


@backtrail.tool(version="1")
def reserve():
    print("ran for real")
    raise LookupError("out of stock")


@backtrail.tool(effect=True, version="1")
def ship(parcel):
    print("ran for real")
    return "shipped"


@backtrail.tool(version="1")
def delegate(token):
    print("ran for real")
    source = "import sys, backtrail, team\nwith backtrail.resume(sys.stdin.read()): team.weigh(3)"
    return subprocess.run([sys.executable, "-c", source], input=token, text=True, stdout=subprocess.DEVNULL).returncode


@backtrail.agent
async def concurrent():
    with ThreadPoolExecutor(2) as pool:
        weights = list(pool.map(weigh, (1, 2)))
    thread = threading.Thread(target=lambda: weights.append(weigh(0)))
    thread.start()
    thread.join()
    return [weights, await asyncio.gather(quote("sea"), quote("airmail"))]


@backtrail.agent
def handoff():
    return delegate(backtrail.handoff())


@backtrail.agent
def evidence():
    seen = backtrail.observe("windy", source="weather", snapshot="monday")
    backtrail.snapshot(backtrail.DataState("orders", "snapshot-3"))
    backtrail.remembered(
        backtrail.MemoryItem("taste", "likes kites", datetime.datetime(2026, 1, 5, tzinfo=datetime.UTC))
    )
    backtrail.decide(
        "route", "air", alternatives=["air", "sea"], version="1", sources=[backtrail.infer("fly", sources=[seen])]
    )
    with backtrail.branch("reserve") as branch:
        try:
            reserve()
        except LookupError as error:
            branch.score(0.1)
            branch.prune(str(error))
    with backtrail.attempt("ship:A", lease_epoch=2, fenced=True, worker="packer"):
        ship("A")
    return list(catalogue())


@backtrail.agent
def crashed():
    ship("B")
    os._exit(0)
