"""The block engine: reads leaves in blocks, on threads, within a memory budget.

A leaf is cut into *spans*, which are the tasks, and a span into *blocks* that fit a core's cache.
Each span fills a tally of its own. Tallies merge in a fixed order, so answers do not depend on
the threads' timing.
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from paramtree._core.errors import FormatError
from paramtree._core.leaves import regions
from paramtree._core.leaves.dtypes import Array, aligned_empty
from paramtree._core.leaves.leaf import SLAB_BYTES, Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.runtime.progress import progress
from paramtree._core.runtime.threads import Threads
from paramtree._storage.read_ahead import Reads, plan, whole_reads

BLOCK = 1 << 19
"""Elements in a block: 2 MB of float32. Smaller ones fit a cache better, but queue for the GIL."""

BUDGET_BYTES = 1 << 29
"""How much the running tasks may hold. A task that needs more runs alone."""

_MOST_THREADS = 8  # Past this, they mostly wait for the interpreter.
_TASKS_AHEAD = 64
_BATCH_BYTES, _BATCH_TASKS = 1 << 18, 64

T = TypeVar("T")


class Tally(Protocol):
    """A running total over the blocks of one span, such as statistics."""

    def add(self, region: Region, *blocks: Array) -> None:
        """Takes in one block of each leaf, in their carriers."""

    def merge(self, later: Self) -> None:
        """Takes in the tally of the next span."""


TallyT = TypeVar("TallyT", bound=Tally)


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.made: dict[tuple[str, Any], Array] = {}


_buffers = _Buffers()


def buffer(purpose: str, dtype: Any, size: int) -> Array:
    """Returns this thread's reusable array for a purpose. Allocating costs more than summing."""
    held = _buffers.made.get((purpose, dtype))
    if held is None or len(held) < size:
        held = _buffers.made[purpose, dtype] = aligned_empty((max(size, BLOCK),), np.dtype(dtype))
    return held[:size]


def is_buffer(values: Array) -> bool:
    """Says whether an array lives in one of this thread's buffers, and so may be overwritten."""
    return any(values.base is held.base for held in _buffers.made.values())


def walk_or_damage(
    groups: Sequence[Sequence[Leaf]], start: Callable[[int, Region], TallyT], label: str
) -> Generator[TallyT | FormatError, None, None]:
    """Tallies each group of equally shaped leaves, and yields the tally or the damage met.

    `start(index, span)` makes an empty tally.
    """
    stopped = threading.Event()

    def run(index: int, spans: Iterable[Region]) -> tuple[int, TallyT | FormatError]:
        total: Any = None
        try:
            for span in spans:
                if stopped.is_set():
                    raise CancelledError
                tally = start(index, span)
                with np.errstate(all="ignore"):
                    _feed(tally, groups[index], span)
                advance(_bytes(groups[index], span))
                total = _merge(total, tally)
        except FormatError as error:
            return index, error
        return index, total

    def parts() -> Iterator[tuple[int, list[Region]]]:
        for index, leaves in enumerate(groups):
            spans = _spans(leaves)
            in_one_go = any(leaf.sequential for leaf in leaves)
            yield from [(index, spans)] if in_one_go else [(index, [span]) for span in spans]

    def task(index: int, spans: list[Region]) -> Task[tuple[int, TallyT | FormatError]]:
        size = _bytes(groups[index], spans[0])
        held = 2 * size if any(leaf.grain for leaf in groups[index]) else 0  # Packed and unpacked.
        return functools.partial(run, index, spans), size, held

    reads: list[Reads] = []
    if any(leaf.remote for leaves in groups for leaf in leaves):
        reads = [[(x, span) for span in spans for x in groups[index]] for index, spans in parts()]
    total_bytes = sum(leaf.nbytes for leaves in groups for leaf in leaves)
    results = in_order(itertools.starmap(task, parts()), reads)
    with progress(label, total_bytes) as advance, contextlib.closing(results):
        try:
            for _, tallies in itertools.groupby(results, key=lambda result: result[0]):
                yield functools.reduce(_merge, (tally for _, tally in tallies))
        finally:
            stopped.set()


def walk(
    groups: Sequence[Sequence[Leaf]],
    start: Callable[[int, Region], TallyT],
    finish: Callable[[TallyT], T],
    label: str,
) -> list[T]:
    """Tallies as `walk_or_damage` does, and returns `finish` of each tally. Damage raises."""
    with contextlib.closing(walk_or_damage(groups, start, label)) as tallies:
        return [finish(undamaged(tally)) for tally in tallies]


def undamaged(result: T | FormatError) -> T:
    """Returns a result, or raises the error that stands in its place."""
    if isinstance(result, FormatError):
        raise result
    return result


def _merge(total: Any, part: Any) -> Any:
    if isinstance(total, FormatError):
        return total
    if total is None or isinstance(part, FormatError):
        return part
    total.merge(part)
    return total


def _bytes(leaves: Sequence[Leaf], span: Region) -> int:
    return math.prod(regions.extent(span)) * sum(leaf.itemsize for leaf in leaves)


def _spans(leaves: Sequence[Leaf]) -> list[Region]:
    """Cuts a group's shape into spans of whole grains."""
    whole = regions.whole(leaves[0].shape)
    most = SLAB_BYTES // max(leaf.itemsize for leaf in leaves)
    if leaves[0].size <= most:
        return [whole]
    grains = [leaf.grain for leaf in leaves if leaf.grain is not None]
    grain: Shape | None = tuple(map(max, zip(*grains, strict=True))) if grains else None
    if grain is not None and any(leaf.sequential for leaf in leaves):
        grain = regions.band(grain, leaves[0].shape)
    return list(regions.tiles(whole, most, grain))


def _feed(tally: Tally, leaves: Sequence[Leaf], span: Region) -> None:
    """Reads one span of each leaf, and adds it to the tally a block at a time."""
    if not leaves[0].size:
        return
    held = [_fetch_whole(leaf, span, side) for side, leaf in enumerate(leaves)]
    scratches = [buffer(f"read {i}", np.uint8, BLOCK * x.itemsize) for i, x in enumerate(leaves)]
    for region in regions.tiles(span, BLOCK):
        blocks = [
            leaf.fetch(region, scratch)
            if values is None
            else values[regions.relative(region, span)]
            for leaf, values, scratch in zip(leaves, held, scratches, strict=True)
        ]
        tally.add(region, *map(np.asarray, blocks))


def _fetch_whole(leaf: Leaf, span: Region, side: int) -> Array | None:
    """Reads a span at once, if the leaf has a grain. A buffer saves clearing fresh pages."""
    if leaf.grain is None:
        return None
    size = _bytes([leaf], span)
    scratch = buffer(f"span {side}", np.uint8, SLAB_BYTES) if size <= SLAB_BYTES else None
    return leaf.fetch(span, scratch)


Task = tuple[Callable[[], T], int, int]
"""Some work, the bytes that it reads, and the bytes that it holds while it runs."""


def read_all(leaves: Sequence[Leaf]) -> list[Array]:
    """Reads each leaf whole."""

    def read(leaf: Leaf) -> Array:
        values = leaf.read()
        advance(leaf.nbytes)
        return values

    with progress("Loading", sum(leaf.nbytes for leaf in leaves)) as advance:
        tasks = ((functools.partial(read, leaf), leaf.nbytes, 0) for leaf in leaves)
        return list(in_order(tasks, whole_reads(leaves)))


def in_order(tasks: Iterable[Task[T]], reads: Iterable[Reads] = ()) -> Generator[T, None, None]:
    """Runs tasks on a thread a core, within the budget, and yields their results in order.

    `reads` has what each task will read, so that it can be downloaded ahead of them.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    room, in_use = threading.Condition(), 0

    def run(batch: Sequence[Task[T]]) -> list[T]:
        nonlocal in_use
        need = max(held for _, _, held in batch)
        with room:
            room.wait_for(lambda: not need or not in_use or in_use + need <= BUDGET_BYTES)
            in_use += need
        try:
            return [work() for work, _, _ in batch]
        finally:
            with room:
                in_use -= need
                room.notify_all()

    def results(threads: Threads) -> Iterator[T]:
        pending: collections.deque[Future[list[T]]] = collections.deque()
        for batch in _batches(tasks):
            pending.append(threads.submit(run, batch))
            if len(pending) > _TASKS_AHEAD:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    with plan(reads) as downloads, Threads(min(cores or 1, _MOST_THREADS)) as threads:
        for step, result in enumerate(results(threads)):
            downloads.finish(step)
            yield result


def _batches(tasks: Iterable[Task[T]]) -> Iterator[list[Task[T]]]:
    """Joins small tasks, each of which would cost less than handing it to a thread."""
    batch, total = [], 0
    for task in tasks:
        batch.append(task)
        total += task[1]
        if total >= _BATCH_BYTES or len(batch) == _BATCH_TASKS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
