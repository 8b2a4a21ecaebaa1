"""Downloads the bytes that an operation is going to read, before it asks for them.

An operation lists the ranges that each of its steps needs. A `Plan` joins neighbouring ranges into
requests and keeps a budget's worth of them under way, in the order of their first use. A
`PlannedFile` then serves each read from those requests. A plan is only a hint: bytes that it lacks
are fetched when they are read, and bytes that nobody reads are dropped when their step is over.
"""

import collections
import contextlib
import dataclasses
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from typing import NamedTuple, Self

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.runtime.threads import Threads

REQUEST_BYTES = 1 << 22
"""A file is cut into *cells* of this size, and a request lies within one cell."""

CONNECTIONS = 40
"""How many requests run at once. An object store gives each only some tens of MB/s."""

_AHEAD_BYTES = CONNECTIONS * REQUEST_BYTES  # For requests that no read has come to yet.
_KEPT_BYTES = 48 << 20  # For requests that have been read in part.
_WINDOW_BYTES = 32 << 20  # Ranges are joined only if they are needed within this much reading.
_GAP_BYTES = 1 << 14  # A longer gap may be another process's shard.
_SMALL_BYTES = 1 << 18
_OUT_OF_TURN = 4  # How many requests start for a thread that has overtaken the plan.

Fill = Callable[[int, memoryview], None]
"""Fills a buffer with the bytes from an offset on."""


class PlannedFile:
    """A file on a server, with the requests that are planned for it. `download` makes one."""

    def __init__(self, download: Fill) -> None:
        self.download = download
        self.requests: dict[int, list[_Request]] = collections.defaultdict(list)  # By cell.

    def fill(self, offset: int, buffer: memoryview, unplanned: Fill | None = None) -> None:
        """Fills a buffer from planned requests, and the rest by `unplanned` or `download`."""
        stop = offset + len(buffer)
        with fetching([Range(self, offset, stop)] if len(buffer) > REQUEST_BYTES else []):
            while buffer:
                request = self.request_at(offset)
                count = request.plan.take(request, offset, buffer) if request else 0
                if not count:
                    count = min(len(buffer), REQUEST_BYTES - offset % REQUEST_BYTES)
                    (unplanned or self.download)(offset, buffer[:count])
                offset, buffer = offset + count, buffer[count:]

    def request_at(self, offset: int) -> "_Request | None":
        """Returns the earliest planned request that has the byte at `offset`."""
        # Other threads change the list, and so may the collector. In Python 3.11, `tuple` and
        # `copy` let that run between finding the items and copying them, and can then crash.
        cell = list(self.requests.get(offset // REQUEST_BYTES, ()))
        return next((x for x in cell if x.start <= offset < x.stop), None)


class Range(NamedTuple):
    """Some bytes of a file on a server."""

    source: PlannedFile
    start: int
    stop: int

    def by_cell(self) -> Iterator["Range"]:
        """Cuts the range where cells end."""
        start = self.start
        while start < self.stop:
            stop = min(self.stop, start - start % REQUEST_BYTES + REQUEST_BYTES)
            yield Range(self.source, start, stop)
            start = stop


@dataclasses.dataclass(eq=False, slots=True)
class _Request:
    plan: "Plan"
    source: PlannedFile
    start: int
    stop: int
    turn: int
    """Its place in the order in which the plan's requests are first needed."""
    last_step: int
    unread: int
    """How many bytes are still to be read from it. Those that two steps need count twice."""
    result: Future[Array] | None = None

    @property
    def cost(self) -> int:
        """The memory that it counts as. Any but a small one takes a whole cell's buffer."""
        return REQUEST_BYTES if self.stop - self.start > _SMALL_BYTES else _SMALL_BYTES

    def withdraw(self) -> None:
        """Hides the request from its file's reads, and lets go of its bytes."""
        with contextlib.suppress(ValueError):  # It is hidden already.
            self.source.requests[self.start // REQUEST_BYTES].remove(self)
        self.result = None


class Plan:
    """The requests for some steps, given the ranges of each. They run during its `with` block."""

    def __init__(self, steps: Iterable[Iterable[Range]]) -> None:
        requests = [request for window in _windows(steps) for request in self._joined(window)]
        requests.sort(key=lambda request: request.turn)
        for turn, request in enumerate(requests):
            request.turn = turn
        self._requests, self._next = requests, 0
        self._by_last_step = sorted(requests, key=lambda request: -request.last_step)
        self._live = set(requests)
        self._ahead, self._kept = _Holding(), _Holding()
        self._threads, self._lock = Threads(CONNECTIONS), threading.Lock()
        self._spare: list[mmap.mmap] = []

    def __enter__(self) -> Self:
        with self._lock:
            for request in self._requests:
                request.source.requests[request.start // REQUEST_BYTES].append(request)
            self._top_up()
        return self

    def __exit__(self, *_: object) -> None:
        # No lock is taken. The garbage collector ends the plan of an abandoned generator, and may
        # do so in a thread that holds the lock.
        self._threads.close()
        for request in self._requests:
            request.withdraw()
        self._spare.clear()
        self._spare = []  # Buffers that are still in use go back to the old list, and die with it.

    def finish(self, step: int) -> None:
        """Notes that the steps up to `step` are over, and drops what only they needed."""
        with self._lock:
            while self._by_last_step and self._by_last_step[-1].last_step <= step:
                self._drop(self._by_last_step.pop())
            self._top_up()

    def take(self, request: _Request, offset: int, buffer: memoryview) -> int:
        """Waits for a request and copies from it. Returns the count, or 0 if it was dropped."""
        count = min(len(buffer), request.stop - offset)
        with self._lock:
            if request.result is None or request.turn >= self._next:
                for soon in self._requests[request.turn : request.turn + _OUT_OF_TURN]:
                    self._start(soon)
            result = request.result
            if result is None:
                return 0
            self._ahead.remove(request)
            request.unread -= count
            if request.unread > 0:
                self._kept.add(request)
            else:
                self._drop(request)
            while self._kept.bytes > _KEPT_BYTES:
                self._drop(next(iter(self._kept.requests)))
            self._top_up()
        try:
            data = result.result()
        except CancelledError:  # The plan was another thread's, and has ended.
            return 0
        np.asarray(buffer)[:count] = data[offset - request.start :][:count]  # Without the GIL.
        return count

    def _joined(self, wanted: list["_Wanted"]) -> Iterator[_Request]:
        """Makes one request of the ranges that lie close together in a cell."""
        last: _Request | None = None
        for (source, start, stop), step, turn in sorted(wanted, key=_file_order):
            if (
                last is not None
                and last.source is source
                and last.start // REQUEST_BYTES == start // REQUEST_BYTES
                and start - last.stop <= _GAP_BYTES
            ):
                last.stop, last.unread = max(last.stop, stop), last.unread + stop - start
                last.turn, last.last_step = min(last.turn, turn), max(last.last_step, step)
            else:
                last = _Request(self, source, start, stop, turn, step, stop - start)
                yield last

    def _top_up(self) -> None:
        while self._next < len(self._requests) and self._ahead.bytes < _AHEAD_BYTES:
            self._start(self._requests[self._next])
            self._next += 1

    def _start(self, request: _Request) -> None:
        if request.result is None and request in self._live:
            request.result = self._threads.submit(self._download, request)
            self._ahead.add(request)

    def _download(self, request: _Request) -> Array:
        size = request.stop - request.start
        if request.cost < REQUEST_BYTES:
            data = np.empty(size, np.uint8)
        else:  # Buffers are reused: malloc would keep spare ones for each thread.
            try:
                spare = self._spare.pop()
            except IndexError:
                spare = mmap.mmap(-1, REQUEST_BYTES, access=mmap.ACCESS_COPY)
                with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
                    spare.madvise(mmap.MADV_HUGEPAGE)
            data = np.frombuffer(spare, np.uint8, size)
            weakref.finalize(data, self._spare.append, spare)
        request.source.download(request.start, data.data)
        return data

    def _drop(self, request: _Request) -> None:
        if request not in self._live:
            return
        self._live.remove(request)
        result = request.result
        if result and request in self._ahead.requests:  # Nobody is waiting for it.
            result.cancel()
        self._ahead.remove(request)
        self._kept.remove(request)
        request.withdraw()


def fetching(ranges: Iterable[Range]) -> contextlib.AbstractContextManager[object]:
    """Downloads those of some ranges that no plan has, several at once, for one `with` block."""
    parts = (part for whole in ranges for part in whole.by_cell())
    unplanned = [part for part in parts if not part.source.request_at(part.start)]
    return Plan([unplanned]) if len(unplanned) > 1 else contextlib.nullcontext()


class _Holding:
    """Some requests, from the least recently added, and the memory that they count as."""

    def __init__(self) -> None:
        self.bytes = 0
        self.requests: dict[_Request, None] = {}

    def add(self, request: _Request) -> None:
        self.remove(request)
        self.requests[request] = None
        self.bytes += request.cost

    def remove(self, request: _Request) -> None:
        if request in self.requests:
            del self.requests[request]
            self.bytes -= request.cost


class _Wanted(NamedTuple):
    part: Range
    step: int
    turn: int


def _file_order(wanted: _Wanted) -> tuple[int, int]:
    return id(wanted.part.source), wanted.part.start


def _windows(steps: Iterable[Iterable[Range]]) -> Iterator[list[_Wanted]]:
    """Groups the ranges of consecutive steps, so that no request is held long for a later one."""
    window: list[_Wanted] = []
    seen: set[Range] = set()
    size = turn = 0
    for step, ranges in enumerate(steps):
        parts = [part for whole in ranges for part in whole.by_cell()]
        if size >= _WINDOW_BYTES and not seen.issuperset(parts):
            yield window
            window, seen, size = [], set(), 0
        size += sum(part.stop - part.start for part in set(parts) - seen)
        seen.update(parts)
        window += [_Wanted(part, step, at) for at, part in enumerate(parts, turn)]
        turn += len(parts)
    yield window
