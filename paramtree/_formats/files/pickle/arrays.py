"""Handlers for the pickled objects of NumPy, JAX, Flax and Python's standard library."""

import math
from typing import Any

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BOX
from paramtree._formats import limits, numpy_types
from paramtree._formats.files.pickle import values
from paramtree._formats.files.pickle.builder import Builder, Handler
from paramtree._formats.files.pickle.machine import DICT, Global, Record
from paramtree._formats.leaves import StoredLeaf, c_strides, fortran_strides, number
from paramtree._formats.limits import Subtree


def _reconstruct(builder: Builder, record: Record) -> Subtree:
    match record.state:
        case (_, shape, dtype, fortran, data) | (shape, dtype, fortran, data):
            return _array(builder, record, data, dtype, shape, "F" if fortran else "C")
    raise builder.malformed(record)


def _masked(builder: Builder, record: Record) -> Subtree:
    """Makes two leaves of a masked array, whose mask is stored as bytes of the same shape."""
    match record.state:
        case (_, shape, dtype, fortran, data, mask, _):
            order = "F" if fortran else "C"
            flags = Record(Global("numpy", "dtype"), ("b1",), (3, "|"))
            return {
                "data": _array(builder, record, data, dtype, shape, order),
                "mask": _array(builder, record, mask, flags, shape, order),
            }
    raise builder.malformed(record)


def _from_buffer(builder: Builder, record: Record) -> Subtree:
    match record.args:
        case (data, dtype, shape, "K", order) | (data, dtype, shape, "C" | "F" as order, *_):
            return _array(builder, record, data, dtype, shape, order)
    raise builder.malformed(record)


def _scalar(builder: Builder, record: Record) -> Subtree:
    if len(record.args) != 2:
        raise builder.malformed(record)
    return _array(builder, record, record.args[1], record.args[0], (), "C")


def _array(
    builder: Builder, record: Record, data: Any, dtype: Any, lengths: Any, order: Any
) -> Subtree:
    """Makes the leaf for a NumPy array, or the text or objects that it holds instead of numbers.

    `order` is "C", "F", or the array's axes as a permutation of those that were stored.
    """
    path, descr = builder.path, _descr(dtype)
    if descr is None:
        raise builder.malformed(record)
    shape = limits.checked_shape(lengths, "uint8", path)
    if descr[1:2] == "O":
        items = builder.node(data)
        return items[0] if not shape and isinstance(items, list) and items else items
    size = numpy_types.text_size(descr, shape)
    if size is not None:
        blob, offset, _ = values.span(data, size, path)
        builder.count_nodes(size >> 8)
        return numpy_types.decode_text(blob.read(offset, size), descr, shape)
    name = numpy_types.dtype_name(descr, path, "an array")
    shape, strides = limits.checked_shape(shape, name, path), None
    if order == "F":
        strides = fortran_strides(shape)
    elif order != "C":
        axes = limits.checked_shape(order, "uint8", path)
        if sorted(axes) != [*range(len(shape))]:
            raise builder.malformed(record)
        shape, strides = (tuple(each[axis] for axis in axes) for each in (shape, c_strides(shape)))
    blob, offset, size = values.span(data, math.prod(shape) * dtypes.CARRIERS[name].itemsize, path)
    leaf = StoredLeaf(blob, offset, shape, name, strides, descr[0] == ">")
    if shape and size:
        leaf.identity = object()  # The pickle's other references to this array share the leaf.
    return leaf


def _descr(dtype: Any) -> str | None:
    """Returns the type string, such as `<f4`, of a pickled dtype, or None if it is not one."""
    match dtype:
        case Record(callee=Global(name="dtype"), args=[code, *_], state=[_, byte_order, *_]):
            name = code.name if isinstance(code, Global) else values.text(code)
            order = values.text(byte_order)
            if name and order in ("<", ">", "|", "="):
                return f"{order}{name}{_time_unit(dtype.state[-1])}"
    return None


def _time_unit(extra: Any) -> str:
    """Returns the unit, such as `[1s]`, that ends the state of a pickled dtype of times."""
    match extra:
        case (_, (bytes(unit), int(count), *_)) if unit != b"generic":
            return f"[{count}{values.text(unit)}]"
    return ""


def _jax_array(builder: Builder, record: Record) -> Subtree:
    match record.args:
        case (Global() as callee, tuple(args), state, *_):
            return builder.node(Record(callee, args, state))
    raise builder.malformed(record)


def _typed_keys(builder: Builder, record: Record) -> Subtree:
    """Makes a leaf of JAX's typed PRNG keys: their uint32 data, and the implementation's name."""
    parts = record.state if type(record.state) is tuple else (record.state,)
    state = {key: field for part in parts for key, field in values.fields(part).items()}
    match builder.node(state.get("_base_array")), state.get("_impl"):
        case Leaf() as leaf, Record(args=impl) if any(isinstance(field, str) for field in impl):
            leaf.key_impl = next(field for field in impl if isinstance(field, str))
            return leaf
    return builder.contents(record)


def _ordered_dict(builder: Builder, record: Record) -> Subtree:
    pairs = values.sequence(record.args[0]) if record.args else []  # As Python 2 gives them.
    if not isinstance(pairs, list):
        raise builder.malformed(record)
    builder.count_nodes(len(pairs))
    entries: list[Any] = []
    for pair in map(values.sequence, pairs):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise builder.malformed(record)
        entries += pair
    plain = Record(record.callee, (), record.state, entries + record.entries)
    return builder.contents(plain) or {}


def _complex(builder: Builder, record: Record) -> Subtree:
    match record.args:
        case (float(real), float(imaginary)):
            return number(complex(real, imaginary))
    raise builder.malformed(record)


def _instance(builder: Builder, record: Record) -> Subtree:
    """Handles `copyreg._reconstructor`, through which protocols 0 and 1 make every object."""
    match record.args:
        case (Global() as callee, Global(), None):
            args = ()
        case (Global() as callee, Global(), base):
            args = base if type(base) is tuple else (base,)
        case _:
            raise builder.malformed(record)
    return builder.node(Record(callee, args, record.state, record.entries, record.items))


def any_object(builder: Builder, record: Record) -> Subtree:
    """Builds an object of an unknown class. An NNX variable is recognised by its attributes."""
    state = values.fields(record.state) if record.callee != DICT else {}
    if "_var_metadata" in state:
        for key in ("_raw_value", "raw_value", "value"):
            if key in state:
                return {BOX: builder.node(state[key])}
    return builder.contents(record)


def _nnx_state(builder: Builder, record: Record) -> Subtree:
    mapping = values.fields(record.state).get("_mapping")
    return builder.contents(record) if mapping is None else builder.node(mapping)


HANDLERS: dict[tuple[str, str], Handler] = {
    ("numpy", "_reconstruct"): _reconstruct,
    ("numpy", "_mareconstruct"): _masked,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): _scalar,
    ("numpy", "dtype"): lambda _, record: _descr(record),
    ("jax", "_reconstruct_array"): _jax_array,
    ("jax", "reconstruct_device_array"): _jax_array,
    ("jax", "PRNGKeyArray"): _typed_keys,
    ("flax", "State"): _nnx_state,
    ("collections", "OrderedDict"): _ordered_dict,
    ("_codecs", "encode"): lambda _, record: values.text(record.args[0]) if record.args else None,
    **{(package, "complex"): _complex for package in ("builtins", "__builtin__")},
    **{(package, "_reconstructor"): _instance for package in ("copyreg", "copy_reg")},
}
