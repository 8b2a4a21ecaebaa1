"""Reads, casts and places the values of a merge, and notes NaN and Inf on the way."""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array, numpy_dtype
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.views import View, by_root
from paramtree._core.runtime.jax_versions import enable_x64, x64_enabled
from paramtree._core.runtime.processes import together
from paramtree._core.runtime.progress import progress
from paramtree._numerics import reductions
from paramtree._numerics.casts import Cast, refuse_flush
from paramtree._numerics.decoding import SMALL, count_nonfinite
from paramtree._numerics.devices import in_device_memory
from paramtree._numerics.engine import in_order
from paramtree._storage.downloads import REQUEST_BYTES
from paramtree._storage.read_ahead import Reads, ranges
from paramtree._trees.arrays import JaxLeaf
from paramtree._trees.model_tree import OpenTree
from paramtree._trees.placement import Placement


class Transferred:
    """The arrays of a merge by name, and the names of those that hold NaN or Inf."""

    def __init__(self, check_nan: bool) -> None:
        self._check_nan = check_nan
        self.values: dict[str, Any] = {}
        self.nan: set[str] = set()
        self.inf: set[str] = set()

    def inspect(self, name: str, piece: Any) -> None:
        if self._check_nan:
            self.note(name, *count_nonfinite(np.asarray(piece)))

    def note(self, name: str, nans: int, infinities: int) -> None:
        if nans:
            self.nan.add(name)
        if infinities:
            self.inf.add(name)


def transfer(
    leaves: Mapping[str, Leaf],
    model: OpenTree,
    *,
    casts: Mapping[str, str],
    check_nan: bool,
    collective: bool,
) -> Transferred:
    """Turns each leaf into the kind of array that the model has under its name.

    Args:
        leaves: What to load. An array that is in memory already is reused where it can be.
        model: The model's tree.
        casts: The new dtype of each leaf that needs one.
        check_nan: Whether to look for NaN and Inf.
        collective: Whether other processes are doing the same, and must hear of an error.
    """
    found = Transferred(check_nan)
    # Work on devices comes first and in one order: in a job of several processes it is collective.
    unread: dict[str, tuple[Leaf, Placement]] = {}
    on_devices: dict[str, Leaf] = {}
    at_hand: dict[str, Any] = {}
    users: dict[Hashable, Hashable] = {}
    ordered: dict[str, Placement] = {}
    for name, leaf in leaves.items():
        like, placement = model.checkpoint.leaves[name], model.placement(name)
        placement = placement.with_devices(name) if like.abstract else placement
        if leaf.shape != like.shape and not placement.divides(leaf.shape):
            placement = placement.replicated()
        if placement.layout is not None and placement.sharding is not None:
            ordered[name] = placement
        if name in casts and leaf.is_global():
            value = placement.move(_cast_on_devices(name, leaf, casts[name]))
        else:
            value = None if name in casts else leaf.reuse(placement)
        if value is None:
            unread[name] = Cast(leaf, casts[name], name) if name in casts else leaf, placement
            continue
        if placement.sharding is not None and name not in casts:
            # One array under two names could not be donated, unless the model ties them too.
            user = like.identity or name
            if users.setdefault(leaf.identity or id(value), user) != user:
                value = placement.move(value.copy())
        found.values[name] = value
        if reductions.on_devices(leaf):
            on_devices[name] = leaf
        elif check_nan and not leaf.key_impl:
            at_hand[name] = leaf.read() if placement.spans_processes else value
    if check_nan:
        for name in _suspects(at_hand, leaves):
            found.inspect(name, at_hand[name])
        for name, stats in zip(on_devices, reductions.measure([*on_devices.values()]), strict=True):
            found.note(name, stats.nan, stats.inf)
    with together(collective):
        _read(unread, casts, found)
    for name, placement in ordered.items():
        found.values[name] = placement.lay_out(found.values[name])
    return found


def _read(
    unread: Mapping[str, tuple[Leaf, Placement]], cast: Collection[str], found: Transferred
) -> None:
    """Reads leaves into their places, on several threads. `cast` names those that are casts."""
    names, x64 = list(unread), x64_enabled()
    placements = [placement for _, placement in unread.values()]
    leaves = [_for_shards(x, to.regions(x)) if x.remote else x for x, to in unread.values()]

    def read(at: int) -> None:
        inspect = functools.partial(found.inspect, names[at])
        with enable_x64(x64):  # The setting is the calling thread's own.
            found.values[names[at]] = placements[at].read(leaves[at], inspect)
        advance(leaves[at].nbytes)

    def task(at: int) -> tuple[Any, int, int]:
        leaf = leaves[at]
        held = leaf.nbytes if leaf.grain is not None or names[at] in cast else 0
        return functools.partial(read, at), leaf.nbytes, held

    def reads(at: int) -> Reads:
        leaf = leaves[at]
        return [(leaf, region) for region in placements[at].regions(leaf)] if leaf.remote else ()

    with progress("Loading", sum(leaf.nbytes for leaf in leaves)) as advance:
        order, remote = by_root(leaves), any(leaf.remote for leaf in leaves)
        list(in_order(map(task, order), map(reads, order) if remote else ()))
    for name, (leaf, _) in unread.items():
        if name in cast and isinstance(leaf, Cast):  # A process may have read only its own shards.
            leaf.refuse_flushes()


def _suspects(arrays: Mapping[str, Any], leaves: Mapping[str, Leaf]) -> Iterator[str]:
    """Yields the arrays that may hold NaN or Inf. Small ones are cleared many at a time."""
    small = defaultdict(list)
    for name in arrays:
        leaf = leaves[name]
        if leaf.size > SMALL:
            yield name
        else:
            small[leaf.dtype_name].append(name)
    for dtype_name, names in small.items():
        dtype = numpy_dtype(dtype_name)
        for start in range(0, len(names), SMALL):
            batch = names[start : start + SMALL]
            joined = b"".join(np.asarray(arrays[name], dtype).tobytes() for name in batch)
            if any(count_nonfinite(np.frombuffer(joined, dtype))):
                yield from batch


def _cast_on_devices(name: str, leaf: Leaf, dtype_name: str) -> Any:
    """Casts an array that no process holds whole. Its extremes show whether it overflows."""
    (stats,) = reductions.measure([leaf])
    if stats.count:
        extremes: Array = np.array([stats.min, stats.max]).astype(leaf.dtype)
        extremes[abs(extremes) < 1] = 0  # Underflow is judged below, on all the values.
        Cast(HeldLeaf(extremes), dtype_name, name).read()
    result = in_device_memory(leaf.device_array()).astype(dtype_name)
    (after,) = reductions.measure([JaxLeaf(result, name)])
    refuse_flush(name, dtype_name, leaf.size - stats.zeros, after.zeros - stats.zeros)
    return result


def _for_shards(leaf: Leaf, shards: Sequence[Region]) -> Leaf:
    """Returns a leaf from which each of `shards` can be read once, with little fetched twice.

    Shards that are columns of a stored matrix each touch all of its rows. Read one after another,
    they would download the matrix once for each device.
    """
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
                    part = values[regions.relative(both, box)]
                    self._held[at][regions.relative(both, shard)] = part


def _around(parts: Sequence[Region]) -> Region:
    """Returns the smallest region that holds some others."""
    axes = zip(*parts, strict=True)
    return tuple(slice(min(x.start for x in axis), max(x.stop for x in axis)) for axis in axes)
