"""Agents whose result depends on which call gets which answer, and when. `jitter` is never recorded."""

import asyncio
import concurrent.futures
import itertools
import secrets
import time

import backtrail

numbers = itertools.count()


def jitter():
    return secrets.randbelow(4000) / 1e6


@backtrail.tool
def sample(prompt):
    time.sleep(0.02 + jitter())
    return f"{prompt}{next(numbers)}"


@backtrail.tool
async def sample_async(prompt):
    await asyncio.sleep(0.02 + jitter())
    return f"{prompt}{next(numbers)}"


def work(prompt):
    time.sleep(jitter())
    answer = sample(prompt)
    time.sleep(jitter())
    return answer


async def work_async(prompt):
    await asyncio.sleep(jitter())
    answer = await sample_async(prompt)
    await asyncio.sleep(jitter())
    return answer


async def identical_tasks():
    return await asyncio.gather(*(work_async("same") for _ in range(4)))


async def completed_tasks():
    return await sample_async(" ".join([await done for done in asyncio.as_completed([work_async(p) for p in "abcd"])]))


def identical_threads():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, ["same"] * 4))


def completed_threads():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work, prompt) for prompt in "abcd"]
        return sample(" ".join(future.result() for future in concurrent.futures.as_completed(futures)))


@backtrail.agent
def repeated(name, times):
    """Each round is a fresh race, whose winner is part of the outcome."""
    function = globals()[name]
    return [asyncio.run(result) if asyncio.iscoroutine(result := function()) else result for _ in range(times)]
