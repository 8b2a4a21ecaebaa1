"""Puts loaded values where the model's own leaves are, reading only this process's shards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from paramtree._core.dtypes import Array
from paramtree._core.errors import UsageError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._core.regions import Region, part
from paramtree._core.views import root
from paramtree._trees.arrays import JaxLeaf, bounds


def sharding_of(like: Leaf) -> Any:
    """The concrete sharding of a model's leaf, or None."""
    if type(like) is not JaxLeaf or (like.abstract and isinstance(like.array, jax.core.Tracer)):
        return None
    sharding = getattr(like.array, "sharding", None)
    if like.abstract and isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()  # eval_shape remembers the axes, but not the devices.
        if mesh.empty and like.array.sharding.mesh.size > 1:
            raise UsageError(
                f"{quoted([like.name])} is sharded over a mesh whose devices are not known here. "
                "Call merge_params under `with jax.set_mesh(mesh):`."
            )
        return None if mesh.empty else jax.sharding.NamedSharding(mesh, like.array.sharding.spec)
    return sharding


def sharding_for(leaf: Leaf, like: Leaf) -> Any:
    """The model's sharding, or its devices alone if a leaf of another shape does not divide."""
    sharding = sharding_of(like)
    if leaf.shape != like.shape and isinstance(sharding, jax.sharding.NamedSharding):
        try:
            sharding.check_compatible_aval(leaf.shape)
            sharding.shard_shape(leaf.shape)
        except ValueError:
            return sharding.update(spec=jax.sharding.PartitionSpec())
    return sharding


def spans_processes(model: Iterable[Leaf]) -> bool:
    """Whether any of a model's leaves lies on the devices of several processes."""
    shardings = filter(None, map(sharding_of, model)) if jax.distributed.is_initialized() else ()
    return any(not sharding.is_fully_addressable for sharding in shardings)


def placed_dtype(name: str, like: Leaf) -> str:
    """What a dtype becomes in the place of `like`: JAX narrows 64 bits unless they are enabled."""
    if not name.endswith(("64", "128")) or getattr(like.array, "sharding", None) is None:
        return name
    return str(jax.dtypes.canonicalize_dtype(name))


def place(leaf: Leaf, like: Leaf, sharding: Any, inspect: Callable[[Array], None]) -> Any:
    """Reads `leaf` into the kind of array that `like` is. `inspect` sees each piece read."""

    def read(region: Region = ()) -> Array:
        inspect(values := leaf.read(region))
        # JAX may adopt the memory that it is given, which must not be the user's own.
        return values if root(leaf).array is None else np.array(values)

    if sharding is None:
        return _keyed(read(), like)
    if not _is_committed(like):
        with jax.default_device(*sharding.device_set):
            return _keyed(jax.device_put(read()), like)
    shape, devices = (
        leaf.shape[: len(like.array.shape)] if like.key_impl else leaf.shape,
        defaultdict(list),
    )
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        devices[bounds(index, leaf.shape)].append(device)
    # A chunk that spans several shards would otherwise be decompressed once for each.
    coarse = leaf.sequential or math.prod(leaf.grain or ()) >= leaf.size
    whole = read() if coarse and sharding.is_fully_addressable else None
    pieces = []
    for edges, holders in devices.items():
        region = tuple(slice(*edge) for edge in edges)
        values = read(region) if whole is None else part(whole, region)
        for device in holders:
            home = jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
            pieces.append(_keyed(jax.device_put(values, home), like))
    return jax.make_array_from_single_device_arrays(shape, sharding, pieces)


def move(array: Any, like: Leaf, sharding: Any) -> Any:
    """Gives an array that is already in memory the placement of `like`."""
    if sharding is None:
        return array
    same = array.sharding is sharding or array.sharding == sharding
    if same and array.committed == (like.abstract or like.array.committed):
        return array
    if _is_committed(like):
        return jax.device_put(array, sharding)
    with jax.default_device(*sharding.device_set):  # JAX has no way to uncommit but by the host.
        data = jax.random.key_data(array) if like.key_impl else array
        return _keyed(jax.device_put(np.asarray(data)), like)


def _is_committed(like: Leaf) -> bool:
    return like.abstract or like.array.committed or len(like.array.sharding.device_set) > 1


def _keyed(data: Any, like: Leaf) -> Any:
    return jax.random.wrap_key_data(data, impl=like.key_impl) if like.key_impl else data
