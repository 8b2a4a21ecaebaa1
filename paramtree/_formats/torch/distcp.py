"""Reads what `torch.distributed.checkpoint` writes as whole tensors, without importing PyTorch.

Each process writes `.distcp` files, which are `torch.save` archives end to end: one for each chunk
of a tensor, and one for each other value. The pickle `.metadata`, written last, locates them. A
chunk's archive is opened when it is read.
"""

import dataclasses
import functools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.names.names import quoted
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.leaves import StoredLeaf, allocate
from paramtree._formats.limits import Subtree, checked_tree
from paramtree._formats.metadata import with_unread
from paramtree._formats.torch import distcp_metadata
from paramtree._formats.torch import saved as pytorch
from paramtree._formats.torch.distcp_metadata import Archive, SavedValue, Tensor
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Joined, Span
from paramtree._storage.concurrency import concurrently
from paramtree._storage.downloads import Range
from paramtree._storage.location import Location


def read(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads the checkpoint in a folder, nested as the state dict that was saved."""
    entries = distcp_metadata.parse(_open_metadata(folder, context))
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in entries:
        for archive in _archives(entry):
            names[archive.file][entry.name] = None
    blobs = {}
    for file, opened in concurrently(
        lambda file: context.open_shard(folder / file, [*names[file]]), names, folder.remote
    ):
        with context.tolerating_damage():
            blobs[file] = opened()
    present = [entry for entry in entries if all(a.file in blobs for a in _archives(entry))]
    build = functools.partial(_node, blobs=blobs, context=context)
    tree: dict[Any, Any] = {}
    for entry, built in concurrently(build, present, folder.remote):
        with context.tolerating_damage("/".join(map(str, entry.keys))):
            _insert(tree, entry, built(), folder.path)
    checkpoint = checked_tree(tree, Origin(folder.path, "pytorch"))
    checksummed = _is_checksummed(checkpoint, context)
    origin = dataclasses.replace(checkpoint.origin, checksummed=checksummed)
    return with_unread(dataclasses.replace(checkpoint, origin=origin), folder, names)


def _open_metadata(folder: Location, context: ReadContext) -> Blob:
    if ".metadata" in folder.entries():
        return context.open(folder / ".metadata")
    if any(name.endswith(".metadata") for name in folder.entries()):
        what = "a distributed checkpoint that each process saved alone (use_collectives=False)"
        raise unreadable.unsupported(folder.path, what)
    cause = "its .distcp files cannot be read without the hidden file .metadata, which is missing"
    fix = "Copy the whole directory, or wait if it is still being saved"
    raise FormatError(folder.path, cause, fix)


def _archives(entry: SavedValue) -> list[Archive]:
    value = entry.value
    return [archive for _, archive in value.chunks] if isinstance(value, Tensor) else [value]


def _node(entry: SavedValue, blobs: dict[str, Blob], context: ReadContext) -> Subtree:
    """Returns an entry's leaf, or the tree of the object that was pickled for it."""

    def locate(archive: Archive) -> Blob:
        blobs[archive.file].require(archive.offset + archive.size)
        return Joined([Span(blobs[archive.file], archive.offset, archive.size)])

    tensor = entry.value
    if isinstance(tensor, Archive):
        return pytorch.read_archive(locate(tensor), context).tree
    chunks = [_Chunk(region, tensor.dtype, locate(at), context) for region, at in tensor.chunks]
    return _Chunked(tensor, chunks)


def _insert(tree: dict[Any, Any], entry: SavedValue, value: Subtree, path: str) -> None:
    node = tree
    for key in entry.keys[:-1]:
        node = node.setdefault(key, {}) if isinstance(node, dict) else node
    if not isinstance(node, dict) or entry.keys[-1] in node:
        raise damage.corrupt(path, f"it describes {quoted([entry.name])} twice")
    node[entry.keys[-1]] = value


def _is_checksummed(checkpoint: Checkpoint, context: ReadContext) -> bool:
    """Whether the archives have checksums, going by the first."""
    chunked = (leaf for leaf in checkpoint.values() if isinstance(leaf, _Chunked) and leaf.chunks)
    with context.tolerating_damage():
        if first := next(chunked, None):
            return first.chunks[0].open().checksummed
    return False


class _Chunk:
    """One region of a tensor, and the archive that holds it."""

    def __init__(self, region: Region, dtype: str, blob: Blob, context: ReadContext) -> None:
        self.region, self.blob, self._dtype, self._context = region, blob, dtype, context
        self._lock = threading.Lock()
        self._contents: pytorch.Unzipped | None = None

    def open(self) -> pytorch.Unzipped:
        """Parses the archive only once, so that all reads add up to a check of one checksum."""
        with self._lock:
            if self._contents is None:
                if self.blob.size == self._nbytes():
                    what = "a distributed checkpoint with its chunks in safetensors"
                    raise unreadable.unsupported(self.blob.path, what)
                self._contents = pytorch.read_archive(self.blob, self._context)
            return self._contents

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        """Reads a region of the tensor that lies within this chunk."""
        leaf, form = self.open().tree, (regions.extent(self.region), self._dtype)
        if not isinstance(leaf, Leaf) or leaf.form() != form:
            raise damage.corrupt(self.blob.path, "a chunk is not what .metadata says it is")
        return leaf.fetch(regions.relative(region, self.region), scratch)

    def ranges(self, region: Region) -> Iterator[Range]:
        """Lists the bytes that `fetch` will read, without opening the archive to find them.

        The values lie in C order, among a zip's headers, which take the rest of the archive.
        """
        size, headers = self.blob.size, max(0, self.blob.size - self._nbytes())
        if self._contents is None:
            yield from self.blob.ranges(0, min(headers, size))
            yield from self.blob.ranges(size - headers, headers)
        values = StoredLeaf(self.blob, 0, regions.extent(self.region), self._dtype)
        for _, start, count in values.windows_of(regions.relative(region, self.region)):
            yield from self.blob.ranges(start, count + headers)

    def _nbytes(self) -> int:
        return math.prod(regions.extent(self.region)) * dtypes.CARRIERS[self._dtype].itemsize


class _Chunked(Leaf):
    """A tensor that is put together from its chunks."""

    def __init__(self, tensor: Tensor, chunks: list[_Chunk]) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.chunks = chunks
        if chunks and (request_bytes := chunks[0].blob.request_bytes):
            extent = regions.extent(chunks[0].region)
            self.grain = regions.tile_shape(extent, request_bytes // self.itemsize)
            self.remote = True

    def ranges(self, region: Region) -> Iterator[Range]:
        for chunk in self.chunks:
            both = regions.overlap(region, chunk.region)
            if both is not None:
                yield from chunk.ranges(both)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        out = allocate(regions.extent(region), dtypes.CARRIERS[self.dtype_name], scratch)
        for chunk in self.chunks:
            both = regions.overlap(region, chunk.region)
            if both == region:
                return chunk.fetch(region, scratch)
            if both is not None:
                out[regions.relative(both, region)] = chunk.fetch(both)
        return out
