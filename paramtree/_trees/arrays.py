"""Leaves for the arrays of a tree in memory: NumPy, JAX, PyTorch, Python numbers and abstract."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.names.names import quoted
from paramtree._core.runtime.imports import is_instance


class HostLeaf(Leaf):
    """A NumPy array, a Python number, or anything else that NumPy can view."""

    borrowed = True

    def __init__(self, array: Any, name: str) -> None:
        self._array = array
        self._values = values = array if type(array) is np.ndarray else np.asarray(array)
        self.shape, self.dtype_name = values.shape, dtypes.name_of(values.dtype)

    @property
    def identity(self) -> Hashable:  # type: ignore[override]
        if not (self.shape and self.size):
            return None
        address = self._values.__array_interface__["data"][0]
        return address, self.shape, self._values.strides, self.dtype_name

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return dtypes.to_carrier(regions.part(self._values, region))

    def reuse(self, placement: Any) -> Any:
        return self._array if placement.sharding is None and not placement.key_impl else None


class TorchLeaf(Leaf):
    """A PyTorch tensor, on any device."""

    def __init__(self, tensor: Any, name: str) -> None:
        super().__init__(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        self._tensor, self._name, self.abstract = tensor.detach(), name, tensor.is_meta
        if self.shape and tensor.data_ptr():
            self.identity = (tensor.data_ptr(), self.shape, tensor.stride(), self.dtype_name)

    def require_values(self, name: str) -> None:
        if self.abstract:
            raise _no_values(name)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        self.require_values(self._name)
        torch, carrier = sys.modules["torch"], dtypes.CARRIERS[self.dtype_name]
        part = self._tensor[region].resolve_conj().view(getattr(torch, carrier.name))
        values: Array = part.cpu().numpy()
        # A caller without a buffer may keep the result, while training changes the tensor in place.
        return np.array(values) if scratch is None else values


class JaxLeaf(Leaf):
    """A `jax.Array` or an abstract one. Typed PRNG keys appear as their uint32 data."""

    borrowed = True

    def __init__(self, array: Any, name: str) -> None:
        self.dtype_name, trailing, self.key_impl = _stored_form(array.dtype)
        self.shape = (*array.shape, *trailing)
        self._array, self._name, self.abstract = array, name, _lacks_values(array.__class__)
        self.identity = None if self.abstract or self.shape == trailing else id(array)

    def require_values(self, name: str) -> None:
        if self.abstract:
            raise _no_values(name)
        if self._array.is_deleted():
            raise UsageError(
                f"{quoted([name])} was deleted, as a donated argument is. Pass the step's result."
            )

    def form(self) -> tuple[regions.Shape, str]:
        return tuple(self._array.shape), str(self._array.dtype)

    def sharding(self) -> Any:
        return getattr(self._array, "sharding", None)

    def device_array(self) -> Any:
        if self.abstract or not self.size:
            return None
        device, *others = self._array.sharding.device_set
        reachable = not others and (device.platform == "cpu" or on_host(self._array))
        return None if reachable else self._data()

    def reuse(self, placement: Any) -> Any:
        return placement.move(self._array) if self.key_impl == placement.key_impl else None

    def _data(self) -> Any:
        return sys.modules["jax"].random.key_data(self._array) if self.key_impl else self._array

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        self.require_values(self._name)
        array = self._data()
        if array.is_fully_replicated and on_host(array):
            return dtypes.to_carrier(regions.part(np.asarray(array), region))
        values = np.empty(regions.extent(region), dtypes.CARRIERS[self.dtype_name])
        filled, shards = 0, {bounds(s.index, self.shape): s for s in array.addressable_shards}
        for edges, shard in shards.items():
            held = tuple(slice(*edge) for edge in edges)
            if (both := regions.overlap(region, held)) is not None:
                inner = regions.relative(both, held)
                # Slicing on an accelerator spares it a cached host copy of the whole shard.
                part = np.asarray(shard.data)[inner] if on_host(array) else shard.data[inner]
                values[regions.relative(both, region)] = dtypes.to_carrier(np.asarray(part))
                filled += part.size
        if filled < values.size:
            raise UsageError(
                f"{quoted([self._name])} is spread over several processes, and this needs values "
                "that others hold. Call save(path, tree) from every process, and pass the path."
            )
        return values


def on_host(array: Any) -> bool:
    """Says whether a `jax.Array` lies in host memory: on CPU devices, or offloaded."""
    sharding = array.sharding
    return next(iter(sharding.device_set)).platform == "cpu" or "host" in str(sharding.memory_kind)


def bounds(index: tuple[slice, ...], shape: regions.Shape) -> tuple[tuple[int, int], ...]:
    """Turns a shard's index into hashable (start, stop) pairs. Axes that it omits are whole."""
    padded = (*index, *[slice(None)] * (len(shape) - len(index)))
    return tuple(axis.indices(length)[:2] for axis, length in zip(padded, shape, strict=True))


@functools.cache
def _stored_form(dtype: Any) -> tuple[str, regions.Shape, str | None]:
    """Returns the dtype, the extra axes and the generator that a JAX dtype is stored with."""
    jax = sys.modules["jax"]
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return dtypes.name_of(dtype), (), None
    impls = []

    def data(key: Any) -> Any:
        impls.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    trailing = jax.eval_shape(data, jax.ShapeDtypeStruct((), dtype)).shape
    return "uint32", trailing, impls[0]


@functools.cache
def _lacks_values(kind: Any) -> bool:
    return issubclass(kind, sys.modules["jax"].core.Tracer) or not hasattr(kind, "is_deleted")


def _no_values(name: str) -> UsageError:
    return UsageError(
        f"{quoted([name])} is abstract: it has a shape but no values. "
        "Pass real arrays, outside jit, or a checkpoint's path."
    )


def as_leaf(name: str, value: Any) -> Leaf | None:
    """Wraps an array as a leaf. Returns None for anything else, such as a string or a function."""
    maker = _maker(value.__class__)
    leaf = maker(value, name) if maker else _duck_typed(value, name)
    if leaf is None or leaf.dtype_name in dtypes.CARRIERS:
        return leaf
    if leaf.dtype_name.startswith(("str", "bytes")):
        return None
    raise UsageError(
        f"{quoted([name])} has dtype {leaf.dtype_name}, which JAX's arrays cannot hold. "
        "Convert it, or leave it out."
    )


@functools.cache
def _maker(kind: Any) -> Callable[[Any, str], Leaf] | None:
    """Picks the leaf for a class. It is cached: `isinstance` would dominate on a large tree."""
    if issubclass(kind, np.ndarray | np.generic | int | float | complex):
        return HostLeaf
    if issubclass(kind, Leaf):
        return lambda leaf, _: leaf
    if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
        return TorchLeaf
    if "jax" in sys.modules and issubclass(kind, sys.modules["jax"].Array):
        return JaxLeaf
    return None


def _duck_typed(value: Any, name: str) -> Leaf | None:
    """Wraps an object of an unknown class, if it has a shape and a dtype."""
    if not (isinstance(getattr(value, "shape", None), Sequence) and hasattr(value, "dtype")):
        return None
    lacks_values = is_instance(value, "jax", "Array") or not hasattr(value, "__array__")
    return (JaxLeaf if lacks_values and "jax" in sys.modules else HostLeaf)(value, name)
