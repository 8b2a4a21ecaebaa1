"""Reads a remote leaf once for all of a process's devices, when their shards share its bytes.

Shards that are columns of a stored matrix each touch all of its rows. Read one after another, they
would download the matrix once for each device.
"""

from collections.abc import Sequence

from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.views import View
from paramtree._storage.downloads import REQUEST_BYTES
from paramtree._storage.read_ahead import ranges


def for_shards(leaf: Leaf, shards: Sequence[Region]) -> Leaf:
    """Returns a leaf from which each of `shards` can be read once, with little fetched twice."""
    if len(shards) < 2 or leaf.sequential:
        return leaf
    wanted = [part for x in ranges((leaf, shard) for shard in shards) for part in x.by_cell()]
    cells = {(x.source, x.start // REQUEST_BYTES) for x in wanted}
    overlapping = sum(x.stop - x.start for x in wanted) > 1.1 * len(cells) * REQUEST_BYTES
    return _InOnePass(leaf, shards) if overlapping else leaf


class _InOnePass(View):
    """A leaf that reads all of some shards when the first is asked for, and keeps the others."""

    def __init__(self, leaf: Leaf, shards: Sequence[Region]) -> None:
        super().__init__([leaf], leaf.shape)
        self._shards, self._held = shards, dict[int, Array]()

    def input_regions(self, region: Region) -> list[tuple[Leaf, Region]]:
        if region != self._shards[0]:
            return []
        tiles = regions.tiles(regions.whole(self.shape), REQUEST_BYTES // self.itemsize, self.grain)
        parts = ([*filter(None, (regions.overlap(x, t) for x in self._shards))] for t in tiles)
        return [(self.input, _around(inside)) for inside in parts if inside]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        if region == self._shards[0]:
            self._read_all()
        return self._held.pop(self._shards.index(region))

    def _read_all(self) -> None:
        carrier = dtypes.CARRIERS[self.dtype_name]
        for at, shard in enumerate(self._shards):
            self._held[at] = dtypes.aligned_empty(regions.extent(shard), carrier)
        for leaf, box in self.input_regions(self._shards[0]):
            values = leaf.fetch(box)
            for at, shard in enumerate(self._shards):
                if both := regions.overlap(shard, box):
                    self._held[at][regions.relative(both, shard)] = values[
                        regions.relative(both, box)
                    ]


def _around(parts: Sequence[Region]) -> Region:
    """Returns the smallest region that holds some others."""
    axes = zip(*parts, strict=True)
    return tuple(slice(min(x.start for x in axis), max(x.stop for x in axis)) for axis in axes)
