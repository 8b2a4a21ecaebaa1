"""The errors for paths that are not checkpoints, are unfinished, or use unsupported features."""

import re
from collections.abc import Collection

from paramtree._core.errors import FormatError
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
    (rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "a compressed archive", _UNPACK),
    (rb"(?s).{257}ustar", "a tar archive", _UNPACK),
    (rb"model_checkpoint_path:", "TensorFlow's list of checkpoints", "Give the path of its folder"),
    (rb"(?s).{4}TFL3", "a TFLite model", "Rename it to end in .tflite"),
)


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
    """Makes the error for a file whose first bytes match nothing that we know."""
    if len(head) < 9:
        cause = "the file is truncated, or is not a checkpoint: it is too short to have a header"
        return FormatError(path, cause, damage.AGAIN)
    return FormatError(
        path,
        f"the file is not a checkpoint in a known format (it starts with {head[:16]!r})",
        "Give safetensors, npz, npy, msgpack, PyTorch, pickle, Keras, ONNX, GGUF or Equinox",
    )
