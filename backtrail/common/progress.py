"""A progress bar on standard error, shown only once work has taken a while."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def progress(what: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    # In a log there is no redrawing, so a line comes only now and then.
    delay_s, interval_s = (1, 0.1) if sys.stderr.isatty() else (15, 15)
    shown_at_s, done, bar = time.monotonic() + delay_s, 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() >= shown_at_s:
            from tqdm import tqdm  # it takes longer to load than most work does

            tqdm.monitor_interval = 0  # its thread would make forking unsafe
            bar = tqdm(desc=what, unit=f" {unit}", total=total, initial=done, mininterval=interval_s, leave=False)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def tracked(items: Iterable[T], what: str, unit: str = "runs") -> Iterator[T]:
    with progress(what, unit, len(items) if isinstance(items, list) else None) as advance:
        for item in items:
            yield item
            advance(1)
