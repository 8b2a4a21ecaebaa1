"""Plans the downloads for reading leaves, through whatever views they are made of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from paramtree._core.leaves import regions
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region

if TYPE_CHECKING:
    from paramtree._storage.downloads import Plan, Range

Reads = Iterable[tuple[Leaf, Region]]
"""The regions that one step of an operation reads, in order."""


def plan(steps: Iterable[Reads]) -> Plan:
    """Plans the downloads for some steps."""
    from paramtree._storage.downloads import Plan  # Slow to import, and a listing needs no plan.

    return Plan(map(ranges, steps))


def whole_reads(leaves: Sequence[Leaf]) -> list[Reads]:
    """Lists the steps of reading each leaf whole, or none if no leaf is remote."""
    remote = any(leaf.remote for leaf in leaves)
    return [[(leaf, regions.whole(leaf.shape))] for leaf in leaves] if remote else []


def read_ahead(leaves: Sequence[Leaf]) -> Iterator[Leaf]:
    """Yields leaves to be read one after another, while those on servers are downloaded."""
    with plan(whole_reads(leaves)) as downloads:
        for step, leaf in enumerate(leaves):
            yield leaf
            downloads.finish(step)


def ranges(reads: Reads) -> Iterator[Range]:
    """Lists the bytes on servers that some reads will fetch."""
    for leaf, region in reads:
        if leaf.remote and 0 not in regions.extent(region):
            yield from leaf.ranges(region)
            yield from ranges(leaf.input_regions(region))
