"""Puts loaded values where the model's own arrays are, reading only this process's shards."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental.layout import Format

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region, Shape, part, whole
from paramtree._core.names.names import quoted
from paramtree._core.runtime.jax_versions import current_mesh, layout_of
from paramtree._trees.arrays import bounds


class Placement(NamedTuple):
    """The kind of array that a model has under some name, which a loaded value must become."""

    sharding: Any = None
    """None for an array in host memory."""
    committed: bool = False
    """Whether JAX must keep the array on those devices."""
    key_impl: str | None = None
    key_axes: int = 0
    """How many of the leaf's last axes make up one typed key."""
    is_number: bool = False
    """Whether it is a Python number, which has no dtype of its own."""
    layout: Any = None
    """The order of the axes in device memory, if the model's array states one."""

    @classmethod
    def of(cls, value: Any, leaf: Leaf) -> "Placement":
        """Describes one of a model's values, given with its leaf."""
        if type(value) is np.ndarray:
            return _IN_NUMPY
        key_axes = len(leaf.shape) - len(leaf.form()[0]) if leaf.key_impl else 0
        sharding = None if leaf.abstract and isinstance(value, jax.core.Tracer) else leaf.sharding()
        if not isinstance(sharding, jax.sharding.Sharding):
            return cls(None, False, leaf.key_impl, key_axes, type(value) in _NUMBERS)
        committed = leaf.abstract or value.committed or len(sharding.device_set) > 1
        ordered = committed and len(leaf.shape) > 1 and not leaf.key_impl
        layout = layout_of(value) if ordered else None
        return cls(sharding, committed, leaf.key_impl, key_axes, False, layout)

    def with_devices(self, name: str) -> Self:
        """Completes a sharding from `eval_shape`, which keeps a mesh's axes but not its devices."""
        sharding = self.sharding
        if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return self
        if (mesh := current_mesh()) is not None:
            memory = sharding.memory_kind
            sharding = jax.sharding.NamedSharding(mesh, sharding.spec, memory_kind=memory)
            return self._replace(sharding=sharding)
        if sharding.mesh.size > 1:
            raise UsageError(
                f"{quoted([name])} is sharded over a mesh whose devices are not known here. "
                "Make this call under `with jax.set_mesh(mesh):`."
            )
        return self._replace(sharding=None)

    @property
    def spans_processes(self) -> bool:
        return self.committed and not (self.sharding is None or self.sharding.is_fully_addressable)

    def dtype(self, name: str) -> str:
        """Says what a dtype becomes here: JAX narrows 64 bits unless they are enabled."""
        if self.sharding is None or not name.endswith(("64", "128")):
            return name
        return str(jax.dtypes.canonicalize_dtype(name))

    def divides(self, shape: Shape) -> bool:
        """Says whether a leaf of this shape can be cut into the sharding's equal shards."""
        if isinstance(self.sharding, jax.sharding.NamedSharding):
            try:
                self.sharding.check_compatible_aval(self._array_shape(shape))
                self.sharding.shard_shape(self._array_shape(shape))
            except ValueError:
                return False
        return True

    def replicated(self) -> Self:
        """Returns the placement that has a whole copy on each of the same devices."""
        mesh, memory = self.sharding.mesh, self.sharding.memory_kind
        spec = jax.sharding.PartitionSpec()
        return self._replace(sharding=jax.sharding.NamedSharding(mesh, spec, memory_kind=memory))

    def read(self, leaf: Leaf, inspect: Callable[[Array], None]) -> Any:
        """Reads a leaf into an array with this placement. `inspect` sees each piece read."""

        def piece(region: Region = ()) -> Array:
            values = leaf.read(region)
            inspect(values)
            return np.array(values) if leaf.borrowed else values  # JAX may adopt the memory.

        sharding = self.sharding
        if sharding is None:
            return piece().item() if self.is_number and not leaf.shape else self._keyed(piece())
        if not self.committed:
            return self._uncommitted(piece())
        everything, shards = piece() if self._reads_whole(leaf) else None, []
        for region, devices in self._shards(leaf):
            values = piece(region) if everything is None else part(everything, region)
            for device in devices:
                home = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
                shards.append(self._keyed(jax.device_put(values, home)))
        shape = self._array_shape(leaf.shape)
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def regions(self, leaf: Leaf) -> list[Region]:
        """Lists the regions of a leaf that `read` fetches in this process."""
        if self._reads_whole(leaf):
            return [whole(leaf.shape)]
        return [region for region, _ in self._shards(leaf)]

    def _reads_whole(self, leaf: Leaf) -> bool:
        if self.sharding is None or not self.committed:
            return True
        # A chunk that spans several shards would otherwise be decompressed once for each.
        coarse = leaf.sequential or math.prod(leaf.grain or ()) >= leaf.size
        return coarse and self.sharding.is_fully_addressable

    def _shards(self, leaf: Leaf) -> list[tuple[Region, list[Any]]]:
        """Lists this process's shards of a leaf, each with the devices that hold a copy."""
        indices = self.sharding.addressable_devices_indices_map(self._array_shape(leaf.shape))
        devices = defaultdict(list)
        for device, index in indices.items():
            devices[bounds(index, leaf.shape)].append(device)
        return [(tuple(slice(*edge) for edge in edges), held) for edges, held in devices.items()]

    def lay_out(self, array: Any) -> Any:
        """Gives an array that has the sharding the layout too. It may be a collective operation."""
        order = getattr(self.layout, "major_to_minor", None)
        if order is None or len(order) != array.ndim or layout_of(array).major_to_minor == order:
            return array
        return jax.device_put(array, Format(self.layout, self.sharding))

    def move(self, array: Any) -> Any:
        """Gives a `jax.Array` this placement. Returns the array itself if it has it already."""
        if self.sharding is None:
            return array
        if array.committed == self.committed and array.sharding == self.sharding:
            return array
        if self.committed:
            return jax.device_put(array, self.sharding)
        # JAX has no way to uncommit an array but through the host.
        return self._uncommitted(np.asarray(jax.random.key_data(array) if self.key_impl else array))

    def _uncommitted(self, values: Array) -> Any:
        with jax.default_device(*self.sharding.device_set):
            return self._keyed(jax.device_put(values))

    def _array_shape(self, shape: Shape) -> Shape:
        return shape[: len(shape) - self.key_axes]

    def _keyed(self, data: Any) -> Any:
        return jax.random.wrap_key_data(data, impl=self.key_impl) if self.key_impl else data


_NUMBERS = (bool, int, float, complex)
_IN_NUMPY = Placement()
