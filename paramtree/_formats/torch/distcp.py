"""Reads what `torch.distributed.checkpoint` writes as whole tensors, without importing PyTorch.

Each process writes `.distcp` files, which are `torch.save` archives end to end: one for each chunk
of a tensor, and one for each other value. The pickle `.metadata`, written last, locates them. A
chunk's archive is opened when it is read.
"""

import functools
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.names.names import quoted
from paramtree._formats import limits, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.files.pickle import tensors, values
from paramtree._formats.files.pickle.machine import Global, Machine, Record
from paramtree._formats.leaves import StoredLeaf, allocate
from paramtree._formats.limits import Subtree, checked_tree
from paramtree._formats.metadata import with_origin, with_unread
from paramtree._formats.torch import saved as pytorch
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Cursor, Joined, Span
from paramtree._storage.concurrency import concurrently
from paramtree._storage.downloads import Range
from paramtree._storage.location import Location, checked_relative

_CUT_AXES = damage.Limit(8, "axes along which a tensor is cut")


class Archive(NamedTuple):
    """Where one `torch.save` archive lies."""

    file: str
    offset: int
    size: int


class Tensor(NamedTuple):
    """A tensor, with the region and the archive of each of its chunks."""

    shape: Shape
    dtype: str
    chunks: list[tuple[Region, Archive]]


class SavedValue(NamedTuple):
    """One value of the state dict: a tensor, or the archive of any other object."""

    name: str
    keys: tuple[str | int, ...]
    """Its path in the state dict, before PyTorch joined it with dots into `name`."""
    value: Tensor | Archive


def read(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads the checkpoint in a folder, nested as the state dict that was saved."""
    entries = _parse_metadata(_open_metadata(folder, context))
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
    checkpoint = with_origin(checkpoint, checksummed=_is_checksummed(checkpoint, context))
    return with_unread(checkpoint, folder, names)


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
    with context.tolerating_damage():
        for leaf in checkpoint.values():
            if isinstance(leaf, _Chunked) and leaf.chunks:
                return leaf.chunks[0].open().checksummed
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
        stored = StoredLeaf(self.blob, 0, regions.extent(self.region), self._dtype)
        for _, start, count in stored.windows_of(regions.relative(region, self.region)):
            yield from self.blob.ranges(start, count + headers)

    def _nbytes(self) -> int:
        return math.prod(regions.extent(self.region)) * dtypes.CARRIERS[self._dtype].itemsize


class _Chunked(Leaf):
    """A tensor that is put together from its chunks."""

    def __init__(self, tensor: Tensor, chunks: list[_Chunk]) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.chunks = chunks
        request_bytes = chunks[0].blob.request_bytes if chunks else 0
        if request_bytes:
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


def _parse_metadata(blob: Blob) -> list[SavedValue]:
    """Reads the entries that a `.metadata` file describes."""
    fields = _attributes(Machine(Cursor(blob)).load())
    described, stored = fields.get("state_dict_metadata"), fields.get("storage_data")
    if not isinstance(described, Record) or not isinstance(stored, Record):
        raise damage.corrupt(blob.path, "it does not describe a distributed checkpoint")
    limits.LEAVES.check(len(stored.entries) // 2, blob.path)
    archives = {}
    for index, place in zip(stored.entries[::2], stored.entries[1::2], strict=False):
        key = _attributes(index)
        start = _shape(key.get("offset") or (), blob.path)
        archives[values.text(key.get("fqn")), start] = _archive(place, blob.path)
    paths, entries = values.fields(fields.get("planner_data")), []
    for name, record in values.fields(described).items():
        try:
            value = _value(name, _attributes(record), archives, blob.path)
        except KeyError:
            raise damage.corrupt(blob.path, f"it describes {quoted([name])} only in part") from None
        entries.append(SavedValue(name, _keys(name, paths.get(name), blob.path), value))
    return entries


def _attributes(record: Any) -> dict[str, Any]:
    return values.fields(record.state) if isinstance(record, Record) else {}


def _shape(size: Any, path: str) -> Shape:
    return limits.checked_shape(values.sequence(size), "uint8", path)


def _keys(name: str, planned: Any, path: str) -> tuple[str | int, ...]:
    """Returns the keys that the planner recorded for a name, or else the name as the only key."""
    if not isinstance(planned, tuple) or not planned:
        return (name,)
    limits.DEPTH.check(len(planned), path)
    return tuple(key if type(key) is int else values.text(key) or "" for key in planned)


def _archive(record: Any, path: str) -> Archive:
    match _attributes(record):
        case {"transform_descriptors": transforms} if transforms is not None:
            raise unreadable.unsupported(path, "a distributed checkpoint with compressed data")
        case {"relative_path": file, "offset": int(at), "length": int(size)} if min(at, size) >= 0:
            return Archive(checked_relative(values.text(file), path), at, size)
    raise damage.corrupt(path, "a value lacks its file, offset or length")


def _value(
    name: str, fields: dict[str, Any], archives: dict[Any, Archive], path: str
) -> Tensor | Archive:
    """Returns what an entry's fields describe. Raises KeyError if something is lacking."""
    if not fields:
        return archives[name, ()]
    properties = fields["properties"]
    # Before PyTorch 2.2, the properties were pickled by name.
    match _attributes(properties).get("dtype") or getattr(properties, "state", None):
        case Global(name=stored) | (Global(name=stored), *_):
            dtype = tensors.dtype_name(stored, path)
        case _:
            raise KeyError("dtype")
    shape = limits.checked_shape(values.sequence(fields["size"]), dtype, path)
    chunks = []
    for chunk in map(_attributes, getattr(fields["chunks"], "items", ())):
        start, lengths = _shape(chunk["offsets"], path), _shape(chunk["sizes"], path)
        if not len(start) == len(lengths) == len(shape):
            raise KeyError("axes")
        if 0 not in lengths:
            region = tuple(slice(at, at + n) for at, n in zip(start, lengths, strict=True))
            chunks.append((region, archives[name, start]))
    if 0 not in shape and not _tiles([region for region, _ in chunks], shape, path):
        cause = f"the chunks of {quoted([name])} overlap, or leave some of it out"
        raise FormatError(path, cause, "Save it again, from every process")
    if stored == tensors.FLOAT4_PAIRS:
        chunks = [(_doubled(region), archive) for region, archive in chunks]
        shape = regions.extent(_doubled(regions.whole(shape)))
    return Tensor(shape, dtype, chunks)


def _doubled(region: Region) -> Region:
    """Turns a region of pairs into one of single values."""
    *outer, last = region or (slice(0, 1),)
    return (*outer, slice(2 * last.start, 2 * last.stop))


def _tiles(parts: list[Region], shape: Shape, path: str) -> bool:
    """Whether regions cover an array exactly once.

    They do if their corners, counted with alternating signs, cancel those of the whole array. That
    takes linear time, where comparing each pair would not.
    """
    whole = regions.whole(shape)
    cut = [axis for axis in range(len(shape)) if any(part[axis] != whole[axis] for part in parts)]
    _CUT_AXES.check(len(cut), path)
    corners: Counter[Shape] = Counter()
    for weight, region in [(-1, whole), *((1, part) for part in parts)]:
        sides = [[(region[axis].start, 1), (region[axis].stop, -1)] for axis in cut]
        for ends in itertools.product(*sides):
            corners[tuple(at for at, _ in ends)] += weight * math.prod(sign for _, sign in ends)
    return not any(corners.values())
