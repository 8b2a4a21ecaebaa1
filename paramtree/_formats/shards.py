"""Reads a checkpoint whose leaves are spread over several files, its shards.

They are listed by a JSON index that gives each leaf's file, or are only numbered in their names.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Finding, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._formats import limits, table
from paramtree._formats.context import ReadContext
from paramtree._formats.file_names import KERAS_INDEX, ShardName, parse_shard
from paramtree._formats.metadata import parse_object
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import Location, checked_relative

Listing = Mapping[str, list[str]]
"""The file of each shard, with the names that an index puts in it."""


def parse_index(blob: Blob) -> tuple[Listing, dict[str, Any]]:
    """Returns the shards that a JSON index lists, and its metadata."""
    index = parse_object(blob.read_all(), blob.path)
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        cause = "the file is JSON, but is neither a checkpoint nor an index of shards"
        raise FormatError(blob.path, cause, "Give the file of weights, or its folder")
    limits.LEAVES.check(len(weight_map), blob.path)
    listing = defaultdict(list)
    for name, files in weight_map.items():
        if not isinstance(files, list):  # Keras may split a layer over several.
            files = [files]
        if not files:
            raise damage.corrupt(blob.path, f"it names no shard for {quoted([name])}")
        for file in files:
            listing[checked_relative(file, blob.path)].append(name)
    metadata = index.get("metadata")
    return listing, metadata if isinstance(metadata, dict) else {}


def read_indexed(blob: Blob, index: Location, context: ReadContext) -> Checkpoint:
    """Reads the shards that a JSON index lists."""
    listing, metadata = parse_index(blob)
    if not index.name.endswith(KERAS_INDEX):
        return read(index, listing, metadata, context)
    # The names in Keras's shards are known only from all of them together.
    blobs = [context.open_shard(index.parent / file, listing[file]) for file in sorted(listing)]
    checkpoint: Checkpoint = table.module("hdf5", index.path).read_files(blobs, index, context)
    return checkpoint


def numbered(first: ShardName, folder: Location) -> Listing:
    """Lists shards that have no index, such as GGUF's, from the name of the first."""
    numbers = range(min(int(first.digits), 1), first.total + 1)
    if numbers[0] == 0 < first.total and (folder / first.sibling(first.total)).entry_type() is None:
        numbers = numbers[:-1]  # Counting from zero, some end at the total and some before it.
    return {first.sibling(number): [] for number in numbers}


def read(
    first: Location, listing: Listing, metadata: dict[str, Any], context: ReadContext
) -> Checkpoint:
    """Reads shards as one checkpoint. `first` is their index, or else the first of them."""
    path, shards = first.path, _open(first.parent, listing, context)
    _report_unlisted(listing, path, context)
    owners = {name: file for file, names in listing.items() for name in names}
    leaves: dict[str, Leaf] = {}
    strings: dict[str, str] = {}
    stored: dict[str, Any] = {}
    for file, shard in shards.items():
        own = {name: leaf for name, leaf in shard.items() if owners.get(name, file) == file}
        stale = [name for name in shard if name not in own]
        if stale:
            cause = f"its copy of {quoted(stale)} is ignored, as the index names another shard"
            context.findings.append(Finding("", "warning", f"{shard.origin.path}: {cause}."))
        twice = [name for name in own if name in leaves]
        if twice:
            cause = f"another shard also holds {quoted(twice)}"
            context.report(FormatError(shard.origin.path, cause, damage.AGAIN))
        leaves.update(own)
        strings.update(shard.strings)
        stored.update(shard.origin.metadata)
    limits.LEAVES.check(len(leaves), path)
    origins = [shard.origin for shard in shards.values()]
    origin = Origin(
        path,
        origins[0].format if origins else "unknown",
        metadata={**stored, **metadata},
        checksummed=bool(origins) and all(each.checksummed for each in origins),
    )
    return Checkpoint(leaves, origin, strings)


def _report_unlisted(listing: Listing, path: str, context: ReadContext) -> None:
    """Reports it if the numbers in the shards' names show that an index leaves some out."""
    sets = Counter(x._replace(digits="") for x in map(parse_shard, listing) if x)
    for shard, count in sets.items():
        if count < shard.total:
            cause = f"this is only part of a checkpoint: it lists {count} of {shard.total} shards"
            context.report_part(path, cause, "Restore the index")


def _open(folder: Location, listing: Listing, context: ReadContext) -> dict[str, Checkpoint]:
    """Opens each shard, and checks that it holds the leaves listed for it."""

    def read_shard(file: str) -> Checkpoint:
        location, names = folder / file, listing[file]
        shard = table.read_weights(context.open_shard(location, names), location, context)
        lacking = [name for name in names if name not in shard and name not in shard.strings]
        if lacking:
            cause = f"this shard lacks {quoted(lacking)}, which the index puts in it"
            context.report(FormatError(location.path, cause, damage.AGAIN))
        return shard

    shards = {}
    for file, outcome in concurrently(read_shard, sorted(listing), folder.remote):
        with context.tolerating_damage():
            shards[file] = outcome()
    return shards
