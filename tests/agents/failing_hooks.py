"""Makes each hook, and then each function of the recorder, fail in turn. Writes what came of it to `trials.json`."""

import asyncio
import importlib
import inspect
import json
import logging
import mmap
import shutil
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import hooked_work

import backtrail
from backtrail.producers.hooking.guard import Hook
from backtrail.producers.integration import integrations
from backtrail.producers.port.scope import entered, process

# What the hooks call to take their notes, as against the guard and the hooks' own lines.
RECORDER = ("recording", "log", "values", "redaction", "capture", "tool_finding", "port.origins", "port.functions")

STANDS_FOR_THE_AGENTS_OBJECT = "backtrail.producers.capture.pipes.Pipe."  # it only passes calls on, to the guard


class Fault(Exception):
    pass


def observe(work):
    """What the work returns or raises, what its tools did, and what requests the server got."""
    hooked_work.done.clear()
    try:
        result = asyncio.run(work()) if inspect.iscoroutinefunction(work) else work()
    except Exception as error:
        logging.getLogger("trial").exception("%s raised", work.__name__)
        shutil.rmtree("desk", ignore_errors=True)
        return f"raised {error!r}"
    with entered(None):
        requests = Path("requests").read_text()
        Path("requests").write_text("")
    return repr((result, hooked_work.done, requests))


def in_a_run(work, fault):
    with backtrail.run(work.__name__) as run, fault:
        return observe(work), run.id


@contextmanager
def bodies_replaced(hooks, wrap):
    bodies = [hook.body for hook in hooks]
    for number, hook in enumerate(hooks):
        hook.body = wrap(number, hook.body)
    try:
        yield
    finally:
        for hook, body in zip(hooks, bodies, strict=True):
            hook.body = body


faults = []  # one for each that was raised in the present trial


def raise_fault():
    faults.append(Fault)
    raise Fault


def failing_at_its_start(_number, _body):
    return lambda *_: raise_fault()


def failing_at_its_end(_number, body):
    """Even if the agent's own call raised, which is then the error that the agent must get."""

    async def fail_later(*args):
        with suppress(Exception):
            await body(*args)
        raise_fault()

    def fail(*args):
        if inspect.iscoroutinefunction(type(args[-3]).__call__):
            return fail_later(*args)
        with suppress(Exception):
            if inspect.iscoroutine(unused := body(*args)):
                unused.close()
        return raise_fault()

    return fail


def first_work_of(hooks):
    """By hook, the first piece of work that reaches it."""
    found, reached = {}, mmap.mmap(-1, len(hooks))  # shared, since two hooks run only in a forked child

    def noting(number, body):
        def noted(*args):
            reached[number] = 1
            return body(*args)

        return noted

    for work in hooked_work.WORK:
        in_a_run(work, bodies_replaced(hooks, noting))
        found = {hook: work for number, hook in enumerate(hooks) if reached[number]} | found
    return found


@contextmanager
def on_each_call(see):
    """If `see` raises, the function that was called does, and `see` is not called again on that thread."""
    threading.settrace(see)
    sys.settrace(see)
    try:
        yield
    finally:
        sys.settrace(None)
        threading.settrace(None)


def recorders_functions():
    """By the code of each function, its name and the first piece of work that reaches it."""
    found, packages = {}, tuple(f"backtrail.producers.{name}" for name in RECORDER)
    for work in hooked_work.WORK:

        def see(frame, *_, work=work):
            module, code = frame.f_globals.get("__name__"), frame.f_code
            if code not in found and str(module).startswith(packages) and code.co_name.isidentifier():
                found[code] = f"{module}.{code.co_qualname}", work

        in_a_run(work, on_each_call(see))
    return found


def failing_in(code):
    def see(frame, *_):
        # A thread that an earlier trial started keeps that trial's tracer, and must not use up this one's fault.
        if frame.f_code is code and not faults and threading.gettrace() is see:
            raise_fault()

    return on_each_call(see)


def main():
    logging.getLogger("backtrail").setLevel(logging.ERROR)
    process.is_the_agent = True  # which puts more hooks in place
    unrecorded = {work: observe(work) for work in hooked_work.WORK}
    assert not any(seen.startswith("raised") for seen in unrecorded.values()), unrecorded
    for module in (module for integration in integrations() for module in integration.patches):
        with suppress(ModuleNotFoundError):
            importlib.import_module(module)
    trials = []

    def try_out(name, when, work, fault):
        faults.clear()
        seen, run = in_a_run(work, fault)
        change = None if seen == unrecorded[work] else f"{work.__name__} gave {seen}, not {unrecorded[work]}"
        trials.append({"name": name, "when": when, "run": run, "change": change, "has_failed": bool(faults)})

    for work in hooked_work.WORK:
        try_out(work.__name__, "never", work, nullcontext())
    hooks = sorted(Hook.registry, key=lambda hook: hook.name)
    work_of = first_work_of(hooks)
    for hook in filter(work_of.get, hooks):
        try_out(hook.name, "at its start", work_of[hook], bodies_replaced([hook], failing_at_its_start))
        try_out(hook.name, "at its end", work_of[hook], bodies_replaced([hook], failing_at_its_end))
    for code, (name, work) in recorders_functions().items():
        if not name.startswith(STANDS_FOR_THE_AGENTS_OBJECT):
            try_out(name, "inside", work, failing_in(code))
    untried = [hook.name for hook in Hook.registry if hook not in work_of]
    Path("trials.json").write_text(json.dumps({"trials": trials, "untried": untried}))


if __name__ == "__main__":
    main()
