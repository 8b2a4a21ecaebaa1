"""Reads the initializers and constants of an ONNX model, with their external data.

Protobuf parses only whole messages, which would read every weight. So the model's large fields are
walked here, and onnx parses the rest. A tensor's data is left in the file until it is read.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.names.names import quoted
from paramtree._formats import limits, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.leaves import StoredLeaf, unpacked
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Cursor, Memory, Span
from paramtree._storage.location import Location, checked_relative

_LARGE_BYTES = 1 << 12
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.
_PLAIN = ("raw_data", "float_data", "double_data")  # These hold the values as they are in memory.
_VARINTS = ("int32_data", "int64_data", "uint64_data")
_NUMBERS = {  # The types of a node's attribute that are numbers, and their dtypes.
    onnx.AttributeProto.FLOAT: "float32",
    onnx.AttributeProto.FLOATS: "float32",
    onnx.AttributeProto.INT: "int64",
    onnx.AttributeProto.INTS: "int64",
}
_TYPE_NAMES = {number: name for name, number in onnx.TensorProto.DataType.items()}
_DTYPES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    **{name.upper().replace("_", ""): name for name in dtypes.CARRIERS},
    "FLOAT8E8M0": "float8_e8m0fnu",
    "FLOAT4E2M1": "float4_e2m1fn",
}
_INSIDE = "paramtree"
"""The key in a tensor's `external_data` under which `_parse` names the field that it skipped."""
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a model's tensors under the names that its graph knows them by."""
    model = onnx.ModelProto()
    try:
        _parse(Cursor(blob), blob.size, model, 0)
    except DecodeError:
        raise unreadable.unrecognised(blob.path, blob.head()) from None
    if not model.HasField("graph"):
        raise unreadable.unrecognised(blob.path, blob.head())

    @functools.cache
    def open_data(name: str | None) -> Blob:
        return context.open_shard(_data_file(location, name), [], "file of external data")

    tensors = [*_tensors(model.graph, "")]
    tensors += [found for body in model.functions for found in _tensors(body, f"{body.name}/")]
    values: dict[str, Leaf | str] = {}
    for scope, own_name, tensor in sorted(tensors, key=lambda found: bool(found[0])):
        name = f"{scope}{own_name}" if own_name in values else str(own_name)
        with context.tolerating_damage(name):
            if name in values:
                raise damage.corrupt(blob.path, f"two tensors are named {quoted([name])}")
            with context.skipping_unsupported():
                values[name] = _value(tensor, name, blob, open_data)
    for name, leaf in values.items():
        if isinstance(leaf, Leaf):  # Shapes, axes and masks, and the numbers in a model's code.
            is_literal = leaf.size == 1 and "constant" in name.lower()
            leaf.constant = is_literal or leaf.dtype_name in ("int64", "bool")
    metadata = {str(entry.key): str(entry.value) for entry in model.metadata_props}
    return limits.checked_tree(values, Origin(blob.path, "onnx", metadata=metadata))


def _parse(cursor: Cursor, stop: int, message: Any, depth: int) -> None:
    """Fills a message from the bytes up to `stop`, but for the large data of its tensors."""
    limits.DEPTH.check(depth, cursor.path)
    while cursor.position < stop:
        tag, header = _varint(cursor)
        size = _FIXED_BYTES.get(tag & 7, 0)
        if tag & 7 in (_VARINT, _SIZED):
            number, encoded = _varint(cursor)
            header += encoded
            if tag & 7 == _SIZED:
                size = number
        cursor.blob.require(cursor.position + size)
        field = message.DESCRIPTOR.fields_by_number.get(tag >> 3) if size > _LARGE_BYTES else None
        if field and field.message_type:
            child = getattr(message, field.name)
            child = child.add() if hasattr(child, "add") else child
            _parse(cursor, cursor.position + size, child, depth + 1)
        elif field and isinstance(message, onnx.TensorProto) and field.name in _PLAIN + _VARINTS:
            message.external_data.add(key="offset", value=str(cursor.skip(size)))
            message.external_data.add(key="length", value=str(size))
            message.external_data.add(key=_INSIDE, value=field.name)
        else:
            message.MergeFromString(header + cursor.take(size))
    if cursor.position != stop:
        raise DecodeError


def _varint(cursor: Cursor) -> tuple[int, bytes]:
    """Reads a number of up to ten bytes, and returns it with those bytes."""
    encoded = cursor.take(1)
    while encoded[-1] & 0x80 and len(encoded) < 10:
        encoded += cursor.take(1)
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(encoded)), encoded


def _tensors(graph: Any, scope: str) -> Iterator[tuple[str, str, Any]]:
    """Yields the tensors of a graph or a function, with their names and the scopes of those."""
    for tensor in getattr(graph, "initializer", ()):
        yield scope, tensor.name, tensor
    for sparse in getattr(graph, "sparse_initializer", ()):
        yield scope, f"{sparse.values.name}/indices", sparse.indices
        yield scope, f"{sparse.values.name}/values", sparse.values
    for position, node in enumerate(graph.node):
        for attribute in node.attribute:
            bodies = [attribute.g] if attribute.HasField("g") else attribute.graphs
            for body in bodies:
                yield from _tensors(body, f"{scope}{node.name or position}/{attribute.name}/")
            if not node.output or attribute.ref_attr_name:
                continue
            if node.op_type == "Constant":
                name = node.output[0]
            elif node.domain == "ai.onnx.ml":  # scikit-learn's weights are attributes.
                name = f"{node.output[0]}/{attribute.name}"
            else:
                continue
            if attribute.HasField("t"):
                yield scope, name, attribute.t
            elif attribute.HasField("sparse_tensor"):
                yield scope, f"{name}/indices", attribute.sparse_tensor.indices
                yield scope, f"{name}/values", attribute.sparse_tensor.values
            elif attribute.type in _NUMBERS:
                numbers = onnx.helper.get_attribute_value(attribute)
                values = np.array(numbers, _NUMBERS[attribute.type])
                yield scope, name, onnx.numpy_helper.from_array(values)


def _value(
    tensor: Any, name: str, model: Blob, open_data: Callable[[str | None], Blob]
) -> Leaf | str:
    """Returns the leaf for a tensor, or its text."""
    kind = _TYPE_NAMES.get(tensor.data_type, f"number {tensor.data_type}")
    if kind == "STRING":
        return b"\n".join(tensor.string_data).decode(errors="replace")
    if kind not in _DTYPES:
        raise unreadable.unsupported(model.path, f"{quoted([name])} of type {kind}")
    dtype, bits = _DTYPES[kind], _PACKED_BITS.get(_DTYPES[kind])
    shape = limits.checked_shape(list(tensor.dims), dtype, model.path)
    size = -(-math.prod(shape) * (bits or 8 * dtypes.CARRIERS[dtype].itemsize) // 8)
    place = {entry.key: entry.value for entry in tensor.external_data}
    if _INSIDE in place:
        blob = model
    elif tensor.data_location == tensor.EXTERNAL:
        blob = open_data(place.get("location"))
    elif tensor.HasField("raw_data") or tensor.float_data or tensor.double_data:
        floats = np.array(tensor.float_data, "<f4"), np.array(tensor.double_data, "<f8")
        data = b"".join([tensor.raw_data, *(x.tobytes() for x in floats)])
        blob, place = Memory(model.path, data), {"length": str(len(data))}
    else:
        return _Listed(tensor, shape, dtype, Span(model, 0, 0))
    numbers = str(place.get("offset", 0)), str(place.get("length", size))
    if not all(re.fullmatch("[0-9]{1,20}", number) for number in numbers):
        raise damage.corrupt(model.path, f"the offset or length of {quoted([name])} is no number")
    span = Span(blob, *map(int, numbers))
    blob.require(span.offset + span.size)
    if place.get(_INSIDE) in _VARINTS:
        return _Listed(tensor, shape, dtype, span)
    if span.size != size:
        raise damage.corrupt(model.path, f"the size of {quoted([name])} does not fit its shape")
    if bits:
        return StoredLeaf(unpacked(span, bits), 0, shape, dtype)
    return StoredLeaf(blob, span.offset, shape, dtype)


def _data_file(model: Location, name: str | None) -> Location:
    """Returns the file of external data that a model names, if it is in the model's folder."""
    file = model.parent / checked_relative(name, model.path)
    if not file.remote:
        # In Hugging Face's cache, the model and its data are both links into one other folder.
        homes = Path(model.parent.path).resolve(), Path(model.path).resolve().parent
        if not any(map(Path(os.path.realpath(file.path)).is_relative_to, homes)):
            cause = f"its data {quoted([str(name)])} is a link to a file outside its folder"
            raise FormatError(model.path, cause, "If you trust it, copy that file in its place")
    return file


class _Listed(Leaf):
    """A tensor that is stored as a list of integers, which onnx decodes whole.

    `span` has the bytes of that list, if they were left in the file.
    """

    def __init__(self, tensor: Any, shape: Shape, dtype_name: str, span: Span) -> None:
        super().__init__(shape, dtype_name)
        self._tensor, self._span, self.grain = tensor, span, tuple(max(1, n) for n in shape)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        blob, offset, size = self._span
        tensor = onnx.TensorProto.FromString(self._tensor.SerializeToString())
        try:
            if size:
                field = tensor.DESCRIPTOR.fields_by_name[tensor.external_data[-1].value]
                # A packed list is framed as bytes are, so only the tag differs.
                framed = onnx.TensorProto(raw_data=blob.read(offset, size)).SerializeToString()
                tensor.MergeFromString(bytes([field.number << 3 | _SIZED]) + framed[1:])
            values = onnx.numpy_helper.to_array(tensor)
        except (DecodeError, ValueError, KeyError):
            raise damage.corrupt(blob.path, "the values of a tensor do not fit its shape") from None
        return np.asarray(values.view(dtypes.CARRIERS[self.dtype_name])[region])
