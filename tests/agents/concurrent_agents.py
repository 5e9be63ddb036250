"""Agents whose result depends on which call gets which answer, and when. `jitter` is never recorded."""

import asyncio
import concurrent.futures
import itertools
import os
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


def _after(delay_s, prompt):
    answer = sample(prompt)
    time.sleep(delay_s)
    return answer


def looked_at_late():
    """Every future is done before `as_completed` first looks, as happens by chance on a busy machine."""
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(work, prompt) for prompt in "abcdefgh"]
    return sample(" ".join(future.result() for future in concurrent.futures.as_completed(futures)))


def overtaken_after_its_call():
    """The first call ends before the second begins, and yet its thread finishes last. The delay is not replayed."""
    delay_s = 0 if os.environ.get("BACKTRAIL_ENABLED") == "false" else 0.3
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(_after, delay_s, "a")]
        time.sleep(0.1)
        futures.append(pool.submit(_after, 0, "b"))
        return sample(" ".join(future.result() for future in concurrent.futures.as_completed(futures)))
