"""Describes how a sharding cuts an array, the same in every report and without importing JAX."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.leaves.regions import Shape

_IDLE_AXES = re.compile(r"(, None)*,?\)$")


class Partition(NamedTuple):
    """A sharding's name, such as `P('data',)`, and into how many pieces it cuts each axis."""

    name: str
    pieces: Shape
    devices: int

    def piece_size(self, shape: Shape) -> int:
        """Counts the elements of the largest piece of an array."""
        pieces = (*self.pieces, *[1] * len(shape))
        return math.prod(-(-length // n) for length, n in zip(shape, pieces, strict=False))

    def misfit(self, shape: Shape) -> str:
        """Says why an array of this shape cannot be cut so, or nothing if it can."""
        if len(self.pieces) > len(shape):
            return f"{self.name} has more axes than {shape}"
        for axis, (length, count) in enumerate(zip(shape, self.pieces, strict=False)):
            if length % count:
                padded = length + -length % count
                return f"{self.name} cuts axis {axis} of {shape} in {count}: pad it to {padded}"
        return ""

    def __str__(self) -> str:
        """Describes the split in one way, however its spec was spelled."""
        name = _IDLE_AXES.sub(")", self.name)
        counts = [str(count) for count in self.pieces if count > 1]
        return f"{name} in {'x'.join(counts)} pieces" if counts else name


def split_of(sharding: Any, shape: Shape) -> Partition:
    """Describes a sharding of JAX's, or one that a checkpoint recorded."""
    if hasattr(sharding, "mesh"):
        return split_on_mesh(tuple(sharding.spec), sharding.mesh.shape)
    if hasattr(sharding, "parts"):
        return _split(sharding.spec, sharding.parts, sharding.num_devices)
    held = sharding.shard_shape(shape)
    pieces = tuple(length // max(1, n) or 1 for length, n in zip(shape, held, strict=True))
    return _split(None, pieces, sharding.num_devices)


def split_on_mesh(spec: Sequence[Any], mesh: Mapping[str, int]) -> Partition:
    """Describes a partition spec on a mesh, which is given as the length of each of its axes."""
    pieces = tuple(math.prod(mesh[axis] for axis in mesh_axes([entry])) for entry in spec)
    return _split(tuple(spec), pieces, math.prod(mesh.values()))


def mesh_axes(spec: Sequence[Any]) -> list[str]:
    """Lists the axes that a partition spec names."""
    groups = [entry if isinstance(entry, tuple | list) else [entry] for entry in spec]
    return [axis for group in groups for axis in group if isinstance(axis, str)]


def _split(spec: tuple[Any, ...] | None, pieces: Shape, devices: int) -> Partition:
    if math.prod(pieces) == 1:
        return Partition("replicated", (), devices)
    return Partition("sharded" if spec is None else f"P{spec}", pieces, devices)
