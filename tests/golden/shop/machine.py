"""Files, programs, clocks and random numbers."""

import asyncio
import datetime
import glob
import os
import random
import subprocess
import time
import uuid
from pathlib import Path

import backtrail


@backtrail.agent
def files():
    seen = [Path("inbox/order.txt").read_text(), sorted(os.listdir("inbox")), sorted(glob.glob("inbox/*.txt"))]
    with open("inbox/photo.bin", "rb") as photo:
        seen += [photo.read().hex(), os.path.exists("inbox/absent.txt")]
    os.makedirs("outbox", exist_ok=True)
    Path("outbox/draft.txt").write_text("Dear Ann,")
    with open("outbox/draft.txt", "a") as draft:
        draft.write(" it has shipped.")
    os.rename("outbox/draft.txt", "outbox/letter.txt")
    seen.append(Path("outbox/letter.txt").read_text())
    os.remove("outbox/letter.txt")
    return seen


async def start_asynchronously():
    process = await asyncio.create_subprocess_exec("/bin/echo", "later", stdout=subprocess.PIPE)
    return (await process.communicate())[0].decode()


@backtrail.agent
def programs():
    shouted = subprocess.run(["/usr/bin/tr", "a-z", "A-Z"], input="kite", capture_output=True, text=True)
    with subprocess.Popen("echo one; echo two; exit 3", shell=True, stdout=subprocess.PIPE, text=True) as process:
        lines = list(process.stdout)
    return [shouted.stdout, lines, process.returncode, os.system("exit 1"), asyncio.run(start_asynchronously())]


@backtrail.agent
def ambient():
    clocks = [time.time(), datetime.datetime.now().isoformat(), datetime.date.today().isoformat()]
    return [*clocks, random.random(), random.choice("abcdef"), random.randint(0, 10**9), str(uuid.uuid4())]
