"""A progress bar on standard error, shown only once work has taken a while."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_LOGGED_EVERY_S = 15


@contextmanager
def progress(what: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    is_a_log = not sys.stderr.isatty()  # where nothing can be redrawn, so a line comes only now and then
    shown_at_s, done, bar = time.monotonic() + (_LOGGED_EVERY_S if is_a_log else 1), 0, None

    def advance(count: int) -> None:
        nonlocal done, bar, shown_at_s
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() >= shown_at_s and is_a_log:
            print(f"{what}: {done:,}{f' of {total:,}' if total else ''} {unit}", file=sys.stderr, flush=True)
            shown_at_s = time.monotonic() + _LOGGED_EVERY_S
        elif time.monotonic() >= shown_at_s:
            from tqdm import tqdm  # it takes longer to load than most work does

            tqdm.monitor_interval = 0  # its thread would make forking unsafe
            bar = tqdm(desc=what, unit=f" {unit}", total=total, initial=done, leave=False)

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
