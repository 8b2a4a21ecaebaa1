"""Gives writers a leaf's bytes in C order and in bounded memory, however the leaf is stored."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import SLAB_BYTES, Leaf
from paramtree._core.leaves.regions import Region
from paramtree._storage.destination import Destination
from paramtree._storage.read_ahead import read_ahead

_LARGEST_BAND_BYTES = 1 << 28
_DECODING_THREADS, _DECODED_AHEAD_BYTES = 3, 2 * SLAB_BYTES
_WORTH_A_THREAD = range(1 << 18, 2 * SLAB_BYTES)
"""The sizes of piece that go to another thread. Two larger ones would cost much memory."""


class Background(contextlib.AbstractContextManager["Background"]):
    """Does one write at a time in another thread, so that the next piece is read meanwhile."""

    def __init__(self) -> None:
        from concurrent.futures import Future

        from paramtree._core.runtime.threads import Threads

        self._thread = Threads(1)
        self._running: Future[object] | None = None

    def start(self, write: Callable[..., object], *args: object) -> None:
        """Starts `write(*args)`, once the write before it has ended."""
        self.wait()
        self._running = self._thread.submit(write, *args)

    def wait(self) -> None:
        """Waits for the last write, and raises its error."""
        if self._running:
            self._running.result()

    def __exit__(self, failure: object, *_: object) -> None:
        if self._running:
            self._running.exception()  # Waits, since the file is about to be closed.
        self._thread.close()
        if not failure:
            self.wait()


def write_pieces(file: IO[bytes], pieces: Iterable[bytes | memoryview]) -> None:
    """Writes pieces in order, each while the next is being read or computed."""
    with Background() as background:
        for piece in pieces:
            if len(piece) in _WORTH_A_THREAD:
                background.start(file.write, piece)
            else:
                background.wait()
                file.write(piece)
            del piece


def streams(
    leaves: Sequence[Leaf], destination: Destination, advance: Callable[[int], None]
) -> Generator[Iterator[memoryview], None, None]:
    """Yields the bytes of each leaf in pieces, which must be taken before the next leaf's.

    `advance` is called with the size of each piece. A leaf that cannot be put in C order in memory
    goes through a temporary file of `destination`. Close the result, which holds threads.
    """

    def pieces(slabs: Iterable[Array]) -> Iterator[memoryview]:
        for slab in slabs:
            yield np.ascontiguousarray(slab).reshape(-1).view(np.uint8).data
            advance(slab.nbytes)
            del slab  # Or two large grains would be held at once.

    cuts = [None if _band_is_too_large(leaf) else list(leaf.slab_regions()) for leaf in leaves]
    reads = ((leaf, region) for leaf, cut in zip(leaves, cuts, strict=True) for region in cut or ())
    with contextlib.closing(_fetched(reads)) as slabs:
        for leaf, cut in zip(read_ahead(leaves), cuts, strict=True):
            if cut is None:
                yield pieces(_reorder_on_disk(leaf, destination))
            else:
                yield pieces(itertools.islice(slabs, len(cut)))


def _fetched(reads: Iterable[tuple[Leaf, Region]]) -> Generator[Array, None, None]:
    """Yields the values of regions in order, while threads decompress those that come next."""
    from paramtree._core.runtime.threads import Threads  # Listing a file has no need of it.

    pending = collections.deque[tuple[Callable[[], Array], int]]()
    ahead = 0
    with Threads(_DECODING_THREADS) as threads:
        for leaf, region in reads:
            size = math.prod(regions.extent(region)) * leaf.itemsize
            fetch: Callable[[], Array] = functools.partial(leaf.fetch, region)
            if leaf.grain and not leaf.sequential and size in _WORTH_A_THREAD:
                fetch = threads.submit(fetch).result
            pending.append((fetch, size))
            ahead += size
            while ahead > _DECODED_AHEAD_BYTES:
                ahead -= pending[0][1]
                yield pending.popleft()[0]()
        while pending:
            yield pending.popleft()[0]()


def _band_is_too_large(leaf: Leaf) -> bool:
    """Whether reading whole rows would hold too many stored chunks in memory at once.

    A band is all the chunks that share rows. For a leaf sharded by columns, that is the whole leaf.
    """
    if leaf.grain is None:
        return False
    grain = regions.tile_shape(leaf.shape, 0, leaf.grain)
    band = math.prod(regions.band(grain, leaf.shape))
    return band > math.prod(grain) and band * leaf.itemsize > _LARGEST_BAND_BYTES


def _reorder_on_disk(leaf: Leaf, destination: Destination) -> Iterator[Array]:
    """Copies each stored chunk once into a temporary file, and yields whole rows from there."""
    whole, most = regions.whole(leaf.shape), SLAB_BYTES // leaf.itemsize
    carrier = dtypes.CARRIERS[leaf.dtype_name]
    with destination.temporary_file() as spill:
        offsets = []
        for tile in regions.tiles(whole, most, leaf.grain):
            offsets.append((tile, spill.tell()))
            spill.write(np.ascontiguousarray(leaf.fetch(tile)).data)
        spill.flush()
        for region in regions.tiles(whole, most):
            slab = np.empty(regions.extent(region), carrier)
            for tile, offset in offsets:
                shared = regions.overlap(tile, region)
                if shared:
                    stored = np.memmap(spill, carrier, "r", offset, regions.extent(tile))
                    slab[regions.relative(shared, region)] = stored[regions.relative(shared, tile)]
            yield slab
