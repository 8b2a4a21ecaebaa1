"""x"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_PARALLEL_REQUESTS = 8


def concurrently(
    work: Callable[[T], R], items: Iterable[T], remote: bool
) -> Iterator[tuple[T, Callable[[], R]]]:
    """Each item, with a function that gives its result. Waits on a server overlap."""
    if not remote:
        yield from ((item, functools.partial(work, item)) for item in items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        yield from [(item, pool.submit(work, item).result) for item in items]
    finally:
        pool.shutdown(cancel_futures=True)
