"""The errors for paths that are not checkpoints, are unfinished, or are in another format.

Only TensorFlow reads its files, so their errors come with the code that converts them.
"""

import os
import re
from collections.abc import Collection

from paramtree._core.errors import FormatError, printable
from paramtree._core.names.names import natural_order, quoted
from paramtree._storage import damage

_RESAVE = "Save the weights as safetensors with the library that wrote them"
_UNPACK = "Unpack it, and open what is inside"
_WRONG_CONTENT = (
    (
        rb"version https://(git-lfs|hawser)",
        "a git-LFS pointer, not the weights that it points to",
        "Run `git lfs pull` in its repository",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--|error)",
        "a web page (HTML or XML), not a checkpoint",
        "Download it from the file's direct link, logged in if the site asks for that",
    ),
    (
        rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|\x04\x22M\x18|Rar!",
        "a compressed archive",
        _UNPACK,
    ),
    (rb"(?s).{257}ustar", "a tar archive", _UNPACK),
    (rb"model_checkpoint_path:", "TensorFlow's list of checkpoints", "Give the path of its folder"),
)
_OTHER_FORMATS = (
    (r"\.mlmodel$", "a Core ML model", _RESAVE),
    (r"\.caffemodel$", "a Caffe model", _RESAVE),
    (r"\.t7$", "a Torch7 file", _RESAVE),
    (r"\.params$", "an MXNet file", _RESAVE),
    (r"\.weights$", "a Darknet file", _RESAVE),
    (r"\.joblib$", "a compressed file of joblib's", _RESAVE),
    (r"\.(ort|engine|plan)$", "a model compiled for one runtime", "Give the one that it came from"),
    (r"openvino[^/]*\.bin$", "an OpenVINO model", "Give the one that it came from"),
    (r"ggml[^/]*\.bin$", "a GGML file", "Convert it to GGUF"),
    (r"shard[0-9]+of[0-9]+(\.bin)?$", "a shard of TensorFlow.js", _RESAVE),
    (r"\.onnx[._]data$", "an ONNX model's external data", "Give the path of the model"),
)
"""What a file with such a name is, if its bytes are in no format that we read."""

TENSORFLOW_DATA = r"\.data-[0-9]{5}-of-[0-9]{5}$"
_CHECKPOINT_FILE = rf"\.(index|meta)$|{TENSORFLOW_DATA}"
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


class UnsupportedError(FormatError):
    """A sound file holds something that we cannot read."""


def other_zip(path: str) -> FormatError:
    """Makes the error for a zip archive that is not a checkpoint."""
    cause = "the file is a zip archive, but not an npz, a PyTorch checkpoint or a Keras model"
    return FormatError(path, cause, _UNPACK)


def unsupported(path: str, what: str) -> FormatError:
    """Makes the error for a sound file that holds something that we cannot read."""
    return UnsupportedError(path, f"it holds {what}, which paramtree does not read", _RESAVE)


def unfinished(path: str) -> FormatError:
    """Makes the error for a save that was interrupted, or is still being written."""
    cause = "this save is unfinished: it was interrupted, or is still being written"
    return FormatError(path, cause, "Wait for it, or use an earlier step")


def no_checkpoint(path: str, names: Collection[str]) -> FormatError:
    """Makes the error for a directory that holds only `names`, none of them a checkpoint."""
    holds = f"only {quoted(natural_order(names), 5)}" if names else "and nothing else"
    fix = "Give a file of weights, or a run, a step or a model's folder"
    return FormatError(path, f"the directory holds no checkpoint, {holds}", fix)


def wrong_content(path: str, head: bytes) -> FormatError | None:
    """Makes the error for a file that is recognisably something else, such as a web page.

    `head` is the file's first bytes. Returns None if they are not recognised.
    """
    if not head:
        return FormatError(path, "the file is empty", damage.AGAIN)
    if not any(head[:64]):
        cause = "the file starts with zero bytes, as after a download or a write that was cut short"
        return FormatError(path, cause, damage.AGAIN)
    for pattern, what, fix in _WRONG_CONTENT:
        if re.match(pattern, head):
            return FormatError(path, f"the file is {what}", fix)
    return None


def unrecognised(path: str, head: bytes) -> FormatError:
    """Makes the error for a file that is in no format that we read, and names it if it can."""
    file = path.partition("?")[0] if "://" in path else path
    is_data = re.search(TENSORFLOW_DATA, file)  # It has no header, so its bytes say nothing.
    error = (None if is_data else wrong_content(path, head)) or _tensorflow(path, file, head)
    if error:
        return error
    for pattern, what, fix in _OTHER_FORMATS:
        if re.search(pattern, file):
            return FormatError(path, f"it is named as {what}, which paramtree does not read", fix)
    if len(head) < 9 or file.endswith(".onnx"):
        return FormatError(path, "the file is truncated, damaged or not a checkpoint", damage.AGAIN)
    return FormatError(
        path,
        f"the file is not a checkpoint in a known format (it starts with {head[:16]!r})",
        "Give safetensors, npz, npy, msgpack, PyTorch, pickle, Keras, ONNX, GGUF or Equinox",
    )


def _tensorflow(path: str, file: str, head: bytes) -> FormatError | None:
    """Makes the error for one of TensorFlow's files, or returns None for any other."""
    folder, name = os.path.split(file)
    if head[4:8] == b"TFL3" or name.endswith(".tflite"):
        what, lines = "a TFLite model", _FROM_TFLITE.format(path=file)
    elif name in ("saved_model.pb", "fingerprint.pb", "keras_metadata.pb"):
        what = "a TensorFlow SavedModel"
        lines = _FROM_CHECKPOINT.format(path=os.path.join(folder, "variables", "variables"))
    elif name.endswith(".pb"):
        what, lines = "named as a frozen TensorFlow graph", _FROM_GRAPH.format(path=file)
    elif re.search(_CHECKPOINT_FILE, name):
        what = "named as a TensorFlow checkpoint"
        lines = _FROM_CHECKPOINT.format(path=re.sub(_CHECKPOINT_FILE, "", file))
    else:
        return None
    cause = f"it is {what}, which paramtree does not read"
    return _ConvertFirstError(path, cause, _FIX.format(lines=lines))
