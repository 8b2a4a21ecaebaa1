"""Handlers for PyTorch's pickled tensors and modules. A tensor is a strided view of a storage."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.views import MergedAxes, View
from paramtree._formats import limits, unreadable
from paramtree._formats.files.pickle import arrays, values
from paramtree._formats.files.pickle.builder import Builder, Handler
from paramtree._formats.files.pickle.machine import PERSISTENT, Global, Machine, Record
from paramtree._formats.leaves import StoredLeaf, UnreadableLeaf, allocate, unpacked
from paramtree._formats.limits import Subtree
from paramtree._storage import damage
from paramtree._storage.blobs import Span

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}
FLOAT4_PAIRS = "float4_e2m1fn_x2"
_EXPANDED = damage.Limit(1 << 34, "bytes in a tensor that repeats its storage")


class Storage(NamedTuple):
    """A pickle's reference to a flat buffer of values, which is stored outside it under `key`."""

    key: str
    dtype: str
    size: int
    """The size in bytes."""
    offset: int = 0
    """The offset in bytes. PyTorch before 0.4 saved views of storages."""


Locate = Callable[[Storage], Span | FormatError]
"""Finds the bytes of a storage, or returns the error that reading its tensors should raise."""


def storage(record: Any, path: str) -> Storage | None:
    """Returns the storage that a record refers to, or None if it is not such a reference."""
    match record:
        case Record(args=[[tag, Global(name=name), key, _, int(count), *view]]) if (
            record.callee == PERSISTENT and values.text(tag) == "storage" and count >= 0
        ):
            dtype = _STORAGES.get(name.removesuffix("Storage"))
            if dtype is None:
                raise unreadable.unsupported(path, f"a tensor in {name!r:.40}")
            itemsize, key = dtypes.CARRIERS[dtype].itemsize, values.text(key)
            match view:
                case [[_, int(offset), _]] if key and offset >= 0:
                    return Storage(key, dtype, count * itemsize, offset * itemsize)
                case [] | [None] if key:
                    return Storage(key, dtype, count * itemsize)
    return None


def build(machine: Machine, loaded: Any, locate: Locate, big_endian: bool = False) -> Subtree:
    """Returns the tree for what a machine has loaded. `locate` finds the bytes of a storage."""
    view = functools.partial(_view, locate, big_endian)
    ours: dict[str, Handler] = {
        "_rebuild_tensor": view,
        "_rebuild_tensor_v2": view,
        "_rebuild_tensor_v3": view,
        "_rebuild_qtensor": functools.partial(_quantized, view),
        "_rebuild_parameter": _parameter,
        "_rebuild_parameter_with_state": _parameter,
        "Parameter": _parameter,
        "_rebuild_from_type": _subclass,
        "_rebuild_from_type_v2": _subclass,
        "_rebuild_device_tensor_from_numpy": _from_device,
        "_rebuild_device_tensor_from_cpu_tensor": _from_device,
        "_rebuild_xla_tensor": _from_device,
        "_rebuild_meta_tensor_no_storage": _meta,
        "_rebuild_sparse_tensor": _sparse,
    }
    handlers = arrays.HANDLERS | {("torch", name): handler for name, handler in ours.items()}
    handlers["", PERSISTENT.name] = functools.partial(_bare_storage, view)
    return Builder(machine, handlers, _any_object).node(loaded)


def _view(locate: Locate, big_endian: bool, builder: Builder, record: Record) -> Subtree:
    """Makes the leaf for an ordinary tensor, from its storage, offset, shape and strides."""
    path, args = builder.path, record.args
    stored = storage(args[0], path) if len(args) >= 4 else None
    if stored is None:
        raise builder.malformed(record)
    typed = record.callee.name.endswith("v3")
    dtype = _dtype(builder, record, 6) if typed else stored.dtype
    itemsize, start = dtypes.CARRIERS[dtype].itemsize, args[1]
    shape = limits.checked_shape(values.sequence(args[2]), dtype, path)
    strides = values.sequence(args[3])
    if not isinstance(strides, list | tuple) or len(strides) != len(shape):
        raise builder.malformed(record)
    if any(type(n) is not int or n < 0 for n in (start, *strides)):
        raise builder.malformed(record)
    span = locate(stored)
    if isinstance(span, FormatError):
        return UnreadableLeaf(shape, dtype, span)
    offset = span.offset + stored.offset + start * itemsize
    leaf = StoredLeaf(span.blob, offset, shape, dtype, strides, big_endian)
    if leaf.size and leaf.stop > span.offset + span.size:
        raise damage.corrupt(path, "a tensor reaches past the end of its storage")
    if leaf.nbytes > span.size:
        _EXPANDED.check(leaf.nbytes, path)
    # Negation and conjugation are flags on a view; the storage has the values without them.
    position = 7 if typed else 6
    flags = values.fields(args[position]) if len(args) > position else {}
    result: Leaf = leaf
    if flags.get("conj") is True:
        result = _Computed(result, dtype, lambda x, _: np.conj(x))
    if flags.get("neg") is True:
        result = _Computed(result, dtype, lambda x, _: x * -1)
    if result is not leaf:
        return result
    if typed and args[6].name == FLOAT4_PAIRS:  # PyTorch counts bytes, and we count values.
        doubled = [*(2 * stride for stride in strides), 1]
        nibbles, at = unpacked(span, 4), 2 * (offset - span.offset)
        pairs = StoredLeaf(nibbles, at, (*shape, 2), dtype, doubled)
        result = MergedAxes(pairs, [*((length,) for length in shape[:-1]), (*shape[-1:], 2)])
    if leaf.size:
        result.identity = path, stored.key, offset, shape, tuple(strides), dtype
    return result


def _bare_storage(view: Handler, builder: Builder, record: Record) -> Subtree:
    """Makes a flat leaf for a storage that was saved without a tensor."""
    stored = storage(record, builder.path)
    if stored is None:
        return None
    count = (stored.size - stored.offset) // dtypes.CARRIERS[stored.dtype].itemsize
    return view(builder, Record(Global("torch", "Storage"), (record, 0, (count,), (1,))))


def _dtype(builder: Builder, record: Record, position: int) -> str:
    """Returns the dtype that a call has as one of its arguments."""
    match record.args[position:]:
        case (Global(name=name), *_):
            return dtype_name(name, builder.path)
    raise builder.malformed(record)


def dtype_name(stored: str, path: str) -> str:
    """Returns our name for one of PyTorch's dtypes."""
    name = {FLOAT4_PAIRS: "float4_e2m1fn", "bits8": "uint8"}.get(stored, stored)
    if name not in dtypes.CARRIERS:
        raise unreadable.unsupported(path, f"a tensor of dtype {stored!r:.40}")
    return name


def _quantized(view: Handler, builder: Builder, record: Record) -> Subtree:
    """Makes a leaf that reads a quantized tensor as float32."""
    leaf = view(builder, Record(record.callee, record.args[:4]))
    match leaf, builder.node(record.args[4]) if len(record.args) > 4 else None:
        case Leaf(), (_, Leaf(shape=()) as scale, Leaf(shape=()) as zero):
            axis = None
        case Leaf(), (_, Leaf() as scale, Leaf() as zero, Leaf(shape=(), dtype_name="int64") as at):
            axis = int(at.read())
            if not scale.shape == zero.shape == leaf.shape[axis : axis + 1] != () or axis < 0:
                raise builder.malformed(record)
        case _:
            raise builder.malformed(record)

    def dequantize(codes: Array, region: Region) -> Array:
        index = () if axis is None else region[axis]
        shape = [-1 if at == axis else 1 for at in range(codes.ndim)]
        scales, zeros = (x.read(index).real.astype("f4").reshape(shape) for x in (scale, zero))
        result: Array = (codes.astype("f4") - zeros) * scales
        return result

    return _Computed(leaf, "float32", dequantize)


def _parameter(builder: Builder, record: Record) -> Subtree:
    if not record.args:
        raise builder.malformed(record)
    return builder.node(record.args[0])


def _subclass(builder: Builder, record: Record) -> Subtree:
    """Builds an instance of a subclass of Tensor, from the plain tensors inside it."""
    match record.args:
        case (Global(name="_rebuild_wrapper_subclass"), _, args, state):
            # The wrapper has no values; its attributes do.
            return _whole_tensor(builder, args, state) or builder.node(state)
        case (Global() as callee, _, tuple(args), _):
            return builder.node(Record(callee, args))
    raise builder.malformed(record)


def _whole_tensor(builder: Builder, args: Any, state: Any) -> Leaf | None:
    """Returns the local tensor of a DTensor or a ShardedTensor, if that is all of it."""
    match args, builder.node(state):
        case (Global(name="DTensor"), _, size, *_), (
            {"_local_tensor": Leaf() as local} | (_, {"_local_tensor": Leaf() as local})
        ):
            spec = values.fields(state[-1] if type(state) is tuple else state).get("_spec")
            placements = values.fields(getattr(spec, "state", None)).get("placements")
            if not isinstance(placements, tuple) or any(map(_is_summand, placements)):
                return None
        case (Global(name="ShardedTensor"), _, size, *_), ([{"tensor": Leaf() as local}], *_):
            pass
        case _:
            return None
    return local if local.shape == values.sequence(size) else None


def _is_summand(placement: Any) -> bool:
    """Whether a DTensor's placement says that each process has one term of a sum."""
    return isinstance(placement, Record) and "Partial" in placement.callee.name


def _from_device(builder: Builder, record: Record) -> Subtree:
    """Makes the leaf for a tensor that was saved from a device such as XLA's, through a copy."""
    dtype = _dtype(builder, record, 1)
    leaf = builder.node(record.args[0])
    if not isinstance(leaf, Leaf):
        raise builder.malformed(record)
    return leaf if dtype == leaf.dtype_name else _Computed(leaf, dtype, lambda x, _: x)


def _meta(builder: Builder, record: Record) -> Subtree:
    """Makes an unreadable leaf for a tensor on the meta device, which has no values."""
    if len(record.args) < 2:
        raise builder.malformed(record)
    dtype = _dtype(builder, record, 0)
    shape = limits.checked_shape(values.sequence(record.args[1]), dtype, builder.path)
    cause = "a tensor was saved from PyTorch's meta device, and has no values"
    error = FormatError(builder.path, cause, "Save a model that has weights")
    return UnreadableLeaf(shape, dtype, error)


def _sparse(builder: Builder, record: Record) -> Subtree:
    """Builds a sparse tensor as a dict of its indices and values."""
    match builder.node(record.args):
        case (_, (Leaf() as first, Leaf() as second, Leaf() as data, *_)):
            return {"compressed_indices": first, "plain_indices": second, "values": data}
        case (_, (Leaf() as indices, Leaf() as data, *_)):
            return {"indices": indices, "values": data}
    raise builder.malformed(record)


def _any_object(builder: Builder, record: Record) -> Subtree:
    """Builds an object of an unknown class. A `torch.nn.Module` gives its `state_dict`."""
    state = values.fields(record.state)
    if record.callee.module.startswith("__torch__") and "training" in state:  # From TorchScript.
        return {name: builder.node(field) for name, field in state.items() if name != "training"}
    if not {"_parameters", "_buffers", "_modules"} <= state.keys():
        return arrays.any_object(builder, record)
    unsaved = builder.node(state.get("_non_persistent_buffers_set"))
    while isinstance(unsaved, tuple) and unsaved:  # Before protocol 4, a set is `set([...])`.
        unsaved = unsaved[0]
    skipped = {name for name in unsaved if isinstance(name, str)} if type(unsaved) is list else ()
    found: dict[str, Any] = {}
    for part in ("_parameters", "_buffers", "_modules"):
        members = builder.node(state[part])
        if not isinstance(members, dict):
            continue
        for name, member in members.items():
            if isinstance(member, dict) and part == "_modules":
                builder.count_nodes(len(member) * (1 + (len(str(name)) >> 8)))
                found.update({f"{name}.{key}": inner for key, inner in member.items()})
            elif member is not None and name not in skipped:
                found[str(name)] = member
    return found


class _Computed(View):
    """A leaf whose values are a function of another's, element by element."""

    def __init__(self, base: Leaf, dtype_name: str, f: Callable[[Array, Region], Array]) -> None:
        super().__init__([base], base.shape, dtype_name)
        self._f = f

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        stored = dtypes.from_carrier(self.input.fetch(region), self.input.dtype_name)
        out = allocate(stored.shape, dtypes.CARRIERS[self.dtype_name], scratch)
        with np.errstate(all="ignore"):
            dtypes.from_carrier(out, self.dtype_name)[...] = self._f(stored, region)
        return out
