"""The console's pages of a very long run, and other pages meanwhile."""

import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.harness import Bench, recorded, say


def long_run_pages(bench: Bench) -> None:
    """Wall time, over HTTP, on the embedded deployment."""

    def seconds(path: str) -> float:
        started = time.perf_counter()
        with urllib.request.urlopen(url + path, timeout=600) as response:
            response.read()
        return time.perf_counter() - started

    deployment = recorded(bench)
    small = f"/runs/{deployment.reader.resolve('latest')}"
    bench.subject("record_long", 100_000)
    deployment.catch_up()
    large, command = (
        f"/runs/{deployment.reader.resolve('latest')}",
        [sys.executable, "-m", "backtrail", "serve", "--port", "0"],
    )
    with subprocess.Popen(
        command, env=bench.environment(), cwd=bench.folder, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            alone_s = median(seconds(small) for _ in range(7))
            with ThreadPoolExecutor(1) as pool:
                first, meanwhile = pool.submit(seconds, large), []
                while not first.done():
                    meanwhile.append(seconds(small))
                    time.sleep(0.2)
            say("the first page of 100,000 events, which verifies them", f"{first.result():.1f} s")
            for view in ("conversation", "lineage", "timeline"):
                pages = [seconds(f"{large}?view={view}&page={page}") for page in range(2, 250, 25)]
                say(
                    f"later pages of its {view}: median, slowest",
                    f"{median(pages) * 1000:.0f} ms, {max(pages) * 1000:.0f} ms",
                )
            say(
                "opening one of its steps",
                f"{median(seconds(f'{large}/panel?step={n}000') for n in range(1, 8)) * 1000:.0f} ms",
            )
            say("an airline run's page, alone", f"{alone_s * 1000:.0f} ms")
            figures = f"{median(meanwhile) * 1000:.0f} ms, {max(meanwhile) * 1000:.0f} ms"
            say("the same during that first page: median, slowest", figures, median(meanwhile) / alone_s, "alone")
        finally:
            server.kill()
