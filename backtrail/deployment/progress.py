"""A progress bar on standard error, shown only once work has taken a while."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

tqdm.monitor_interval = 0  # its thread would make forking unsafe


@contextmanager
def progress(what: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    # In a log there is no redrawing, so a line comes only now and then.
    delay_s, interval_s = (1, 0.1) if sys.stderr.isatty() else (15, 15)
    with tqdm(desc=what, unit=f" {unit}", total=total, delay=delay_s, mininterval=interval_s, leave=False) as bar:
        yield bar.update


def tracked(items: Iterable[T], what: str, unit: str = "runs") -> Iterator[T]:
    with progress(what, unit, len(items) if isinstance(items, list) else None) as advance:
        for item in items:
            yield item
            advance(1)
