"""The metadata of a zarr array, in version 2 or 3, and the keys of its chunks."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from paramtree._core.leaves.regions import Region, Shape
from paramtree._formats import limits, numpy_types
from paramtree._formats.metadata import parse_object
from paramtree._storage import damage


class ArraySpec(NamedTuple):
    """An array's zarr metadata, with the fields that we use taken out and checked."""

    metadata: dict[str, Any]
    driver: str
    dtype: str
    shape: Shape
    chunk: Shape
    """The smallest piece that can be decoded."""
    stored_chunk: Shape
    """The piece under one key, which in zarr 3 may be a shard of several chunks."""

    def chunks(self, region: Region) -> Iterator[tuple[str, Region]]:
        """Yields the key of each stored chunk that a region touches, with the part in it."""
        axes = [
            [
                (str(at), slice(max(axis.start, at * n), min(axis.stop, (at + 1) * n)))
                for at in range(axis.start // n, -(-axis.stop // n))
            ]
            for axis, n in zip(region, self.stored_chunk, strict=True)
        ]
        start, separator = self._key_format()
        for cell in itertools.product(*axes):
            key = separator.join([*start, *(index for index, _ in cell)]) or "0"
            yield key, tuple(part for _, part in cell)

    def _key_format(self) -> tuple[list[str], str]:
        """Returns what comes before the indices in a chunk's key, and what separates them."""
        given, encoding = self.metadata, self.metadata.get("chunk_key_encoding")
        start = ["c"] if self.driver == "zarr3" else []
        match encoding:
            case {"name": "v2"}:
                start = []
        match encoding:
            case {"configuration": {"separator": str(separator)}}:
                return start, separator
        return start, "/" if start or given.get("dimension_separator") == "/" else "."


def parse_spec(text: bytes, zarr3: bool, path: str) -> ArraySpec:
    """Reads the contents of a `.zarray` or a `zarr.json`."""
    metadata = parse_object(text, path)
    dtype = numpy_types.dtype_name(
        metadata.get("data_type" if zarr3 else "dtype"), path, "an array"
    )
    shape = limits.checked_shape(metadata.get("shape"), dtype, path)
    chunk, stored = (limits.checked_shape(x, dtype, path) for x in _chunk_shapes(metadata))
    if not len(chunk) == len(stored) == len(shape) or 0 in chunk + stored:
        raise damage.corrupt(path, "the array's chunks do not fit its shape")
    return ArraySpec(metadata, "zarr3" if zarr3 else "zarr", dtype, shape, chunk, stored)


def _chunk_shapes(metadata: dict[str, Any]) -> tuple[object, object]:
    """Returns the shapes of the piece that can be decoded, and of the piece that is stored."""
    stored = metadata.get("chunks")
    match metadata:
        case {"chunk_grid": {"configuration": {"chunk_shape": shape}}}:
            stored = shape
    match metadata:
        case {"codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": shape}}]}:
            return shape, stored
    return stored, stored
