"""Runs requests to a server in threads, so that their waits overlap."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_PARALLEL_REQUESTS = 8


def concurrently(
    work: Callable[[T], R], items: Iterable[T], remote: bool
) -> Iterator[tuple[T, Callable[[], R]]]:
    """Calls `work` on each item: in threads if `remote`, and otherwise one at a time, on demand.

    Yields each item in order, with a function that returns its result or raises its error.
    """
    if not remote:
        yield from ((item, functools.partial(work, item)) for item in items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        yield from [(item, pool.submit(work, item).result) for item in items]
    finally:
        pool.shutdown(cancel_futures=True)
