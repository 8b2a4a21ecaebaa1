"""Recognises TensorFlow's files, which only TensorFlow reads, and says how to convert them."""

import re
from typing import NoReturn

from paramtree._core.errors import FormatError, printable
from paramtree._core.names.names import natural_order
from paramtree._formats import file_names
from paramtree._formats.context import ReadContext
from paramtree._storage.location import Location

INDEX = ".index"
_CHECKPOINT_FILE = r"\.(index|meta|data-[0-9]{5}-of-[0-9]{5})$"
_OWN_FILE = rf"{_CHECKPOINT_FILE}|\.(pb|tflite)$"

_FROM_CHECKPOINT = """\
reader = tf.train.load_checkpoint({path!r})
for name, dtype in reader.get_variable_to_dtype_map().items():
    if dtype != tf.string:
        arrays[name.replace("/.ATTRIBUTES/VARIABLE_VALUE", "")] = reader.get_tensor(name)"""
_FROM_GRAPH = """\
for node in tf.compat.v1.GraphDef.FromString(tf.io.read_file({path!r}).numpy()).node:
    if node.op == "Const" and node.attr["dtype"].type != tf.string:
        arrays[node.name] = tf.make_ndarray(node.attr["value"].tensor)"""
_FROM_TFLITE = """\
model = tf.lite.Interpreter({path!r})
for tensor in model.get_tensor_details():
    try:
        values, q = model.get_tensor(tensor["index"]), tensor["quantization_parameters"]
    except ValueError:  # Only constants have values.
        continue
    if q["scales"].size:
        last = values.swapaxes(q["quantized_dimension"], -1).astype("float32")
        values = ((last - q["zero_points"]) * q["scales"]).swapaxes(q["quantized_dimension"], -1)
    arrays[tensor["name"]] = values"""
_FIX = """Convert it where TensorFlow is installed, and open weights.npz:

import numpy as np, tensorflow as tf
arrays = {{}}
{lines}
np.savez("weights.npz", **arrays)"""


class _ConvertFirstError(FormatError):
    """An error whose fix is several lines of code."""

    def __str__(self) -> str:
        return f"{printable(self.path)}: {self.cause}. {self.fix}"


def is_own_file(location: Location) -> bool:
    """Whether a path names one of TensorFlow's files. A checkpoint's data has no header."""
    return bool(re.search(_OWN_FILE, location.name)) and location.entry_type() == "file"


def saves_in(folder: Location) -> list[str]:
    """Lists a file for each of TensorFlow's saves in a folder that holds nothing that we read."""
    if file_names.weight_files(folder):
        return []
    return natural_order(x for x in folder.entries() if x.endswith((INDEX, ".pb", ".tflite")))


def refuse(location: Location, context: ReadContext) -> NoReturn:
    """Raises the error that names the format of a file, or of a folder's last save."""
    file = location
    if location.entry_type() == "directory":
        names = saves_in(location)
        file = location / ("saved_model.pb" if "saved_model.pb" in names else names[-1])
    if file.name in ("saved_model.pb", "fingerprint.pb", "keras_metadata.pb"):
        what = "a TensorFlow SavedModel"
        lines = _FROM_CHECKPOINT.format(path=(file.parent / "variables" / "variables").path)
    elif file.name.endswith(".tflite"):
        what, lines = "a TFLite model", _FROM_TFLITE.format(path=file.path)
    elif file.name.endswith(".pb"):
        what, lines = "named as a frozen TensorFlow graph", _FROM_GRAPH.format(path=file.path)
    else:
        what = "a TensorFlow checkpoint"
        lines = _FROM_CHECKPOINT.format(path=re.sub(_CHECKPOINT_FILE, "", file.path))
    cause = f"it is {what}, which paramtree does not read"
    raise _ConvertFirstError(location.path, cause, _FIX.format(lines=lines))
