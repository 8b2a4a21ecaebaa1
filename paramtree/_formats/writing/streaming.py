"""Gives writers a leaf's bytes in C order and in bounded memory, however the leaf is stored."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import SLAB_BYTES, Leaf
from paramtree._storage.destination import Destination

_LARGEST_BAND_BYTES = 1 << 28
_WORTH_A_THREAD = range(1 << 18, 2 * SLAB_BYTES)
"""The sizes of piece that are written in the background. Two larger ones would cost much memory."""


class Background(contextlib.AbstractContextManager["Background"]):
    """Does one write at a time in another thread, so that the next piece is read meanwhile."""

    def __init__(self) -> None:
        from concurrent.futures import Future, ThreadPoolExecutor

        self._thread = ThreadPoolExecutor(1, "paramtree")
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
        self._thread.shutdown()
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


def stream(
    leaf: Leaf, destination: Destination, advance: Callable[[int], None]
) -> Iterator[memoryview]:
    """Yields a leaf's bytes in pieces, and calls `advance` with the size of each.

    A leaf that cannot be put in C order in memory goes through a temporary file of `destination`.
    """
    for slab in _reorder_on_disk(leaf, destination) if _band_is_too_large(leaf) else leaf.slabs():
        yield slab.reshape(-1).view(np.uint8).data
        advance(slab.nbytes)
        del slab  # Or two large grains would be held at once.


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
                if shared := regions.overlap(tile, region):
                    stored = np.memmap(spill, carrier, "r", offset, regions.extent(tile))
                    slab[regions.relative(shared, region)] = stored[regions.relative(shared, tile)]
            yield slab
