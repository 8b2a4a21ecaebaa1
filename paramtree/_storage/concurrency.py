"""Runs requests to a server in threads, so that their waits overlap."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def concurrently(
    work: Callable[[T], R], items: Iterable[T], remote: bool
) -> Iterator[tuple[T, Callable[[], R]]]:
    """Calls `work` on each item: in threads if `remote`, and otherwise one at a time, on demand.

    Yields each item in order, with a function that returns its result or raises its error.
    """
    if not remote:
        yield from ((item, functools.partial(work, item)) for item in items)
        return
    from paramtree._core.runtime.threads import Threads
    from paramtree._storage.downloads import CONNECTIONS

    with Threads(CONNECTIONS) as threads:
        for item, future in [(item, threads.submit(work, item)) for item in items]:
            future.exception()  # Waits, so that the function still works when the threads are gone.
            yield item, future.result
