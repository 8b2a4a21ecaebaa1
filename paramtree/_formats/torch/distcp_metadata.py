"""Parses `.metadata`, which describes each value of a distributed checkpoint."""

from collections import Counter
from itertools import product
from math import prod
from typing import Any, NamedTuple

from paramtree._core.errors import FormatError
from paramtree._core.leaves import regions
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.names.names import quoted
from paramtree._formats import limits, unreadable
from paramtree._formats.files.pickle import tensors, values
from paramtree._formats.files.pickle.machine import Global, Machine, Record
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Cursor
from paramtree._storage.location import checked_relative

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


def parse(blob: Blob) -> list[SavedValue]:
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
        for ends in product(*([(region[axis].start, 1), (region[axis].stop, -1)] for axis in cut)):
            corners[tuple(at for at, _ in ends)] += weight * prod(sign for _, sign in ends)
    return not any(corners.values())
